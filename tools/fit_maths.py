"""Fits the polynomials of adcc's inline maths. Needs mpmath.

python tools/fit_maths.py > adcc/emit/llvm/maths/coefficients.py && ruff format adcc/emit/llvm/maths
"""

import sys

import mpmath as mp

mp.mp.dps = 60
NODES = 120
ROUNDS = 12


def odd_remainder(function):
    """For P in f(x) = x + x^3 P(x^2): P at z = x^2, and what an error in it does to f's relative error."""

    def sample(z):
        x = mp.sqrt(z)
        return (function(x) - x) / (x * z), x * z / function(x)

    return sample


def exp_remainder(r):
    return (mp.expm1(r) - r) / r**2, r**2 / mp.exp(r)


def expm1_remainder(r):
    return (mp.expm1(r) - r) / r**2, r**2 / mp.expm1(r)


def exp2_remainder(r):
    return (2**r - 1) / r, r / 2**r


def log1p_remainder(f):
    return (mp.log1p(f) - f) / f**2, f**2 / mp.log1p(f)


def cos_remainder(z):
    return (mp.cos(mp.sqrt(z)) - 1) / z, z / mp.cos(mp.sqrt(z))


def atanh_remainder(z):
    value, weight = odd_remainder(mp.atanh)(z)
    return 2 * value, weight / 2


def atanh_second_remainder(z):
    value, weight = atanh_remainder(z)
    return (value - mp.mpf(2) / 3) / z, weight * z


HALF_LN2, QUARTER_PI_SQUARED, ATANH_SQUARED = 0.3467, 0.7865**2, 0.1716**2

# Name, meaning, sampler, interval, and the number of terms for each width of float.
POLYNOMIALS = [
    ("EXP", "exp(r) = 1 + r + r^2 P(r)", exp_remainder, -HALF_LN2, HALF_LN2, {32: 5, 64: 10}),
    ("EXPM1", "exp(r) - 1 = r + r^2 P(r)", expm1_remainder, -HALF_LN2, HALF_LN2, {32: 5, 64: 11}),
    ("LOG1P", "log(1 + f) = f + f^2 P(f)", log1p_remainder, -0.293, 0.4143, {32: 9}),
    ("ATANH", "2 atanh(s) = 2 s + s^3 P(s^2)", atanh_remainder, 0, ATANH_SQUARED, {64: 7}),
    ("ATANH_FINE", "2 atanh(s) = 2 s + 2/3 s^3 + s^5 P(s^2)", atanh_second_remainder, 0, ATANH_SQUARED, {64: 8}),
    ("ATANH_ROUGH", "The same as ATANH, to 37 bits", atanh_remainder, 0, ATANH_SQUARED, {64: 4}),
    ("EXP2_ROUGH", "2^r = 1 + r P(r), to 28 bits", exp2_remainder, -0.5, 0.5, {64: 6}),
    ("SIN", "sin(r) = r + r^3 P(r^2)", odd_remainder(mp.sin), 0, QUARTER_PI_SQUARED, {32: 3, 64: 6}),
    ("COS", "cos(r) = 1 + r^2 P(r^2)", cos_remainder, 0, QUARTER_PI_SQUARED, {32: 4, 64: 7}),
    ("TAN", "tan(r) = r + r^3 P(r^2)", odd_remainder(mp.tan), 0, QUARTER_PI_SQUARED, {32: 7, 64: 15}),
    ("ASIN", "asin(s) = s + s^3 P(s^2)", odd_remainder(mp.asin), 0, 0.25, {32: 5, 64: 12}),
    ("ATAN", "atan(t) = t + t^3 P(t^2)", odd_remainder(mp.atan), 0, 1, {32: 8, 64: 20}),
]


def minimax(points, powers):
    """Coefficients of `powers` with nearly the least worst weighted error, by Lawson's reweighted least squares."""
    rows = [[weight * x**power for power in powers] for x, _, weight in points]
    wanted = [weight * value for _, value, weight in points]
    emphasis = [mp.mpf(1)] * len(points)
    for _ in range(ROUNDS):
        columns = list(zip(*rows, strict=True))
        stressed = [[entry * share for entry, share in zip(column, emphasis, strict=True)] for column in columns]
        normal = mp.matrix([[mp.fdot(left, right) for right in columns] for left in stressed])
        solution = list(mp.lu_solve(normal, [mp.fdot(left, wanted) for left in stressed]))
        errors = [abs(mp.fdot(row, solution) - value) for row, value in zip(rows, wanted, strict=True)]
        emphasis = [share * error / max(errors) for share, error in zip(emphasis, errors, strict=True)]
    return solution, max(errors)


def fit(sample, low, high, terms, bits):
    """Rounds one coefficient at a time, lowest first, so that the rest make up for its rounding."""
    nodes = [(low + high) / 2 + (high - low) / 2 * mp.cospi((mp.mpf(k) + 0.5) / NODES) for k in range(NODES)]
    points = [(x, *sample(x)) for x in nodes]
    coefficients = []
    for power in range(terms):
        solution, error = minimax(points, range(power, terms))
        with mp.workprec(24 if bits == 32 else 53):
            rounded = +solution[0]
        coefficients.append(float(rounded))
        points = [(x, value - rounded * x**power, weight) for x, value, weight in points]
    return coefficients, error


def main():
    print('"""Polynomial coefficients by width of float, lowest power first. Written by tools/fit_maths.py."""')
    for name, meaning, sample, low, high, sizes in POLYNOMIALS:
        table = {}
        for bits, terms in sizes.items():
            coefficients, error = fit(sample, low, high, terms, bits)
            table[bits] = tuple(float(f"{value:.9g}") if bits == 32 else value for value in coefficients)
            print(f"{name} f{bits}: relative error 2^{float(mp.log(error, 2)):.1f}", file=sys.stderr)
        print(f"\n# {meaning}\n{name} = {table}")


if __name__ == "__main__":
    main()
