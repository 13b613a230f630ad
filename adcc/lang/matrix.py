"""Vectors and matrices, the same in kernels and in Python."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from adcc._paths import member
from adcc.lang import elimination
from adcc.lang.container import as_numpy
from adcc.lang.dtypes import ArgumentError, BoundsError, resolve
from adcc.lang.fields import MatrixField
from adcc.lang.ndarrays import MatrixNdarray, VectorNdarray
from adcc.lang.old_spellings import old_spelling
from adcc.lang.tensors import is_tensor
from adcc.parse.cells import Cell, assign, pick, unify
from adcc.parse.trace import active, error
from adcc.parse.values import Scalar, Tensor, apply, as_tensor, convert, describe, describe_shape, flatten, leaves
from adcc.tape.taped_numbers import node_of, stacked

MAX_ENTRIES = 2**16
_LARGEST_BY_COFACTORS = 4  # rows of an inverse
_LARGEST_BY_MINORS = 8  # of a determinant; minors keep integers exact, and have a slope where the matrix is singular
_SWIZZLES = ("xyzw", "rgba", "stpq")


def make_matrix(shape: tuple[int, ...], entries: Any) -> Any:
    """A Vector or a Matrix on exactly these entries."""
    made = object.__new__(Vector if len(shape) == 1 else Matrix)
    vars(made).update(_shape=shape, _entries=entries)
    return made


def element_shape(*extents: Any) -> tuple[int, ...]:
    """Checks the sizes of a vector or a matrix. A second size of None means a vector."""
    sizes = extents[:1] if extents[-1] is None else extents
    if not all(hasattr(size, "__index__") and operator.index(size) > 0 for size in sizes):
        message = f"a vector or matrix cannot have the size {', '.join(map(repr, sizes))}"
        raise error("bad-shape", message, "sizes are positive integers; check the arguments' order", ArgumentError)
    shape = tuple(map(operator.index, sizes))
    if math.prod(shape) > MAX_ENTRIES:
        raise error("too-large", f"{describe_shape(shape)} has over {MAX_ENTRIES:,} entries", "use a field")
    return shape


def _alike(entries: list[Any]) -> list[Any]:
    if active.trace:
        return unify(entries)
    if any(isinstance(entry, float) for entry in entries):
        return [entry if isinstance(entry, float) else float(entry) for entry in entries]
    return entries


def _fold(op: str, terms: Any) -> Any:
    return functools.reduce(functools.partial(apply, op), terms)


def _dot(left: Any, right: Any) -> Any:
    return _fold("add", [apply("mul", a, b) for a, b in zip(left, right, strict=True)])


def _misfit(message: str, remedy: str = "check the shapes") -> Exception:
    return error("shape-mismatch", message, remedy, ArgumentError)


class _Window:
    """Some of another matrix's entries, so that `m[i][j] = x` changes `m`."""

    def __init__(self, entries: Any, positions: Sequence[int]) -> None:
        self._entries, self._positions = entries, positions

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, k: int) -> Any:
        return self._entries[self._positions[k]]

    def __setitem__(self, k: int, value: Any) -> None:
        self._entries[self._positions[k]] = value


