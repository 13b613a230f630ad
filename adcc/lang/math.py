"""`ti.math`: vector and matrix types, and functions in the style of GLSL."""

from __future__ import annotations

from math import e, inf, nan, pi

from adcc.ir.types import U32
from adcc.lang.matrix_types import matrix, vector
from adcc.lang.ops import acos, asin, atan2, ceil, cos, exp, floor, log, max, min, pow, round, sin, sqrt, tan, tanh

vec2, vec3, vec4 = (vector(n, float) for n in (2, 3, 4))
ivec2, ivec3, ivec4 = (vector(n, int) for n in (2, 3, 4))
uvec2, uvec3, uvec4 = (vector(n, U32) for n in (2, 3, 4))
mat2, mat3, mat4 = (matrix(n, n, float) for n in (2, 3, 4))

__all__ = [
    "acos", "asin", "atan2", "ceil", "cos", "e", "exp", "floor", "inf", "ivec2", "ivec3", "ivec4", "log", "mat2",
    "mat3", "mat4", "max", "min", "nan", "pi", "pow", "round", "sin", "sqrt", "tan", "tanh", "uvec2", "uvec3",
    "uvec4", "vec2", "vec3", "vec4",
]  # fmt: skip
