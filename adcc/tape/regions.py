"""Sets of an array's elements as a few boxes, and copies of boxes. All of this is native: see `native/words.py`."""

from __future__ import annotations

from ctypes import Structure

from adcc.runtime.cuda.queue import COPY, MOVE_WORDS, Move
from adcc.runtime.native.cpython import CONTENTS, new_bytes
from adcc.runtime.native.words import Object, Word, call, inline, memcpy, native, record, stack

MOST_BOXES = 6
MOST_ENDS = 128  # NumPy's arrays have at most 64 axes
_HEAD = 2  # words of a saved copy before its box: the addresses of its `Grid` and of its contents


@record
class Grid(Structure):
    """An array. A box in it has `ends` words, as in `compiler/boxes.py`.

    `axes` has two words for each axis, the one with the shortest stride first: where its ends are in a box, and its
    stride in bytes. An array on a device has its `mover`, and the `first_word` of a block for that.
    """

    ends: Word
    whole: Word
    base: Word
    itemsize: Word
    axes: Word
    mover: Word
    first_word: Word


def region_words(ends: int) -> int:
    """A region is a count, and that many boxes. It has room for one more while it merges two."""
    return 1 + (MOST_BOXES + 1) * ends


@inline
def box_at(region: Word, k: Word, ends: Word) -> Word:
    return region + 8 + 8 * k * ends


@inline
def assign(box: Word, other: Word, ends: Word) -> None:
    for k in range(ends):
        box[k] = other[k]


@inline
def intersect(box: Word, a: Word, b: Word, ends: Word) -> Word:
    """Returns whether anything is left. If not, `box` is in no particular state."""
    for k in range(0, ends, 2):
        low, high = max(a[k], b[k]), min(a[k + 1], b[k + 1])
        if low > high:
            return False
        box[k], box[k + 1] = low, high
    return True


@inline
def widen(box: Word, other: Word, ends: Word) -> None:
    for k in range(0, ends, 2):
        box[k], box[k + 1] = min(box[k], other[k]), max(box[k + 1], other[k + 1])


@inline
def contains(outer: Word, inner: Word, ends: Word) -> Word:
    for k in range(0, ends, 2):
        if outer[k] > inner[k] or outer[k + 1] < inner[k + 1]:
            return False
    return True


@inline
def volume(box: Word, ends: Word) -> Word:
    size = 1
    for k in range(0, ends, 2):
        size *= box[k + 1] - box[k] + 1
    return size


@native
def _waste(a: Word, b: Word, ends: Word) -> Word:
    """How many elements of the box around both are in neither."""
    around, first, second, shared = 1, 1, 1, 1
    for k in range(0, ends, 2):
        around *= max(a[k + 1], b[k + 1]) - min(a[k], b[k]) + 1
        shared *= max(min(a[k + 1], b[k + 1]) - max(a[k], b[k]) + 1, 0)
        first *= a[k + 1] - a[k] + 1
        second *= b[k + 1] - b[k] + 1
    return around - first - second + shared


@inline
def _remove(region: Word, k: Word, ends: Word) -> None:
    region[0] -= 1
    assign(box_at(region, k, ends), box_at(region, region[0], ends), ends)


@native
def join(region: Word, box: Word, ends: Word) -> Word:
    """Merges the box, which it may change, with those that it fits exactly. Returns whether there is one too many."""
    k = 0
    while k < region[0]:
        other = box_at(region, k, ends)
        if contains(other, box, ends):
            return False
        if _waste(other, box, ends):
            k += 1
        else:
            widen(box, other, ends)
            _remove(region, k, ends)
            k = 0
    assign(box_at(region, k, ends), box, ends)
    region[0] += 1
    return region[0] > MOST_BOXES


