"""`ti.math`: vector and matrix types, and functions in the style of GLSL."""

from math import e, inf, nan, pi

from adcc.ir.types import U32
from adcc.lang.library.complex_numbers import cconj, cdiv, cexp, cinv, clog, cmul, cpow, csqrt
from adcc.lang.library.shading import (
    clamp,
    clz,
    cross,
    degrees,
    determinant,
    distance,
    dot,
    eye,
    fract,
    inverse,
    isinf,
    isnan,
    length,
    log2,
    mix,
    mod,
    normalize,
    popcnt,
    radians,
    reflect,
    refract,
    sign,
    smoothstep,
    step,
)
from adcc.lang.library.transforms import rot_by_axis, rot_yaw_pitch_roll, rotation2d, rotation3d, scale, translate, vdir
from adcc.lang.matrix_types import matrix, vector
from adcc.lang.ops import acos, asin, atan2, ceil, cos, exp, floor, log, max, min, pow, round, sin, sqrt, tan, tanh

vec2, vec3, vec4 = (vector(n, float) for n in (2, 3, 4))
ivec2, ivec3, ivec4 = (vector(n, int) for n in (2, 3, 4))
uvec2, uvec3, uvec4 = (vector(n, U32) for n in (2, 3, 4))
mat2, mat3, mat4 = (matrix(n, n, float) for n in (2, 3, 4))

__all__ = [
    "acos", "asin", "atan2", "cconj", "cdiv", "ceil", "cexp", "cinv", "clamp", "clog", "clz", "cmul", "cos", "cpow",
    "cross", "csqrt", "degrees", "determinant", "distance", "dot", "e", "exp", "eye", "floor", "fract", "inf",
    "inverse", "isinf", "isnan", "ivec2", "ivec3", "ivec4", "length", "log", "log2", "mat2", "mat3", "mat4", "max",
    "min", "mix", "mod", "nan", "normalize", "pi", "popcnt", "pow", "radians", "reflect", "refract", "rot_by_axis",
    "rot_yaw_pitch_roll", "rotation2d", "rotation3d", "round", "scale", "sign", "sin", "smoothstep", "sqrt", "step",
    "tan", "tanh", "translate", "uvec2", "uvec3", "uvec4", "vdir", "vec2", "vec3", "vec4",
]  # fmt: skip
