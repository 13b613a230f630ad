"""What kernels know of fields, arrays and the index spaces that loops run over."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from adcc.ir.nodes import Buffer, Value, const
from adcc.parse.cells import DetachedElement, Element
from adcc.parse.trace import Trace, error
from adcc.parse.values import Scalar, Tensor, known, map_leaves, to_index


class Memory:
    """A field or an array."""

    _noun = "field"

    def _bounds(self) -> Sequence[tuple[Any, Any]]:
        """The first index and the end of each axis."""
        raise NotImplementedError

    def _element(self, trace: Trace, indices: Sequence[Value]) -> Any:
        """The cells of one element, given one index for each axis."""
        raise NotImplementedError

    def _buffers(self, trace: Trace) -> Sequence[Buffer]:
        raise NotImplementedError

    def _space(self) -> IndexSpace:
        """What a loop over it visits."""
        return IndexSpace(self._bounds())

    def _list(self, indices: list[Any]) -> Any:
        """The list that these pick, if its last axis is a dynamic level's."""

    def _introduce(self, trace: Trace, name: str) -> None:
        """Learns what the user's code calls it."""
        trace.names.setdefault(id(self), (self, name))

    def _label(self, trace: Trace | None) -> str:
        named = trace.names.get(id(self)) if trace else None
        return f"`{named[1]}`" if named else f"the {self._noun}"


def index_list(key: Any) -> list[Any]:
    """One index for each axis, from what stands between the brackets."""
    if isinstance(key, (tuple, list)):
        return [index for part in key for index in index_list(part)]
    if isinstance(key, Tensor):
        return list(key._entries)
    if isinstance(key, np.ndarray):
        return key.ravel().tolist()
    if isinstance(key, slice) or key is Ellipsis:
        raise error("bad-index", "fields and arrays cannot be sliced", "index one element, or use `to_numpy()`")
    return [] if key is None else [key]


def wrong_index_count(label: str, rank: int, count: int) -> Exception:
    example = ", ".join("ijklmnpq"[:rank]) or "None"
    message = f"{label} has {rank} {'axis' if rank == 1 else 'axes'}, but is given {count} "
    return error("index-count", message + ("index" if count == 1 else "indices"), f"index it as `[{example}]`")


def element_at(trace: Trace, memory: Memory, key: Any) -> Any:
    indices, rank = index_list(key), len(memory._bounds())
    if len(indices) == rank - 1 and (found := memory._list(indices)) is not None:
        return found
    if len(indices) != rank:
        raise wrong_index_count(memory._label(trace), rank, len(indices))
    return memory._element(trace, [to_index(index) for index in indices])


def element_cells(trace: Trace, buffer: Buffer, indices: Sequence[Value], shape: tuple[int, ...]) -> Any:
    """A cell, or a vector or matrix of cells along the buffer's last axes."""
    if not shape:
        return Element(trace, buffer, tuple(indices))
    trace.spend(math.prod(shape))
    components = itertools.product(*[[const(k) for k in range(extent)] for extent in shape])
    return trace.dialect.matrix(shape, [Element(trace, buffer, (*indices, *component)) for component in components])


class ArrayView(Memory):
    """An array argument, as its kernel sees it."""

    _noun = "array"

    def __init__(self, buffer: Buffer, element_shape: tuple[int, ...], *, has_grad: bool) -> None:
        self._buffer, self._has_grad = buffer, has_grad
        self.dtype = buffer.dtype
        self.element_shape = element_shape
        self.shape = tuple([Scalar(extent) for extent in buffer.shape[: len(buffer.shape) - len(element_shape)]])
        if element_shape:
            self.n, self.m = (*element_shape, 1)[:2]

    @property
    def grad(self) -> ArrayView:
        if not self._has_grad:
            remedy = "make it with `needs_grad=True`, or pass a tensor with `requires_grad`"
            raise error("no-gradient", f"the array `{self._buffer.name}` has no gradient", remedy)
        return ArrayView(self._buffer.grad, self.element_shape, has_grad=False)

    def _bounds(self) -> Sequence[tuple[Any, Any]]:
        return [(0, extent) for extent in self.shape]

    def _buffers(self, trace: Trace) -> Sequence[Buffer]:
        return [self._buffer]

    def _element(self, trace: Trace, indices: Sequence[Value]) -> Any:
        return element_cells(trace, self._buffer, indices, self.element_shape)


class Annotated(Memory):
    """A field or an array, seen through a parameter that clamps its indices or stops its gradient."""

    def __init__(self, memory: Memory, *, clamps: bool, detaches: bool) -> None:
        self._memory, self._clamps, self._detaches = memory, clamps, detaches
        self._noun = memory._noun

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._memory, name)
        if isinstance(found, Memory):
            return Annotated(found, clamps=self._clamps, detaches=self._detaches)
        return found

    def _bounds(self) -> Sequence[tuple[Any, Any]]:
        return self._memory._bounds()

    def _buffers(self, trace: Trace) -> Sequence[Buffer]:
        return self._memory._buffers(trace)

    def _space(self) -> IndexSpace:
        return self._memory._space()

    def _element(self, trace: Trace, indices: Sequence[Value]) -> Any:
        op, cast = trace.builder.op, trace.builder.cast
        if self._clamps:
            indices = [
                op("max", op("min", index, op("sub", cast(to_index(stop), index.dtype), 1)), start)
                for index, (start, stop) in zip(indices, self._bounds(), strict=True)
            ]
        cells = self._memory._element(trace, indices)
        return (
            map_leaves(lambda cell: DetachedElement(trace, cell.buffer, cell.indices), cells)
            if self._detaches
            else cells
        )


class Cells(NamedTuple):
    """A loop over `bounds` visits the point that `locate` gives for its indices, if the condition beside it holds."""

    bounds: Sequence[tuple[Value, Value]]
    locate: Callable[[Sequence[Value]], tuple[Value, Sequence[Value]]]


class IndexSpace:
    """What `ti.ndrange`, `ti.grouped` and a run-time `range` give. Only a `range` has a step, or bare indices."""

    _noun = "range"
    _over: Any = None  # what `ti.grouped` was given
    _cells: Callable[[Trace, bool], Cells] | None = None  # of a sparse layout, for a parallel loop or a serial one

    def __init__(
        self, bounds: Sequence[tuple[Any, Any]], *, step: Any = None, vector: Any = None, is_reversed: bool = False
    ) -> None:
        self._ends = list(bounds)
        self._step = step
        self._is_reversed = is_reversed  # only with a step of 1
        self._vector = vector  # makes one vector of the indices, if they are grouped

    def _ranges(self) -> list[range]:
        step = 1 if self._step is None else operator.index(self._step)
        ranges = [range(int(known(start)), int(known(stop)), step) for start, stop in self._ends]
        return [axis[::-1] for axis in ranges] if self._is_reversed else ranges

    def __len__(self) -> int:
        return math.prod(len(axis) for axis in self._ranges())

    def __iter__(self) -> Iterator[Any]:
        if self._step is not None:
            return iter(self._ranges()[0])
        points = itertools.product(*self._ranges())
        return (self._vector((len(point),), list(point)) for point in points) if self._vector else points
