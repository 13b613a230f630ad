"""Decides whether the analytic slope along one direction is right, at the least cost that settles it."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, replace

import numpy as np

from adcc.check.gradients.differences import UNKNOWN, Differences, Estimate, sharpest, window_at
from adcc.check.gradients.objective import Direction, Objective, dot, norm
from adcc.check.options import CheckOptions
from adcc.check.replay.inputs import Input

# A difference counts once it is this many times the measured error.
MARGIN = 10
# The relative error up to which a difference says something, and up to which it needs no second look.
_USABLE, _AMPLE = 1e-3, 1e-7
# Noise above this share of the result is more than rounding: the function itself is rough, or chaotic.
_QUIET = 1e-11
_SAME_ORDER = 10  # entries within this factor of each other share a scale


class Outcome(enum.Enum):
    OK = "ok"
    UNDECIDED = "undecided"
    NONSMOOTH = "nonsmooth"
    WRONG = "wrong"


@dataclass(frozen=True)
class Tolerance:
    """`floor` is a share of the entry's scale. It stands in for `atol` when the user gives none.

    `slack` is the relative error of a gradient that could only be had in the declared precision.
    """

    atol: float | None
    rtol: float
    floor: float
    usual_rtol: float
    slack: float = 0.0

    @classmethod
    def choose(cls, options: CheckOptions, *, approximate: bool, slack: float = 0.0) -> Tolerance:
        """A gradient that is `approximate` by design, such as an iterative solver's, gets more room."""
        rtol, floor = (1e-5, 1e-7) if approximate else (1e-7, 1e-12)
        rtol, floor = max(rtol, slack), max(floor, slack)
        return cls(options.atol, rtol if options.rtol is None else options.rtol, floor, rtol, slack)


