"""`gather_nd` and `scatter_nd`, as kernels, so that each is the other's gradient without a rule of its own."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from adcc.ir.diagnostics import KernelError, shown
from adcc.ir.nodes import Message, Value
from adcc.ir.types import BOOL, FROM_NUMPY, I64, DType
from adcc.lang.arrays import is_array, memory_of, refuse_pooled
from adcc.lang.container import Container
from adcc.lang.dtypes import ArgumentError
from adcc.lang.intrinsics import grouped
from adcc.lang.kernel import Kernel, kernel
from adcc.lang.matrix import Vector
from adcc.lang.ops import cast
from adcc.lang.parameters import NdarrayType
from adcc.parse.annotations import Template
from adcc.parse.memory import Memory
from adcc.parse.trace import Trace, active, caller_span, current, error
from adcc.parse.values import Scalar, describe, to_value
from adcc.runtime.memory import overlap

_BAD_INDEX = Message(
    "error",
    "out-of-bounds",
    "`indices` holds {}, which is out of bounds for axis {}, whose size is {}",
    "indices run from 0, and negative ones do not wrap; check `index_axis` too",
)


class Numbers(Memory):
    """A field or an array as `to_numpy` would show it: indexed from 0, with the axes of its elements last."""

    def __init__(self, memory: Any) -> None:
        self._memory = memory
        self._starts = [start for start, _ in memory._bounds()]
        self.dtype = memory.dtype
        self.shape = (
            *memory.shape,
            *(memory._element_shape if isinstance(memory, Container) else memory.element_shape),
        )

    def _bounds(self) -> Sequence[tuple[Any, Any]]:
        return [(0, extent) for extent in self.shape]

    def _element(self, trace: Trace, indices: Sequence[Value]) -> Any:
        outer = [trace.builder.op("add", *pair) for pair in zip(indices, self._starts, strict=False)]
        element, component = self._memory._element(trace, outer), indices[len(outer) :]
        return element[tuple(map(Scalar, component))] if component else element


def _addressed(whole: Any, indices: Any, index_axis: Any, position: Any) -> list[Any]:
    """Where in `whole` this position of the gathered array lies."""
    lead, rest = list(position)[: len(indices.shape) - 1], list(position)[len(indices.shape) - 1 :]
    trace, address = current(), []
    for axis in range(len(whole.shape) - len(rest)):
        at = [to_value(index) for index in (*lead[:index_axis], axis, *lead[index_axis:])]
        index, extent = Scalar(indices._element(trace, at).value), whole.shape[axis]
        ok = (index >= 0) & (cast(index, I64) >= 0) & (cast(index, I64) < extent)
        trace.builder.check(ok.value, _BAD_INDEX, [index.value, to_value(axis), to_value(extent)])
        address.append(index)
    return address + rest


@kernel
def gather(data: NdarrayType, indices: NdarrayType, out: NdarrayType, index_axis: Template) -> None:
    source: Any = Numbers(data)
    target: Any = Numbers(out)
    for position in grouped(target):
        target[position] = cast(source[_addressed(source, Numbers(indices), index_axis, position)], target.dtype)


@kernel
def scatter(updates: NdarrayType, indices: NdarrayType, out: NdarrayType, index_axis: Template) -> None:
    source: Any = Numbers(updates)
    target: Any = Numbers(out)
    for position in grouped(target):
        target[position] = 0
    for position in grouped(source):
        target[_addressed(target, Numbers(indices), index_axis, position)] += cast(source[position], target.dtype)


def gather_nd(data: Any, indices: Any, out: Any, *, index_axis: int = 0) -> None:
    """Copies to `out` the slices of `data` that `indices` addresses.

    `indices` has the shape (M, Y...), or (Y..., M) with `index_axis=-1`. Each of its tuples of M addresses the
    first M axes of `data`, so `out` has the shape Y followed by the other axes of `data`.
    """
    _launch(gather, {"data": data, "indices": indices, "out": out}, "data", "out", index_axis)


def scatter_nd(updates: Any, indices: Any, out: Any, *, index_axis: int = 0) -> None:
    """Zeroes `out`, then adds each slice of `updates` where `indices` says: the transpose of `gather_nd`."""
    _launch(scatter, {"updates": updates, "indices": indices, "out": out}, "out", "updates", index_axis)


def _launch(move: Kernel, operands: dict[str, Any], whole: str, slices: str, index_axis: Any) -> None:
    if active.trace:
        raise error("python-only", f"`{move.__name__}_nd` cannot be used in a kernel", "call it from Python")
    memory = {name: _memory(name, operand) for name, operand in operands.items()}
    _check_types({name: FROM_NUMPY[values.dtype.newbyteorder("=")] for name, values in memory.items()})
    axis = _check_shapes({name: values.shape for name, values in memory.items()}, whole, slices, index_axis)
    for name, values in memory.items():
        if name != "out" and overlap(values, memory["out"]):
            raise error("bad-array", f"`out` shares memory with `{name}`", "use another array", ArgumentError)
    try:
        move(*operands.values(), axis)
    except KernelError as failure:  # the compiled code knows only the line that first called it
        raise KernelError(dataclasses.replace(failure.diagnostic, span=caller_span())) from None


def _memory(name: str, operand: Any) -> np.ndarray:
    if isinstance(operand, Container):
        refuse_pooled(operand._storage, f"`{name}`")
        return operand._storage.channel(operand._channel)
    if not is_array(operand):
        remedy = "pass a field, an ndarray, a NumPy array or a tensor"
        raise error("bad-argument", f"`{name}` must be an array, but is {describe(operand)}", remedy, ArgumentError)
    return memory_of(operand, f"`{name}`").values


def _check_types(types: dict[str, DType]) -> None:
    (name, source), (_, indices), (_, out) = types.items()
    if indices.is_float or indices is BOOL:
        raise error("bad-type", f"`indices` must hold integers, not {indices}", "convert it", ArgumentError)
    if source.is_float and not out.is_float:
        raise error("bad-type", f"`{name}` holds {source}, but `out` holds {out}", "give both one type", ArgumentError)


def _check_shapes(shapes: dict[str, tuple[int, ...]], whole: str, slices: str, index_axis: Any) -> int:
    """Gives `index_axis`, counted from the front."""
    tuples = list(shapes["indices"])
    if not hasattr(index_axis, "__index__") or not -len(tuples) <= index_axis < len(tuples):
        message = f"`indices`, whose shape is {shapes['indices']}, has no axis {shown(index_axis)}"
        raise error("bad-shape", message, "pass `index_axis=0` or `index_axis=-1`", ArgumentError)
    count, remedy = tuples.pop(index_axis), "check the shapes, and that `index_axis` is the axis of the coordinates"
    if not 0 < count <= len(shapes[whole]):
        message = f"each index has {count} coordinates, but `{whole}` has the shape {shapes[whole]}"
        raise error("shape-mismatch", message, remedy, ArgumentError)
    wanted = (*tuples, *shapes[whole][count:])
    if shapes[slices] != wanted:
        message = f"`{slices}` must have the shape {wanted}, but has {shapes[slices]}"
        raise error("shape-mismatch", message, remedy, ArgumentError)
    return int(index_axis) % len(shapes["indices"])


def rescale_index(a: Any, b: Any, I: Any) -> Any:
    """The index in the field or layout `b` of the cell that holds the index `I` of `a`."""
    index = list(I)
    for axis, (old, new) in enumerate(zip(a.shape, b.shape[: len(index)], strict=False)):
        index[axis] = index[axis] // (old // new) if old > new else index[axis] * (new // old)
    return Vector(index)
