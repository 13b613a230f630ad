"""One table of derivatives for both modes.

An operation on scalars has a 1x1 Jacobian by each operand, which is its own transpose: the same rule turns an
operand's tangent into the result's, and the result's adjoint into the operand's. Ties go as in Taichi.

A rule gives its product wherever the type can hold that, even if it cannot hold the partial derivative itself.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence

import numpy as np

from adcc.ir.builder import Builder, Operand
from adcc.ir.nodes import Const, Value
from adcc.ir.powers import small_whole


class Chain:
    """A tangent or adjoint `d` on its way through one operation, whose operands are x, y and z."""

    def __init__(self, b: Builder, args: Sequence[Value], out: Value, d: Value, *, forward: bool) -> None:
        self.op, self.choose = b.op, b.choose
        self.limits = np.finfo(out.dtype.numpy)
        self.x, self.y, self.z = (*args, out, out)[:3]
        self.out = out
        self.d = d
        self._forward = forward

    def times(self, *partials: Value) -> Value:
        """From left to right. A zero `d` gives zero whatever a partial is. Going forward a zero partial does too."""
        product = self.d
        for partial in partials:
            product = self.op("scale", product, partial)
            product = self._or_zero(product, lambda: self.op("eq", partial, 0))  # noqa: B023
        return product

    def over(self, divisor: Value) -> Value:
        if _has_normal_reciprocal(divisor):
            return self.times(self.op("div", 1, divisor))
        return self._or_zero(self.op("unscale", self.d, divisor), lambda: self.is_infinite(divisor))

    def ratio(self, numerator: Value, divisor: Value) -> Value:
        """`d * numerator / divisor ** 2`."""
        product = self.op("ratio", self.d, numerator, divisor)
        return self._or_zero(product, lambda: self.op("or", self.op("eq", numerator, 0), self.is_infinite(divisor)))

    def _or_zero(self, product: Value, partial_is_zero: Callable[[], Value]) -> Value:
        return self.op("select", partial_is_zero(), 0, product) if self._forward else product

    def is_infinite(self, value: Value) -> Value:
        return self.op("exceeds", value, float(self.limits.max))

    def is_extreme(self, value: Value) -> Value:
        """Whether it is so near the ends of its type that a modest factor could take it past them."""
        margin = 2.0 ** (self.limits.minexp * 3 // 4)
        return self.op("or", self.op("not", self.op("exceeds", value, margin)), self.op("exceeds", value, 1 / margin))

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


def _has_normal_reciprocal(value: Value) -> bool:
    if isinstance(value, Const):
        tiny = float(np.finfo(value.dtype.numpy).tiny)
        return tiny <= abs(value.value) <= 1 / tiny
    return value.stmt is not None and value.stmt.op == "sqrt"


def _exp(c: Chain) -> Value:
    """If the result has left the range, its fourth root has not."""
    usual = c.times(c.out)

    def near_the_ends() -> Value:
        has_underflowed = c.op("not", c.op("exceeds", c.out, float(c.limits.tiny)))
        is_rare = c.op("or", c.op("and", has_underflowed, c.op("exceeds", c.d, 8)), c.is_infinite(c.out))
        return c.choose(is_rare, lambda: c.times(*[c.op("exp", c.mul(c.x, 0.25))] * 4), usual)

    return c.choose(c.op("exceeds", c.x, int(-np.log(c.limits.tiny))), near_the_ends, usual)


def _tanh(c: Chain) -> Value:
    """1 - tanh^2 cancels in the tails. There it is sech^2, whose own derivative would cancel near zero."""
    e, is_tail = c.op("exp", c.neg(c.op("abs", c.x))), c.op("exceeds", c.x, 1)
    sech = c.op("div", c.op("add", e, e), c.op("add", c.mul(e, e), 1))
    near_zero = c.op("sub", 1, c.mul(c.out, c.out))
    return c.times(c.op("select", is_tail, sech, near_zero), c.op("select", is_tail, sech, 1))


def _over_squared_radius(c: Chain, value: Value) -> Value:
    """x^2 + y^2 is the larger square times a factor from 1 to 2, which goes in where it cannot leave the range."""
    x_is_larger = c.op("exceeds", c.x, c.op("abs", c.y))
    larger, smaller = c.op("select", x_is_larger, c.x, c.y), c.op("select", x_is_larger, c.y, c.x)
    slope = c.op("div", smaller, larger)
    factor, is_large = c.op("add", c.mul(slope, slope), 1), c.op("exceeds", c.d, float(c.limits.tiny * 4))
    c = copy.copy(c)
    c.d = c.op("unscale", c.d, c.op("select", is_large, factor, 1))
    return c.op("unscale", c.ratio(value, larger), c.op("select", is_large, 1, factor))


def _whole_power(c: Chain, power: int) -> Value:
    base, count = c.x if power > 0 else c.op("div", 1, c.x), abs(power - 1)
    partial, quarter = c.op("pow", base, count), -(-count // 4)
    is_usual = c.op("and", c.op("exceeds", partial, float(c.limits.tiny)), c.op("not", c.is_infinite(partial)))

    def by_quarters() -> Value:
        return c.times(*[c.op("pow", base, quarter)] * (count // quarter), c.op("pow", base, count % quarter))

    return c.mul(c.choose(c.op("not", is_usual), by_quarters, c.times(partial)), power)


def _power_by_base(c: Chain) -> Value:
    x, y = c.x, c.y
    if power := small_whole(y):
        return _whole_power(c, power)
    # x^y / x serves where y - 1 would be rounded.
    is_edge = _is_zero_or_infinite(c, x)
    lowers = c.op("or", c.op("and", c.op("ge", y, 0.5), c.op("le", y, float(1 / c.limits.eps))), is_edge)
    power_of_x = c.op("pow", x, c.op("select", lowers, c.op("sub", y, 1), y))
    partial = c.op("unscale", c.op("scale", y, power_of_x), c.op("select", lowers, 1, x))

    def by_fourth_roots() -> Value:
        of_x, of_y = (c.op("sqrt", c.op("sqrt", c.op("abs", value))) for value in (x, y))
        root = c.mul(c.op("div", c.op("pow", c.op("abs", x), c.mul(y, 0.25)), of_x), of_y)
        sign = c.mul(c.mul(c.op("pow", _sign(c, x), y), _sign(c, x)), _sign(c, y))
        return c.times(root, root, root, root, sign)

    is_plain = c.op("or", is_edge, _is_zero_or_infinite(c, y))
    is_rare = c.op("and", c.op("or", c.is_extreme(power_of_x), c.is_extreme(partial)), c.op("not", is_plain))
    return c.choose(is_rare, by_fourth_roots, c.times(partial))


def _power_by_exponent(c: Chain) -> Value:
    logarithm = c.op("log", c.x)

    def by_fourth_roots() -> Value:
        root = c.op("pow", c.x, c.mul(c.y, 0.25))
        return c.times(root, root, logarithm, root, root)

    is_rare = c.op("and", c.is_extreme(c.out), c.op("not", _is_zero_or_infinite(c, c.x)))
    return c.choose(is_rare, by_fourth_roots, c.times(c.op("scale", c.out, logarithm)))


def _sign(c: Chain, value: Value) -> Value:
    return c.op("div", value, c.op("abs", value))


def _is_zero_or_infinite(c: Chain, value: Value) -> Value:
    return c.op("or", c.op("not", c.op("exceeds", value, 0)), c.is_infinite(value))


def _first_wins(c: Chain, comparison: str) -> Value:
    return c.op("or", c.op(comparison, c.x, c.y), c.op("ne", c.y, c.y))


def _times_whole_quotient(c: Chain) -> Value:
    quotient = c.op("round", c.op("div", c.op("sub", c.x, c.out), c.y))

    def past_the_range() -> Value:
        x, y = c.op("detach", c.x), c.op("detach", c.y)
        return c.ratio(c.mul(x, _sign(c, y)), c.op("sqrt", c.op("abs", y)))

    return c.choose(c.is_infinite(quotient), past_the_range, c.times(quotient))


Rule = Callable[[Chain], Value]

# One rule per operand; None where no derivative passes. Operations that are absent pass none at all.
RULES: dict[str, tuple[Rule | None, ...]] = {
    "add": (lambda c: c.d, lambda c: c.d),
    "sub": (lambda c: c.d, lambda c: c.neg(c.d)),
    "neg": (lambda c: c.neg(c.d),),
    "cast": (lambda c: c.d,),
    "mul": (lambda c: c.times(c.y), lambda c: c.times(c.x)),
    "scale": (lambda c: c.times(c.y), lambda c: c.times(c.x)),
    **dict.fromkeys(("div", "unscale"), (lambda c: c.over(c.y), lambda c: c.neg(c.ratio(c.x, c.y)))),
    "ratio": (
        lambda c: c.ratio(c.y, c.z),
        lambda c: c.ratio(c.x, c.z),
        lambda c: c.mul(c.op("unscale", c.times(c.out), c.z), -2),
    ),
    "rem": (lambda c: c.d, lambda c: c.neg(_times_whole_quotient(c))),
    "abs": (lambda c: c.op("sub", c.where(c.op("gt", c.x, 0)), c.where(c.op("lt", c.x, 0))),),
    "min": (lambda c: c.where(_first_wins(c, "lt")), lambda c: c.unless(_first_wins(c, "lt"))),
    "max": (lambda c: c.where(_first_wins(c, "gt")), lambda c: c.unless(_first_wins(c, "gt"))),
    "select": (None, lambda c: c.where(c.x), lambda c: c.unless(c.x)),
    "sqrt": (lambda c: c.times(c.mul(c.op("div", 1, c.out), 0.5)),),
    "exp": (_exp,),
    "log": (lambda c: c.over(c.x),),
    "sin": (lambda c: c.times(c.op("cos", c.x)),),
    "cos": (lambda c: c.neg(c.times(c.op("sin", c.x))),),
    "tan": (lambda c: c.times(c.op("add", c.mul(c.out, c.out), 1)),),
    "tanh": (_tanh,),
    "asin": (lambda c: c.over(_cosine_of_arcsine(c)),),
    "acos": (lambda c: c.neg(c.over(_cosine_of_arcsine(c))),),
    "atan2": (lambda c: _over_squared_radius(c, c.y), lambda c: c.neg(_over_squared_radius(c, c.x))),
    "pow": (_power_by_base, _power_by_exponent),
}
