"""The textbook derivatives, as Taichi applies them: a zero adjoint times an infinite slope is NaN."""

from collections.abc import Callable

from adcc.adjoint.rules import RULES, Chain, Rule
from adcc.ir.nodes import Value


def _times(slope: Callable[[Chain], Value]) -> Rule:
    return lambda c: c.mul(c.d, slope(c))


def _over(divisor: Callable[[Chain], Value]) -> Rule:
    return lambda c: c.op("div", c.d, divisor(c))


def _cosine(c: Chain) -> Value:
    return c.op("sqrt", c.op("sub", 1, c.mul(c.x, c.x)))


def _squared_radius(c: Chain) -> Value:
    return c.op("add", c.mul(c.x, c.x), c.mul(c.y, c.y))


# Those that can be infinite where their operands are not.
SINGULAR: dict[str, tuple[Rule | None, ...]] = {
    "div": (_over(lambda c: c.y), _times(lambda c: c.neg(c.op("div", c.op("div", c.x, c.y), c.y)))),
    "sqrt": (_over(lambda c: c.mul(c.out, 2)),),
    "log": (_over(lambda c: c.x),),
    "exp": (_times(lambda c: c.out),),
    "asin": (_over(_cosine),),
    "acos": (_over(lambda c: c.neg(_cosine(c))),),
    "atan2": (
        _times(lambda c: c.op("div", c.y, _squared_radius(c))),
        _times(lambda c: c.op("div", c.neg(c.x), _squared_radius(c))),
    ),
    "pow": (
        _times(lambda c: c.mul(c.y, c.op("pow", c.x, c.op("sub", c.y, 1)))),
        _times(lambda c: c.mul(c.op("log", c.x), c.out)),
    ),
}
SLOPES = {
    **RULES,
    **SINGULAR,
    "mul": (_times(lambda c: c.y), _times(lambda c: c.x)),
    "tanh": (_times(lambda c: c.op("sub", 1, c.mul(c.out, c.out))),),
}
