"""Recognises indices that are the digits of one number, such as `k // n` and `k % n`."""

import math
from collections.abc import Callable, Iterable, Iterator

from adcc.ir.nodes import Const, Value


def residue(value: Value) -> tuple[Value, int] | None:
    """(x, m) if the value is `x % m` for a constant m."""
    stmt = value.stmt
    if stmt is None or stmt.op not in ("mod", "and") or not isinstance(stmt.args[1], Const):
        return None
    modulus = stmt.args[1].value + (stmt.op == "and")
    return (stmt.args[0], modulus) if modulus > 0 and (stmt.op == "mod" or modulus.bit_count() == 1) else None


def congruences(digits: Iterable[Value], is_invariant: Callable[[Value], bool]) -> Iterator[tuple[Value, float]]:
    """(x, m) for each x that these values determine modulo m, which may be infinite."""
    places: dict[Value, list[tuple[float, float]]] = {}
    divisions = set()
    for digit in digits:
        number, low, high = _place(digit)
        if number is not digit:
            places.setdefault(number, []).append((low, high))
        elif digit.stmt is not None and digit.stmt.op in ("floordiv", "mod") and is_invariant(digit.stmt.args[1]):
            divisions.add((digit.stmt.op, *digit.stmt.args))
            if {("floordiv", *digit.stmt.args), ("mod", *digit.stmt.args)} <= divisions:
                yield digit.stmt.args[0], math.inf
    for number, spans in places.items():
        known = 1.0
        for low, high in sorted(spans):
            if low == known:
                known = high
        yield number, known


def _place(value: Value) -> tuple[Value, float, float]:
    """(x, low, high) such that the value is `x % high // low`."""
    stmt = value.stmt
    if found := residue(value):
        number, low, high = _place(found[0])
        if high % (low * found[1]) == 0 or high == math.inf:
            return number, low, low * found[1]
        return found[0], 1, found[1]
    if stmt is not None and stmt.op == "floordiv" and isinstance(stmt.args[1], Const) and stmt.args[1].value > 0:
        number, low, high = _place(stmt.args[0])
        if high % (low * stmt.args[1].value) == 0 or high == math.inf:
            return number, low * stmt.args[1].value, high
        return stmt.args[0], stmt.args[1].value, math.inf
    return value, 1, math.inf
