"""sin, cos, tan and their inverses."""

import math
from fractions import Fraction

from adcc.emit.llvm.maths import coefficients
from adcc.emit.llvm.maths.steps import (
    exact_sum,
    flip_sign,
    libm_where,
    mul_add,
    nearest_integer,
    odd_series,
    polynomial,
)
from adcc.emit.llvm.maths.writer import Value, intrinsic, rounded, select

_HALF_PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459") / 2

# Beyond these angles the C library takes over: the count of quarter turns gets too long for `_reduce`.
_LARGEST_ANGLE = {32: 6400.0, 64: 1e6}


def sin(x: Value) -> Value:
    size = abs(x)
    r, _, quarters = _reduce(size)
    return libm_where(size > _LARGEST_ANGLE[x.bits], "sin", [x], flip_sign(_sine(r, quarters), x.as_int()))


def cos(x: Value) -> Value:
    size = abs(x)
    r, _, quarters = _reduce(size)
    return libm_where(size > _LARGEST_ANGLE[x.bits], "cos", [x], _sine(r, quarters + 1))


def tan(x: Value) -> Value:
    size = abs(x)
    r, r_error, quarters = _reduce(size)
    square = r * r
    tangent = r + mul_add(square, mul_add(r, polynomial(square, coefficients.TAN), r_error), r_error)
    usual = select((quarters & 1).equals(0), tangent, -1.0 / tangent)
    return libm_where(size > _LARGEST_ANGLE[x.bits], "tan", [x], flip_sign(usual, x.as_int()))


def asin(x: Value) -> Value:
    steep, angle = _arcsine(abs(x))
    high, low = _in_two_parts(_HALF_PI, x.bits)
    return flip_sign(select(steep, mul_add(angle, -2.0, high) + low, angle), x.as_int())


def acos(x: Value) -> Value:
    steep, angle = _arcsine(abs(x))
    signed = flip_sign(angle, x.as_int())
    near_ends = mul_add(signed, 2.0, select(x < 0.0, x.like(math.pi), 0.0))
    return select(steep, near_ends, math.pi / 2 - signed)


def atan2(y: Value, x: Value) -> Value:
    height, width = abs(y), abs(x)
    steep = height > width
    ratio = select(steep, width, height) / select(steep, height, width)
    # Equal sides include 0 / 0 and inf / inf.
    ratio = select(height.equals(width), select(width.equals(0.0), width, 1.0), ratio)
    angle = odd_series(ratio, ratio * ratio, coefficients.ATAN)
    leftward = x.as_int() < 0
    start = select(steep, math.pi / 2, select(leftward, x.like(math.pi), 0.0))
    return flip_sign(start + select(steep ^ leftward, -angle, angle), y.as_int())


def _reduce(x: Value) -> tuple[Value, Value, Value]:
    """r, its rounding error, and n, such that x = n pi/2 + r with |r| at most about pi/4."""
    n, quarters = nearest_integer(x, 2 / math.pi)
    first, second, third, rest = _half_pi_parts(x.bits)
    exact = mul_add(n, -second, mul_add(n, -first, x))
    nearly = mul_add(n, -third, exact)
    lost = mul_add(n, -third, exact - nearly)
    return *exact_sum(nearly, mul_add(n, -rest, lost)), quarters


def _half_pi_parts(bits: int) -> list[float]:
    """Four floats that add up to pi/2, the first three short enough that their products with n are exact."""
    width = 12 if bits == 32 else 27
    parts, rest = [], _HALF_PI
    for k in (1, 2, 3):
        unit = Fraction(2) ** (1 - k * width)
        count, rest = divmod(rest, unit)
        parts.append(float(count * unit))
    return [*parts, float(rest)]


def _sine(r: Value, quarters: Value) -> Value:
    """sin(r + quarters pi/2)."""
    square = r * r
    sine = odd_series(r, square, coefficients.SIN)
    cosine = mul_add(square, polynomial(square, coefficients.COS), 1.0)
    return flip_sign(select((quarters & 1).equals(0), sine, cosine), quarters << (r.bits - 2))


def _arcsine(x: Value) -> tuple[Value, Value]:
    """Whether x is above 1/2, and if so acos(x) / 2, or else asin(x)."""
    steep = x > 0.5
    square = select(steep, mul_add(x, -0.5, 0.5), x * x)
    return steep, odd_series(select(steep, intrinsic("sqrt", square), x), square, coefficients.ASIN)


def _in_two_parts(number: Fraction, bits: int) -> tuple[float, float]:
    high = rounded(float(number), bits)
    return high, float(number - Fraction(high))
