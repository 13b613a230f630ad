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
    box = list(map(max, a, b))
    box[1::2] = map(min, a[1::2], b[1::2])
    return box


def union(a: Box, b: Box) -> list[Any]:
    """The smallest box around both."""
    box = list(map(min, a, b))
    box[1::2] = map(max, a[1::2], b[1::2])
    return box


def difference(box: Box, hole: Box) -> list[Box]:
    """Boxes that do not overlap, and together hold all of the box that is outside the hole."""
    if not overlaps(box, hole):
        return [box]
    parts, rest = list[Box](), list(box)
    for k in range(0, len(box), 2):
        for low, high in ((rest[k], hole[k] - 1), (hole[k + 1] + 1, rest[k + 1])):
            parts += [(*rest[:k], low, high, *rest[k + 2 :])] * (low <= high)
        rest[k : k + 2] = max(rest[k], hole[k]), min(rest[k + 1], hole[k + 1])
    return parts


def slices(box: Box) -> tuple[slice, ...]:
    return tuple([slice(max(box[k], 0), max(box[k + 1] + 1, 0)) for k in range(0, len(box), 2)])


def box_of(index: tuple[int, ...] | None, shape: Sequence[int]) -> Box:
    return [end for i in index or () for end in (i, i)] or whole_box(shape)


def overlaps(a: Box, b: Box) -> bool:
    if a[0] > b[1] or b[0] > a[1]:  # the first axis usually decides
        return False
    return all(a[k] <= b[k + 1] and b[k] <= a[k + 1] for k in range(2, len(a), 2))


def contains(outer: Box, inner: Box) -> bool:
    return all(outer[k] <= inner[k] and inner[k + 1] <= outer[k + 1] for k in range(0, len(outer), 2))


def shared_size(a: Box, b: Box) -> int:
    size = 1
    for k in range(0, len(a), 2):
        extent = min(a[k + 1], b[k + 1]) - max(a[k], b[k]) + 1
        if extent <= 0:
            return 0
        size *= extent
    return size


def view_of(array: Any, box: Box) -> Any:
    return (array if array.ndim else array[None])[slices(box)]
