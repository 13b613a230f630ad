"""The latest launches and host writes, from which `kernel.grad` works out what its launch saw (see `chains/`).

Most programs never call `grad`, so a launch only appends its source and its scalars. All else is done once for a
batch of them, in `grant`. A storage is copied before its first write in a *generation*; a replay gives the rest.
The log keeps no program, field or array alive.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, Literal

import numpy as np

from adcc.ir.nodes import GRAD, Buffer
from adcc.runtime import memory
from adcc.runtime.copies import SMALL, Copies, Kept, sample
from adcc.runtime.storage import Storage

SEGMENT = 4 << 20  # bytes of entries; two whole segments are kept besides the one being filled
STATE = 64 << 20  # of the storages that one generation copies
_GIVEN = 16 << 20  # of the arrays from the host, after which a new generation starts
_ENTRY, _SOURCE, _BATCH = 128, 1024, 512
_MOST_THINNED = _MOST_SOURCES = 1024
_SWITCH = 256 << 10  # the credit that going from replayable launches to others costs
_SLOW = 32 << 10
_LONG_LOOP = 4096
_TAIL = 512
INLINE = 512  # bytes that the host writes, which are kept in the entry itself

Place = tuple[int, tuple[int, ...], np.dtype]  # the address, shape and type of a foreign array
_discard = deque[Any](maxlen=0).extend


@dataclass(eq=False)
class Origin:
    """Programs of one `family` differ only in captured Python values, which follow their `explicit` scalars."""

    family: Hashable = None
    explicit: int = 0
    is_evicted: bool = False  # dropped for another of its family, so no other program can stand in for it
    is_stale: bool = False  # its kernel compiles anew, perhaps for fields that have since got gradients
    is_lost: bool = False  # it has launches of which the log has no trace
    clears: Literal["", "all", "some"] = ""  # of the old values that it overwrites, if it has no `grad` to call


class Writer:
    """May append `left` more entries without asking."""

    __slots__ = ("batch", "extend", "left", "weight")

    def __init__(self, weight: int = _ENTRY) -> None:
        self.left, self.batch, self.weight = 0, 1, weight
        self.extend: Callable[[Any], None] = _discard


class Track(Writer):
    """Stands for a storage, and writes the host's entries for it: (index, value, `read_at`, element's read).

    None is a lost value. One that is bytes is followed by its type and shape.
    """

    __slots__ = ("copied_in", "gradient_writes", "is_chained", "read_at", "reads", "seeded", "storage", "wiped")

    def __init__(self, storage: Storage, forget: Callable[[Any], object]) -> None:
        super().__init__(2 * _ENTRY + (size if (size := storage.values.nbytes) <= INLINE else 0))
        self.storage = weakref.ref(storage, forget)
        self.copied_in = -1
        self.is_chained = False  # used by a launch that can be replayed
        self.read_at = -1  # the position of the host's latest read of all elements
        self.reads: dict[Any, int] = {}  # the same by element; under None, for those that were dropped
        self.seeded = self.wiped = -1  # the count of `grad` calls when the program last set, or zeroed, its gradient
        self.gradient_writes: list[tuple[int, ...] | None] = []  # since the latest of those calls

    def element_read_at(self, index: tuple[int, ...] | None) -> int:
        return -1 if index is None else self.reads.get(index, self.reads.get(None, -1))

    def note_gradient(self, calls: int, index: tuple[int, ...] | None, *, is_zero: bool) -> None:
        if max(self.seeded, self.wiped) != calls:
            self.gradient_writes = []
        self.gradient_writes[_BATCH:] = [index if len(self.gradient_writes) < _BATCH else None]
        if is_zero:
            self.wiped = calls
        else:
            self.seeded = calls


class Source(Writer):
    """A program on certain storages. `memory` has a track for each buffer, or its number among the foreign arrays.

    An entry is the launch's inputs or, with foreign arrays, (inputs, places, contents). An `opaque` one cannot be
    replayed: it ran on a tape, or computed values from gradients.
    """

    __slots__ = (
        "arrays",
        "is_quick",
        "is_taped",
        "kept",
        "large",
        "memory",
        "name",
        "opaque",
        "origin",
        "program",
        "written",
    )

    def __init__(self, program: Any, memory: dict[Buffer, Track | int], sizes: Sequence[int], is_taped: bool) -> None:
        super().__init__(
            _ENTRY + 16 * len(program.kernel.inputs) + sum(_ENTRY + (n if n <= SMALL else 256) for n in sizes)
        )
        self.program, self.origin, self.name = weakref.ref(program), program.origin, program.kernel.name
        self.memory, self.is_taped = memory, is_taped
        self.arrays = tuple([memory[buffer] for buffer in program.arrays])
        self.opaque = is_taped or program.reads_gradients
        self.written = [track for buffer in program.writes if isinstance(track := memory[buffer], Track)]
        self.kept = [buffer in program.reads for buffer, place in memory.items() if isinstance(place, int)]
        self.large = sum(size for size, kept in zip(sizes, self.kept, strict=True) if kept and size > SMALL)
        self.is_quick = True  # in this batch, large arrays are only sampled


UNKNOWN = (None, None, sys.maxsize, -1)  # a write by the host of which nothing is kept
COPY = Writer()  # its entries are (track, kept): the storage's values at that point


class Log:
    """`entries` alternates writers and what they wrote. A position counts pairs, from the first that was ever added.

    Of the entries that were dropped, `thinned` has each writer's last, with its position.
    """

    def __init__(self, *, makes_copies: bool = True) -> None:
        self.entries: list[Any] = []
        self.base = 0
        self.thinned: dict[Any, tuple[int, Any]] = {}
        self.starts = [0]  # of generations
        self.calls = 0  # of `grad`
        self.watched: dict[int, Track] = {}  # by the storage's id: those that a logged launch has used
        self.copies = Copies()
        self.lock = threading.RLock()
        self.on_drop: list[Callable[[], None]] = []
        self._makes_copies = makes_copies
        self._tracks: dict[int, Track] = {}
        self._sources: weakref.WeakKeyDictionary[Any, dict[Hashable, Source]] = weakref.WeakKeyDictionary()
        self._granted: dict[Writer, None] = {}
        self._muted: dict[Writer, None] = {}
        self._skipping: dict[Writer, None] = {}
        self._launched_at = 0  # the position of the latest grant to a launch
        self._segments: deque[tuple[int, set[Writer]]] = deque()  # where each whole one ends, and who wrote to it
        self._writers: set[Writer] = set()
        self._weight = self._generation = self._state_bytes = self._given_bytes = 0
        self._was_opaque = False

    @property
    def end(self) -> int:
        return self.base + len(self.entries) // 2

    def track(self, storage: Storage) -> Track:
        key, tracks, watched = id(storage), self._tracks, self.watched
        if key not in tracks:
            tracks.setdefault(key, Track(storage, lambda _: (tracks.pop(key, None), watched.pop(key, None))))
        return tracks[key]

    def source(self, program: Any, arrays: Sequence[Storage], *, is_taped: bool = False) -> Source:
        key: Any = is_taped
        for array in arrays:
            key = (key, array.values.shape, array.values.dtype) if array.foreign else (key, self.track(array))
        known = self._sources.get(program) or self._sources.setdefault(program, {})
        if (source := known.get(key)) is None:
            if len(known) >= _MOST_SOURCES:
                known.clear()
            numbers, storages = count(), program.storages(arrays).items()
            memory = {b: next(numbers) if s.foreign and b in program.arrays else self.track(s) for b, s in storages}
            source = known[key] = Source(program, memory, [a.values.nbytes for a in arrays if a.foreign], is_taped)
        return source

    def add(self, source: Source, inputs: Any, arrays: Sequence[Storage], contents: Any = None) -> None:
        """Call it before a launch that can be replayed."""
        if source.left <= 0:
            self.grant(source)
        source.left -= 1
        if source.kept and source.extend is not _discard:
            places, kept = list[Place](), list[Any]()
            for array in arrays:
                if array.foreign:
                    values = array.values
                    places.append((address_of(array), values.shape, values.dtype))
                    is_wanted = contents is None and not source.is_taped and source.kept[len(kept)]
                    kept.append(self._contents(source, values) if is_wanted else None)
            inputs = tuple(inputs), tuple(places), contents or tuple(kept)
        source.extend((source, inputs))

    def contents(self, source: Source, arrays: Sequence[memory.Array]) -> tuple[bytes | Kept | None, ...]:
        """Of foreign arrays, which the host can change unseen."""
        return tuple([self._contents(source, a) if kept else None for a, kept in zip(arrays, source.kept, strict=True)])

    def _contents(self, source: Source, array: memory.Array) -> bytes | Kept | None:
        is_here = isinstance(array, np.ndarray)
        if is_here and array.nbytes <= SMALL:
            return array.tobytes()
        if is_here and source.is_quick:
            return sample(array)
        kept = self._given(array)
        kept.sample = sample(array)
        return kept

    def _given(self, array: memory.Array) -> Kept:
        with self.lock:
            kept = self.copies.keep(array) if array.nbytes <= _GIVEN else Kept(None)
            self._given_bytes += 0 if kept.array is None else array.nbytes
            if self._given_bytes > _GIVEN:
                self._revoke(self._granted)  # so that the next entry starts a generation
            return kept

    def write(self, track: Track, index: tuple[int, ...] | None, value: Any) -> None:
        """Call it before the host writes values."""
        if track.left <= 0 and not self._skips(track):
            self.grant(track)
        track.left -= 1
        if not track.is_chained:
            return track.extend((track, UNKNOWN))
        if memory.is_array(value):
            if value.nbytes <= INLINE and not memory.on_device(value):
                return track.extend((track, (index, value.tobytes(), track.read_at, -1, value.dtype, value.shape)))
            value = self._given(value) if value.nbytes <= self.copies.credit else None
        return track.extend((track, (index, value, track.read_at, track.element_read_at(index))))

    def _skips(self, track: Track) -> bool:
        """A long loop of writes would push the launches out, so the rest of it is one write, whose value is lost."""
        if track.batch < _BATCH:
            return False
        with self.lock:
            if track not in self._skipping:
                if self.end - self._launched_at < _LONG_LOOP:
                    return False
                if self._granted.keys() - self.watched.values():  # only a new grant shows that they still launch
                    self._revoke(self._granted)
                    self._launched_at = self.end - _LONG_LOOP + _BATCH
                    return False
                self.grant(track)
                self.entries.extend((track, UNKNOWN))
                track.copied_in, self._skipping[track] = -1, None
            track.extend, track.left = _discard, sys.maxsize
            return True

    def write_unseen(self, track: Track, index: tuple[int, ...] | None) -> None:
        """For a write on a tape, which may be undone without notice."""
        if track.copied_in >= 0 or self._skipping:
            with self.lock:
                self._revoke(self._granted if track.copied_in >= 0 else {})
                self._revoke(self._skipping)
                track.copied_in = -1
        self.mark(track, (index, None, track.read_at, track.element_read_at(index)) if track.is_chained else UNKNOWN)

    def write_gradient(self, track: Track, index: tuple[int, ...] | None, value: Any) -> None:
        is_zero = not (value.size and (value.flat[0] or value.any())) if isinstance(value, np.ndarray) else not value
        track.note_gradient(self.calls, index, is_zero=is_zero)

    def note_cleared(self) -> None:
        """Every field's gradient has been zeroed."""
        for track in list(self.watched.values()) if self.calls else ():
            if (storage := track.storage()) is not None and storage.channels[GRAD] is not None:
                track.note_gradient(self.calls, None, is_zero=True)

    def note_reversal(self) -> None:
        """Call it when `grad` is called. What the host writes after that needs entries of its own."""
        self.copies.refill()
        self._launched_at = self.end
        self._revoke(self._skipping)

    def mark(self, writer: Writer, entry: Any) -> None:
        """Adds an entry that needs no copy."""
        self.entries.extend((writer, entry))
        self._writers.add(writer)
        self._weight += writer.weight
        if self._weight >= SEGMENT:
            with self.lock:
                self._close_segment()

    def grant(self, writer: Writer) -> None:
        with self.lock:
            self.copies.earn()
            if not isinstance(writer, Track):
                self._launched_at = self.end
                self._revoke(self._skipping)
            if self._weight >= SEGMENT:
                self._close_segment()
            elif self._given_bytes > _GIVEN:
                self.start_generation()
            if isinstance(writer, Source) and not self._admit(writer):
                if len(self._muted) >= _MOST_SOURCES:
                    self._revoke(self._muted)
                writer.extend, writer.left, writer.is_quick, self._muted[writer] = _discard, _BATCH, True, None
                return
            written = writer.written if isinstance(writer, Source) else [writer] if isinstance(writer, Track) else []
            opaque = isinstance(writer, Source) and writer.opaque
            if written and opaque != self._was_opaque and self.copies.spend(_SWITCH):
                self._revoke(self._granted)  # what an opaque launch leaves is known only from a later copy
                self._was_opaque = opaque
            for track in written:
                if not (isinstance(writer, Source) and writer.is_taped) and track.is_chained:
                    self._copy(track)
                if opaque:
                    track.copied_in = -1
            writer.extend, writer.left, writer.batch = self.entries.extend, writer.batch, min(2 * writer.batch, _BATCH)
            if isinstance(writer, Source) and writer.large and not writer.is_taped:
                # Going by the slow way costs as much as a copy of some size, so that is paid for too.
                is_paid = self.copies.credit >= writer.left * (writer.large + _SLOW)
                writer.is_quick = not (is_paid and self.copies.spend(writer.left * _SLOW))
            self._weight += writer.left * writer.weight
            self._weight += _SOURCE * (writer not in self._writers)
            self._granted[writer] = None
            self._writers.add(writer)

    def _admit(self, source: Source) -> bool:
        """A kernel with no gradients matters only if it writes what one with gradients has used."""
        program = source.program()
        assert program is not None
        if not (program.is_differentiable or any(id(track.storage()) in self.watched for track in source.written)):
            return False
        for track in source.memory.values():
            if isinstance(track, Track):
                if not track.is_chained and not source.opaque:
                    track.is_chained, track.left = True, 0
                if (key := id(track.storage())) not in self.watched:
                    self.watched[key] = track
                    self._revoke(self._muted)
        return True

    def _copy(self, track: Track) -> None:
        storage = track.storage()
        if self._makes_copies and storage is not None and track.copied_in != self._generation:
            track.copied_in = self._generation
            if self._state_bytes + storage.nbytes <= STATE:
                kept = self.copies.keep(storage.values)
                if kept.array is not None:
                    self._state_bytes += storage.nbytes
                    self.entries.extend((COPY, (track, kept)))
                    self._weight += 2 * _ENTRY

    def _revoke(self, writers: dict[Writer, None]) -> None:
        for writer in writers:
            if writer.extend is not _discard:
                self._weight -= max(writer.left, 0) * writer.weight
            writer.left = 0
        writers.clear()

    def start_generation(self) -> None:
        with self.lock:
            self._revoke(self._granted)
            self._generation += 1
            self._state_bytes = self._given_bytes = 0
            if self.starts[-1] != self.end:
                self.starts.append(self.end)

    def _close_segment(self) -> None:
        self.start_generation()
        self._segments.append((self.end, self._writers))
        self._weight, self._writers = 0, set()
        if len(self._segments) > 2 and self._makes_copies:
            self._drop(*self._segments.popleft())

    def _drop(self, end: int, writers: set[Writer]) -> None:
        size = 2 * (end - self.base)
        for first in (max(size - _TAIL, 0), 0):  # in a loop, every writer is among the last few
            last = dict(zip(self.entries[first:size:2], count(first, 2)))
            if writers <= last.keys():
                break
        last.pop(COPY, None)
        for writer, at in sorted(last.items(), key=lambda pair: pair[1]):
            self.thinned.pop(writer, None)
            self.thinned[writer] = self.base + at // 2, self.entries[at + 1]
        for writer in list(self.thinned)[:-_MOST_THINNED]:
            del self.thinned[writer]
            if isinstance(writer, Source) and is_alive(writer):
                writer.origin.is_lost = True
        del self.entries[:size]
        self.base = end
        self.starts = [start for start in self.starts if start >= end]
        for callback in self.on_drop:
            callback()

    def release(self) -> None:
        """Frees all but the last entry of each writer that is still alive, since ndarrays outlive `ti.init`."""
        with self.lock:
            self.copies.clear()
            self._revoke(self._skipping)
            self.start_generation()
            self._drop(self.end, self._writers.union(*[writers for _, writers in self._segments]))
            self._segments.clear()
            self._weight, self._writers = 0, set()
            self.thinned = {writer: last for writer, last in self.thinned.items() if is_alive(writer)}


def is_alive(writer: Writer) -> bool:
    """Whether all its storages are."""
    for track in writer.memory.values() if isinstance(writer, Source) else [writer]:  # any() is slower
        if type(track) is Track and track.storage() is None:
            return False
    return True


def address_of(array: Storage) -> int:
    """A strided array is launched as a copy, which lies somewhere new each time, so it goes by a made-up one."""
    original = array.original
    return array.addresses[0] if original is None else ~abs(hash((memory.address(original), original.strides)))


def places_of(arrays: Sequence[Storage]) -> tuple[Place, ...]:
    return tuple([(address_of(a), a.values.shape, a.values.dtype) for a in arrays if a.foreign])


log = Log()
os.register_at_fork(before=log.lock.acquire, after_in_parent=log.lock.release, after_in_child=log.lock.release)
