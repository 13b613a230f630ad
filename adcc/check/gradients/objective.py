"""The number that a check differentiates, as a function of how far the inputs move along a direction."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Protocol

import numpy as np

from adcc.check.gradients.differences import Differences, level_near
from adcc.check.gradients.freeze import Freezer, Log, decisions, requested_cuts
from adcc.check.replay.inputs import Entries, Input, gradients_of
from adcc.check.replay.replayer import Replayer, replay_tape
from adcc.check.replay.replica import Replica
from adcc.ir.diagnostics import AdccError
from adcc.ir.nodes import DUAL, GRAD, Buffer
from adcc.runtime.storage import Storage

Arrays = dict[Storage, np.ndarray]
_EPSILON = float(np.finfo(np.float64).eps)
_LEAST_LIMIT = 64 << 20


def dot(a: np.ndarray, b: np.ndarray) -> float:
    """Pairwise summation, on this thread."""
    return float((a * b).sum())


def norm(array: np.ndarray) -> float:
    largest = float(abs(array).max(initial=0))
    return largest * math.sqrt(dot(array / largest, array / largest)) if 0 < largest < math.inf else largest


def generator_for(seed: int, item: Input, purpose: int) -> np.random.Generator:
    """The same for one input whichever others are checked."""
    return np.random.default_rng([seed, purpose, zlib.crc32(item.name.encode(errors="replace"))])


def signed(generator: np.random.Generator, shape: int | tuple[int, ...]) -> np.ndarray:
    """Near 1 or -1, so that a backward pass which mixes its seeds up, or drops one, cannot pass."""
    return np.asarray(generator.uniform(0.5, 1.5, shape) * generator.choice([-1.0, 1.0], shape))


class Movement(Protocol):
    def moved(self, distance: float) -> AbstractContextManager[None]: ...

    def seed_tangent(self) -> None: ...


class Direction:
    """Moves some `entries` of one input, each by its weight."""

    def __init__(self, replica: Replica, item: Input, entries: np.ndarray, weights: np.ndarray) -> None:
        self.replica, self.input, self.entries, self.weights = replica, item, entries, weights
        self._values = np.atleast_1d(replica.values(item.storage))
        self._where = np.unravel_index(item.positions[entries], self._values.shape)
        self.start = np.atleast_1d(replica.history.initial[item.storage])[self._where].astype(np.float64)

    @classmethod
    def of_entry(cls, replica: Replica, item: Input, entry: int) -> Direction:
        return cls(replica, item, np.array([entry]), np.ones(1))

    def part(self, chosen: slice | np.ndarray) -> Direction:
        return Direction(self.replica, self.input, self.entries[chosen], self.weights[chosen])

    @contextmanager
    def moved(self, distance: float) -> Iterator[None]:
        """Restores the input afterwards, since a reset restores only what the tape writes."""
        self._values[self._where] = self.start + distance * self.weights
        try:
            yield
        finally:
            self._values[self._where] = self.start

    def seed_tangent(self) -> None:
        np.atleast_1d(self.replica.twin(self.input.storage).channel(DUAL))[self._where] = self.weights

    @cached_property
    def size(self) -> float:
        """How far the direction has to go to change its entries by about their own size."""
        sizes = abs(self.start / self.weights)
        sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
        return float(np.partition(sizes, sizes.size // 2)[sizes.size // 2]) if sizes.size else 1.0

    @property
    def levels(self) -> range:
        """Small entries may vary on their own scale, or on the scale of 1."""
        return range(level_near(1e-13 * min(max(self.size, 1e-20), 1e300)), level_near(0.5 * max(self.size, 1)) + 1)


class Objective:
    """The seeds times the results. With `probe`, the gradient times the probe, whose own gradient is H @ probe.

    The cuts that the program asks for are held, as are the loads from `lost` and, if asked, the `decisions`.
    """

    def __init__(
        self, replica: Replica, probe: Arrays | None = None, lost: Collection[Buffer] = (), *, decisions: bool = False
    ) -> None:
        self.replica, self.history, self.probe, self.lost = replica, replica.history, probe, lost
        plain = {launch.program for launch in self.history.distinct_launches if not launch.in_custom}
        self.has_cuts = any(requested_cuts(program.kernel) for program in plain)
        self.log = Log(lost, decisions=decisions) if self.has_cuts or lost or decisions else None
        self.replayer = Replayer(replica, Freezer(self.log, logs=False) if self.log else None)
        if self.log:
            logger = Replayer(replica, Freezer(self.log, logs=True))
            logger.reset()
            logger.forward()
        self.is_usable = not (self.log and self.log.overflowed)
        self._weights = {s: (w != 0, w[w != 0]) for s, w in (probe or self.history.seeds).items()}
        self.replayer.reset()
        self.baseline = self._results()
        terms = [weights * value for (_, weights), value in zip(self._weights.values(), self.baseline, strict=True)]
        self.magnitude = math.hypot(*map(norm, terms))

    @cached_property
    def smooth_piece(self) -> Objective | None:
        """The same with every decision held, if there are any."""
        if not any(decisions(program.kernel) for program in self.history.programs):
            return None
        piece = Objective(self.replica, self.probe, self.lost, decisions=True)
        return piece if piece.is_usable else None

    def rise(self, direction: Movement, distance: float) -> float:
        def change() -> float:
            triples = zip(self._weights.values(), self._results(), self.baseline, strict=True)
            return sum(dot(weights, value - before) for (_, weights), value, before in triples)

        return self.attempt(direction, distance, change)

    def attempt(self, direction: Movement, distance: float, measure: Callable[[], float]) -> float:
        """NaN if the moved inputs make the program fail."""
        self.replayer.reset()
        try:
            with direction.moved(distance):
                result = measure()
        except Exception as failure:
            if not (isinstance(failure, AdccError) or any(self.history.customs)):
                raise
            return math.nan
        return result if math.isfinite(result) else math.nan

    def differences(
        self, direction: Direction, gradient: np.ndarray, rise: Callable[[float], float] | None = None
    ) -> Differences:
        """Both the result and the moved inputs are rounded."""
        rounding = _EPSILON * (self.magnitude + norm(np.nan_to_num(gradient[direction.entries] * direction.start)))
        return Differences(rise or (lambda t: self.rise(direction, t)), rounding, 1e-6 * direction.size)

    def _results(self) -> list[np.ndarray]:
        if self.probe is None:
            self.replayer.forward()
        else:
            self.replayer.record(tape := self.replayer.new_tape())
            self.replayer.backward(tape)
        channel = 0 if self.probe is None else GRAD
        return [self.replica.twin(storage).channel(channel)[mask] for storage, (mask, _) in self._weights.items()]

    def forward_mode(self, direction: Movement, weights: Arrays | None = None, stop: int | None = None) -> float:
        """The slope by tangents, which go through custom gradients' forward functions. NaN if they cannot."""
        if self.probe is not None or self.history.calls_python:
            return math.nan
        self.replayer.reset()
        self.replayer.clear_tangents()
        direction.seed_tangent()
        self.replayer.record(replay_tape(duals=True, reverses=False, everywhere=True), 0, stop)
        pairs = (self.history.seeds if weights is None else weights).items()
        return sum(dot(w[w != 0], self.replica.twin(storage).channel(DUAL)[w != 0]) for storage, w in pairs)


