"""When each element of a storage was first read. Worked out only for storages that the host writes.

Arguments tell it for most launches. The others stay `unprobed` until the answer depends on them.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from adcc.ir.types import I32
from adcc.runtime import memory
from adcc.runtime.storage import Storage
from adcc.tape.probing import BufferReads, reads_by
from adcc.tape.steps import Launch, Step

NEVER = 2**31 - 1


class Reading(NamedTuple):
    """A launch, its position in the journal, and how it reads the storage."""

    time: int
    step: Launch
    reads: BufferReads


class Usage:
    def __init__(self, storage: Storage) -> None:
        self._shape = storage.values.shape
        self.waiting: list[Reading] = []
        self.unprobed: list[Reading] = []
        self.is_written = False  # by a launch
        self.is_touched = False  # whether anything may have been read
        self.is_all_read = False
        self._seen: dict[object, bool] = {}  # whether it was exact
        self._marks: Storage | None = None
        self._has_new_marks = False

    @cached_property
    def first_read(self) -> np.ndarray:
        """Positions in the journal. The `unprobed` launches may yet lower them."""
        return np.full(self._shape, NEVER, np.int32)

    @cached_property
    def doubtful(self) -> np.ndarray:
        """Where the `unprobed` launches may have read."""
        return np.zeros(self._shape, bool)

    def note(self, where: Any, time: int) -> None:
        """`where` is an index, slices, or `...`."""
        self.is_touched, view = True, self.first_read[where if where is ... else (*where, ...)]
        if view.size != 1:
            np.minimum(view, time, out=view)
        elif time < view.item():
            view.fill(time)
        self.is_all_read |= view.size == self.first_read.size and time < NEVER

    def catch_up(self) -> None:
        """With the `waiting` launches, which are in order."""
        for reading in self.waiting:
            if not self.is_all_read and not self._note_lattices(reading):
                repeat = reading.reads, tuple(reading.step.inputs)
                if reading.reads.steering.loads or repeat not in self._seen:
                    self._seen[repeat] = False
                    self.unprobed.append(reading)
        self.waiting.clear()

    def _note_lattices(self, reading: Reading) -> bool:
        """Returns whether they tell all."""
        lattices = reading.reads.lattices
        key = lattices, lattices.values_of(*reading.step.inputs)
        if key not in self._seen:
            self._seen[key] = True
            for where, is_exact in lattices.at(key[1], self._shape):
                if is_exact:
                    self.note(where, reading.time)
                else:
                    self.is_touched = self.doubtful[where] = True
                    self._seen[key] = False
        return self._seen[key]

    def probe(self, reading: Reading) -> None:
        """Call `merge_probes` afterwards."""
        if self._marks is None:
            self._marks = Storage.allocate(I32, self._shape)
            self._marks.values.fill(NEVER)
        reading.reads.mark(reading.step, self._marks, reading.time)
        self._has_new_marks = True

    def merge_probes(self, index: tuple[int, ...] | None = None) -> None:
        """For one element, or for all."""
        if self._marks is None or not self._has_new_marks:
            return
        if index is None:
            np.minimum(self.first_read, memory.to_host(self._marks.values), out=self.first_read)
            self._has_new_marks = False
        else:
            self.note(index, self._marks.values.item(index))


class Usages:
    """Goes through the journal once, however many storages are asked about."""

    def __init__(self, journal: Sequence[Step]) -> None:
        self._journal, self._scanned = journal, 0
        self._usages: dict[Storage, Usage] = {}
        self._groups: dict[object, _Group] = {}  # launches of one program on the same arrays
        self._groups_of: dict[Storage, list[_Group]] = {}

    def of(self, storage: Storage) -> Usage:
        """Up to date with the journal's launches."""
        if self._scanned < len(self._journal):
            self._scan()
        if (usage := self._usages.get(storage)) is None:
            usage = self._usages[storage] = Usage(storage)
            for group in self._groups_of.pop(storage, ()):
                group.join(storage, usage)
            usage.waiting.sort(key=lambda reading: reading.time)
        if usage.waiting:
            usage.catch_up()
        return usage

    def _scan(self) -> None:
        for time, step in enumerate(self._journal[self._scanned :], self._scanned):
            if type(step) is Launch:
                group = self._groups.get(key := (step.prepared, *step.arrays)) or self._new_group(key, step)
                group.launches.append((time, step))
                for usage, reads in group.readers:
                    if not usage.is_all_read:
                        usage.waiting.append(Reading(time, step, reads))
        self._scanned = len(self._journal)

    def _new_group(self, key: object, step: Launch) -> "_Group":
        group = self._groups[key] = _Group(step)
        for storage in dict.fromkeys(step.storages.values()):
            if storage in self._usages:
                group.join(storage, self._usages[storage])
            else:
                self._groups_of.setdefault(storage, []).append(group)
        return group


class _Group:
    def __init__(self, first: Launch) -> None:
        self._program, self._storages = first.program, first.storages
        self.launches: list[tuple[int, Launch]] = []
        self.readers: list[tuple[Usage, BufferReads]] = []

    @cached_property
    def _buffers(self) -> dict[Storage, list[Any]]:
        buffers: dict[Storage, list[Any]] = {}
        for buffer, storage in self._storages.items():
            buffers.setdefault(storage, []).append(buffer)
        return buffers

    def join(self, storage: Storage, usage: Usage) -> None:
        for buffer in self._buffers[storage]:
            usage.is_written |= buffer in self._program.writes
            if reads := reads_by(self._program).get(buffer):
                self.readers.append((usage, reads))
                usage.waiting += [Reading(time, step, reads) for time, step in self.launches]
