"""`ti.sparse`: a bitmasked field of structs."""

import math
from collections.abc import Mapping
from typing import Any

from adcc.lang.container import integers
from adcc.lang.intrinsics import grouped
from adcc.lang.kernel import kernel
from adcc.lang.layout import root
from adcc.lang.structs import StructField, StructType
from adcc.parse.annotations import Template

__all__ = ["grid", "usage"]


def grid(field_dict: Mapping[str, Any], shape: Any) -> StructField:
    """From each member's type."""
    made, extents = StructType(field_dict).field(), integers(shape, "shape")
    root.bitmasked(range(len(extents)), extents).place(made)
    return made


@kernel
def count_active(x: Template) -> int:
    count = 0
    for _ in grouped(x):
        count += 1
    return count


def usage(x: Any) -> float:
    """The share of the cells that are active."""
    return count_active(x) / math.prod(x.shape)
