"""One table of derivatives for both modes.

An operation on scalars has a 1x1 Jacobian by each operand, which is its own transpose: the same rule turns an
operand's tangent into the result's, and the result's adjoint into the operand's. Ties go as in Taichi.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from adcc.ir.builder import Builder, Operand
from adcc.ir.nodes import Value


class Chain:
    """A tangent or adjoint `d` on its way through one operation, whose operands are x, y and z."""

    def __init__(self, b: Builder, args: Sequence[Value], out: Value, d: Value, *, forward: bool) -> None:
        self.op = b.op
        self.x, self.y, self.z = (*args, out, out)[:3]
        self.out = out
        self.d = d
        self._forward = forward

    def times(self, partial: Value) -> Value:
        """A zero `d` gives zero whatever the partial. Going forward a zero partial does too, to match."""
        product = self.op("scale", self.d, partial)
        return self.op("select", self.op("eq", partial, 0), 0, product) if self._forward else product

    def over(self, divisor: Value) -> Value:
        return self.times(self.op("div", 1, divisor))

    def where(self, condition: Value) -> Value:
        return self.op("select", condition, self.d, 0)

    def unless(self, condition: Value) -> Value:
        return self.op("select", condition, 0, self.d)

    def neg(self, value: Value) -> Value:
        return self.op("neg", value)

    def mul(self, a: Operand, b: Operand) -> Value:
        return self.op("mul", a, b)


def _cosine_of_arcsine(c: Chain) -> Value:
    return c.op("sqrt", c.mul(c.op("sub", 1, c.x), c.op("add", 1, c.x)))


def _over_squared_radius(c: Chain, value: Value) -> Value:
    return c.op("div", value, c.op("add", c.mul(c.x, c.x), c.mul(c.y, c.y)))


def _first_wins(c: Chain, comparison: str) -> Value:
    return c.op("or", c.op(comparison, c.x, c.y), c.op("ne", c.y, c.y))


def _whole_quotient(c: Chain) -> Value:
    return c.op("round", c.op("div", c.op("sub", c.x, c.out), c.y))


Rule = Callable[[Chain], Value]

# One rule per operand; None where no derivative passes. Operations that are absent pass none at all.
RULES: dict[str, tuple[Rule | None, ...]] = {
    "add": (lambda c: c.d, lambda c: c.d),
    "sub": (lambda c: c.d, lambda c: c.neg(c.d)),
    "neg": (lambda c: c.neg(c.d),),
    "cast": (lambda c: c.d,),
    "mul": (lambda c: c.times(c.y), lambda c: c.times(c.x)),
    "scale": (lambda c: c.times(c.y), lambda c: c.times(c.x)),
    "div": (lambda c: c.over(c.y), lambda c: c.neg(c.times(c.mul(c.out, c.op("div", 1, c.y))))),
    "rem": (lambda c: c.d, lambda c: c.neg(c.times(_whole_quotient(c)))),
    "abs": (lambda c: c.op("sub", c.where(c.op("gt", c.x, 0)), c.where(c.op("lt", c.x, 0))),),
    "min": (lambda c: c.where(_first_wins(c, "lt")), lambda c: c.unless(_first_wins(c, "lt"))),
    "max": (lambda c: c.where(_first_wins(c, "gt")), lambda c: c.unless(_first_wins(c, "gt"))),
    "select": (None, lambda c: c.where(c.x), lambda c: c.unless(c.x)),
    "sqrt": (lambda c: c.times(c.mul(c.op("div", 1, c.out), 0.5)),),
    "exp": (lambda c: c.times(c.out),),
    "log": (lambda c: c.over(c.x),),
    "sin": (lambda c: c.times(c.op("cos", c.x)),),
    "cos": (lambda c: c.neg(c.times(c.op("sin", c.x))),),
    "tan": (lambda c: c.times(c.op("add", c.mul(c.out, c.out), 1)),),
    "tanh": (lambda c: c.times(c.op("sub", 1, c.mul(c.out, c.out))),),
    "asin": (lambda c: c.over(_cosine_of_arcsine(c)),),
    "acos": (lambda c: c.neg(c.over(_cosine_of_arcsine(c))),),
    "atan2": (lambda c: c.times(_over_squared_radius(c, c.y)), lambda c: c.neg(c.times(_over_squared_radius(c, c.x)))),
    "pow": (
        lambda c: c.times(c.op("scale", c.y, c.op("pow", c.x, c.op("sub", c.y, 1)))),
        lambda c: c.times(c.op("scale", c.out, c.op("log", c.x))),
    ),
}
