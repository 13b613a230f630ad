"""Tests a condition on indices for all lanes at once, from the first lane and the last, without any vector."""

import functools
from functools import partial

from adcc.emit.llvm.text import Term
from adcc.emit.llvm.values import Values
from adcc.ir.nodes import Value
from adcc.ir.survey import implied, integer_comparisons
from adcc.ir.types import BOOL, I32, I64


def holds_in_all_lanes(v: Values, condition: Value) -> Term:
    """It may also be false where an index wraps between the lanes."""
    # The operands of what all lanes agree on may be in another function.
    parts = sorted(implied(condition, True, v.varies), key=lambda part: v.varies(part[0]))
    return functools.reduce(partial(v.op, "and"), (_everywhere(v, *part) for part in parts))


def _everywhere(v: Values, test: Value, holds: bool) -> Term:
    op = v.op
    if not v.varies(test):
        return v.scalar(test) if holds else op("not", v.scalar(test))
    for kind, left, right in integer_comparisons(((test, holds),)):
        if kind != "eq" and left.dtype is I32 and (at_ends := _compared_at_the_ends(v, kind, left, right)):
            return at_ends
    fails = op("not", v.vector(test)) if holds else v.vector(test)
    return op("not", Term(op.any(fails), BOOL))


def _compared_at_the_ends(v: Values, kind: str, *sides: Value) -> Term | None:
    """None unless both sides step evenly from lane to lane."""
    op, (left, right) = v.op, map(v.stride, sides)
    if left is None or right is None:
        return None
    firsts = [op.cast(v.scalar(side), I64) for side in sides]
    reaches = [step * (v.width - 1) for step in (left, right)]
    lasts = [op("add", first, reach) for first, reach in zip(firsts, reaches, strict=True)]

    def throughout(kind: str) -> Term:
        rises = (left > right) == (kind in ("gt", "ge"))
        return op(kind, *(firsts if rises else lasts))

    tests = [op("or", throughout("lt"), throughout("gt")) if kind == "ne" else throughout(kind)]
    for last, reach in zip(lasts, reaches, strict=True):
        if reach:
            tests.append(op("le", last, I32.limits[1]) if reach > 0 else op("ge", last, I32.limits[0]))
    return functools.reduce(partial(op, "and"), tests)
