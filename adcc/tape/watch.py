"""The tape's knowledge of one piece of memory: what the backward pass will need, and saved copies of it."""

import ctypes
import functools
import math
from array import array as Words
from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

from adcc.compiler import bytecode
from adcc.compiler.boxes import Box, intersection, is_empty, shared_size, slices, union, whole_box
from adcc.ir.nodes import DUAL, GRAD
from adcc.runtime import memory, native
from adcc.runtime.commands import Restore
from adcc.runtime.cuda.queue import MOST_AXES
from adcc.runtime.monitors import monitors
from adcc.runtime.storage import Storage
from adcc.tape import regions, sweep
from adcc.tape.foreign import LatestCopies
from adcc.tape.snapshot import Saved
from adcc.tape.spares import Loan
from adcc.tape.sweep import LEAST_BOX, Gauge, Ledger, Watched
from adcc.tape.versions import Versions

_VAST = 2**62
_BYTES_FOR_A_MARK = 2 << 10


def state_of(storage: Storage, duals: bool) -> list[memory.Array]:
    """The arrays that a forward launch may change: the values and, under second order, their tangents."""
    has_dual = duals and (storage.channels[GRAD] is not None or storage.channels[DUAL] is not None)
    return [storage.values, *([storage.channel(DUAL)] if has_dual else ())]


@functools.cache
def natives() -> SimpleNamespace:
    """The functions of `sweep.py` that Python calls, and the address of the one that puts a copy back."""
    word, calls = (
        ctypes.c_int64,
        (sweep.need, sweep.need_whole, sweep.needed_part, sweep.release, sweep.save_before_write),
    )
    # Every first tape waits for this. Launches that come often take `express.py`'s own copy, which is optimised.
    address = native.compiled(sweep.sweep, regions.restore, *calls, quick=True).address
    found = {f.__name__: ctypes.PYFUNCTYPE(word, *[word] * f.__code__.co_argcount)(address(f.__name__)) for f in calls}
    found["sweep"] = ctypes.PYFUNCTYPE(word, word, ctypes.py_object, word, word)(address("sweep"))
    return SimpleNamespace(**found, restore_address=address("restore"))


class Meter(Gauge):
    """Counts the bytes saved. It `is_high` past its mark; past its `limit` copies are counted but no longer made."""

    def __init__(self, mark: float = math.inf, limit: float = math.inf) -> None:
        self.limit, self.ceiling = limit, int(min(limit, _VAST))
        self.set_mark(mark)

    def set_mark(self, mark: float) -> None:
        self.mark = int(min(mark, _VAST))

    @property
    def is_high(self) -> bool:
        return self.bytes > self.mark

    @property
    def is_over_limit(self) -> bool:
        return self.bytes > self.limit

    def admit(self, size: int) -> bool:
        self.bytes += size
        return self.bytes <= self.limit


class Account(NamedTuple):
    """Where a watch's copies are listed, counted and kept."""

    ledger: Ledger
    meter: Meter
    loan: Loan


@functools.lru_cache(maxsize=1024)
def _first_words(shape: tuple[int, ...], strides: tuple[int, ...]) -> Words:
    """A watch's whole box, the box of what it has saved, room for any other, its axes, and its three regions."""
    axes = [word for stride, k in sorted(zip(strides, range(len(shape)), strict=True)) for word in (2 * k, stride)]
    boxes = whole_box(shape) + [_VAST, -_VAST] * 2 * len(shape)
    return Words("q", boxes + axes + [0] * 3 * regions.region_words(2 * len(shape)))


