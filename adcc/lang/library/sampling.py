"""Random numbers beyond the uniform."""

import math
from typing import Any

from adcc.ir.types import F32
from adcc.lang import ops
from adcc.lang.dtypes import ArgumentError, resolve
from adcc.lang.library.reals import like
from adcc.parse.scalars import promote
from adcc.parse.trace import current, error


def randn(dt: Any = None) -> Any:
    """A draw from the standard normal distribution, by the method of Box and Muller."""
    current("`ti.randn`")
    dtype = resolve(float if dt is None else dt)
    if not dtype.is_float:
        raise error("bad-type", f"`ti.randn` cannot give {dtype}", "pass `ti.f32` or `ti.f64`", ArgumentError)
    radius, angle = ops.random(promote(dtype, F32)), ops.random(promote(dtype, F32))
    return ops.cast(ops.sqrt(-2 * ops.log(1 - radius)) * ops.cos(angle * like(angle, math.tau)), dtype)
