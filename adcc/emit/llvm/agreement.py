"""Tests a condition on indices for all lanes at once, from the first lane and the last, without any vector."""

import functools
from functools import partial

from adcc.emit.llvm.text import Term
from adcc.emit.llvm.values import Values
from adcc.ir.nodes import Value
from adcc.ir.ops import COMPARISONS
from adcc.ir.survey import implied
from adcc.ir.types import BOOL, I32, I64

_OPPOSITE = {"lt": "ge", "ge": "lt", "gt": "le", "le": "gt", "eq": "ne", "ne": "eq"}


def holds_in_all_lanes(v: Values, condition: Value) -> Term:
    """It may also be false where an index wraps between the lanes."""
    # The operands of what all lanes agree on may be in another function.
    parts = sorted(implied(condition, True, v.varies), key=lambda part: v.varies(part[0]))
    return functools.reduce(partial(v.op, "and"), (_everywhere(v, *part) for part in parts))


def _everywhere(v: Values, test: Value, holds: bool) -> Term:
    op, stmt = v.op, test.stmt
    if not v.varies(test):
        return v.scalar(test) if holds else op("not", v.scalar(test))
    if stmt is not None and stmt.op in COMPARISONS and stmt.args[0].dtype is I32:
        kind, (left, right) = stmt.op if holds else _OPPOSITE[stmt.op], map(v.stride, stmt.args)
        if left is not None and right is not None and kind != "eq":
            firsts = [op.cast(v.scalar(arg), I64) for arg in stmt.args]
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
    fails = op("not", v.vector(test)) if holds else v.vector(test)
    return op("not", Term(op.any(fails), BOOL))
