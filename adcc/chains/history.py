"""The log's entries as events, indexed for `kernel.grad`. Only a program that calls it pays for this."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from adcc.chains.writes import Writes
from adcc.compiler.boxes import Box, box_of, whole_box
from adcc.ir.nodes import Buffer
from adcc.runtime.copies import Kept
from adcc.runtime.log import COPY, Log, Place, Source, Track, Writer, is_alive
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage

Memory = Track | int  # a foreign array goes by its address


@dataclass(eq=False, slots=True)
class Launch:
    """If it `is_thinned`, it also stands for its source's earlier launches, which the log has dropped."""

    position: int
    source: Source
    inputs: Sequence[Any]
    places: Sequence[Place] = ()
    contents: Sequence[bytes | Kept | None] = ()
    is_thinned: bool = False
    is_open: bool = True  # its `grad` is still to come
    reversals: int = 0

    @property
    def program(self) -> Program | None:
        return None if self.source.origin.is_stale else self.source.program()

    @property
    def key(self) -> Hashable:
        return key_of(self.source, self.inputs)

    @property
    def name(self) -> str:
        return f"`{self.source.name}`" + " on a tape" * self.source.is_taped

    def memory(self, buffer: Buffer) -> Memory:
        place = self.source.memory[buffer]
        return place if isinstance(place, Track) else self.places[place][0]

    def given(self, number: int) -> Any:
        """What a foreign array held before the launch, or None if that was not kept."""
        kept, (_, shape, dtype) = self.contents[number], self.places[number]
        if isinstance(kept, bytes):
            return np.frombuffer(kept, dtype).reshape(shape) if len(kept) == math.prod(shape) * dtype.itemsize else None
        return kept and kept.array

    def sample(self, number: int) -> bytes | None:
        kept = self.contents[number]
        return kept.sample if isinstance(kept, Kept) else kept

    def stand_in(self, number: int) -> Storage | None:
        """For a foreign array in a replay, or None if the launch read contents that were not kept."""
        given, (_, shape, dtype) = self.given(number), self.places[number]
        if given is None and self.source.kept[number]:
            return None
        return Storage(np.empty(shape, dtype) if given is None else given.copy(), foreign=True)


@dataclass(eq=False, slots=True)
class HostWrite:
    """Since the last launch, the host may have read the element (`follows_read`) or all of them (`follows_copy`)."""

    position: int
    track: Track
    index: tuple[int, ...] | None
    value: Any
    follows_copy: bool
    follows_read: bool
    name = "Python"


@dataclass(eq=False, slots=True)
class Copy:
    position: int
    track: Track
    kept: Kept


@dataclass(eq=False, slots=True)
class Return:
    """The end of a decorated function, whose events began at `start`."""

    position: int
    key: Hashable
    start: int
    is_open: bool = True


Event = Launch | HostWrite | Copy | Return


@dataclass
class Twins:
    """Launches of one kernel with the same arguments, in order."""

    all: list[Launch] = field(default_factory=list)
    open: list[Launch] = field(default_factory=list)


def position_of(event: Event) -> int:
    return event.position


def key_of(source: Source, inputs: Sequence[Any]) -> Hashable:
    scalars = [number if number == number else "nan" for number in inputs[: source.origin.explicit]]
    return source.origin.family, source.arrays, *scalars


