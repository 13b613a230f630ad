"""Constants and pure operations as C++ expressions."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from adcc.emit.cuda.names import MATHS
from adcc.ir.ops import COMPARISONS
from adcc.ir.types import BOOL, F16, F32, F64, I32, I64, U32, U64, DType

# How tightly an expression binds. Operators that readers confuse share a level, and so get brackets.
LOOSE, COMPARISON, SUM, PRODUCT, UNARY, ATOM = range(6)

_INFIX = {
    "add": ("+", SUM), "sub": ("-", SUM), "mul": ("*", PRODUCT), "div": ("/", PRODUCT),
    "lt": ("<", COMPARISON), "le": ("<=", COMPARISON), "gt": (">", COMPARISON), "ge": (">=", COMPARISON),
    "eq": ("==", COMPARISON), "ne": ("!=", COMPARISON),
}  # fmt: skip
_BITWISE = {"and": "&", "or": "|", "xor": "^"}
_LOGICAL = {"and": "&&", "or": "||", "xor": "!="}
_FUNCTIONS = {"min": "minimum", "max": "maximum", "abs": "magnitude"}
_SUFFIXES = {I32: "", I64: "ll", U32: "u", U64: "ull"}


class Expression(NamedTuple):
    """`span` holds the least and greatest values of an integer, where they are known."""

    text: str
    strength: int = ATOM
    span: tuple[int, int] | None = None

    def __str__(self) -> str:
        return self.text

    def within(self, strength: int) -> str:
        return self.text if self.strength >= strength else f"({self.text})"


def type_name(dtype: DType) -> str:
    return "bool" if dtype is BOOL else dtype.name


def call(function: str, *args: object) -> Expression:
    return Expression(f"{function}({', '.join(map(str, args))})")


def infix(op: str, a: Expression, b: Expression) -> Expression:
    symbol, strength = _INFIX[op]
    return Expression(f"{a.within(max(strength, SUM))} {symbol} {b.within(strength + 1)}", strength)


def literal(number: float, dtype: DType) -> Expression:
    if dtype is BOOL:
        return Expression("true" if number else "false")
    if dtype.is_float:
        return _float_literal(number, dtype)
    span = (int(number), int(number))
    if dtype not in _SUFFIXES:
        return call(dtype.name, number)._replace(span=span)
    if dtype.is_signed and number == dtype.limits[0]:
        return Expression(f"{number + 1}{_SUFFIXES[dtype]} - 1", SUM, span)
    return Expression(f"{number}{_SUFFIXES[dtype]}", UNARY if number < 0 else ATOM, span)


def _float_literal(number: float, dtype: DType) -> Expression:
    if not math.isfinite(number):
        return call(dtype.name, "not_a_number()" if math.isnan(number) else "-" * (number < 0) + "infinity()")
    if dtype is F16:
        return call("f16", _float_literal(number, F32))
    text = repr(number) if dtype is F64 else f"{F32.numpy.type(number)!s}f"
    return Expression(text, UNARY if text.startswith("-") else ATOM)


def operation(op: str, args: Sequence[Expression], source: DType, result: DType) -> Expression:
    """`source` is the type of the last operand."""
    if op == "select":
        return Expression("{} ? {} : {}".format(*(arg.within(COMPARISON) for arg in args)), LOOSE)
    if op == "exceeds":
        return infix("gt", _float_operation("abs", args[:1], source), args[1])
    if op in COMPARISONS:
        return infix(op, *args)
    if op in ("wrapped", "threads"):
        return args[0]
    if op == "cast":
        return _cast(args[0], source, result)
    if op == "bitcast":
        return call(f"bit_cast<{type_name(result)}>" if source.is_float or result.is_float else result.name, *args)
    if result is BOOL:
        return _prefix("!", args[0]) if op == "not" else _joined(_LOGICAL[op], *args)
    return _float_operation(op, args, result) if result.is_float else _integer_operation(op, args, result)


def _prefix(symbol: str, operand: Expression) -> Expression:
    return Expression(symbol + operand.within(ATOM), UNARY)


def _joined(symbol: str, a: Expression, b: Expression) -> Expression:
    strength = COMPARISON if symbol in ("&&", "||") else UNARY
    return Expression(f"{a.within(strength)} {symbol} {b.within(strength)}", LOOSE)


def _cast(operand: Expression, source: DType, result: DType) -> Expression:
    if source is F16:
        operand, source = call("f32", operand), F32
    if result is BOOL:
        return infix("ne", operand, literal(0, source))
    if source.is_float and not result.is_float:
        return call(f"to_integer<{result}>", operand)
    if result is F16:
        return call("f16", operand if source is F32 else call("f32", operand))
    return call(result.name, operand)._replace(span=None if result.is_float else _if_fits(operand.span, result))


def _float_operation(op: str, args: Sequence[Expression], dtype: DType) -> Expression:
    if op in MATHS:
        exact = call(MATHS[op] + "f" * (dtype is not F64), *args)
    elif op in _INFIX:
        exact = infix(op, *args)
    elif op == "neg":
        exact = _prefix("-", args[0])
    else:
        return call(_FUNCTIONS.get(op, op), *args)
    return call("f16", exact) if dtype is F16 else exact


def _integer_operation(op: str, args: Sequence[Expression], dtype: DType) -> Expression:
    if op in _BITWISE or op == "not":
        exact = _prefix("~", args[0]) if op == "not" else _joined(_BITWISE[op], *args)
        return exact if dtype in _SUFFIXES else call(dtype.name, exact)
    if op in _INFIX and dtype in _SUFFIXES:
        span = _if_fits(_span(op, *args), dtype)
        if span or not dtype.is_signed:  # the plain operator is right if it cannot overflow
            return infix(op, *args)._replace(span=span)
    return call(_FUNCTIONS.get(op, op), *args)


def _span(op: str, a: Expression, b: Expression) -> tuple[int, int] | None:
    if a.span is None or b.span is None:
        return None
    ends = [x + y if op == "add" else x - y if op == "sub" else x * y for x in a.span for y in b.span]
    return min(ends), max(ends)


def _if_fits(span: tuple[int, int] | None, dtype: DType) -> tuple[int, int] | None:
    return span if span and dtype.limits[0] <= span[0] and span[1] <= dtype.limits[1] else None
