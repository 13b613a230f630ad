"""`ti.ndarray`: memory that kernels take as an argument, so that one compilation serves every shape."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

from adcc.ir.nodes import GRAD, Buffer, Value
from adcc.ir.types import FROM_NUMPY, DType
from adcc.lang import registry
from adcc.lang.container import Container, MakeMatrix, allocate, compiled_in, integers
from adcc.lang.dtypes import ArgumentError, resolve
from adcc.parse.annotations import CompoundType
from adcc.parse.memory import element_cells
from adcc.parse.trace import Trace, caller_span, error
from adcc.runtime.storage import Storage
from adcc.tape.context import current


class Ndarray(Container):
    _noun = "ndarray"

    def __init__(
        self,
        dtype: DType,
        shape: Any,
        element_shape: tuple[int, ...] = (),
        matrix: MakeMatrix | None = None,
        needs_grad: bool | None = None,
    ) -> None:
        super().__init__(dtype, element_shape, matrix, 0)
        if needs_grad and not dtype.is_float:
            message = f"an ndarray of {dtype} cannot have a gradient"
            raise error("bad-type", message, "use a float type, or drop `needs_grad`", ArgumentError)
        extents = integers(shape, "shape")
        self.element_shape = element_shape
        self.grad: Ndarray | None = None
        self._span = caller_span()
        self._ends = [(0, extent) for extent in extents]
        self._memory = allocate(dtype, extents, element_shape, planar=False)
        self._memory.stops_gradient = needs_grad is not None and not needs_grad
        if needs_grad:
            self._memory.channel(GRAD)
            self.grad = copy.copy(self)
            self.grad._channel = GRAD

    @property
    def _storage(self) -> Storage:
        return self._memory

    def __repr__(self) -> str:
        return "<ti.ndarray>"

    def __reduce__(self) -> Any:
        needs_grad = False if self._memory.stops_gradient else self.grad is not None or None
        contents = self.to_numpy(), None if self.grad is None else self.grad.to_numpy()
        return type(self), (self.dtype, self.shape, self.element_shape, self._matrix, needs_grad), contents

    def __setstate__(self, contents: tuple[Any, Any]) -> None:
        self.from_numpy(contents[0])
        if self.grad is not None and contents[1].any() and current() is None:  # on a tape it would be a seed
            self.grad.from_numpy(contents[1])

    def __dlpack__(self, **options: Any) -> Any:
        """Another library gets this very memory. From then on a tape watches it for changes, as it does an array."""
        if not (self._channel or self._memory.foreign):
            if (context := current()) is not None and self._memory in context.storages:
                message = "an ndarray that the open tape has used cannot start being shared"
                raise error("bad-array", message, "share it before the tape, or use `to_numpy()`", ArgumentError)
            self._memory.foreign = True
            registry.forget_programs()
        return self._memory.channel(self._channel).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._memory.values.__dlpack_device__()

    to_dlpack = __dlpack__

    def _bounds(self) -> Sequence[tuple[int, int]]:
        return self._ends

    def _buffers(self, trace: Trace) -> Sequence[Buffer]:
        """One that a kernel reaches by name is compiled in, as a field is."""
        storage = self._memory
        if storage.foreign:
            message = f"{self._label(trace)} is shared through DLPack, so a kernel can reach it only as an argument"
            raise error("captured-array", message, "pass it to a parameter annotated `ti.types.ndarray()`")
        trace.note("captured-ndarray")
        storage.name = storage.name or self._label(trace).strip("`").removesuffix(".grad")
        return [compiled_in(trace.buffers, storage, len(self.element_shape)).in_channel(self._channel)]

    def _element(self, trace: Trace, indices: Sequence[Value]) -> Any:
        return element_cells(trace, self._buffers(trace)[0], indices, self.element_shape)


class ScalarNdarray(Ndarray):
    pass


class VectorNdarray(Ndarray):
    pass


class MatrixNdarray(Ndarray):
    pass


def ndarray(dtype: Any, shape: Any, needs_grad: bool | None = None) -> Any:
    """An array of zeros, of a scalar, vector, matrix or struct type."""
    if not isinstance(dtype, CompoundType):
        return ScalarNdarray(resolve(dtype), shape, needs_grad=needs_grad)
    return dtype.ndarray(shape, needs_grad)  # type: ignore[attr-defined]


def ndarray_over(storage: Storage) -> Ndarray:
    """Unlike a NumPy array it cannot change behind a tape's back, so the tape does not copy it."""
    array = Ndarray(FROM_NUMPY[storage.values.dtype], ())
    array._memory = storage
    return array


def workspace(dtype: DType, shape: Any, needs_grad: bool | None = None) -> ScalarNdarray:
    """An array of adcc's own, about which the checker says nothing."""
    made = ScalarNdarray(dtype, shape, needs_grad=needs_grad)
    made._memory.is_bookkeeping = True
    return made
