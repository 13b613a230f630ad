"""The functions of `ti.math` that follow GLSL. They work in kernels and in Python."""

from __future__ import annotations

import math
from typing import Any

from adcc.ir.nodes import const
from adcc.lang import ops
from adcc.lang.dtypes import ArgumentError, defaults
from adcc.lang.matrix import Matrix
from adcc.parse.scalars import promote
from adcc.parse.trace import error
from adcc.parse.values import SEQUENCES, Scalar, apply, describe, elementwise


def _times(x: Any, factor: float) -> Any:
    """Unlike a literal, the factor keeps all its digits when `x` is wider than the default type."""

    def one(entry: Any) -> Any:
        if not isinstance(entry, Scalar):
            return entry * factor
        return entry * Scalar(const(factor, promote(entry.dtype, defaults.fp)))

    return elementwise(one, x)


def as_matrix(value: Any, name: str, size: int | None = None) -> Any:
    """A vector or matrix argument of the function `name`; with `size`, a vector of that many."""
    matrix = Matrix(value) if isinstance(value, SEQUENCES) else value
    if not isinstance(matrix, Matrix) or (size is not None and (matrix.n, matrix.m) != (size, 1)):
        remedy = f"pass a vector of {size}" if size else "pass a vector or a matrix"
        raise error("shape-mismatch", f"`{name}` cannot take {describe(value)}", remedy, ArgumentError)
    return matrix


def mix(x: Any, y: Any, a: Any) -> Any:
    """`x` where `a` is 0 and `y` where it is 1."""
    return x * (1.0 - a) + y * a


def clamp(x: Any, xmin: Any, xmax: Any) -> Any:
    """At either limit exactly, the gradient goes to `x`."""
    return ops.max(xmin, ops.min(xmax, x))


def step(edge: Any, x: Any) -> Any:
    """0.0 below the edge, and 1.0 from it on."""
    return ops.cast(apply("ge", x, edge), float)


def smoothstep(edge0: Any, edge1: Any, x: Any) -> Any:
    """A cubic that rises from 0 at `edge0` to 1 at `edge1`, level at both."""
    t = clamp(apply("div", x - edge0, edge1 - edge0), 0.0, 1.0)
    return t * t * (3.0 - 2.0 * t)


def sign(x: Any) -> Any:
    """-1.0, 0.0 or 1.0."""
    return step(0, x) - step(x, 0)


def fract(x: Any) -> Any:
    return x - ops.floor(x)


def mod(x: Any, y: Any) -> Any:
    """A float with the sign of `y`."""
    return x - y * ops.floor(apply("div", x, y))


def log2(x: Any) -> Any:
    return elementwise(lambda entry: ops.log(entry) / ops.log(ops.one(entry) * 2), x)


def degrees(x: Any) -> Any:
    return _times(x, 180 / math.pi)


def radians(x: Any) -> Any:
    return _times(x, math.pi / 180)


def isnan(x: Any) -> Any:
    return apply("ne", x, x)


def isinf(x: Any) -> Any:
    return apply("eq", ops.abs(x), math.inf)


def popcnt(x: Any) -> Any:
    """The number of bits that are 1."""
    return apply("popcount", x)


def clz(x: Any) -> Any:
    """The number of zero bits above the highest 1."""
    return apply("clz", x)


def dot(x: Any, y: Any) -> Any:
    return as_matrix(x, "dot").dot(y)


def cross(x: Any, y: Any) -> Any:
    return as_matrix(x, "cross").cross(y)


def length(x: Any) -> Any:
    return as_matrix(x, "length").norm()


def distance(x: Any, y: Any) -> Any:
    return (as_matrix(x, "distance") - y).norm()


def normalize(v: Any) -> Any:
    v = as_matrix(v, "normalize")
    return v / v.norm()


def reflect(x: Any, n: Any) -> Any:
    """The direction `x`, mirrored in the plane whose unit normal is `n`."""
    x, n = as_matrix(x, "reflect"), as_matrix(n, "reflect")
    return x - 2.0 * x.dot(n) * n


def refract(x: Any, n: Any, eta: Any) -> Any:
    """The unit direction `x` past a surface with unit normal `n` and ratio of indices `eta`; zero if all reflects."""
    x, n = as_matrix(x, "refract"), as_matrix(n, "refract")
    cosine = x.dot(n)
    square = 1.0 - eta * eta * (1.0 - cosine * cosine)
    return ops.select(square >= 0, eta * x - (eta * cosine + ops.sqrt(ops.max(square, 0))) * n, 0.0)


def determinant(m: Any) -> Any:
    return as_matrix(m, "determinant").determinant()


def inverse(mat: Any) -> Any:
    return as_matrix(mat, "inverse").inverse()


def eye(n: int) -> Any:
    return Matrix.identity(float, n)
