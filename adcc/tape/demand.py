"""What checkpointing a program takes: the arrays to snapshot, and what the host supplied."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from adcc.ir.nodes import GRAD
from adcc.runtime.memory import Array
from adcc.runtime.storage import Storage
from adcc.tape.budget import PLAIN_SHARE
from adcc.tape.recording import Recording
from adcc.tape.watch import Saved, state_of

_FEWEST_STATES = 4  # the first, the last, and two that keep the recomputation far from quadratic


class Demand:
    """`state` holds, by identity, every array that a step may change; a checkpoint copies them whole."""

    def __init__(self, duals: bool) -> None:
        self.state: dict[int, Array] = {}
        self.state_bytes = 0
        self.largest_step = 0
        self.given_bytes = 0  # what the host supplied, which cannot be recomputed
        self.gradients: dict[int, Array] = {}  # those in `state`, because kernels use them as data
        self._duals = duals
        self._lent: dict[Storage, tuple[Saved, bool]] = {}  # the latest contents, and whether a kernel made them
        self._computed: list[Storage] = []  # those that a kernel made, which do not overlap, by address
        self.foreign: dict[Storage, None] = {}  # those in `state`
        self._weights: dict[object, int] = {}

    def add_state(self, storage: Storage) -> int:
        if storage.foreign:
            self.foreign[storage] = None
        return sum(map(self.add_array, state_of(storage, self._duals)))

    def add_array(self, array: Array) -> int:
        if id(array) not in self.state:
            self.state[id(array)] = array
            self.state_bytes += array.nbytes
        return array.nbytes

    def add_launch(self, recording: Recording, arrays: Sequence[Storage]) -> int:
        """Returns a bound on what an undo log saves for the launch."""
        key = (recording, *arrays)
        if key not in self._weights:
            storages, stages = recording.storages(arrays), recording.footprint.stages
            for buffer, storage in zip(recording.buffers, storages, strict=True):
                if storage and (storage.is_gradient or buffer in recording.program.touches_gradients):
                    gradient = storage.values if storage.is_gradient else storage.channel(GRAD)
                    self.gradients[id(gradient)] = gradient
                    self.add_array(gradient)
            written = [storage for stage in stages for number in stage.writes if (storage := storages[number])]
            foreign = sum(array.values.nbytes for array in arrays if array.foreign) * len(stages)
            self._weights[key] = self.add_step(sum(map(self.add_state, written)) + foreign)
        return self._weights[key]

    @contextmanager
    def lending(self, arrays: Sequence[Storage]) -> Iterator[list[Saved]]:
        """Around a use of arrays. Gives what the host put in the foreign ones, which recomputation must put there."""
        foreign = [array for array in arrays if array.foreign and not array.is_gradient]
        for array in foreign:
            self._stop_relying_on_overlaps(array)
        yield [saved for array in foreign if (saved := self._given(array))]
        for array in foreign:
            if id(array.values) in self.state and not self._lent[array][0].is_current():
                self._lent[array] = Saved([array.values]), True
                position = self._stop_relying_on_overlaps(array)
                if array not in self._computed[position : position + 1]:
                    self._computed.insert(position, array)

    def _stop_relying_on_overlaps(self, array: Storage) -> int:
        """What is put into this array goes into other views of its memory too, so recomputation will not give them.

        Returns the array's place in `_computed`.
        """
        start, computed = array.addresses[0], self._computed
        first = bisect_right(computed, start, key=lambda other: other.addresses[0] + other.values.nbytes)
        stop = bisect_left(computed, start + array.values.nbytes, key=lambda other: other.addresses[0])
        for other in computed[first:stop]:
            if other is not array and self._lent[other][1]:
                self._lent[other] = self._lent[other][0], False
                self.given_bytes += other.values.nbytes
        computed[first:stop] = [other for other in computed[first:stop] if other is array]
        return first

    def _given(self, array: Storage) -> Saved | None:
        latest, is_computed = self._lent.get(array, (None, False))
        if latest is not None and latest.is_current():
            return None if is_computed else latest
        self._lent[array] = Saved([array.values]), False
        self.given_bytes += array.values.nbytes
        if latest is not None:
            self.foreign[array] = None
            self.add_array(array.values)
        return self._lent[array][0]

    def computed(self) -> dict[int, Saved]:
        """The foreign arrays that recomputation is relied on to give, as kernels left them."""
        return {id(array.values): self._lent[array][0] for array in self._computed if self._lent[array][1]}

    def changed_since_lent(self) -> list[Array]:
        return [array.values for array, (latest, _) in self._lent.items() if not latest.is_current()]

    def add_write(self, storage: Storage, index: tuple[int, ...] | None, value: object) -> None:
        self.add_step(write_weight(storage, index, self._duals))
        self.add_state(storage)
        self.given_bytes += value.nbytes if isinstance(value, np.ndarray) else 0

    def add_step(self, weight: int) -> int:
        self.largest_step = max(self.largest_step, weight)
        return weight

    @property
    def least_limit(self) -> int:
        after_plain_part = _FEWEST_STATES * self.state_bytes + self.largest_step + self.given_bytes
        return math.ceil((after_plain_part + self.largest_step) * PLAIN_SHARE / (PLAIN_SHARE - 1))


def write_weight(storage: Storage, index: tuple[int, ...] | None, duals: bool) -> int:
    """A bound on what an undo log saves for a write by the host."""
    return sum(array.nbytes if index is None else array.itemsize for array in state_of(storage, duals))
