"""Sparse matrices. A pattern is plain integers, and arithmetic on the entries is launches that a tape can follow."""

from __future__ import annotations

import numbers
from functools import cached_property
from typing import Any

import numpy as np

from adcc.ir.types import F32, DType
from adcc.lang.container import Container, as_numpy, taped_number
from adcc.lang.dtypes import ArgumentError, BoundsError, resolve
from adcc.lang.linalg.vectors import add_products, move
from adcc.lang.ndarrays import Ndarray, ScalarNdarray, workspace
from adcc.lang.triplets import Triplets
from adcc.parse.trace import error
from adcc.parse.values import describe

_MOST_SHOWN = 10_000


def float_type(dtype: Any) -> DType:
    if not (found := resolve(dtype)).is_float or found.bits < 32:
        raise error("bad-type", f"a sparse matrix cannot hold {found}", "use `ti.f32` or `ti.f64`", ArgumentError)
    return found


def vector_of(values: Any, length: int, dtype: DType) -> Container:
    """A field or an ndarray as it is, and anything else copied to one."""
    given = values if isinstance(values, Container) else as_numpy(values)
    shape = given._whole_shape if isinstance(given, Container) else given.shape
    if shape != (length,):
        message = f"the matrix needs a vector of {length}, but this has the shape {shape}"
        raise error("shape-mismatch", message, "pass a flat array or field of that length", ArgumentError)
    vector = ScalarNdarray(dtype, length)
    move(vector, given) if isinstance(given, Container) else vector.from_numpy(given)
    return vector


def like(given: Any, result: Ndarray) -> Any:
    """As in Taichi: an ndarray for an ndarray, and otherwise a NumPy array."""
    return result if isinstance(given, Ndarray) else result.to_numpy()


def _terms(*columns: Any) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*columns), 1).astype(np.int32)


