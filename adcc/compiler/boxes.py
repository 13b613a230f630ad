"""Index ranges at run time."""

import math
import operator
from collections.abc import Sequence
from typing import Any

# The least and the greatest index of the first axis, then of the second, and so on. A buffer with no axes has one
# of length 1, so that its box too can be empty. A box may reach outside its buffer.
Box = Sequence[Any]


def empty_box(rank: int) -> list[Any]:
    return [math.inf, -math.inf] * max(rank, 1)


def whole_box(shape: Sequence[int]) -> list[Any]:
    return [end for extent in shape or (1,) for end in (0, extent - 1)]


def is_empty(box: Box) -> bool:
    return any(map(operator.gt, box[::2], box[1::2]))


def intersection(a: Box, b: Box) -> list[Any]:
    return [min(pair) if k & 1 else max(pair) for k, pair in enumerate(zip(a, b, strict=True))]


def union(a: Box, b: Box) -> list[Any]:
    """The smallest box around both."""
    return [max(pair) if k & 1 else min(pair) for k, pair in enumerate(zip(a, b, strict=True))]


def slices(box: Box) -> tuple[slice, ...]:
    return tuple([slice(max(box[k], 0), max(box[k + 1] + 1, 0)) for k in range(0, len(box), 2)])
