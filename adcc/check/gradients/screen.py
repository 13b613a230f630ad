"""Tests all inputs in a few replays, however many there are. What it doubts is then studied input by input.

Differences test one direction that moves them all. Hand-written backward passes are also compared, entry by entry,
with the adjoints that adcc derives for their forward kernels.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from adcc.check.gradients.judge import MARGIN, Outcome, Tolerance, entry_scales, typical_size
from adcc.check.gradients.objective import Objective, generator_for
from adcc.check.options import CheckOptions, Progress
from adcc.check.replay.copies import pieces
from adcc.check.replay.inputs import Entries, Input
from adcc.check.replay.replica import Replica
from adcc.ir.nodes import DUAL

_RATIO, _MOST_STEPS = 30.0, 5
# Of the slope's expected size: agreement that needs no second step, and the least that says anything.
_AMPLE, _USABLE = 1e-6, 1e-3
_WIDEST_SPREAD = 1e3  # between the inputs' steps
_MOST_SUSPECTS = 3


class Joint:
    """A direction in which every entry moves, with a random sign, so that each input adds alike to the slope."""

    size = 1.0

    def __init__(self, replica: Replica, analytic: Entries, inputs: Sequence[Input], seed: int) -> None:
        self.replica, self.inputs, self._weights = replica, inputs, dict[Input, np.ndarray]()
        slopes, norms, sizes = [], [], []
        for item in inputs:
            start = item.pick(replica.history.initial[item.storage])
            weights = generator_for(seed, item, 3).random(item.size, np.float32)
            weights -= 0.5
            weights += np.copysign(np.float32(0.5), weights)
            sizes.append(size := typical_size(start))
            if max(start.max(), -start.min()) > _WIDEST_SPREAD * size:
                weights *= np.maximum(abs(start) / size, 1)
            slope = square = 0.0
            for at in pieces(weights):
                terms = analytic[item][at].astype(np.float64, copy=False) * weights[at]
                slope, square = slope + size * float(terms.sum()), square + float(np.einsum("i,i", terms, terms))
            slopes.append(slope)
            norms.append(size * math.sqrt(square))
            self._weights[item] = weights
        least = max(min(filter(None, norms), default=0.0), max(norms) / _WIDEST_SPREAD)
        shares = [min(least / norm, 1.0) if norm else 1.0 for norm in norms]
        self._factors = {item: size * share for item, size, share in zip(inputs, sizes, shares, strict=True)}
        self.analytic = float(np.dot(slopes, shares))
        self.norm = math.hypot(*np.multiply(norms, shares))

    def _place(self, distance: float, channel: int = 0) -> None:
        for item, weights in self._weights.items():
            array, step = self.replica.twin(item.storage).channel(channel), np.float64(distance * self._factors[item])
            start = np.zeros(item.storage.values.shape, bool) if channel else self.replica.history.initial[item.storage]
            if item.mask is not None:
                item.put(array, item.pick(start) + step * weights)
                continue
            view, start = array[item.box], start[item.box]
            weights = weights.reshape(view.shape)
            for at in pieces(view):
                view[at] = start[at] + step * weights[at] if distance else start[at]

    @contextmanager
    def moved(self, distance: float) -> Iterator[None]:
        self._place(distance)
        try:
            yield
        finally:
            self._place(0.0)

    def seed_tangent(self) -> None:
        self._place(1.0, DUAL)


class Screened(NamedTuple):
    """`outcome` is WRONG for a mere suspicion."""

    outcome: Outcome
    direction: Joint
    numerical: float
    step: float


def screen(
    objective: Objective, direction: Joint, tolerance: Tolerance, options: CheckOptions, progress: Progress
) -> Screened:
    """Starts at `eps`, and goes on to smaller or larger steps for as long as they do better."""
    analytic, size = direction.analytic, direction.norm
    entries = sum(item.size for item in direction.inputs)
    # Only differences can vouch for what Python computes, so there one wrong entry among all has to show.
    ample = max(tolerance.rtol / math.sqrt(entries), 1e-9) if objective.history.calls_python else _AMPLE
    allowed = max(ample, tolerance.rtol * (not objective.history.calls_python), tolerance.slack) * size
    slopes, bends = dict[int, float](), dict[int, float]()

    def miss(level: int) -> float:
        return abs(slopes[level] - analytic) if math.isfinite(slopes[level]) else math.inf

    def screened(outcome: Outcome, level: int) -> Screened:
        return Screened(outcome, direction, slopes[level], options.eps * _RATIO**level)

    level = 0
    while len(slopes) < _MOST_STEPS:
        progress("differences", len(slopes), _MOST_STEPS)
        step = options.eps * _RATIO**level
        up, down = objective.rise(direction, step), objective.rise(direction, -step)
        slopes[level], bends[level] = (up - down) / (2 * step), abs(up + down) / step
        if miss(level) <= allowed:
            return screened(Outcome.OK, level)
        low, high = min(slopes), max(slopes)
        is_rounded = 1e-15 * objective.magnitude / (options.eps * _RATIO**low) > 0.1 * miss(low)
        goes_down = not is_rounded and options.eps * _RATIO**low > 1e-11 and miss(low) <= 2 * min(map(miss, slopes))
        level = low - 1 if goes_down or options.eps * _RATIO**high > 1e-3 else high + 1
    gaps = {k: abs(slopes[k] - slopes[k + 1]) for k in slopes if k + 1 in slopes}
    steadiest = min(gaps, key=lambda k: gaps[k] if math.isfinite(gaps[k]) else math.inf)
    if gaps[steadiest] * MARGIN < min(map(miss, slopes)):
        is_kinked = min(bends[steadiest], bends[steadiest + 1]) > 0.1 * miss(steadiest)
        return screened(Outcome.NONSMOOTH if is_kinked else Outcome.WRONG, steadiest)
    best = min(slopes, key=miss)
    return screened(Outcome.OK if miss(best) <= _USABLE * size else Outcome.UNDECIDED, best)


def suspects(item: Input, start: np.ndarray, given: np.ndarray, derived: np.ndarray, tolerance: Tolerance) -> list[int]:
    """The entries whose hand-written gradients are furthest from the derived ones, if any is too far."""
    miss = abs(given - derived)
    if not (miss > tolerance.rtol * abs(derived)).any():
        return []
    floor = max(tolerance.floor, 1e-9) * entry_scales(derived, start) if tolerance.atol is None else tolerance.atol
    allowed = floor + tolerance.rtol * abs(derived)
    excess = np.nan_to_num(np.where(miss > allowed, miss / (allowed + np.finfo(float).tiny ** 0.5), 0))
    worst = np.argpartition(-excess, min(_MOST_SUSPECTS, item.size) - 1)[:_MOST_SUSPECTS]
    return [int(entry) for entry in sorted(worst, key=lambda entry: -excess[entry]) if excess[entry]]