def _spread(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each position as often as its count says, and which time that is."""
    positions = np.repeat(np.arange(len(counts)), counts)
    return positions, np.arange(len(positions)) - (np.cumsum(counts) - counts)[positions]


class SparseMatrix:
    """`n` by `m`, and zero until it is built. Its entries lie by rows, and the array that holds them never changes."""

    __array_ufunc__ = None  # so that a NumPy number times a matrix comes here

    def __init__(
        self, n: int = 0, m: int | None = None, sm: Any = None, dtype: Any = F32, storage_format: str = ""
    ) -> None:
        self.n, self.m, self.dtype = int(n), int(n if m is None else m), float_type(dtype)
        self._rows = self._columns = np.zeros(0, np.int64)
        self._entries: Ndarray = workspace(self.dtype, 0)

    @property
    def shape(self) -> tuple[int, int]:
        return self.n, self.m

    def _summed(self, shape: tuple[int, int], *parts: tuple[Any, Any, Any, Any, Any, Any]) -> SparseMatrix:
        """A part's terms go to its rows and columns, and are products of two arrays' elements at these positions."""
        made = SparseMatrix(*shape, dtype=self.dtype)
        keys = [np.asarray(rows, np.int64) * made.m + columns for rows, columns, *_ in parts]
        pattern, places = np.unique(np.concatenate(keys), return_inverse=True)
        made._rows, made._columns = np.divmod(pattern, max(made.m, 1))
        made._entries = workspace(self.dtype, len(pattern))
        for (*_, left, at_left, right, at_right), at in zip(
            parts, np.split(places, np.cumsum([*map(len, keys)])), strict=False
        ):
            add_products(made._entries, left, right, _terms(at, at_left, at_right))
        return made

    def _part(self, factor: Any = 1.0, where: Any = slice(None), *, transposed: bool = False) -> Any:
        scale = workspace(self.dtype, 1)
        scale[0] = factor
        rows, columns = (self._columns, self._rows) if transposed else (self._rows, self._columns)
        return rows[where], columns[where], self._entries, np.arange(len(rows))[where], scale, 0

    def _assembled(self, rows: Any, columns: Any, values: Any, positions: Any) -> SparseMatrix:
        return self._summed(self.shape, (rows, columns, values, positions, self._part()[-2], 0))

    def _alike(self, other: Any, what: str) -> SparseMatrix:
        if not isinstance(other, SparseMatrix) or other.shape != self.shape:
            given = f"one of {other.shape}" if isinstance(other, SparseMatrix) else describe(other)
            message = f"cannot {what} a sparse matrix of {self.shape} and {given}"
            raise error("shape-mismatch", message, "use two sparse matrices of one shape", ArgumentError)
        return other

    def __add__(self, other: Any) -> SparseMatrix:
        return self._summed(self.shape, self._part(), self._alike(other, "add")._part())

    def __sub__(self, other: Any) -> SparseMatrix:
        return self._summed(self.shape, self._part(), self._alike(other, "subtract")._part(-1.0))

    def __iadd__(self, other: Any) -> SparseMatrix:
        return self._become(self + other)

    def __isub__(self, other: Any) -> SparseMatrix:
        return self._become(self - other)

    def _become(self, other: SparseMatrix) -> SparseMatrix:
        vars(self).pop("_product_terms", None)
        vars(self).update(vars(other))
        return self

    def __neg__(self) -> SparseMatrix:
        return self * -1.0

    def __mul__(self, other: Any) -> SparseMatrix:
        """By a number, or entry by entry."""
        if isinstance(other, numbers.Real) or taped_number(other) is not None:
            return self._summed(self.shape, self._part(other))
        keys = (matrix._rows * self.m + matrix._columns for matrix in (self, self._alike(other, "multiply")))
        _, here, there = np.intersect1d(*keys, return_indices=True)  # type: ignore[call-overload]
        return self._summed(
            self.shape, (self._rows[here], self._columns[here], self._entries, here, other._entries, there)
        )

    __rmul__ = __mul__

    def transpose(self) -> SparseMatrix:
        return self._summed((self.m, self.n), self._part(transposed=True))

    def _symmetric_from_below(self) -> SparseMatrix:
        below, strictly = self._rows >= self._columns, self._rows > self._columns
        return self._summed(self.shape, self._part(1.0, below), self._part(1.0, strictly, transposed=True))

    def __matmul__(self, other: Any) -> Any:
        if not isinstance(other, SparseMatrix):
            self._multiply(vector_of(other, self.m, self.dtype), product := ScalarNdarray(self.dtype, self.n))
            return like(other, product)
        if self.m != other.n:
            message = f"cannot multiply sparse matrices of {self.shape} and {other.shape}"
            raise error("shape-mismatch", message, "the first needs a column for each row of the second", ArgumentError)
        starts = np.searchsorted(other._rows, np.arange(other.n + 1))
        here, steps = _spread(np.diff(starts)[self._columns])
        there = starts[self._columns[here]] + steps
        part = self._rows[here], other._columns[there], self._entries, here, other._entries, there
        return self._summed((self.n, other.m), part)

    def _multiply(self, x: Container, product: Ndarray) -> None:
        """Adds to the product."""
        add_products(product, self._entries, x, self._product_terms)

    @cached_property
    def _product_terms(self) -> np.ndarray:
        return _terms(self._rows, np.arange(len(self._rows)), self._columns)

    def _position(self, indices: Any) -> np.ndarray:
        """Of the entry, if there is one."""
        row, column = indices
        if not (0 <= row < self.n and 0 <= column < self.m):
            message = f"the index {(row, column)} is out of bounds for a matrix of {self.shape}"
            raise error("out-of-bounds", message, "count from 0", BoundsError)
        start, stop = np.searchsorted(self._rows, [row, row + 1])
        return start + np.flatnonzero(self._columns[start:stop] == column)

    def __getitem__(self, indices: Any) -> float:
        return next((self._entries[int(position)] for position in self._position(indices)), 0.0)

    def __setitem__(self, indices: Any, value: Any) -> None:
        others = np.delete(np.arange(len(self._rows)), self._position(indices))
        entry = [indices[0]], [indices[1]], self._part(value)[-2], [0], self._part()[-2], 0
        self._become(self._summed(self.shape, self._part(1.0, others), entry))

    def build_from_ndarray(self, ndarray: Any) -> None:
        """From floats in threes: a row, a column and a value."""
        flat = np.asarray(ndarray.to_numpy()).ravel() if isinstance(ndarray, Ndarray) else None
        if flat is None or flat.size % 3:
            raise error("bad-array", "the triplets must be an ndarray of 3 numbers each", "reshape it", ArgumentError)
        rows, columns = flat[0::3].astype(np.int64), flat[1::3].astype(np.int64)
        if len(rows) and not (min(rows.min(), columns.min()) >= 0 and rows.max() < self.n and columns.max() < self.m):
            raise error(
                "out-of-bounds", f"a triplet lies outside the matrix of {self.shape}", "count from 0", BoundsError
            )
        values = vector_of(ndarray.to_numpy().reshape(-1), flat.size, self.dtype)
        self._become(self._assembled(rows, columns, values, np.arange(2, flat.size, 3)))

    def mmwrite(self, filename: str) -> None:
        """In Matrix Market's format."""
        triplets = zip(self._rows + 1, self._columns + 1, np.asarray(self._entries.to_numpy()), strict=True)
        with open(filename, "w") as file:
            print("%%MatrixMarket matrix coordinate real general", file=file)
            print(self.n, self.m, len(self._rows), file=file)
            file.writelines(f"{row} {column} {value}\n" for row, column, value in triplets)

    def __repr__(self) -> str:
        if self.n * self.m > _MOST_SHOWN:
            return f"<sparse matrix of {self.shape} with {len(self._rows):,} entries>"
        dense = np.zeros(self.shape)
        dense[self._rows, self._columns] = np.asarray(self._entries.to_numpy())
        width = max((len(f"{value:g}") for value in dense.flat), default=0)
        return "\n".join(f"[{', '.join(f'{value:{width}g}' for value in row)}]" for row in dense)


class SparseMatrixBuilder(Triplets):
    """A kernel takes it as `ti.types.sparse_matrix_builder()`, and adds to its entries with `+=` and `-=`."""

    def __init__(
        self,
        num_rows: int,
        num_cols: int | None = None,
        max_num_triplets: int = 0,
        dtype: Any = F32,
        storage_format: str = "",
    ) -> None:
        super().__init__(num_rows, num_rows if num_cols is None else num_cols, max_num_triplets, float_type(dtype))

    def _places(self) -> np.ndarray:
        return self.places.to_numpy()[: min(self.count[0], self.max_num_triplets)]

    def print_triplets(self) -> None:
        places = self._places()
        print(f"n={self.num_rows}, m={self.num_cols}, num_triplets={len(places)} (max={self.max_num_triplets})")
        for (row, column), value in zip(places, np.asarray(self.values.to_numpy()), strict=False):
            print(f"[{row}, {column}] = {value:g}")

    def build(self, dtype: Any = None, _format: str = "") -> SparseMatrix:
        """Sums the triplets, and leaves the builder empty. The matrix has the builder's type."""
        places, self.count[0] = self._places(), 0
        empty = SparseMatrix(self.num_rows, self.num_cols, dtype=self.dtype)
        return empty._assembled(places[:, 0], places[:, 1], self.values, np.arange(len(places)))