def typical_size(values: np.ndarray) -> float:
    """The median of those that are not zero, from a sample, or else 1."""
    sizes = abs(values[:: max(len(values) // 1021, 1) | 1].astype(np.float64))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.partition(sizes, sizes.size // 2)[sizes.size // 2]) if sizes.size else 1.0


def entry_scales(gradient: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The size of gradient that matters for each entry: the input's largest, or less for an entry that is large.

    So Young's modulus, whose gradient is tiny beside that of Poisson's ratio, is judged by the effect of changing each
    by a share of itself.
    """
    sizes = np.where(np.isfinite(values) & (values != 0), abs(values.astype(np.float64)), typical_size(values))
    return np.minimum(abs(gradient).max(), (abs(gradient) * sizes).max() / sizes * _SAME_ORDER)


@dataclass(frozen=True)
class Verdict:
    """`objective` and `differences` gave the estimate. `outcome` is None while only a closer look can tell."""

    outcome: Outcome | None
    direction: Direction
    analytic: float
    estimate: Estimate
    objective: Objective
    differences: Differences
    by_forward_mode: bool = False

    @property
    def difference(self) -> float:
        difference = abs(self.analytic - self.estimate.slope)
        return difference if math.isfinite(difference) else 0.0

    @property
    def excess(self) -> float:
        return self.difference - MARGIN * self.estimate.error


class Judge:
    """For one input. `gradient` has its entries' analytic gradients, and `largest` is the greatest of any input."""

    def __init__(
        self, objective: Objective, item: Input, gradient: np.ndarray, largest: float, tolerance: Tolerance, eps: float
    ) -> None:
        self.objective, self.gradient, self.tolerance, self.eps = objective, gradient, tolerance, eps
        self.scale, self._largest = float(abs(gradient).max()), largest
        self.scales = entry_scales(gradient, item.pick(objective.history.initial[item.storage]))
        self._has_customs = objective.history.is_hand_written
        self._best: Estimate | None = None  # from the last full sweep: where to look first, and what to hope for
        self._best_size = 1.0

    def glance(self, direction: Direction) -> Verdict:
        """Tries `eps`, and then a few larger steps."""
        analytic = dot(self.gradient[direction.entries], direction.weights)
        differences, eps = self.objective.differences(direction, self.gradient), self.eps
        estimate = Estimate(differences.central(eps), differences.rounding / eps, eps)
        verdict = Verdict(Outcome.OK, direction, analytic, estimate, self.objective, differences)
        allowed = self.allowance(direction, estimate.slope)
        is_straight = (
            abs(differences.bend(eps)) <= 1e-4 * self._typical(direction, analytic) * len(direction.entries) ** 0.5
        )
        if abs(analytic - estimate.slope) <= allowed and estimate.error <= allowed and is_straight:
            return verdict
        if (
            analytic == 0
            and differences.is_flat(eps)
            and differences.is_flat(0.01 * max(direction.size, 1))
            and self._resolves(differences)
        ):
            return replace(verdict, estimate=Estimate(0.0, 0.0, eps))
        if self._best and not 1e-3 < direction.size / self._best_size < 1e3:
            self._best = None
        levels = window_at(self._best.step if self._best else 1e-4 * direction.size)
        closer = sharpest(differences.slopes(levels))
        typical = self._typical(direction, analytic)
        hoped_for = max(_AMPLE * typical, 4 * self._best.error if self._best else 0)
        is_settled = closer.error <= min(hoped_for, _USABLE * typical) and self._supports(verdict, closer)
        outcome = Outcome.OK if is_settled and not self._is_kinked(differences, levels, typical) else None
        return replace(verdict, outcome=outcome, estimate=estimate if closer is UNKNOWN else closer)

    def study(self, verdict: Verdict) -> Verdict:
        """Sweeps all the steps; if that leaves a doubt, does so again with the program's decisions held."""
        direction = verdict.direction
        plain = self._sweep(verdict)
        typical = self._typical(direction, plain.analytic)
        is_kinked = self._is_kinked(plain.differences, direction.levels, typical)
        if plain.outcome is Outcome.OK and not is_kinked and plain.estimate.error <= 100 * _AMPLE * typical:
            self._best, self._best_size = plain.estimate, direction.size
            return plain
        piece = self.objective.smooth_piece
        if piece is None:
            return self._conclude(plain, is_kinked)
        held = self._sweep(replace(verdict, objective=piece, differences=piece.differences(direction, self.gradient)))
        is_on_edge = (is_kinked or plain.outcome is not Outcome.OK) and bool(changed_decisions(piece, direction))
        if held.outcome is Outcome.OK:
            return replace(held, outcome=Outcome.NONSMOOTH) if is_on_edge else held
        if held.outcome is Outcome.WRONG:
            if is_on_edge and self._has_customs and _is_subgradient(plain, is_kinked):
                return replace(plain, outcome=Outcome.NONSMOOTH)
            # A forward function that searches, by bisection say, has no slope once its decisions are held.
            if plain.outcome is Outcome.OK and not is_kinked and plain.estimate.error < held.difference / MARGIN:
                return plain
            return plain if plain.outcome is Outcome.WRONG and not is_on_edge else held
        return replace(plain, outcome=Outcome.NONSMOOTH) if is_on_edge else self._conclude(plain, is_kinked)

    def allowance(self, direction: Direction, slope: float) -> float:
        """Along a direction, one entry's error must stand out, however many others add to the slope."""
        tolerance, count = self.tolerance, len(direction.entries)
        size = (
            self.scales[direction.entries[0]]
            if count == 1
            else norm(self.gradient[direction.entries] * direction.weights)
        )
        absolute = tolerance.floor * size if tolerance.atol is None else tolerance.atol
        if count == 1:
            return absolute + tolerance.rtol * abs(slope)
        return absolute + min(tolerance.rtol, tolerance.usual_rtol) * size / math.sqrt(count)

    def _typical(self, direction: Direction, analytic: float) -> float:
        """The size of slope that matters for one of the direction's entries."""
        return float((self.scales[direction.entries] * abs(direction.weights)).max()) if self.scale else abs(analytic)

    def _resolves(self, differences: Differences) -> bool:
        return differences.rounding <= 1e-7 * max(self._largest, 1e-3)

    def _supports(self, verdict: Verdict, estimate: Estimate) -> bool:
        allowed = self.allowance(verdict.direction, estimate.slope) + MARGIN * estimate.error
        return abs(verdict.analytic - estimate.slope) <= allowed

    def _is_kinked(self, differences: Differences, levels: range, typical: float) -> bool:
        kink = differences.kink(levels)
        return abs(kink.slope) > 3 * MARGIN * kink.error + 1e-6 * typical

    def _sweep(self, verdict: Verdict) -> Verdict:
        estimates = verdict.differences.slopes(verdict.direction.levels)
        best = sharpest(estimates)
        support = sharpest([estimate for estimate in estimates if self._supports(verdict, estimate)])
        verdict = replace(verdict, estimate=best, outcome=Outcome.UNDECIDED)
        if best is UNKNOWN:
            return verdict
        # A function can have one slope at a fine scale and another at a coarse one. Either is an answer.
        if support is best or support.error < _USABLE * verdict.difference:
            verdict = replace(verdict, estimate=support)
            return replace(verdict, outcome=Outcome.OK) if self._is_usable(verdict) else verdict
        size = max(verdict.objective.magnitude, abs(best.slope) * verdict.direction.size)
        is_quiet = best.noise <= _QUIET * size
        if is_quiet or (best.is_sharp(_USABLE) and not self._forward_mode_agrees(verdict)):
            return replace(verdict, outcome=Outcome.WRONG)
        return verdict

    def _is_usable(self, verdict: Verdict) -> bool:
        error, direction = verdict.estimate.error, verdict.direction
        size = max(self._typical(direction, 0), norm(self.gradient[direction.entries] * direction.weights))
        negligible = 1e-8 * self._largest * (self._typical(direction, 0) / self.scale if self.scale else 1)
        if error <= max(_USABLE * size, negligible, self.tolerance.atol or 0):
            return True
        return verdict.analytic == 0 and error <= 1e-9

    def _forward_mode_agrees(self, verdict: Verdict) -> bool:
        return abs(verdict.objective.forward_mode(verdict.direction) - verdict.analytic) < 0.01 * verdict.difference

    def _conclude(self, verdict: Verdict, is_kinked: bool) -> Verdict:
        """Where differences cannot tell, forward mode still can, though it cannot vouch for a rule that it shares."""
        if verdict.estimate is UNKNOWN and _leaves_domain(verdict):
            return replace(verdict, outcome=Outcome.NONSMOOTH)
        if is_kinked and (verdict.outcome is not Outcome.WRONG or _is_subgradient(verdict, is_kinked)):
            return replace(verdict, outcome=Outcome.NONSMOOTH)
        if verdict.outcome is not Outcome.UNDECIDED or self.tolerance.floor > 1e-9:
            return verdict
        slope = verdict.objective.forward_mode(verdict.direction)
        size = max(abs(slope), norm(self.gradient[verdict.direction.entries] * verdict.direction.weights), self.scale)
        witness = Estimate(slope, 1e-6 * max(size, 1e-6 * self._largest, 1e-6), math.nan)
        if math.isfinite(slope) and not self._supports(verdict, witness):
            return replace(verdict, outcome=Outcome.WRONG, estimate=witness, by_forward_mode=True)
        return verdict


def changed_decisions(piece: Objective, direction: Direction) -> list[int]:
    """The sites that go the other way when the inputs move by next to nothing."""
    assert piece.log is not None
    changed: set[int] = set()
    for sign in (1, -1):
        piece.rise(direction, sign * 1e-9 * direction.size)
        changed.update(piece.log.changed_decisions())
    return sorted(changed)


def _leaves_domain(verdict: Verdict) -> bool:
    return any(map(math.isnan, verdict.differences.rises(1e-9 * verdict.direction.size)))


def _is_subgradient(verdict: Verdict, is_kinked: bool) -> bool:
    """Whether the analytic slope lies between those on either side. Only a single entry at a plain kink can fail."""
    if not is_kinked:
        return verdict.outcome is not Outcome.WRONG or len(verdict.direction.entries) > 1
    kink = verdict.differences.kink(verdict.direction.levels)
    reach = 0.501 * abs(kink.slope) + MARGIN * (kink.error + verdict.estimate.error)
    return len(verdict.direction.entries) > 1 or verdict.difference <= reach
