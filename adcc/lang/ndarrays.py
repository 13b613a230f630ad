"""`ti.ndarray`: memory that kernels take as an argument, so that one compilation serves every shape."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

from adcc.ir.nodes import GRAD, Buffer, Value
from adcc.ir.types import FROM_NUMPY, DType
from adcc.lang.container import Container, MakeMatrix, allocate, integers
from adcc.lang.dtypes import ArgumentError, resolve
from adcc.parse.annotations import CompoundType
from adcc.parse.trace import Trace, caller_span, error
from adcc.runtime.storage import Storage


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

    def __deepcopy__(self, memo: Any) -> Ndarray:
        needs_grad = False if self._memory.stops_gradient else self.grad is not None or None
        twin = type(self)(self.dtype, self.shape, self.element_shape, self._matrix, needs_grad)
        twin.from_numpy(self.to_numpy())
        return twin

    def _bounds(self) -> Sequence[tuple[int, int]]:
        return self._ends

    def _buffers(self, trace: Trace) -> Sequence[Buffer]:
        message = f"{self._label(trace)} is an ndarray, which a kernel can reach only as an array argument"
        raise error("captured-array", message, "pass it to a parameter annotated `ti.types.ndarray()`, or use a field")

    def _element(self, trace: Trace, indices: Sequence[Value]) -> Any:
        return self._buffers(trace)


class ScalarNdarray(Ndarray):
    pass


class VectorNdarray(Ndarray):
    pass


class MatrixNdarray(Ndarray):
    pass


def ndarray(dtype: Any, shape: Any, needs_grad: bool | None = None) -> Any:
    """An array of zeros, of a scalar, vector or matrix type."""
    if not isinstance(dtype, CompoundType):
        return ScalarNdarray(resolve(dtype), shape, needs_grad=needs_grad)
    if not hasattr(type(dtype), "ndarray"):
        raise error("unsupported", "an ndarray cannot hold structs", "use a struct field, or one array per member")
    return dtype.ndarray(shape, needs_grad)  # type: ignore[attr-defined]


def ndarray_over(storage: Storage) -> Ndarray:
    """Unlike a NumPy array it cannot change behind a tape's back, so the tape does not copy it."""
    array = Ndarray(FROM_NUMPY[storage.values.dtype], ())
    array._memory = storage
    return array
