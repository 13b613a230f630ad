"""Helpers for maths that must stay in one float type, whatever the default is."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from adcc.ir.nodes import Message, Value, const
from adcc.ir.spectrum import Mark
from adcc.ir.types import F32, I32, I64, DType
from adcc.lang import ops
from adcc.lang.dtypes import ArgumentError, resolve
from adcc.lang.matrix import Matrix, make_matrix
from adcc.parse.scalars import promote
from adcc.parse.trace import current, error
from adcc.parse.values import Scalar, apply, as_tensor, convert, describe, to_value


def like(model: Scalar, number: float) -> Any:
    return Scalar(const(number, model.dtype))


def epsilon(model: Scalar) -> float:
    return float(np.finfo(model.dtype.numpy).eps)


def square_matrix(name: str, matrix: Any, dt: Any, sizes: Sequence[int]) -> tuple[Any, DType]:
    """The argument in the type to work in, and the type of the results."""
    trace, matrix = current(f"`ti.{name}`"), as_tensor(matrix)
    if not isinstance(matrix, Matrix) or matrix._shape not in [(size, size) for size in sizes]:
        listed = " or ".join(f"{size}x{size}" for size in sizes)
        remedy = f"pass a {listed} matrix" if len(sizes) < 3 else f"pass a square matrix of up to {sizes[-1]} rows"
        raise error("shape-mismatch", f"`ti.{name}` cannot take {describe(matrix)}", remedy, ArgumentError)
    types = [to_value(entry).dtype for entry in matrix._entries]
    dtype = functools.reduce(promote, types, trace.dialect.default_fp) if dt is None else resolve(dt)
    if not dtype.is_float:
        raise error("bad-type", f"`ti.{name}` cannot work in {dtype}", "pass `ti.f32` or `ti.f64`", ArgumentError)
    return convert(matrix, promote(dtype, F32)), dtype


def from_rows(rows: Sequence[Sequence[Any]]) -> Any:
    return make_matrix((len(rows), len(rows[0])), [entry for row in rows for entry in row])


def from_columns(columns: Sequence[Sequence[Any]]) -> Any:
    return from_rows(columns).transpose()


def vector(*entries: Any) -> Any:
    return make_matrix((len(entries),), list(entries))


def unit_scale(matrix: Any) -> tuple[Any, Scalar]:
    """The matrix over a power of two that brings it near 1, so that squares stay in range; and that power."""
    largest = apply("detach", abs(matrix).max())
    limits, integer = np.finfo(largest.dtype.numpy), I32 if largest.dtype is F32 else I64
    largest = ops.min(ops.max(largest, like(largest, limits.tiny)), like(largest, 1 / limits.tiny))
    power = ops.bit_cast(ops.bit_cast(largest, integer) >> limits.nmant << limits.nmant, largest.dtype)
    return matrix * (like(power, 1) / power), power


def direction(x: Any, y: Any) -> tuple[Any, Any, Any]:
    """The unit vector along (x, y), or (1, 0) if that is too short to square; and whether it was."""
    square = x * x + y * y
    is_zero = square < like(x, np.finfo(x.dtype.numpy).tiny / epsilon(x))
    length = ops.sqrt(ops.select(is_zero, 1, square))
    return ops.select(is_zero, 1, x / length), ops.select(is_zero, 0, y / length), is_zero


def iterate(trips: int, state: Sequence[Any], step: Callable[..., Sequence[Any]]) -> list[Any]:
    """Applies `step` to a list of vectors or matrices, in a run-time loop."""
    builder = current().builder
    variables = [[builder.variable(entry.value) for entry in part._entries] for part in state]

    def read() -> list[Any]:
        entries = [[Scalar(builder.read(variable)) for variable in group] for group in variables]
        return [make_matrix(part._shape, group) for part, group in zip(state, entries, strict=True)]

    def trip(_: Value) -> None:
        for group, part in zip(variables, step(*read()), strict=True):
            for variable, entry in zip(group, part._entries, strict=True):
                builder.write(variable, entry.value)

    builder.loop(const(0), const(trips), trip, "sweep")
    return read()


def with_rule(
    values: Sequence[Scalar], matrix: Any, rule: Callable[[list[Any], Any], Sequence[Scalar]], mark: Mark | None = None
) -> list[Scalar]:
    """`values`, whose tangents are `rule(values, the matrix's tangent)`."""

    def on_values(results: Sequence[Value], dots: Sequence[Value]) -> list[Value]:
        tangent = make_matrix(matrix._shape, list(map(Scalar, dots)))
        return [dot.value for dot in rule(list(map(Scalar, results)), tangent)]

    inputs = [entry.value for entry in matrix._entries]
    return list(map(Scalar, current().builder.custom([value.value for value in values], inputs, on_values, mark)))


def refuse_derivative(result: Any, cause: Any, is_singular: Scalar, message: Message) -> Any:
    """The same `result`. Where `is_singular` holds, an adjoint of it or a tangent of its `cause` is an error."""
    count = len(result._entries)

    def rule(_: Any, tangent: Any) -> Sequence[Scalar]:
        moves = functools.reduce(operator.or_, [abs(dot) > 0 for dot in tangent._entries])
        current().builder.check((~(is_singular & moves)).value, message)
        return tangent._entries[:count]

    return make_matrix(result._shape, with_rule(result._entries, vector(*result._entries, *cause._entries), rule))
