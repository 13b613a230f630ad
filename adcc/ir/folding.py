"""Algebraic identities that the builder applies as statements are made. The sign of a zero is not preserved."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from adcc.ir.nodes import FALSE, TRUE, Const, Value, const
from adcc.ir.ops import INTEGER_DIVISIONS, evaluate
from adcc.ir.types import BOOL, I32, I64, DType

if TYPE_CHECKING:
    from typing import Protocol

    class Make(Protocol):
        def __call__(self, op: str, *args: Value | float) -> Value: ...


def fold(make: Make, op: str, args: tuple[Value, ...], dtype: DType) -> Value | None:
    """A simpler value equal to the operation, or None. `make` builds any new operation that it needs."""
    if type(args[0]) is Const and all(type(arg) is Const for arg in args):
        numbers = [arg.value for arg in args]  # type: ignore[attr-defined]
        if op in INTEGER_DIVISIONS and not dtype.is_float and numbers[1] == 0:
            return None
        return const(evaluate(op, numbers, args[-1].dtype, dtype), dtype)
    if op == "cast":
        return _undo_widening(args[0], dtype)
    rule = _RULES.get(op)
    return rule(make, *args) if rule else None


def _equals(value: Value, number: float) -> bool:
    return type(value) is Const and value.value == number


def _operand_of(value: Value, op: str) -> Value | None:
    return value.stmt.args[0] if value.stmt is not None and value.stmt.op == op else None


def _add(make: Make, a: Value, b: Value) -> Value | None:
    if _equals(a, 0):
        return b
    if _equals(b, 0):
        return a
    if negated := _operand_of(b, "neg"):
        return make("sub", a, negated)
    if negated := _operand_of(a, "neg"):
        return make("sub", b, negated)
    return _merge_offsets(make, a, b.value) if type(b) is Const else None


def _sub(make: Make, a: Value, b: Value) -> Value | None:
    if _equals(b, 0):
        return a
    if _equals(a, 0):
        return make("neg", b)
    if negated := _operand_of(b, "neg"):
        return make("add", a, negated)
    if a is b and not a.dtype.is_float:
        return const(0, a.dtype)
    if a.stmt is not None and a.stmt.op == "add" and a.stmt.args[1] is b and not a.dtype.is_float:
        return a.stmt.args[0]
    return _merge_offsets(make, a, -b.value) if type(b) is Const else None


def _merge_offsets(make: Make, a: Value, offset: int) -> Value | None:
    inner = a.stmt
    if a.dtype.is_float or inner is None or inner.op not in ("add", "sub") or type(inner.args[1]) is not Const:
        return None
    total = offset + (inner.args[1].value if inner.op == "add" else -inner.args[1].value)
    return make("add" if total >= 0 else "sub", inner.args[0], abs(total))


def _mul(make: Make, a: Value, b: Value) -> Value | None:
    for factor, other in ((a, b), (b, a)):
        if _equals(factor, 1):
            return other
        if _equals(factor, -1):
            return make("neg", other)
        if _equals(factor, 0) and not a.dtype.is_float:
            return factor
    return None


def _scale(make: Make, a: Value, b: Value) -> Value | None:
    if _equals(a, 0):
        return a
    if type(a) is Const or (type(b) is Const and math.isfinite(b.value)):
        return b if _equals(b, 0) else make("mul", a, b)
    return None


def _div(make: Make, a: Value, b: Value) -> Value | None:
    if type(b) is Const and abs(math.frexp(b.value)[0]) == 0.5 and 2.0**-14 <= abs(b.value) <= 2.0**14:
        return make("mul", a, 1 / b.value)  # exact for a power of two
    return None


def _pow(make: Make, base: Value, exponent: Value) -> Value | None:
    if type(exponent) is not Const:
        return None
    power = exponent.value
    if power in (0, 1):
        return base if power else const(1, base.dtype)
    if power in (-1, 2):  # `powers.py` has the other whole ones
        return make("mul", base, base) if power == 2 else make("div", 1, base)
    return make("sqrt", base) if power == 0.5 else None


def _select(make: Make, condition: Value, a: Value, b: Value) -> Value | None:
    if type(condition) is Const:
        return a if condition.value else b
    if a is b:
        return a
    if a.dtype is BOOL:
        if b is FALSE or a is TRUE:
            return make("and", condition, a) if b is FALSE else make("or", condition, b)
        if a is FALSE:
            return make("and", make("not", condition), b)
    negated = _operand_of(condition, "not")
    return make("select", negated, b, a) if negated else None


def _logical(absorbing: Const) -> Callable[[Make, Value, Value], Value | None]:
    def rule(make: Make, a: Value, b: Value) -> Value | None:
        if a is b:
            return a
        if a.dtype is BOOL:
            for known, other in ((a, b), (b, a)):
                if type(known) is Const:
                    return known if known is absorbing else other
        return None

    return rule


def _not_equal(make: Make, a: Value, b: Value) -> Value | None:
    widened = _operand_of(a, "cast")
    return widened if widened is not None and widened.dtype is BOOL and _equals(b, 0) else None


def _undo_widening(value: Value, dtype: DType) -> Value | None:
    narrow = _operand_of(value, "cast")
    return narrow if narrow is not None and narrow.dtype is dtype is I32 and value.dtype is I64 else None


_RULES: dict[str, Callable[..., Value | None]] = {
    "add": _add,
    "sub": _sub,
    "mul": _mul,
    "scale": _scale,
    "div": _div,
    "unscale": lambda make, a, b: a if _equals(a, 0) else None,
    "ratio": lambda make, a, b, c: a if _equals(a, 0) else None,
    "pow": _pow,
    "select": _select,
    "and": _logical(FALSE),
    "or": _logical(TRUE),
    "ne": _not_equal,
    "neg": lambda make, a: _operand_of(a, "neg"),
    "not": lambda make, a: _operand_of(a, "not"),
    "min": lambda make, a, b: a if a is b else None,
    "max": lambda make, a, b: a if a is b else None,
    "floordiv": lambda make, a, b: a if _equals(b, 1) else None,
    "mod": lambda make, a, b: const(0, a.dtype) if _equals(b, 1) else None,
}
