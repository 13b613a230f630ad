"""What checkpointing a program takes: the arrays to snapshot, and what the host supplied."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from adcc.ir.nodes import GRAD
from adcc.runtime import memory
from adcc.runtime.memory import Array
from adcc.runtime.storage import Storage
from adcc.tape.activity import Activity
from adcc.tape.budget import PLAIN_SHARE
from adcc.tape.foreign import ForeignArrays
from adcc.tape.host_graph import Reads
from adcc.tape.snapshot import Saved
from adcc.tape.steps import Custom, HostWrite, Launch, Step
from adcc.tape.watch import state_of

_MANY_ARRAYS = 8
_FEWEST_STATES = 4  # the first, the last, and two that keep the recomputation far from quadratic


class CheckpointCost:
    """`state` holds, by identity, every array that a step may change; a checkpoint copies them whole."""

    def __init__(self, activity: Activity) -> None:
        self.state: dict[int, Array] = {}
        self._fixed_bytes = 0
        self._growing: list[Array] = []  # the pools of sparse fields
        self.largest_step = 0
        self.gradients: dict[int, Array] = {}  # those in `state`, because kernels use them as data
        self.foreign = ForeignArrays()
        self._activity = activity
        self._written_bytes = 0
        self._writes: set[object] = set()
        self._weights: dict[object, int] = {}

    @property
    def state_bytes(self) -> int:
        return self._fixed_bytes + sum(memory.in_use(array).nbytes for array in self._growing)

    @property
    def given_bytes(self) -> int:
        """What the host supplied, which cannot be recomputed."""
        return self._written_bytes + self.foreign.given_bytes

    @property
    def least_limit(self) -> int:
        after_plain_part = _FEWEST_STATES * self.state_bytes + self.largest_step + self.given_bytes
        return math.ceil((after_plain_part + self.largest_step) * PLAIN_SHARE / (PLAIN_SHARE - 1))

    def weight(self, step: Step) -> int:
        """A bound on what an undo log saves for the step. Notes what the step may change."""
        if isinstance(step, Reads):
            return 0
        if isinstance(step, Custom):
            return sum(array.values.nbytes for array in step.arrays)
        if isinstance(step, HostWrite):
            self._add_state(step.storage)
            arrays = self._state_of(step.storage)
            return self._add_step(sum(array.nbytes if step.index is None else array.itemsize for array in arrays))
        key = (step.prepared, *step.arrays)
        if key not in self._weights or self._growing:
            self._weights[key] = self._add_step(self._launch_weight(step))
        return self._weights[key]

    def add_write(self, step: HostWrite) -> None:
        if (key := (step.storage, step.index is None)) not in self._writes or self._activity.duals:
            self._writes.add(key)
            self.weight(step)
        self._written_bytes += step.value.nbytes if memory.is_array(step.value) else 0

    @contextmanager
    def lending(self, arrays: Sequence[Storage]) -> Iterator[list[Saved]]:
        foreign = [array for array in arrays if array.foreign and not array.is_gradient]
        with self.foreign.lending(foreign) as given:
            for array in filter(self.foreign.changing.__contains__, foreign):
                self._add_array(array.values)
            yield given

    def _launch_weight(self, step: Launch) -> int:
        storages, stages = step.storages, step.prepared.footprint.stages
        for buffer in filter(storages.__contains__, step.prepared.buffers):
            storage = storages[buffer]
            if storage.is_gradient or buffer in step.program.touches_gradients:
                gradient = storage.values if storage.is_gradient else storage.channel(GRAD)
                self.gradients[id(gradient)] = gradient
                self._add_array(gradient)
        written = [storages.get(step.prepared.buffers[number]) for stage in stages for number in stage.writes]
        foreign = sum(array.values.nbytes for array in step.arrays if array.foreign) * len(stages)
        return sum(map(self._add_written, filter(None, written))) + foreign

    def _add_written(self, storage: Storage) -> int:
        """A program that makes new arrays at every step must not have them all in every checkpoint."""
        is_one_of_many = len(self.foreign.changing) >= _MANY_ARRAYS and storage not in self.foreign.changing
        if not (storage.foreign and is_one_of_many) or storage.is_gradient or self._activity.duals:
            return self._add_state(storage)
        self.foreign.let_pass(storage)
        return storage.values.nbytes

    def _add_state(self, storage: Storage) -> int:
        if storage.foreign:
            self.foreign.changing[storage] = None
        return sum(map(self._add_array, self._state_of(storage)))

    def _state_of(self, storage: Storage) -> list[Array]:
        return state_of(self._activity.carrier(storage), self._activity.duals)

    def _add_array(self, array: Array) -> int:
        if id(array) not in self.state:
            self.state[id(array)] = array
            if memory.reservation(array):
                self._growing.append(array)
            else:
                self._fixed_bytes += array.nbytes
        return memory.in_use(array).nbytes

    def _add_step(self, weight: int) -> int:
        self.largest_step = max(self.largest_step, weight)
        return weight
