"""The writes to one storage, searchable by position and by box."""

from bisect import bisect_left
from collections.abc import Iterator
from functools import reduce
from typing import Generic, TypeVar

from adcc.compiler.boxes import Box, overlaps, union

Item = TypeVar("Item")
_FAN = 8


class Writes(Generic[Item]):
    """Each level has the boxes around groups of the level below, so a search passes over most of a time axis."""

    def __init__(self) -> None:
        self.positions: list[int] = []
        self._items: list[Item] = []
        self._levels: list[list[Box]] = [[]]
        self._tail: tuple[int, int, Box | None] = (0, 0, None)  # the hull of a stretch that was last asked for

    def add(self, position: int, item: Item, box: Box) -> None:
        self.positions.append(position)
        self._items.append(item)
        for level in self._levels:
            level.append(box)
            if len(level) % _FAN:
                return
            box = reduce(union, level[-_FAN:])
        self._levels.append([box])

    def first_from(self, position: int) -> float:
        at = bisect_left(self.positions, position)
        return self.positions[at] if at < len(self.positions) else float("inf")

    def last_before(self, position: int) -> int:
        at = bisect_left(self.positions, position)
        return self.positions[at - 1] if at else -1

    def overlapping(self, box: Box, start: int, stop: float = float("inf")) -> Iterator[tuple[Item, Box]]:
        """Those from `start` and before `stop`, the latest first."""
        low, high = bisect_left(self.positions, start), bisect_left(self.positions, stop)
        while high > low:
            if overlaps(found := self._levels[0][high - 1], box):
                yield self._items[high - 1], found
                high -= 1
                continue
            size, level = 1, 1
            while high % (size * _FAN) == 0 and not overlaps(self._levels[level][high // (size * _FAN) - 1], box):
                size, level = size * _FAN, level + 1
            high -= size

    def hull_from(self, start: int) -> Box | None:
        """A chain asks for one more write each time."""
        low, high, (first, last, box) = bisect_left(self.positions, start), len(self.positions), self._tail
        if box is None or not (0 <= first - low <= _FAN and 0 <= high - last <= _FAN):
            box = self.hull(start)
        else:
            box = reduce(union, self._levels[0][low:first] + self._levels[0][last:], box)
        self._tail = low, high, box
        return box

    def hull(self, start: int, stop: float = float("inf")) -> Box | None:
        low, high, boxes = bisect_left(self.positions, start), bisect_left(self.positions, stop), []
        while high > low:
            size, level = 1, 0
            while high % (size * _FAN) == 0 and high - size * _FAN >= low:
                size, level = size * _FAN, level + 1
            boxes.append(self._levels[level][high // size - 1])
            high -= size
        return reduce(union, boxes) if boxes else None