class History:
    def __init__(self, log: Log) -> None:
        self.log = log
        self.base = self.end = 0
        self.events: list[Event] = []  # from `base` on
        self._thinned: dict[int, Event] = {}
        self._last_launch = -1
        self._reindex()

    def update(self) -> None:
        log = self.log
        if log.base != self.base:
            known = self._thinned | {event.position: event for event in self.events[: log.base - self.base]}
            self._thinned = {at: known.get(at) or self._event(at, who, what) for who, (at, what) in log.thinned.items()}
            del self.events[: log.base - self.base]
            self.base, self.end = log.base, max(self.end, log.base)
            self._reindex()
        if self.end == log.end:
            return
        entries = log.entries[2 * (self.end - self.base) :]
        for writer, entry in zip(entries[::2], entries[1::2], strict=True):
            self.events.append(event := self._event(self.end, writer, entry))
            self.end += 1
            self._index(event)
            if isinstance(event, Launch):
                self._note_gradients(event)

    def between(self, start: int, stop: int) -> list[Event]:
        return self.events[max(start - self.base, 0) : max(stop - self.base, 0)]

    def host_writes(self, start: int, stop: int) -> list[HostWrite]:
        writes = self._host_writes
        return writes[bisect_left(writes, start, key=position_of) : bisect_left(writes, stop, key=position_of)]

    def _event(self, position: int, writer: Writer, entry: Any) -> Event:
        if isinstance(writer, Source):
            self._last_launch = position
            return Launch(position, writer, *entry) if writer.kept else Launch(position, writer, entry)
        if isinstance(writer, Track):
            index, value, copied_at, read_at, *layout = entry
            value = np.frombuffer(value, layout[0]).reshape(layout[1]) if layout else value
            return HostWrite(position, writer, index, value, copied_at > self._last_launch, read_at > self._last_launch)
        return Copy(position, *entry) if writer is COPY else Return(position, (writer, entry[0]), entry[1])

    def _reindex(self) -> None:
        self.writes: dict[Memory, Writes[Launch | HostWrite]] = defaultdict(Writes)
        self.copies: dict[Track, list[Copy]] = defaultdict(list)
        self._host_writes: list[HostWrite] = []
        self.twins: dict[Hashable, Twins] = {}
        self.returns: dict[Hashable, list[Return]] = {}
        self.lost: dict[Hashable, Launch] = {}  # by family and arrays
        self.computed: set[Memory] = set()  # what any launch writes
        self.last_lent: dict[int, int] = {}  # by address
        for event in self._thinned.values():
            if isinstance(event, Launch):
                event.is_thinned = True
                self.lost[event.source.origin.family, event.source.arrays] = event
            elif isinstance(event, HostWrite):
                event.index = None
            self._index(event)
        for event in self.events:
            self._index(event)

    def _index(self, event: Event) -> None:
        if isinstance(event, Launch):
            if event.source.origin.family is not None and is_alive(event.source):
                twins = self.twins.get(key := event.key) or self.twins.setdefault(key, Twins())
                twins.all.append(event)
                if event.is_open:
                    twins.open.append(event)
            for address, _, _ in event.places:
                self.last_lent[address] = event.position
            for written, box in self.written_by(event):
                self.computed.add(written)
                self.writes[written].add(event.position, event, box)
        elif isinstance(event, HostWrite):
            if (storage := event.track.storage()) is not None:
                self._host_writes += [event] if event.position >= self.base else []
                self.writes[event.track].add(event.position, event, box_of(event.index, storage.values.shape))
        elif isinstance(event, Copy):
            self.copies[event.track].append(event)
        elif event.is_open:
            self.returns.setdefault(event.key, []).append(event)

    def written_by(self, launch: Launch) -> list[tuple[Memory, Box]]:
        """Foreign arrays of any shape may share an address, so they are written whole."""
        if (program := launch.program) is None:
            alive = [(track, storage) for track in launch.source.written if (storage := track.storage())]
            return [(track, whole_box(storage.values.shape)) for track, storage in alive]
        boxes = program.accesses.writes(launch.inputs).items()
        return [(written := launch.memory(b), box if isinstance(written, Track) else (0, 0)) for b, box in boxes]

    def _note_gradients(self, launch: Launch) -> None:
        if (program := launch.program) is not None:
            for buffer in program.sets_gradients:
                if isinstance(track := launch.source.memory.get(buffer), Track):
                    track.note_gradient(self.log.calls, None, is_zero=buffer in program.accesses.wiped)
                    track.seeded = self.log.calls
