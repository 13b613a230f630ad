"""The tape's knowledge of one piece of memory: what the backward pass will need, and saved copies of it."""

import functools
import math
from collections.abc import Sequence

from adcc.compiler.boxes import Box, empty_box, intersection, is_empty, shared_size, slices, union, whole_box
from adcc.ir.nodes import DUAL, GRAD
from adcc.runtime import memory
from adcc.runtime.commands import Restore
from adcc.runtime.monitors import monitors
from adcc.runtime.storage import Storage
from adcc.tape.foreign import LatestCopies
from adcc.tape.snapshot import Saved
from adcc.tape.spares import Loan
from adcc.tape.versions import Versions

LEAST_BOX = 16 << 10  # bytes; a smaller one is copied sooner than its elements are told apart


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

    @property
    def is_over_limit(self) -> bool:
        return self.bytes > self.limit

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
    """`needed` is only ever changed in place."""

    def __init__(self, arrays: Sequence[memory.Array], meter: Meter, loan: Loan, *, foreign: bool = False) -> None:
        self.arrays = [array if array.ndim else array[None] for array in arrays]
        self.foreign, self.is_on_host = foreign, not memory.on_device(arrays[0])
        self.whole = tuple(whole_box(self.arrays[0].shape))
        self.nbytes = self.arrays[0].nbytes
        self.needed = empty_box(self.arrays[0].ndim)
        self.saved_bytes = 0
        self._saved = empty_box(self.arrays[0].ndim)
        self._meter, self._loan = meter, loan
        self._last_box: Box = ()
        self._last_views: list[memory.Array] = []
        self._latest = LatestCopies()
        self._versions: dict[Box, Versions] = {}

    def add(self, array: memory.Array) -> None:
        """Saves it along with the others from now on."""
        self.arrays.append(array if array.ndim else array[None])
        self._last_box = ()
        self._versions.clear()

    def save_nothing(self) -> None:
        self.whole = tuple(empty_box(self.arrays[0].ndim))

    def need(self, box: Box) -> None:
        self.needed[:] = _with_need(tuple(self.needed), tuple(box))

    def before_write(self, box: Box) -> Saved | Restore | None:
        """Saves what a write within the box could destroy."""
        if box[0] > self.needed[1] or box[1] < self.needed[0]:
            return None
        self.needed[:], overlap = _after_write(tuple(self.needed), tuple(box))
        return None if overlap is None else self.save(overlap)

    def save(self, box: Box) -> Saved | Restore | None:
        if box != self._last_box:
            clipped = intersection(box, self.whole)
            if is_empty(clipped):
                return None
            self._saved = union(self._saved, clipped)
            self._last_box, self._last_views = tuple(box), self._views(clipped)
            self._latest.clear()
        if not self.foreign:
            return self._copy()
        if self._last_views[0].nbytes < LEAST_BOX or not self.is_on_host:
            return self._latest.current(None, self._copy)
        if (versions := self._versions.get(self._last_box)) and (version := versions.add(self._admit)):
            return version
        self._versions[self._last_box] = Versions(saved := self._copy())
        return saved

    def size_within(self, box: Box) -> int:
        """In bytes of values."""
        return shared_size(self.whole, box) * self.arrays[0].itemsize

    def needs_any(self, box: Box) -> bool:
        return shared_size(self.needed, box) > 0

    def admit_elements(self, box: Box, size: int) -> bool:
        """Counts bytes that another is about to save from within the box, and returns whether it should."""
        self._saved = union(self._saved, intersection(box, self.whole))
        return self._admit(size)

    def _admit(self, size: int) -> bool:
        self.saved_bytes += size
        if is_admitted := self._meter.admit(size):
            for monitor in monitors[-1:]:
                monitor.holding(self._loan, size)
        return is_admitted

    def disturbed(self) -> list[memory.Array]:
        """All that restoring could change."""
        return [] if is_empty(self._saved) else self._views(self._saved)

    def _copy(self) -> Saved:
        views = self._last_views
        self.saved_bytes += (size := views[0].nbytes * len(views))
        return Saved(views if self._meter.admit(size) else (), self._loan)

    def _views(self, box: Box) -> list[memory.Array]:
        where = slices(box)
        return [array[where] for array in self.arrays]
