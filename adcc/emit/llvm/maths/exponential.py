"""exp, log and tanh."""

import math

from adcc.emit.llvm.maths import coefficients
from adcc.emit.llvm.maths.steps import at_most, flip_sign, mul_add, nearest_integer, polynomial
from adcc.emit.llvm.maths.writer import Value, bit_pattern, select

LOG2_E = 1 / math.log(2)

# log(2) in two parts. The first is short enough that its product with any exponent is exact.
LN2 = {32: (0.693145751953125, 1.4286068203094173e-06), 64: (0.6931471805592082, 7.371002565167799e-13)}

# exp is 0 below the first and infinite above the second.
EXP_RANGE = {32: (-103.98, 89.0), 64: (-745.14, 710.0)}


def exp(x: Value) -> Value:
    lowest, highest = EXP_RANGE[x.bits]
    vanishes = x < lowest  # Set aside, because some processors take a hundred cycles to underflow.
    r, exponent = _reduce(select(vanishes, 0.0, at_most(x, highest)), 2 * x.bias)
    near_one = mul_add(r * r, polynomial(r, coefficients.EXP), r) + 1.0
    return select(vanishes, 0.0, scale(near_one, exponent))


def tanh(x: Value) -> Value:
    """e / (e + 2), where e = exp(2 |x|) - 1."""
    size = at_most(abs(x), 10.0 if x.bits == 32 else 20.0)
    r, exponent = _reduce(size + size, x.bias)
    two_to_n = power_of_two(exponent)
    e = mul_add(two_to_n, mul_add(r * r, polynomial(r, coefficients.EXPM1), r), two_to_n - 1.0)
    return flip_sign(e / (e + 2.0), x.as_int())


def log(x: Value) -> Value:
    k, f = decompose(x)
    high, low = LN2[x.bits]
    if x.bits == 32:
        small = mul_add(f * f, polynomial(f, coefficients.LOG1P), k * low)
    else:
        # log(1 + f) = 2 atanh(s) for s = f / (2 + f), and 2 s = f - s f.
        s = f / (f + 2.0)
        square = s * s
        small = mul_add(s, mul_add(square, polynomial(square, coefficients.ATANH), -f), k * low)
    usual = mul_add(k, high, f + small)
    not_positive = select(x.equals(0.0), x.like(-math.inf), math.nan)
    return select(x > 0.0, select(x < math.inf, usual, x), not_positive)


def decompose(x: Value, *, may_be_subnormal: bool = True) -> tuple[Value, Value]:
    """k and f such that a positive, finite x is 2^k (1 + f), with 1 + f between sqrt(1/2) and sqrt(2)."""
    unit = 2.0**x.fraction_bits
    excess = x.like(unit + x.bias)
    if may_be_subnormal:
        tiny = x < 2.0 ** (1 - x.bias)
        excess = select(tiny, unit + x.bias + x.fraction_bits, excess)
        x = select(tiny, x * unit, x)
    lowest = bit_pattern(math.sqrt(0.5), x.bits)
    moved = x.as_int() + (bit_pattern(1.0, x.bits) - lowest)
    # The exponent becomes a float by way of a fraction field: only AVX-512 converts vectors of i64.
    k = ((moved >> x.fraction_bits) | bit_pattern(unit, x.bits)).as_float() - excess
    return k, ((moved & (int(unit) - 1)) + lowest).as_float() - 1.0


def power_of_two(biased: Value) -> Value:
    """2^n, for an integer whose low bits hold n + bias."""
    return (biased << biased.fraction_bits).as_float()


def scale(x: Value, twice_biased: Value) -> Value:
    """x 2^n, for an integer whose low bits hold n + 2 bias. In two steps, since 2^n itself may be out of range."""
    half = twice_biased >> 1
    return x * power_of_two(half) * power_of_two(twice_biased - half)


def _reduce(x: Value, offset: int) -> tuple[Value, Value]:
    """r and n + offset, such that x = n log(2) + r."""
    n, exponent = nearest_integer(x, LOG2_E, offset)
    high, low = LN2[x.bits]
    return mul_add(n, -low, mul_add(n, -high, x)), exponent
