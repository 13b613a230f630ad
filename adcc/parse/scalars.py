"""The language's arithmetic on single numbers: promotion, and lowering to the IR's operations."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from adcc.ir.builder import Builder
from adcc.ir.nodes import Const, Message, Value, const
from adcc.ir.ops import evaluate
from adcc.ir.types import BOOL, DTYPES, F64, I32, I64, U64, DType
from adcc.parse.trace import Trace, error

NUMBERS = (int, float, np.integer, np.floating, np.bool_)
_REAL = frozenset({"sqrt", "exp", "log", "sin", "cos", "tan", "tanh", "asin", "acos"})
_ROUNDING = frozenset({"floor", "ceil", "round"})
_BITWISE = {
    "and": "&", "or": "|", "xor": "^", "not": "~", "shl": "<<", "shr": ">>",
    "bit_shr": "bit_shr", "popcount": "popcnt", "clz": "clz",
}  # fmt: skip
_NEGATIVE_POWER = Message(
    "error", "negative-power", "an integer is raised to the negative power {}", "cast the base to a float"
)


def promote(a: DType, b: DType) -> DType:
    if a.is_float != b.is_float:
        return a if a.is_float else b
    if a.bits != b.bits:
        return a if a.bits > b.bits else b
    return b if a.is_signed else a


def literal(trace: Trace, number: Any) -> Const:
    """A Python number in the default type of its kind, or a wider one if an integer does not fit."""
    if isinstance(number, (float, np.floating)):
        return const(float(number), trace.dialect.default_fp)
    if isinstance(number, (bool, np.bool_)):
        return const(int(number), BOOL)
    for dtype in (trace.dialect.default_ip, I64, U64):
        least, most = dtype.limits
        if least <= int(number) <= most:
            if dtype is not trace.dialect.default_ip:
                trace.note("wide-literal")
            return const(int(number), dtype)
    raise error("bad-constant", "this integer does not fit in 64 bits", "write it as a float")


def lower(trace: Trace, op: str, values: list[Value]) -> Value:
    trace.spend()
    builder = trace.builder
    if op in _BITWISE and any(value.dtype.is_float for value in values):
        raise error("bad-operand", f"`{_BITWISE[op]}` needs integers, not floats", "convert with `int(...)`")
    if op.startswith("logical_"):
        return builder.op(op.removeprefix("logical_"), *[builder.cast(value, BOOL) for value in values])
    if op == "select":
        dtype = promote(values[1].dtype, values[2].dtype)
        return builder.op(op, *map(builder.cast, values, (BOOL, dtype, dtype)))
    return _unary(trace, op, values[0]) if len(values) == 1 else _binary(trace, op, *values)


def _unary(trace: Trace, op: str, value: Value) -> Value:
    builder = trace.builder
    if not value.dtype.is_float:
        if op in _ROUNDING or op == "detach":
            return value
        if op in _REAL:
            value = builder.cast(value, trace.dialect.default_fp)
        elif value.dtype is BOOL and op != "not":
            value = builder.cast(value, I32)
    return builder.op(op, value)


def _binary(trace: Trace, op: str, a: Value, b: Value) -> Value:
    builder = trace.builder
    if op == "div" or (op == "atan2" and not (a.dtype.is_float or b.dtype.is_float)):
        dtype = promote(*[v.dtype if v.dtype.is_float else trace.dialect.default_fp for v in (a, b)])
    else:
        dtype = a.dtype if op in ("shl", "shr", "bit_shr") else promote(a.dtype, b.dtype)
    if dtype is BOOL and op not in ("and", "or", "xor", "eq", "ne"):
        dtype = I32
        if op in ("add", "sub"):
            trace.note("boolean-sum")
    a, b = builder.cast(a, dtype), builder.cast(b, dtype)
    if dtype.is_float:
        if op in ("floordiv", "mod"):
            quotient = builder.op("floor", builder.op("div", a, b))
            return quotient if op == "floordiv" else builder.op("sub", a, builder.op("mul", b, quotient))
        return builder.op("div" if op == "truncdiv" else op, a, b)
    if op == "pow":
        return _integer_power(builder, a, b)
    if op == "bit_shr":
        unsigned = DTYPES[f"u{dtype.bits}"]
        return builder.cast(builder.op("shr", builder.cast(a, unsigned), builder.cast(b, unsigned)), dtype)
    return builder.op(op, a, b)


def _integer_power(builder: Builder, base: Value, exponent: Value) -> Value:
    """By repeated squaring, unrolled when the exponent is known."""
    builder.check(builder.op("ge", exponent, 0), _NEGATIVE_POWER, [exponent])
    power, square, rest = (builder.variable(value) for value in (const(1, base.dtype), base, exponent))

    def step(_: object = None) -> Value:
        odd = builder.op("ne", builder.op("and", builder.read(rest), 1), 0)
        builder.write(power, builder.op("mul", builder.read(power), builder.op("select", odd, builder.read(square), 1)))
        builder.write(rest, builder.op("shr", builder.read(rest), 1))
        more = builder.op("gt", builder.read(rest), 0)
        if not isinstance(more, Const) or more.value:
            builder.write(square, builder.op("mul", builder.read(square), builder.read(square)))
        return more

    if isinstance(exponent, Const):
        for _ in range(exponent.value.bit_length()):
            step()
    else:
        builder.repeat(builder.op("gt", exponent, 0), step)
    return builder.read(power)


_PYTHON: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "neg", "xor")},
    "abs": abs,
    "and": operator.and_,
    "or": operator.or_,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "not": lambda a: not a if isinstance(a, bool) else ~a,
    "logical_and": lambda a, b: bool(a and b),
    "logical_or": lambda a, b: bool(a or b),
    "logical_not": operator.not_,
    "select": lambda condition, a, b: a if condition else b,
    "min": lambda a, b: a if a < b or b != b else b,
    "max": lambda a, b: a if a > b or b != b else b,
    "detach": lambda a: a,
    "bit_shr": lambda a, b: (a % 2**32 if a < 0 else a) >> b,
}


def compute(op: str, numbers: list[Any]) -> Any:
    """The operation on Python numbers, in double precision. Like a kernel, it gives NaN or infinity, not errors."""
    if op in _PYTHON:
        return _PYTHON[op](*numbers)
    if op == "div" and numbers[1] != 0:
        return numbers[0] / numbers[1]
    if all(isinstance(number, (int, np.integer)) for number in numbers):
        if op in _ROUNDING:
            return numbers[0]
        if op == "pow" and numbers[1] >= 0:
            return numbers[0] ** numbers[1]
        if op in ("truncdiv", "rem", "popcount", "clz"):
            dtype = I32 if op == "clz" or (op == "popcount" and numbers[0] < 0) else I64
            return evaluate(op, [int(number) for number in numbers], dtype, dtype)
    return evaluate("div" if op == "truncdiv" else op, numbers, F64, F64)