@native
def coarsen(region: Word, ends: Word) -> None:
    """Merges the two boxes that waste least."""
    least, kept, gone = -1, 0, 0
    for j in range(1, region[0]):
        for i in range(j):
            waste = _waste(box_at(region, i, ends), box_at(region, j, ends), ends)
            if least < 0 or waste < least:
                least, kept, gone = waste, i, j
    widen(box_at(region, kept, ends), box_at(region, gone, ends), ends)
    _remove(region, gone, ends)


@native
def remove_smallest(region: Word, ends: Word) -> None:
    smallest = 0
    for k in range(1, region[0]):
        if volume(box_at(region, k, ends), ends) < volume(box_at(region, smallest, ends), ends):
            smallest = k
    _remove(region, smallest, ends)


@native
def overlap(found: Word, region: Word, box: Word, ends: Word) -> Word:
    """Finds the box around all that the two share, and returns whether there is any."""
    part, is_found = stack(MOST_ENDS), False
    for k in range(region[0]):
        if intersect(part if is_found else found, box_at(region, k, ends), box, ends):
            if is_found:
                widen(found, part, ends)
            is_found = True
    return is_found


@native
def remove_within(region: Word, box: Word, ends: Word) -> None:
    """The boxes that lie wholly within this one."""
    k = 0
    while k < region[0]:
        if contains(box, box_at(region, k, ends), ends):
            _remove(region, k, ends)
        else:
            k += 1


@native
def _move_on_device(grid: Grid, box: Word, copy: Word, is_restore: Word) -> None:
    move: Move = stack(MOVE_WORDS)
    place, count, axes, axis = grid.base, 1, grid.axes, move + 40
    move.queue, move.filling, move.item, move.operation, move.rank = grid.first_word, 0, grid.itemsize, COPY, 0
    for k in range(0, grid.ends, 2):
        extent, stride = box[axes[k] + 1] - box[axes[k]] + 1, axes[k + 1]
        place += box[axes[k]] * stride
        if extent > 1 and move.rank and stride == axis[0] * axis[2 - is_restore]:
            axis[0] *= extent
        elif extent > 1:
            axis, move.rank = axis + 24, move.rank + 1
            axis[0], axis[2 - is_restore], axis[1 + is_restore] = extent, stride, count * grid.itemsize
        count *= extent
    move.to, move.source, move.count = place if is_restore else copy, copy if is_restore else place, count
    call(grid.mover, move)


@native
def _move(grid: Grid, box: Word, copy: Word, is_restore: Word) -> None:
    """Between the array and a dense copy of the box, in runs that are as long as the strides allow."""
    if grid.mover:
        _move_on_device(grid, box, copy, is_restore)
        return
    place, run, first, axes = grid.base, grid.itemsize, 0, grid.axes
    counters = stack(MOST_ENDS)
    for k in range(0, grid.ends, 2):
        place += box[axes[k]] * axes[k + 1]
        counters[k] = 0
    while first < grid.ends and (axes[first + 1] == run or box[axes[first]] == box[axes[first] + 1]):
        run *= box[axes[first] + 1] - box[axes[first]] + 1
        first += 2
    while True:
        memcpy(place if is_restore else copy, copy if is_restore else place, run)
        copy, k = copy + run, first
        while k < grid.ends and counters[k] == box[axes[k] + 1] - box[axes[k]]:
            place -= counters[k] * axes[k + 1]
            counters[k], k = 0, k + 2
        if k == grid.ends:
            return
        place += axes[k + 1]
        counters[k] += 1


@native
def saved_copy(grid: Grid, box: Word, room: Word) -> Object:
    """The block for `restore`, or 0 if there is no memory. With no other `room`, it holds the contents itself."""
    size = 8 * (_HEAD + grid.ends)
    block = new_bytes(0, size if room else size + volume(box, grid.ends) * grid.itemsize)
    if block:
        words = block + CONTENTS
        words[0], words[1] = grid, room if room else words + size
        assign(words + 8 * _HEAD, box, grid.ends)
        _move(grid, box, words[1], False)
    return block


@native
def restore(block: Word) -> Word:
    _move(block[0], block + 8 * _HEAD, block[1], True)
    return 0