class Watch:
    """Its `state` is shared with native code. The commands that that makes have the `subject`, which keeps it alive."""

    account: Account

    def __init__(self, arrays: Sequence[memory.Array], *, foreign: bool = False) -> None:
        self.arrays = [array if array.ndim else array[None] for array in arrays]
        values = self.arrays[0]
        self.foreign, self.is_on_host, self.nbytes = foreign, not memory.on_device(values), values.nbytes
        self._first_words = _first_words(values.shape, values.strides)
        self._words = words = self._first_words[:]
        self._ends = ends = 2 * values.ndim
        self.whole: Box = tuple(words[:ends])
        start, step = words.buffer_info()[0], 8 * ends
        self.state = state = Watched(ends, start, 0, values.itemsize, start + 3 * step, needed=start + 4 * step)
        self.subject = state, words, values
        state.saved, state.is_foreign, state.subject = start + step, foreign, id(self.subject)
        state.added = state.needed + 8 * regions.region_words(ends)
        state.zeroed = state.added + 8 * regions.region_words(ends)
        self.is_reserved = memory.reservation(values) is not None  # only Python knows how much of it to copy
        is_plain = not (foreign or self.is_reserved) and len(arrays) == 1 and values.flags.writeable
        if is_plain and (self.is_on_host or ends <= 2 * MOST_AXES):
            state.base, state.can_copy = memory.address(values), True
            state.mover, state.first_word = (0, 0) if self.is_on_host else values.device.mover
        self.least_logged = state.least_logged = LEAST_BOX if self.is_on_host else values.device.least_logged_box
        self.address, self._box = ctypes.addressof(state), start + 2 * step
        self._last_box: Box = ()
        self._last_views: list[memory.Array] = []
        self._latest = LatestCopies()
        self._versions: dict[Box, Versions] = {}

    def reset(self) -> None:
        """For another undo log."""
        self._words[:], self._last_box, self.state.is_whole, self.state.saved_bytes = self._first_words, (), False, 0
        del self.account

    @property
    def saved_bytes(self) -> int:
        return self.state.saved_bytes

    def start_marks(self, storage: Storage) -> None:
        """They stop once they would take a good part of the time that clearing the gradient does."""
        is_marked = bytecode.is_marked(self.nbytes) and self.is_on_host and storage.channels[GRAD] is not None
        self.state.marks_left = math.ceil(self.nbytes / _BYTES_FOR_A_MARK) if is_marked else 0

    def marks(self) -> tuple[tuple[Box, ...], ...] | None:
        """Where adjoints may add to the gradient, and where they then zero it. None if that is not known."""
        if not self.state.marks_left:
            return None
        words, ends, size = self._words, self._ends, regions.region_words(self._ends)
        starts = [range(at + 1, at + 1 + words[at] * ends, ends) for at in (4 * ends + size, 4 * ends + 2 * size)]
        return tuple([tuple([tuple(words[start : start + ends]) for start in region]) for region in starts])

    def add(self, array: memory.Array) -> None:
        """Saves it along with the others from now on."""
        self.arrays.append(array if array.ndim else array[None])
        self._last_box, self.state.can_copy = (), False
        self._versions.clear()

    def save_nothing(self) -> None:
        self.whole = (0, -1) * (self._ends // 2)
        self._words[: self._ends] = Words("q", self.whole)

    def need(self, box: Box) -> None:
        if self._pass(box):
            natives().need(self.address, self._box)

    def before_write(self, box: Box) -> Saved | Restore | None:
        """Saves what a write within the box could destroy."""
        if not self.needs_any(box):
            return None
        natives().release(ctypes.addressof(self.account.ledger), self.address, self._box)
        return self.save(tuple(self._words[2 * self._ends : 3 * self._ends]))

    def saves_natively(self, box: Box) -> bool:
        """Tries what `before_write` does, and lists the commands. It fails for all but plain copies."""
        return not self._pass(box) or natives().save_before_write(
            ctypes.addressof(self.account.ledger), self.address, self._box
        )

    def save(self, box: Box) -> Saved | Restore | None:
        if box != self._last_box:
            clipped = intersection(box, self.whole)
            if is_empty(clipped):
                return None
            self._note_saved(clipped)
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
        """Leaves the box around that part for native code."""
        return bool(self._words[4 * self._ends] and self._pass(box) and natives().needed_part(self.address, self._box))

    def admit_elements(self, box: Box, size: int) -> bool:
        """Counts bytes that another is about to save from within the box, and returns whether it should."""
        self._note_saved(intersection(box, self.whole))
        return self._admit(size)

    def disturbed(self) -> list[memory.Array]:
        """All that restoring could change."""
        return self._views(self._words[self._ends : 2 * self._ends]) if self._words[self._ends] < _VAST else []

    def _pass(self, box: Box) -> bool:
        """Puts the box where native code finds it, unless none of it lies in the array."""
        clipped = _clipped(tuple(box), self.whole)
        if clipped:
            self._words[2 * self._ends : 3 * self._ends] = clipped
        return bool(clipped)

    def _note_saved(self, box: Box) -> None:
        saved = slice(self._ends, 2 * self._ends)
        self._words[saved] = Words("q", union(self._words[saved], box))

    def _admit(self, size: int) -> bool:
        self.state.saved_bytes += size
        if is_admitted := self.account.meter.admit(size):
            for monitor in monitors[-1:]:
                monitor.holding(self.account.loan, size)
        return is_admitted

    def _copy(self) -> Saved:
        views = self._last_views
        self.state.saved_bytes += (size := memory.in_use(views[0]).nbytes * len(views))
        return Saved(views if self.account.meter.admit(size) else (), self.account.loan)

    def _views(self, box: Box) -> list[memory.Array]:
        where = slices(box)
        return [array[where] for array in self.arrays]


@functools.lru_cache(maxsize=1024)  # a simulation that steps in place meets the same few boxes at every launch
def _clipped(box: Box, whole: Box) -> Words | None:
    return None if is_empty(clipped := intersection(box, whole)) else Words("q", clipped)
