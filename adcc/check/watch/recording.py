"""Keeps a stretch of a run's events, and enough of its memory to go back to any of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from adcc.check.replay.copies import sparse_copy
from adcc.check.watch.events import Cleared, Event, Launched, Link, Looked, Roles, Written, play, program_stack
from adcc.ir.effects import WRITES
from adcc.ir.nodes import GRAD, Const
from adcc.runtime import memory
from adcc.runtime.config import settings
from adcc.runtime.log import log
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.tape.activity import targets_of
from adcc.tape.context import read

_MOST_EVENTS, _MOST_BYTES = 400_000, 256 << 20


class Recording:
    """A storage is copied before its first write. What Python does to foreign memory is found by comparing."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.storages: dict[Storage, None] = {}
        self.link: Link | None = None
        self.is_cut_short = False  # whether it follows one that was full
        self.base = 0  # the position that the copies are of
        self._start: dict[tuple[Storage, int], np.ndarray] = {}
        self._known: dict[int, dict[tuple[Storage, int], np.ndarray]] = {}  # foreign memory, by its allocation
        self._owners: dict[int, Storage] = {}  # by the address of the gradient
        self._firsts: dict[tuple[Any, ...], Storage] = {}  # of the storages of each tensor
        self._latest: dict[Storage, Storage] = {}
        self._roles: dict[tuple[Any, ...], Roles] = {}
        self._read: set[tuple[Storage, Any]] = set()  # by Python, since the last launch
        self._stacks: dict[Any, Any] = {}
        self._bytes = 0

    @property
    def is_full(self) -> bool:
        return len(self.events) > _MOST_EVENTS or self._bytes > _MOST_BYTES

    def _here(self) -> tuple[Any, Link | None]:
        return self._stacks.setdefault(stack := program_stack(), stack), self.link

    def mark(self) -> None:
        self.events.append(Event(*self._here()))

    def before_launch(
        self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage], is_grad: bool
    ) -> Launched:
        arrays = [self._standing_for(array) for array in arrays]
        key, here = (program, is_grad, *arrays), self._here()
        if key not in self._roles:
            for storage in program.storages(arrays).values():
                self._see(storage)
            self._roles[key] = self._roles_of(program, arrays, is_grad)
            for storage in self._roles[key].writes:
                self._keep(storage)
        for array in arrays:
            if array.foreign and array.addresses[0] not in self._owners:
                self._notice_changes(array, here)
        self._read.clear()
        drawn = settings.launches_with_random
        return Launched(*here, program, tuple(scalars), list(arrays), self._roles[key], drawn, is_grad)

    def after_launch(self, event: Launched) -> None:
        self.events.append(event)
        for array in event.arrays:
            if array.foreign and (array in event.roles.writes or event.roles.sets or event.roles.wipes):
                for (view, channel), known in self._known.get(memory.allocation(array.values)[0], {}).items():
                    if view is array or memory.overlap(view.values, array.values):
                        np.copyto(known, self._latest.get(view, view).channel(channel))
        if event.program.kernel.results and not event.is_grad:
            self.events += [Looked(event.stack, event.link, source, 0) for source in list(event.roles.sources)[:1]]

    def reading(self, storage: Storage, channel: int, index: tuple[int, ...] | None) -> None:
        if storage in self.storages:
            self._read.update([(storage, index)] * (not channel))
            last = self.events[-1] if self.events else None
            if not (type(last) is Looked and last.storage is storage and last.channel == channel):
                self.events.append(Looked(*self._here(), storage, channel))

    def writing(self, storage: Storage, channel: int, index: tuple[int, ...] | None, value: Any) -> None:
        """Memory that no launch has used yet is only being set up, unless it is scratch that is being reset."""
        if channel > GRAD or (index and not (channel or storage in self.storages)):
            return
        is_array = isinstance(value, np.ndarray)
        is_zero = not (value.any() if is_array else value)
        if not (channel or is_zero or self.storages):
            return
        self._see(storage)
        is_addition = not channel and (storage, index) in self._read and (is_array or index is not None)
        old = read(storage, 0, index) if is_addition and storage.values.dtype.kind == "f" else None
        if not channel:
            self._keep(storage)
        value = 0 if is_zero else np.array(value) if is_array else value
        self._bytes += getattr(value, "nbytes", 0) + getattr(old, "nbytes", 0)
        self.events.append(Written(*self._here(), storage, channel, index, value, old, is_zero))

    def cleared(self) -> None:
        self.events.append(Cleared(*self._here(), self.storages))

    def close(self) -> None:
        """From now on memory changes unseen."""
        for storage in self.storages:
            self._keep(storage)

    def rewind(self, position: int, *, is_last: bool) -> None:
        """Leaves memory as that event found it. No earlier one can be reached afterwards, and if it `is_last`, none."""
        self.close()
        for storage in self.storages:
            if storage.channels[GRAD] is not None and not storage.has_moved:
                memory.zero(storage.channel(GRAD))
        for (storage, channel), copy in reversed(self._start.items()):
            if not storage.has_moved:
                memory.put_back(storage.channel(channel), copy)
        log.start_generation()
        play(self.events[self.base : position])
        if is_last:
            self._start.clear()
        elif position > self.base:
            used = [(s, c) for s in self.storages for c in (0, GRAD) if s.channels[c] is not None and not s.has_moved]
            self._start = {(storage, channel): sparse_copy(storage.channel(channel)) for storage, channel in used}
        self.base = position

    def _standing_for(self, array: Storage) -> Storage:
        """A tensor whose `.grad` is assigned gets a new storage, but is the same memory to a chain."""
        if not array.foreign or array.channels[GRAD] is None:
            return array
        values = array.values
        first = self._firsts.setdefault((array.addresses[0], values.shape, values.strides, values.dtype), array)
        self._latest[first], self._owners[array.addresses[GRAD]] = array, first
        return first

    def _see(self, storage: Storage) -> None:
        if storage not in self.storages and storage.addresses[0] not in self._owners:
            self.storages[storage] = None
            if storage.foreign:
                self._keep(storage)
                self._bytes += 2 * storage.values.nbytes
        if storage.channels[GRAD] is not None:
            self._owners[storage.addresses[GRAD]] = storage

    def _keep(self, storage: Storage) -> None:
        if (storage, 0) not in self._start:
            self._start[storage, 0] = sparse_copy(storage.values)

    def _notice_changes(self, array: Storage, here: tuple[Any, Link | None]) -> None:
        views = self._known.setdefault(memory.allocation(array.values)[0], {})
        for channel in (0, GRAD)[: 1 + (array.channels[GRAD] is not None)]:
            now, known = self._latest.get(array, array).channel(channel), views.get((array, channel))
            if known is None:
                known = views[array, channel] = np.zeros_like(now) if channel else now.copy()
            if not memory.known_equal(now, known) and now.flags.writeable:
                np.copyto(known, now)
                self._bytes += now.nbytes
                self.events.append(Written(*here, array, channel, None, now.copy(), None, not now.any()))

    def _roles_of(self, program: Program, arrays: Sequence[Storage], is_grad: bool) -> Roles:
        storages = program.storages(arrays)
        sources = frozenset(storages[buffer] for buffer, targets in targets_of(program).items() if targets)
        writes = frozenset(s for b in program.writes if (s := storages[b]).addresses[0] not in self._owners)
        if is_grad:
            having = (frozenset(s for s in some if s.channels[GRAD] is not None) for some in (writes, sources))
            return Roles(next(having), next(having), frozenset(), frozenset(), frozenset())
        reads, sets, wipes = set[Storage](), set[Storage](), set[Storage]()
        for stmt in (stmt for stmt in program.kernel.walk() if stmt.buffer and stmt.target.root in storages):
            storage = storages[stmt.target.root]
            owner = storage if stmt.target.channel == GRAD else self._owners.get(storage.addresses[0])
            if owner is not None and stmt.op in WRITES:
                is_zero = stmt.op == "store" and isinstance(value := stmt.args[-1], Const) and not value.value
                (wipes if is_zero else sets).add(owner)
            elif owner is not None:
                reads.add(owner)
        return Roles(frozenset(reads), frozenset(sets), frozenset(wipes), sources, writes)
