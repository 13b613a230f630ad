"""Finds room in one block of memory for all that a function keeps for a while."""

import bisect
from collections.abc import Container, Sequence

from adcc.driver.export.tape.operations import Allocation, Operation

_LARGE_ALIGNMENT, _SMALL_ALIGNMENT = 256, 16


def lay_out(operations: Sequence[Operation], fields: Container[Allocation]) -> tuple[dict[Allocation, int], int]:
    """The offset of each allocation but the `fields`, and the bytes in all. Saves form a stack, so offsets stride."""
    last = {place: time for time, operation in enumerate(operations) for place in operation.places}
    offsets: dict[Allocation, int] = {}
    holes, top = [(0, 2**63)], 0
    for time, operation in enumerate(operations):
        places = [place for place in dict.fromkeys(operation.places) if place and place not in fields]
        for place in (place for place in places if place not in offsets):
            size = _rounded(place.size)
            number = next(k for k, (start, stop) in enumerate(holes) if start + size <= stop)
            start, stop = holes[number]
            holes[number : number + 1] = [(start + size, stop)] * (start + size < stop)
            offsets[place], top = start, max(top, start + size)
        for place in (place for place in places if last[place] == time):
            _free(holes, offsets[place], offsets[place] + _rounded(place.size))
    return offsets, top


def _rounded(size: int) -> int:
    return size + -size % (_LARGE_ALIGNMENT if size > 16 * _LARGE_ALIGNMENT else _SMALL_ALIGNMENT)


def _free(holes: list[tuple[int, int]], start: int, stop: int) -> None:
    first = last = bisect.bisect(holes, (start, stop))
    if first and holes[first - 1][1] == start:
        first -= 1
        start = holes[first][0]
    if holes[last][0] == stop:
        stop, last = holes[last][1], last + 1
    holes[first:last] = [(start, stop)]
