"""Runs the checks of a hand-written rule in reverse mode.

A check may test the rule's tangents, so that a zero derivative raises nothing. Going backward, the adjoints of the
results stand in for the tangents, in order, and again from the first if there are more inputs than results.
"""

from collections.abc import Sequence
from itertools import cycle

from adcc.ir.nodes import Stmt, Value, const
from adcc.ir.rewrite import Rewriter
from adcc.ir.spectrum import Turned


def checked(
    sweep: Rewriter, stmt: Stmt, bars: Sequence[Value | None], amounts: Sequence[Value | None]
) -> Sequence[Value | None]:
    """Checks the results' adjoints, and returns the inputs' `amounts`, whose derivatives will check theirs."""
    b, rule = sweep.b, stmt.body
    if not any(part.op == "check" for part in rule.stmts):
        return amounts
    adjoints = [bar or const(0, result.dtype) for bar, result in zip(bars, stmt.results, strict=True)]
    passed = [amount for amount in amounts if amount is not None]

    def check(derivatives: Sequence[Value]) -> None:
        dots = [b.cast(value, dot.dtype) for dot, value in zip(rule.params[len(bars) :], cycle(derivatives))]
        Rewriter(b, sweep.copies).inline(rule, *sweep.all(stmt.results), *dots)

    def second_order(_: Sequence[Value], dots: Sequence[Value]) -> Sequence[Value]:
        check(dots[len(passed) :])
        return dots[: len(passed)]

    check(adjoints)
    if not passed or isinstance(stmt.attr, Turned):  # second order works out its own turns
        return amounts
    watched = iter(b.custom(passed, [*passed, *adjoints], second_order))
    return [amount and next(watched) for amount in amounts]