def reverse_mode(replica: Replica, inputs: Sequence[Input]) -> Entries:
    """The inputs' gradients on this replica, computed as the program computes them."""
    replayer = Replayer(replica)
    replayer.reset()
    replayer.differentiate()
    return gradients_of(replica, inputs)


def derived_gradients(replica: Replica, inputs: Sequence[Input]) -> Entries | None:
    """With adcc's adjoints in place of all that is hand-written. None if it cannot derive them."""
    history, replayer = replica.history, Replayer(replica)
    if history.calls_python:
        return None
    # A custom gradient is often there to save memory.
    state = sum(replica.values(storage).nbytes for storage in history.written)
    tape = replay_tape(memory_limit=history.memory_limit or max(_LEAST_LIMIT, 10 * state))
    replayer.reset()
    try:
        replayer.record_steps(tape, history.steps, derives=True)
        replayer.backward(tape)
    except AdccError:
        return None
    return gradients_of(replica, inputs)


def hessian_times(replica: Replica, inputs: Sequence[Input], probe: Arrays) -> Entries:
    replayer = Replayer(replica)
    replayer.reset()
    replayer.clear_tangents()
    for storage, tangent in probe.items():
        replica.twin(storage).channel(DUAL)[...] = tangent
    replayer.record(tape := replayer.new_tape(duals=True))
    replayer.backward(tape)
    return gradients_of(replica, inputs, GRAD | DUAL)
