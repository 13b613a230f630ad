"""pow and fmod, with C's meaning."""

import math

from adcc.emit.llvm.maths import coefficients
from adcc.emit.llvm.maths.exponential import EXP_RANGE, LN2, LOG2_E, decompose, power_of_two, scale
from adcc.emit.llvm.maths.steps import (
    at_least,
    at_most,
    exact_sum,
    flip_sign,
    leading,
    libm_where,
    mul_add,
    nearest_integer,
    polynomial,
)
from adcc.emit.llvm.maths.writer import Value, select

# 2/3 in two parts, the first of 26 bits.
_TWO_THIRDS = ((2**27 - 2) // 3 / 2**26, 2 / 3 / 2**26)


def power(x: Value, y: Value) -> Value:
    base = abs(x)
    finite_y = at_least(at_most(y, 2.0**70), -(2.0**70))  # Large enough to overflow for any base but 1.
    size = _power_f32(base, finite_y) if x.bits == 32 else _power_f64(base, finite_y)
    is_zero = base.equals(0.0)
    at_an_end = is_zero | base.equals(math.inf)
    size = select(at_an_end, select(is_zero ^ (y < 0.0), x.like(0.0), math.inf), size)
    is_whole, odd_flags = _parity(abs(y))
    undefined = x.either_is_nan(y) | ((x < 0.0) & ~is_whole & ~at_an_end)
    result = select(undefined, math.nan, flip_sign(size, x.as_int() & odd_flags))
    return select(x.equals(1.0) | y.equals(0.0), 1.0, result)


def fmod(x: Value, y: Value) -> Value:
    """Subtracts the nearest multiple of y, in steps that are all exact while the quotient is short."""
    size, divisor = abs(x), abs(y)
    a, b = (_widened(size), _widened(divisor)) if x.bits == 32 else (size, divisor)
    ratio = a / b
    quotient = (ratio + 2.0**52) - 2.0**52
    rare = ratio > 2.0**24
    if x.bits == 32:
        rest = mul_add(-quotient, b, a).convert("fptrunc", "f32")
    else:
        high = leading(b, 26)
        rest = mul_add(-quotient, b - high, mul_add(-quotient, high, a))
        rare |= a > 2.0**1022  # The nearest multiple could overflow.
    rest = select(size < divisor, size, select(rest < 0.0, rest + divisor, rest))
    return libm_where(rare, "fmod", [x, y], flip_sign(rest, x.as_int()))


def _parity(y: Value) -> tuple[Value, Value]:
    """Whether y, which is not negative, is a whole number, and an integer whose top bit says that it is odd."""
    unit = 2.0**y.fraction_bits  # From here to twice this, the last place is 1.
    is_small = y < unit
    aligned = select(is_small, y + unit, y)
    is_whole = ~is_small | (aligned - unit).equals(y)
    return is_whole, select(is_whole & (y < 2 * unit), aligned.as_int() << (y.bits - 1), 0)


def _widened(x: Value) -> Value:
    return x.convert("fpext", "f64")


def _power_f32(x: Value, y: Value) -> Value:
    k, f = decompose(_widened(x), may_be_subnormal=False)
    s = f / (f + 2.0)
    square = s * s
    log2 = mul_add(s * LOG2_E, mul_add(square, polynomial(square, coefficients.ATANH_ROUGH), 2.0), k)
    product = at_least(at_most(log2 * _widened(y), 200.0), -200.0)
    n, exponent = nearest_integer(product, 1.0, product.bias)
    r = product - n
    return (mul_add(r, polynomial(r, coefficients.EXP2_ROUGH), 1.0) * power_of_two(exponent)).convert("fptrunc", "f32")


def _power_f64(x: Value, y: Value) -> Value:
    log_high, log_low = _fine_log(x)
    y_high = leading(y, 26)
    high, low = y_high * log_high, mul_add(y - y_high, log_high, y * log_low)
    lowest, highest = EXP_RANGE[64]
    n, exponent = nearest_integer(high, LOG2_E, 2 * x.bias)
    r_high, r_low = mul_add(n, -LN2[64][0], high), mul_add(n, -LN2[64][1], low)
    r = r_high + r_low
    # Only the last addition loses much, so a power that is exactly a float comes out exactly.
    near_one, lost = exact_sum(x.like(1.0), r_high)
    near_one += mul_add(r * r, polynomial(r, coefficients.EXPM1), lost + r_low)
    return select(high < lowest, 0.0, select(high > highest, math.inf, scale(near_one, exponent)))


def _fine_log(x: Value) -> tuple[Value, Value]:
    """log(x) to about 63 bits, as a 26-bit float and a correction.

    log(1 + f) = 2 atanh(s) + 2 atanh(u), where s is f / (2 + f) cut so short that its cube is exact, and the tiny u
    makes up for the cut.
    """
    k, f = decompose(x)
    s, f_high = leading(f / (f + 2.0), 17), leading(f, 26)
    minus_s = -s
    u = mul_add(minus_s, f - f_high, mul_add(minus_s, f_high, mul_add(s, -2.0, f))) / mul_add(minus_s, f, f + 2.0)
    square = s * s
    cube = square * s
    cube_high = leading(cube, 26)
    low = mul_add(u, mul_add(u * u, 2 / 3, 2.0), k * LN2[64][1])
    low = mul_add(cube - cube_high, 2 / 3, mul_add(cube_high, _TWO_THIRDS[1], low))
    total, first_loss = exact_sum(k * LN2[64][0], s + s)
    total, second_loss = exact_sum(total, cube_high * _TWO_THIRDS[0])
    low = mul_add(cube * square, polynomial(square, coefficients.ATANH_FINE), low + (first_loss + second_loss))
    high = leading(total + low, 26)
    return high, (total - high) + low