class Matrix(Tensor):
    """A small matrix, from its rows. A flat list gives a vector. Operators work entry by entry; `@` multiplies."""

    _numpy_type: Any = None

    def __init__(self, arr: Any, dt: Any = None, *old: Any, **older: Any) -> None:
        if old or older or (type(arr) is int and not active.trace):
            kind = type(self).__name__
            raise old_spelling(f"ti.{kind}(n, ...)", f"ti.{kind}.field(n, ...)` for a field, or `ti.{kind}([...])")
        shape, entries = flatten(arr)
        if len(shape) not in (1, 2) or not entries:
            raise _misfit(f"cannot make a matrix of {describe(arr)}", "pass a list of numbers, or a list of rows")
        element_shape(*shape)
        if dt is None:
            entries = _alike(entries)
        else:
            dtype = resolve(dt)
            entries = [convert(entry, dtype) for entry in entries]
            vars(self)["_numpy_type"] = dtype.numpy
        vars(self).update(_shape=shape, _entries=entries)

    @classmethod
    def var(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise old_spelling(f"ti.{cls.__name__}.var", f"ti.{cls.__name__}.field")

    def _like(self, shape: tuple[int, ...], entries: list[Any]) -> Any:
        return make_matrix(shape, entries)

    @property
    def n(self) -> int:
        """The number of rows."""
        return self._shape[0]

    @property
    def m(self) -> int:
        """The number of columns, which is 1 for a vector."""
        return self._shape[1] if len(self._shape) == 2 else 1

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def entries(self) -> Any:
        return self.to_list() if active.trace else self.to_numpy()

    def get_shape(self) -> tuple[int, ...]:
        return self._shape

    def _rows(self) -> list[list[Any]]:
        entries, width = list(self._entries), self.m
        return [entries[start : start + width] for start in range(0, len(entries), width)]

    def to_list(self) -> list[Any]:
        return list(self._entries) if self.ndim == 1 else self._rows()

    def to_numpy(self) -> np.ndarray:
        return stacked(list(self._entries), np.array(self, self._numpy_type))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        numbers = [(float if e.dtype.is_float else int)(e) if isinstance(e, Scalar) else e for e in self._entries]
        return np.array(numbers, dtype).reshape(self._shape)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """As arrays, vectors from a tape keep NumPy from making a constant of them unnoticed."""
        if active.trace or not any(map(node_of, leaves(args))):
            return func._implementation(*args, **kwargs)
        return func(*_as_arrays(args), **kwargs)

    def __reduce__(self) -> Any:
        return make_matrix, (self._shape, list(self._entries))

    def __repr__(self) -> str:
        return format(self) if active.trace else str(self.to_numpy())

    def __format__(self, spec: str) -> str:
        if not spec and not active.trace:
            return repr(self)
        return "[" + ", ".join(format(part, spec) for part in self) + "]"

    def __bool__(self) -> bool:
        if active.trace and any(isinstance(entry, Scalar) for entry in self._entries):
            raise error("type-mismatch", f"a condition cannot be {describe(self)}", "use `.any()` or `.all()`")
        return True

    # Components

    def _axes(self, key: Any) -> list[Any]:
        """For each axis a position, a range of them, or a run-time index."""
        indices = list(key) if isinstance(key, (tuple, list, Tensor)) else [key]
        if self.ndim == 1 and len(indices) == 2 and type(indices[1]) is int and indices[1] == 0:
            indices.pop()
        elif self.ndim == 2 and len(indices) == 1:
            indices.append(0 if self.m == 1 else slice(None))
        if len(indices) != self.ndim:
            message = f"{describe(self)} takes {self.ndim} {'index' if self.ndim == 1 else 'indices'}"
            raise error("index-count", f"{message}, not {len(indices)}", "give one for each axis", ArgumentError)
        return [self._along(index, extent) for index, extent in zip(indices, self._shape, strict=True)]

    def _along(self, index: Any, extent: int) -> Any:
        if isinstance(index, Scalar):
            return index
        if isinstance(index, slice):
            if not range(extent)[index]:
                raise error("bad-index", f"this slice of {describe(self)} is empty", "widen it", BoundsError)
            return range(extent)[index]
        if not hasattr(index, "__index__"):
            message = f"an index must be an integer, not {describe(index)}"
            raise error("bad-index", message, "convert it with `int(...)`", ArgumentError)
        if not (0 if active.trace else -extent) <= index < extent:
            message = f"index {index} is out of bounds for {describe(self)}"
            raise error("out-of-bounds", message, f"the indices run from 0 to {extent - 1}", BoundsError)
        return operator.index(index) % extent

    def _positions(self, axes: list[Any]) -> list[int]:
        rows, columns = ([axis] if isinstance(axis, int) else axis for axis in (*axes, 0)[:2])
        return [row * self.m + column for row in rows for column in columns]

    def __getitem__(self, key: Any) -> Any:
        if type(key) is int and len(self._shape) == 1 and 0 <= key < self._shape[0]:
            return self._entries[key]
        axes = self._axes(key)
        if any(isinstance(axis, Scalar) for axis in axes):
            return _from_lists(self._take(self.to_list(), axes))
        positions, shape = self._positions(axes), tuple([len(axis) for axis in axes if isinstance(axis, range)])
        if not shape:
            return self._entries[positions[0]]
        is_row = not active.trace and self.ndim == 2 and not isinstance(key, (tuple, slice))
        return make_matrix(
            shape, _Window(self._entries, positions) if is_row else [self._entries[k] for k in positions]
        )

    def _take(self, parts: Any, axes: list[Any]) -> Any:
        if not axes:
            return parts
        index, *inner = axes
        if isinstance(index, int):
            return self._take(parts[index], inner)
        if isinstance(index, range):
            return [self._take(parts[k], inner) for k in index]
        if inner and not isinstance(inner[0], Scalar):  # narrow the rows first, to choose among fewer entries
            return pick([self._take(row, inner) for row in parts], index, describe(self))
        return self._take(pick(parts, index, describe(self)), inner)

    def __setitem__(self, key: Any, value: Any) -> None:
        axes = self._axes(key)
        if any(isinstance(axis, Scalar) for axis in axes):
            assign(self[key], value)
        else:
            self._set(self._positions(axes), value)

    def _set(self, positions: Sequence[int], value: Any) -> None:
        shape, entries = flatten(as_numpy(value) if is_tensor(value) else value)
        if shape and len(entries) != len(positions):
            raise _misfit(f"cannot assign {describe_shape(shape)} to {len(positions)} entries")
        for position, entry in zip(positions, entries if shape else entries * len(positions), strict=True):
            if active.trace and isinstance(self._entries[position], Cell):
                assign(self._entries[position], entry)
            else:
                self._entries[position] = entry

    def _swizzle(self, name: str) -> list[int] | None:
        for letters in _SWIZZLES:
            if len(name) <= 4 and set(name) <= set(letters) and self.m == 1:
                positions = [letters.index(letter) for letter in name]
                return positions if positions and max(positions) < self.n else None
        return None

    def __getattr__(self, name: str) -> Any:
        positions = self._swizzle(name)
        if positions is None:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        entries = [self._entries[position] for position in positions]
        return entries[0] if len(entries) == 1 else make_matrix((len(entries),), entries)

    def __setattr__(self, name: str, value: Any) -> None:
        positions = self._swizzle(name)
        if positions is None:
            raise AttributeError(f"{describe(self)} has no component {name!r}")
        self._set(positions, value)

    def fill(self, val: Any) -> None:
        """Sets every entry."""
        if active.trace:
            assign(self, val)
        else:
            self._set(range(len(self._entries)), val)

    # Algebra

    def cast(self, dtype: Any) -> Any:
        return convert(self, resolve(dtype))

    def __matmul__(self, other: Any) -> Any:
        other = self._other(other, "@")
        is_row = self.ndim == 1 and (other.n != 1 or other.ndim == 1)
        rows, columns = [list(self._entries)] if is_row else self._rows(), list(zip(*other._rows(), strict=True))
        if len(rows[0]) != other.n:
            raise _misfit(f"cannot multiply {describe(self)} by {describe(other)} with `@`")
        shape = (*(() if is_row else (self.n,)), *other._shape[1:])
        entries = [_dot(row, column) for row in rows for column in columns]
        return make_matrix(shape, entries) if shape else entries[0]

    def __rmatmul__(self, other: Any) -> Any:
        return self._other(other, "@") @ self

    def _other(self, other: Any, what: str) -> Any:
        other = as_tensor(other, self)
        if not isinstance(other, Matrix):
            raise _misfit(f"`{what}` needs a vector or a matrix, not {describe(other)}", "scale with `*`")
        return other

    def _vectors(self, other: Any, what: str, *, same_length: bool = True) -> tuple[list[Any], list[Any]]:
        other = self._other(other, what)
        if self.m != 1 or other.m != 1 or (same_length and self.n != other.n):
            raise _misfit(f"`{what}` cannot take {describe(self)} and {describe(other)}")
        return list(self._entries), list(other._entries)

    def dot(self, other: Any) -> Any:
        return _dot(*self._vectors(other, "dot"))

    def cross(self, other: Any) -> Any:
        """A vector in three dimensions, and a scalar in two."""
        a, b = self._vectors(other, "cross")
        if self.n not in (2, 3):
            raise _misfit(f"`cross` cannot take {describe(self)}", "use vectors of 2 or 3")
        if self.n == 2:
            return a[0] * b[1] - a[1] * b[0]
        return make_matrix((3,), [a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))])

    def outer_product(self, other: Any) -> Any:
        left, right = self._vectors(other, "outer_product", same_length=False)
        return make_matrix((len(left), len(right)), [apply("mul", a, b) for a in left for b in right])

    def transpose(self) -> Any:
        return make_matrix((self.m, self.n), [entry for column in zip(*self._rows(), strict=True) for entry in column])

    def _square(self, what: str, largest: int = MAX_ENTRIES) -> list[list[Any]]:
        if self.n != self.m:
            raise _misfit(f"`{what}` needs a square matrix, not {describe(self)}")
        if self.n > largest:
            raise _misfit(f"`{what}` takes matrices up to {largest}x{largest}, not {describe(self)}", "use a solver")
        return self._rows()

    def trace(self) -> Any:
        return _fold("add", [row[k] for k, row in enumerate(self._square("trace"))])

    def _minors(self) -> Any:
        """A function from rows and columns to the determinant of what they cut out, with shared subterms."""
        entries = self._rows()

        @functools.cache
        def minor(rows: tuple[int, ...], columns: tuple[int, ...]) -> Any:
            if len(rows) <= 1:
                return entries[rows[0]][columns[0]] if rows else 1
            total = 0
            for k, column in enumerate(columns):
                term = entries[rows[0]][column] * minor(rows[1:], columns[:k] + columns[k + 1 :])
                total = term if k == 0 else total - term if k % 2 else total + term
            return total

        return minor

    def determinant(self) -> Any:
        rows, everything = self._square("determinant", elimination.LARGEST), tuple(range(self.n))
        if self.n <= _LARGEST_BY_MINORS:
            return self._minors()(everything, everything)
        rows, sign = elimination.triangular([[1.0 * entry for entry in row] for row in rows])
        return _fold("mul", [sign, *(row[k] for k, row in enumerate(rows))])

    def inverse(self) -> Any:
        rows, every = self._square("inverse", elimination.LARGEST), tuple(range(self.n))
        if self.n > _LARGEST_BY_COFACTORS:
            beside = [[*(1.0 * entry for entry in row), *(float(i == j) for j in every)] for i, row in enumerate(rows)]
            return make_matrix(self._shape, [entry for row in elimination.solved(beside) for entry in row])
        minor = self._minors()
        scale = apply("div", 1, minor(every, every))
        without = [every[:k] + every[k + 1 :] for k in every]
        entries = [(-scale if (i + j) % 2 else scale) * minor(without[j], without[i]) for i in every for j in every]
        return make_matrix(self._shape, entries)

    def sum(self) -> Any:
        return _fold("add", self._entries)

    def max(self) -> Any:
        return _fold("max", self._entries)

    def min(self) -> Any:
        return _fold("min", self._entries)

    def any(self) -> Any:
        return _fold("logical_or", [False, *self._entries])

    def all(self) -> Any:
        return _fold("logical_and", [True, *self._entries])

    def norm_sqr(self) -> Any:
        entries = list(self._entries)
        return _dot(entries, entries)

    def norm(self, eps: Any = 0.0) -> Any:
        """`sqrt(norm_sqr() + eps)`."""
        return apply("sqrt", self.norm_sqr() + eps)

    def norm_inv(self, eps: Any = 0.0) -> Any:
        return apply("div", 1, self.norm(eps))

    def normalized(self, eps: Any = 0.0) -> Any:
        """`self / (norm() + eps)`."""
        return apply("div", 1, self.norm() + eps) * self

    # Constructors

    @staticmethod
    def _filled(dt: Any, value: int, n: int, m: int | None) -> Any:
        shape = element_shape(n, m)
        return make_matrix(shape, [convert(value, resolve(dt))] * math.prod(shape))

    @staticmethod
    def zero(dt: Any, n: int, m: int | None = None) -> Any:
        return Matrix._filled(dt, 0, n, m)

    @staticmethod
    def one(dt: Any, n: int, m: int | None = None) -> Any:
        return Matrix._filled(dt, 1, n, m)

    @staticmethod
    def unit(n: int, i: Any, dt: Any = None) -> Any:
        """The vector of `n` that is 1 at `i` and 0 elsewhere."""
        Matrix.zero(int, n)._axes(i)
        return Vector([k == i for k in range(n)], int if dt is None else dt)

    @staticmethod
    def identity(dt: Any, n: int) -> Any:
        return Matrix.diag(n, convert(1, resolve(dt)))

    @staticmethod
    def diag(dim: int, val: Any) -> Any:
        size = element_shape(dim, dim)[0]
        zero = convert(0, val.dtype) if isinstance(val, Scalar) else 0
        return Matrix([[val if i == j else zero for j in range(size)] for i in range(size)])

    @staticmethod
    def rotation2d(alpha: Any) -> Any:
        cosine, sine = apply("cos", alpha), apply("sin", alpha)
        return Matrix([[cosine, -sine], [sine, cosine]])

    @staticmethod
    def rows(rows: Any) -> Any:
        return Matrix(rows)

    @staticmethod
    def cols(cols: Any) -> Any:
        return Matrix(cols).transpose()

    @classmethod
    def field(
        cls,
        n: int,
        m: int | None,
        dtype: Any,
        shape: Any = None,
        order: str | None = None,
        name: str = "",
        offset: Any = None,
        needs_grad: bool | None = None,
        needs_dual: bool = False,
        layout: Any = None,
    ) -> Any:
        """A field of `n` by `m` matrices; see `ti.field`."""
        made = MatrixField(resolve(dtype), element_shape(n, m), make_matrix, name)
        return made._declare(shape, offset, needs_grad, needs_dual)

    @classmethod
    def ndarray(cls, n: int, m: int | None, dtype: Any, shape: Any, needs_grad: bool | None = None) -> Any:
        kind = VectorNdarray if m is None else MatrixNdarray
        return kind(resolve(dtype), shape, element_shape(n, m), make_matrix, needs_grad)


class Vector(Matrix):
    """A small vector, from a list of numbers."""

    @classmethod
    def field(cls, n: int, dtype: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """A field of vectors of `n`; see `ti.field`."""
        return Matrix.field(n, None, dtype, *args, **kwargs)

    @classmethod
    def ndarray(cls, n: int, dtype: Any, shape: Any, needs_grad: bool | None = None) -> Any:  # type: ignore[override]
        return Matrix.ndarray(n, None, dtype, shape, needs_grad)


def _as_arrays(tree: Any) -> Any:
    if type(tree) in (list, tuple):
        return type(tree)(map(_as_arrays, tree))
    return tree.to_numpy() if isinstance(tree, Matrix) else tree


def _from_lists(parts: Any) -> Any:
    """Nested lists as a vector or matrix of the very same entries."""
    shape, entries = flatten(parts)
    return make_matrix(shape, entries) if shape else entries[0]


if not TYPE_CHECKING:
    __getattr__ = functools.partial(member, __name__)
