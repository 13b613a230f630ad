"""How much memory a tape may hold, and how much checkpointing needs."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from adcc.ir.diagnostics import AdccError
from adcc.parse.trace import error
from adcc.runtime.memory import Array
from adcc.runtime.native.limits import available_memory
from adcc.runtime.storage import Storage
from adcc.runtime.tape.recording import Recording
from adcc.runtime.tape.watch import Meter, state_of

_FEWEST_STATES = 4  # the first, the last, and two that keep the recomputation far from quadratic
_PLAIN_SHARE = 8  # of a given limit, one part in this many is spent before checkpointing starts
_NEGLIGIBLE = 32 << 20


class Demand:
    """`state` holds, by identity, every array that a step may change; a checkpoint copies them whole."""

    def __init__(self, duals: bool) -> None:
        self.state: dict[int, Array] = {}
        self.state_bytes = 0
        self.largest_step = 0
        self.given_bytes = 0  # what the host supplied, which cannot be recomputed
        self._duals = duals
        self._weights: dict[object, int] = {}

    def add_state(self, storage: Storage) -> int:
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
            written = [storage for stage in stages for number in stage.writes if (storage := storages[number])]
            foreign = sum(array.values.nbytes for array in arrays if array.foreign) * len(stages)
            self._weights[key] = self.add_step(sum(map(self.add_state, written)) + foreign)
        return self._weights[key]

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
        return math.ceil((after_plain_part + self.largest_step) * _PLAIN_SHARE / (_PLAIN_SHARE - 1))


def write_weight(storage: Storage, index: tuple[int, ...] | None, duals: bool) -> int:
    """A bound on what an undo log saves for a write by the host."""
    return sum(array.nbytes if index is None else array.itemsize for array in state_of(storage, duals))


class Budget:
    """Without a `limit`, half of the memory that is available stands in for one, and is never an error."""

    def __init__(self, limit: int | None) -> None:
        self.is_strict = limit is not None
        self.limit = limit or 0
        self.meter = Meter(_NEGLIGIBLE) if limit is None else Meter(limit // _PLAIN_SHARE, limit)

    def calls_for_checkpoints(self) -> bool:
        """Ask when the meter is high."""
        if not (self.is_strict or self.limit):
            self.limit = (available_memory() + self.meter.bytes) // 2
            self.meter.set_mark(self.limit // 2)
        return self.meter.is_high

    def too_small(self, least: int) -> AdccError:
        message = f"memory_limit is {self.limit} bytes, but this tape needs at least {least} bytes"
        remedy = f'pass memory_limit="{_rounded_up(least)}" or more; a higher limit recomputes less'
        return error("memory-limit", message, remedy)


def _rounded_up(size: int) -> str:
    unit, name = (2**20, "MB") if size >= 2**23 else (2**10, "KB")
    return f"{math.ceil(size / unit)}{name}"
