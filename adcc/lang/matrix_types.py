"""Vector and matrix types: annotations, constructors, and element types of fields."""

import math
from typing import Any

from adcc.ir.types import DType
from adcc.lang.dtypes import ArgumentError, resolve
from adcc.lang.matrix import Matrix, element_shape, make_matrix
from adcc.parse.annotations import CompoundType
from adcc.parse.trace import error
from adcc.parse.values import convert, describe_shape, flatten


class MatrixType(CompoundType):
    """`float` and `int` follow `ti.init`, even if it comes later. Sizes left as None suit array annotations only."""

    def __init__(self, sizes: tuple[int | None, ...], dtype: Any) -> None:
        self.n, self.m = (*sizes, 1)[:2]
        self.ndim = len(sizes)
        self._sizes = sizes if None in sizes else element_shape(*sizes)
        self._dtype = dtype
        if dtype is not None:
            resolve(dtype)

    @property
    def dtype(self) -> DType:
        return resolve(float if self._dtype is None else self._dtype)

    def get_shape(self) -> tuple[int, ...]:
        if None in self._sizes:
            raise error("bad-type", f"{self} has no size", "give the size, as in `ti.types.vector(3, float)`")
        return self._sizes  # type: ignore[return-value]

    def __repr__(self) -> str:
        return f"{'vector' if self.ndim == 1 else 'matrix'}({', '.join(map(str, self._sizes))}, {self.dtype})"

    def __call__(self, *args: Any) -> Any:
        """From one number for all entries, or from numbers, lists and vectors that together give each entry."""
        shape, parts = self.get_shape(), [flatten(arg) for arg in args or (0,)]
        entries = [entry for _, part in parts for entry in part]
        if len(parts) == 1 and not parts[0][0]:
            entries *= math.prod(shape)
        if len(entries) != math.prod(shape):
            message = f"{describe_shape(shape)} cannot be made from {len(entries)} numbers"
            raise error("shape-mismatch", message, f"give 1 or {math.prod(shape)}", ArgumentError)
        dtype = self.dtype
        made = make_matrix(shape, [convert(entry, dtype) for entry in entries])
        vars(made)["_numpy_type"] = dtype.numpy
        return made

    def _check(self, value: Any) -> Any:
        wanted, (shape, entries) = self.get_shape(), flatten(value)
        if not shape:
            return self(value)
        if [n for n in shape if n != 1] != [n for n in wanted if n != 1]:
            message = f"expected {describe_shape(wanted)}, but this is {describe_shape(shape)}"
            raise error("shape-mismatch", message, "make the value and the annotation agree", ArgumentError)
        return make_matrix(wanted, entries)

    def _convert(self, value: Any) -> Any:
        return convert(self._check(value), self.dtype)

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, Matrix) and value._shape == self._sizes

    def field(self, shape: Any = None, **options: Any) -> Any:
        n, m = (*self.get_shape(), None)[:2]
        return Matrix.field(n, m, self.dtype, shape, **options)  # type: ignore[arg-type]

    def ndarray(self, shape: Any, needs_grad: bool | None = None) -> Any:
        n, m = (*self.get_shape(), None)[:2]
        return Matrix.ndarray(n, m, self.dtype, shape, needs_grad)  # type: ignore[arg-type]


class VectorType(MatrixType):
    pass


def vector(n: int | None = None, dtype: Any = None) -> MatrixType:
    return VectorType((n,), dtype)


def matrix(n: int | None = None, m: int | None = None, dtype: Any = None) -> MatrixType:
    return MatrixType((n, m), dtype)
