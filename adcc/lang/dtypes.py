"""The default types, and what a user may write for a scalar type."""

from dataclasses import dataclass
from typing import Any

from adcc.ir.diagnostics import AdccError
from adcc.ir.types import F32, I32, DType
from adcc.parse.annotations import scalar_type
from adcc.parse.trace import error


class ArgumentError(AdccError, TypeError):
    """A value of the wrong type, shape or number."""


class BoundsError(AdccError, IndexError):
    """An index from Python that is outside its axis."""


@dataclass
class Defaults:
    """What `float` and `int` mean."""

    fp: DType = F32
    ip: DType = I32


defaults = Defaults()


def resolve(dtype: Any) -> DType:
    found = scalar_type(dtype, defaults.fp, defaults.ip)
    if found is None:
        remedy = "use `float`, `int`, or one such as `ti.f32` or `ti.i32`"
        raise error("bad-type", f"`{getattr(dtype, '__name__', dtype)}` is not a scalar type", remedy, ArgumentError)
    return found
