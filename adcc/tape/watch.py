"""The tape's knowledge of one piece of memory: what the backward pass will need, and saved copies of it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from adcc.compiler.boxes import Box, empty_box, intersection, is_empty, slices, union, whole_box
from adcc.ir.nodes import DUAL, GRAD
from adcc.runtime import memory
from adcc.runtime.storage import Storage
from adcc.tape.spares import spares


def state_of(storage: Storage, duals: bool) -> list[memory.Array]:
    """The arrays that a forward launch may change: the values and, under second order, their tangents."""
    has_dual = duals and (storage.channels[GRAD] is not None or storage.channels[DUAL] is not None)
    return [storage.values, *([storage.channel(DUAL)] if has_dual else ())]


class Meter:
    """Counts the bytes saved. It `is_high` past its mark; past its `limit` copies are counted but no longer made."""

    def __init__(self, mark: float = math.inf, limit: float = math.inf) -> None:
        self.bytes = 0
        self.limit = limit
        self.set_mark(mark)

    def set_mark(self, mark: float) -> None:
        self._mark = mark
        self.is_high = self.bytes > mark

    def admit(self, size: int) -> bool:
        self.bytes += size
        self.is_high = self.bytes > self._mark
        return self.bytes <= self.limit


# A simulation that steps in place meets the same few boxes at every launch.


@functools.lru_cache(maxsize=1024)
def _with_need(needed: Box, box: Box) -> Box:
    return needed if is_empty(box) else union(needed, box)


@functools.lru_cache(maxsize=1024)
def _after_write(needed: Box, box: Box) -> tuple[Box, Box | None]:
    """What is still needed once the overlap has been saved, and that overlap."""
    overlap = tuple(intersection(needed, box))
    if is_empty(overlap):
        return needed, None
    return empty_box(len(box) // 2) if overlap == needed else needed, overlap


class Watch:
    """`needed` is only ever changed in place. `restored` covers all that was saved."""

    def __init__(self, arrays: Sequence[memory.Array], meter: Meter, *, foreign: bool = False) -> None:
        self.arrays = [array if array.ndim else array[None] for array in arrays]
        self.foreign = foreign
        self.whole = tuple(whole_box(self.arrays[0].shape))
        self.needed = empty_box(self.arrays[0].ndim)
        self.restored = empty_box(self.arrays[0].ndim)
        self._meter = meter
        self._last_box: Box = ()
        self._last_views: list[memory.Array] = []
        self._latest: Saved | None = None

    def save_nothing(self) -> None:
        self.whole = tuple(empty_box(self.arrays[0].ndim))

    def need(self, box: Box) -> None:
        self.needed[:] = _with_need(tuple(self.needed), tuple(box))

    def before_write(self, box: Box) -> Saved | None:
        """Saves what a write within the box could destroy."""
        self.needed[:], overlap = _after_write(tuple(self.needed), tuple(box))
        return None if overlap is None else self.save(overlap)

    def save(self, box: Box) -> Saved | None:
        if box != self._last_box:
            clipped = intersection(box, self.whole)
            if is_empty(clipped):
                return None
            self.restored = union(self.restored, clipped)
            self._last_box, self._last_views, self._latest = tuple(box), self._views(clipped), None
        if self._latest and self._latest.is_current():
            return self._latest
        views = self._last_views
        saved = Saved(views) if self._meter.admit(views[0].nbytes * len(views)) else None
        if saved and self.foreign:
            self._latest = saved
        return saved

    def present_state(self) -> Saved | None:
        """All that restoring could disturb."""
        return None if is_empty(self.restored) else Saved(self._views(self.restored))

    def size_of(self, box: Box) -> int:
        return 0 if is_empty(box) else sum(view.nbytes for view in self._views(box))

    def _views(self, box: Box) -> list[memory.Array]:
        where = slices(box)
        return [array[where] for array in self.arrays]


class Saved:
    _pairs: Sequence[tuple[memory.Array, memory.Array]] = ()

    def __init__(self, views: Sequence[memory.Array]) -> None:
        self._pairs = [(view, spares.copy_of(view)) for view in views]

    def __del__(self) -> None:
        for pair in self._pairs:
            spares.give_back(*pair)

    @property
    def nbytes(self) -> int:
        return sum(copy.nbytes for _, copy in self._pairs)

    def is_current(self) -> bool:
        return all(memory.known_equal(view, copy) for view, copy in self._pairs)

    def restore(self) -> None:
        for view, copy in self._pairs:
            if view.flags.writeable or memory.on_device(view):
                memory.copy(view, copy)
            elif not self.is_current():
                # It changed, so it is a read-only view of memory that is writable.
                view.flags.writeable = True
                np.copyto(view, copy)
                view.flags.writeable = False
