"""Gives a new input the tangent that its element began with, so that a direction moves the value that `grad` is by.

A tangent is needed at once, so launches are probed as the program runs. Whether a value that Python has read will
come back cannot be known yet. It is taken not to; if it does, the steps since are taken again.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from adcc.ir.nodes import DUAL
from adcc.runtime import memory
from adcc.runtime.storage import Storage
from adcc.tape.activity import Activity
from adcc.tape.foreign import LatestCopies
from adcc.tape.host_graph import Read, serials
from adcc.tape.inputs import NewInputs
from adcc.tape.probing import reads_by
from adcc.tape.replay import replay
from adcc.tape.snapshot import Saved
from adcc.tape.steps import HostWrite, Launch, Step
from adcc.tape.usage import NEVER
from adcc.tape.watch import state_of


class Directions:
    """It must see each launch that it `concerns`, and the first of each kind after the activity's `on_growth`."""

    def __init__(self, journal: Sequence[Step], inputs: NewInputs, activity: Activity) -> None:
        self._journal, self._inputs, self._activity = journal, inputs, activity
        self.seeds: dict[Storage, np.ndarray] = {}
        self.read_by_python: set[Storage] = set()
        self.retake: Retake | None = None
        self._seen: set[Storage] = set()
        self._known: dict[object, tuple[list[Storage], bool]] = {}  # what a launch writes; whether the host steers it
        self._steering: set[Storage] = set()
        self._probes: dict[Storage, int] = {}  # so far, for each storage with a seed that data decides the reads of
        self._spent: set[Storage] = set()  # those whose seed lies only on elements that have been read
        self._guesses: list[HostWrite] = []

    def see(self, storage: Storage) -> None:
        """Before anything has changed its tangent."""
        if storage not in self._seen:
            self._seen.add(storage)
            tangent = storage.channels[DUAL]
            if tangent is not None and self._activity.is_declared(storage) and tangent.any():
                self.seeds[storage] = memory.to_host(tangent)

    def set_seed(self, storage: Storage, index: tuple[int, ...] | None, value: Any) -> None:
        self.see(storage)
        if storage not in self.seeds:
            self.seeds[storage] = np.zeros(storage.values.shape, storage.values.dtype)
            self._known.clear()
            self._grow()
        self.seeds[storage][... if index is None else index] = value

    def before_launch(self, step: Launch) -> None:
        """For the journal's last step."""
        if self.retake:
            self.retake.keep(step, step.storages.values())
        if self.concerns(step):
            self._probe()

    def concerns(self, step: Launch) -> bool:
        """Whether, after this launch, it may be too late to probe it or an earlier one."""
        if (key := (step.prepared, *step.arrays)) not in self._known:
            storages, steering, count = step.storages, list[Storage](), len(self._probes)
            is_seeded = not self.seeds.keys().isdisjoint(storages.values())
            for buffer, reads in reads_by(step.program).items() if is_seeded else ():
                if self._is_live(storages[buffer]) and reads.steering.loads:
                    steering += [storages[other] for other in reads.steering.read if other in storages]
                    self._probes.setdefault(storages[buffer], 0)
            if len(self._probes) > count or not self._steering.issuperset(steering):
                self._steering.update(steering)
                self._grow()
            self._known[key] = [storages[buffer] for buffer in step.program.writes], any(s.foreign for s in steering)
        written, is_foreign = self._known[key]
        return bool(self._probes) and (is_foreign or not self._steering.isdisjoint(written))

    def before_write(self, step: HostWrite) -> None:
        """Once `NewInputs` has considered it."""
        storage = step.storage
        if storage in self._steering:
            self._probe()
        if step.may_be_input and step.source is None and self._is_live(storage):
            self._probe_for(storage)
            self._inputs.usages.of(storage).merge_probes(step.index)
            step.tangent = self._tangent(step)
            if step.tangent is not None and storage in self.read_by_python:
                self._guesses.append(step)
                if not self.retake:
                    self.retake = Retake(len(self._journal), self._activity)
                    self._grow()
        if self.retake:
            self.retake.keep(step, [storage])

    def first_wrong_guess(self) -> HostWrite | None:
        """Corrects the tangents of all writes, but not yet their consequences. The activity must be settled."""
        guesses, self._guesses, wrong = self._guesses, [], None
        if guesses:
            self._inputs.note_host_reads()
        for step in guesses:
            guess, step.tangent = step.tangent, self._tangent(step)
            if wrong is None and (step.tangent is None or not np.array_equal(guess[0], step.tangent[0])):
                wrong = step
        return wrong

    def _is_live(self, storage: Storage) -> bool:
        return storage in self.seeds and storage not in self._spent

    def _grow(self) -> None:
        for tell in self._activity.on_growth:
            tell()

    def _tangent(self, step: HostWrite) -> tuple[Any, Any] | None:
        where, seed = self._inputs.unread(step), self.seeds[step.storage]
        if isinstance(where, np.ndarray):
            where = np.asarray(where & (seed != 0))
        return (where, seed[where]) if where is not None and seed[where].any() else None

    def _probe(self) -> None:
        for storage, before in list(self._probes.items()):
            count = self._probes[storage] = before + self._probe_for(storage)
            usage = self._inputs.usages.of(storage)
            is_spent = usage.is_all_read
            if count.bit_length() > before.bit_length():  # ever more rarely, since this goes through all elements
                usage.merge_probes()
                is_spent = bool((usage.first_read[self.seeds[storage] != 0] < NEVER).all())
            if is_spent:
                self._spent.add(storage)
                del self._probes[storage]

    def _probe_for(self, storage: Storage) -> int:
        usage = self._inputs.usages.of(storage)
        readings, usage.unprobed = usage.unprobed, []
        for reading in readings:
            usage.probe(reading)
        return len(readings)


class Retake:
    """What it takes to go through the journal again from `start`."""

    def __init__(self, start: int, activity: Activity) -> None:
        self.start, self._activity, self._serial = start, activity, next(serials)
        self._first: dict[Storage, Saved] = {}
        self._latest = LatestCopies()
        self._given: dict[Step, list[Saved]] = {}

    def keep(self, step: Step, storages: Iterable[Storage]) -> None:
        for storage in storages:
            if storage not in self._first:
                self._first[storage] = Saved(state_of(self._activity.carrier(storage), duals=True))
            if storage.foreign:
                self._given.setdefault(step, []).append(self._latest.of(storage))

    def run(self, steps: Iterable[Step], add: Callable[[Step], None]) -> None:
        final = Saved([storage.values for storage in self._first])
        for storage in self._first:  # some had no tangent yet
            for tangent in state_of(self._activity.carrier(storage), duals=True)[1:]:
                memory.zero(tangent)
        for saved in reversed(self._first.values()):
            saved.restore()
        states = self._activity.graph.states
        for node in [node for node in states if node.serial > self._serial and type(node) is not Read]:
            del states[node]
        for step in steps:
            for saved in self._given.get(step, ()):
                saved.restore()
            replay([step], add)
        final.restore()
