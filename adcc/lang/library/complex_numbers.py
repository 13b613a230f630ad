"""The complex arithmetic of `ti.math`, on vectors of (real, imaginary)."""

from typing import Any

from adcc.lang.library.shading import as_matrix
from adcc.lang.library.transforms import vdir
from adcc.lang.matrix import Vector
from adcc.lang.ops import atan2, exp, log, pow, select, sqrt

_MOST_MULTIPLICATIONS = 16


def cmul(z1: Any, z2: Any) -> Any:
    (a, b), (c, d) = as_matrix(z1, "cmul", 2), as_matrix(z2, "cmul", 2)
    return Vector([a * c - b * d, a * d + b * c])


def cconj(z: Any) -> Any:
    x, y = as_matrix(z, "cconj", 2)
    return Vector([x, -y])


def cinv(z: Any) -> Any:
    z = as_matrix(z, "cinv", 2)
    return cconj(z) / z.norm_sqr()


def cdiv(z1: Any, z2: Any) -> Any:
    z1, z2 = as_matrix(z1, "cdiv", 2), as_matrix(z2, "cdiv", 2)
    return cmul(z1, cconj(z2)) / z2.norm_sqr()


def csqrt(z: Any) -> Any:
    """The root whose real part is not negative."""
    x, y = z = as_matrix(z, "csqrt", 2)
    larger = sqrt((z.norm() + select(x < 0, -x, x)) * 0.5)  # the smaller part would cancel if found this way
    smaller = y / select(larger == 0, 1, 2 * larger)
    left = Vector([smaller, larger])
    return select(x < 0, select(y < 0, -left, left), Vector([larger, smaller]))


def cexp(z: Any) -> Any:
    x, y = as_matrix(z, "cexp", 2)
    return exp(x) * vdir(y)


def clog(z: Any) -> Any:
    """The logarithm whose imaginary part lies between -pi and pi."""
    x, y = z = as_matrix(z, "clog", 2)
    return Vector([log(z.norm_sqr()) * 0.5, atan2(y, x)])


def cpow(z: Any, n: Any) -> Any:
    """`z` to a real power. Any power of zero is zero."""
    x, y = z = as_matrix(z, "cpow", 2)
    if isinstance(n, int) and 0 < n <= _MOST_MULTIPLICATIONS:  # a product is smooth at zero too
        return z * 1.0 if n == 1 else cmul(z, cpow(z, n - 1))
    square = z.norm_sqr()
    at_zero = select(n == 1, z, select(n == 2, cmul(z, z), 0.0))  # the powers with a slope or a curvature there
    return select(square == 0, at_zero, pow(square, n * 0.5) * vdir(atan2(y, x) * n))
