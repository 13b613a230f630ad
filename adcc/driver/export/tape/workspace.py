"""Finds room in one block of memory for all that a function keeps for a while."""

import bisect
from collections.abc import Container, Sequence

from adcc.driver.export.tape.operations import Allocation, Operation

_ALIGNMENT = 16


def lay_out(
    operations: Sequence[Operation], fields: Container[Allocation], limit: float
) -> tuple[dict[Allocation, int], int]:
    """The offset of each allocation but the `fields`, and the bytes in all.

    If the `limit` allows, those that begin between two ends lie side by side, so that a loop's saves have a stride.
    """
    regular = _first_fit(operations, fields, in_groups=True)
    return regular if regular[1] <= limit else _first_fit(operations, fields, in_groups=False)


def _first_fit(
    operations: Sequence[Operation], fields: Container[Allocation], *, in_groups: bool
) -> tuple[dict[Allocation, int], int]:
    last = {place: time for time, operation in enumerate(operations) for place in operation.places}
    offsets: dict[Allocation, int] = {}
    holes, top, waiting = [(0, 2**63)], 0, dict[Allocation, None]()
    for time, operation in enumerate(operations):
        places = [place for place in dict.fromkeys(operation.places) if place and place not in fields]
        waiting.update((place, None) for place in places if place not in offsets)
        ending = [place for place in places if last[place] == time]
        if waiting and (ending or not in_groups):
            start = _take(holes, sum(_rounded(place.size) for place in waiting))
            for place in waiting:
                offsets[place], start = start, start + _rounded(place.size)
            top, waiting = max(top, start), {}
        for place in ending:
            _free(holes, offsets[place], offsets[place] + _rounded(place.size))
    return offsets, top


def _take(holes: list[tuple[int, int]], size: int) -> int:
    number = next(k for k, (start, stop) in enumerate(holes) if start + size <= stop)
    start, stop = holes[number]
    holes[number : number + 1] = [(start + size, stop)] * (start + size < stop)
    return start


def _rounded(size: int) -> int:
    return size + -size % _ALIGNMENT


def _free(holes: list[tuple[int, int]], start: int, stop: int) -> None:
    first = last = bisect.bisect(holes, (start, stop))
    if first and holes[first - 1][1] == start:
        first -= 1
        start = holes[first][0]
    if holes[last][0] == stop:
        stop, last = holes[last][1], last + 1
    holes[first:last] = [(start, stop)]
