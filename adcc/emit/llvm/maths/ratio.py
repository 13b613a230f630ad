"""The `ratio` operation where its operands' exponents must be added apart from their fractions."""

import math

from adcc.emit.llvm.maths.exponential import scale
from adcc.emit.llvm.maths.writer import Value, intrinsic, select


def wide_ratio(a: Value, b: Value, c: Value) -> Value:
    """a * b / c^2."""
    (x, of_x), (y, of_y), (z, of_z) = map(_split, (a, b, c))
    exponent = of_x + of_y - of_z - of_z
    exponent = intrinsic("smin", intrinsic("smax", exponent, -a.bias - a.fraction_bits - 8), a.bias + 8)
    return scale(x * y / (z * z), exponent + 2 * a.bias)


def _split(x: Value) -> tuple[Value, Value]:
    """A fraction from 1 to 2, with the sign, and an exponent. Zero, infinity and NaN are their own fractions."""
    is_tiny, field = abs(x) < 2.0 ** (1 - x.bias), (2 * x.bias + 1) << x.fraction_bits
    bits = select(is_tiny, x * 2.0**x.fraction_bits, x).as_int()
    exponent = ((bits & field) >> x.fraction_bits) - select(is_tiny, bits.like(x.bias + x.fraction_bits), x.bias)
    fraction = ((bits & ~field) | (x.bias << x.fraction_bits)).as_float()
    return select((abs(x) > 0.0) & (abs(x) < math.inf), fraction, x), exponent
