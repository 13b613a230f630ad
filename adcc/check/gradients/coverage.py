"""Covers one input: entry by entry if it is small, or else along random directions that narrow to the worst entry."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from adcc.check.gradients.judge import Judge, Outcome, Verdict, changed_decisions
from adcc.check.gradients.objective import Direction, dot, signed
from adcc.check.options import Progress
from adcc.check.replay.inputs import Input

_DIRECTIONS = 2
_MOST_ROUNDS = 6
_MOST_UNDECIDED = 8
_MIXED = 1e-2  # an entry's scale beside the largest, below which it needs a step of its own size


@dataclass
class Coverage:
    """All the verdicts on one input. `numerical` has a slope for each entry that was probed by itself."""

    input: Input
    analytic: np.ndarray
    numerical: np.ndarray
    verdicts: list[Verdict] = field(default_factory=list)
    directions: int = 0
    is_sample: bool = False

    def add(self, verdict: Verdict) -> Verdict:
        self.verdicts.append(verdict)
        if len(verdict.direction.entries) == 1:
            self.numerical[verdict.direction.entries] = verdict.estimate.slope
        return verdict

    def having(self, outcome: Outcome) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.outcome is outcome]

    @property
    def outcome(self) -> Outcome:
        return next((o for o in (Outcome.WRONG, Outcome.NONSMOOTH, Outcome.UNDECIDED) if self.having(o)), Outcome.OK)

    @property
    def worst(self) -> Verdict:
        return max(self.having(self.outcome), key=lambda verdict: verdict.difference)


def _empty_coverage(judge: Judge, item: Input) -> Coverage:
    return Coverage(item, judge.gradient, np.full(judge.gradient.shape, math.nan))


def cover_entries(judge: Judge, item: Input, progress: Progress) -> Coverage:
    """Doubts are studied from the largest down, so the first that proves wrong is the worst."""
    coverage, count, doubts = _empty_coverage(judge, item), item.size, []
    for entry in range(count):
        progress(item.name, entry, count)
        verdict = judge.glance(Direction.of_entry(judge.objective.replica, item, entry))
        if verdict.outcome is None:
            coverage.numerical[entry] = verdict.estimate.slope
            doubts.append(verdict)
        else:
            coverage.add(verdict)
    undecided = 0
    for number, doubt in enumerate(sorted(doubts, key=lambda doubt: -doubt.excess)):
        progress(f"{item.name}, other steps", number, len(doubts))
        if undecided >= _MOST_UNDECIDED and undecided == number:
            coverage.add(replace(doubt, outcome=Outcome.UNDECIDED))
            undecided += 1
            continue
        outcome = coverage.add(judge.study(doubt)).outcome
        undecided += outcome is Outcome.UNDECIDED
        if outcome is Outcome.WRONG:
            break
    return coverage


def cover_directions(judge: Judge, item: Input, generator: np.random.Generator, progress: Progress) -> Coverage:
    """Every entry has a weight of about 1 and a random sign, so one wrong entry shows in full and none can cancel.

    An entry that cannot be judged is set aside with all that hold the same value, so that it cannot hide the rest.
    """
    coverage, entries = _empty_coverage(judge, item), np.arange(item.size)
    settled, in_proportion = 0, False
    while settled < _DIRECTIONS and coverage.directions < _MOST_ROUNDS and entries.size:
        progress(item.name, settled, _DIRECTIONS)
        weights = signed(generator, entries.size)
        direction = Direction(judge.objective.replica, item, entries, weights)
        is_mixed = settled > 0 and judge.scales.min() < _MIXED * judge.scale
        if (in_proportion or is_mixed) and direction.start.any():
            sizes = np.where(direction.start, abs(direction.start), direction.size) / direction.size
            direction = Direction(direction.replica, item, entries, weights * sizes)
        verdict = _assess(judge, direction)
        coverage.directions += 1
        if verdict.outcome is Outcome.OK or (verdict.outcome is Outcome.UNDECIDED and in_proportion):
            coverage.add(verdict)
            settled += 1
        elif verdict.outcome is Outcome.UNDECIDED:
            in_proportion = True  # entries of very different sizes have no step in common
        else:
            single = _assess(judge, Direction.of_entry(direction.replica, item, _narrow(judge, verdict, progress)))
            if single.outcome is Outcome.WRONG:
                coverage.add(single)
                break
            if single.outcome is Outcome.OK:
                # The error is spread thinly. That is wrong only if the entry could not have shown its share.
                is_hidden = single.estimate.error * entries.size > verdict.difference and _is_gross(judge, verdict)
                coverage.add(verdict if is_hidden and verdict.outcome is Outcome.WRONG else single)
                settled += 1
            else:
                coverage.add(single)
                entries = entries[direction.start != single.direction.start[0]]
                settled += verdict.objective is not judge.objective
    if not coverage.verdicts:
        coverage.add(verdict)
    return coverage


def cover_suspects(judge: Judge, item: Input, entries: Sequence[int]) -> Coverage:
    """Up to the first that proves wrong."""
    coverage = replace(_empty_coverage(judge, item), is_sample=True)
    for entry in entries:
        if (
            coverage.add(_assess(judge, Direction.of_entry(judge.objective.replica, item, entry))).outcome
            is Outcome.WRONG
        ):
            break
    return coverage


def _assess(judge: Judge, direction: Direction) -> Verdict:
    verdict = judge.glance(direction)
    return verdict if verdict.outcome else judge.study(verdict)


def _is_gross(judge: Judge, verdict: Verdict) -> bool:
    """Whether the difference is more than all the entries' tolerances could add up to."""
    tolerance, direction = judge.tolerance, verdict.direction
    each = (tolerance.atol or tolerance.floor * judge.scale) + tolerance.rtol * abs(judge.gradient[direction.entries])
    return verdict.excess > dot(each, abs(direction.weights))


def _narrow(judge: Judge, verdict: Verdict, progress: Progress) -> int:
    """Halves the direction again and again, and keeps the half that is more to blame."""
    direction = verdict.direction
    levels = math.ceil(math.log2(len(direction.entries)))
    while (count := len(direction.entries)) > 1:
        progress(f"{direction.input.name}, narrowing", levels - math.ceil(math.log2(count)), levels)
        halves = direction.part(slice(count // 2)), direction.part(slice(count // 2, None))
        direction = max(halves, key=lambda half: _blame(judge, verdict, half))
    return int(direction.entries[0])


def _blame(judge: Judge, verdict: Verdict, part: Direction) -> float:
    analytic = dot(judge.gradient[part.entries], part.weights)
    if verdict.by_forward_mode:
        return abs(verdict.objective.forward_mode(part) - analytic)
    if verdict.outcome is Outcome.WRONG:
        slope = verdict.objective.differences(part, judge.gradient).refined(verdict.estimate.step)
        return float(np.nan_to_num(abs(slope - analytic)))
    piece, step = judge.objective.smooth_piece, 1e-7 * verdict.direction.size
    if piece is not None and verdict.objective is piece:
        # Only a decision can set the function apart from its smooth piece.
        gaps = [abs(judge.objective.rise(part, t) - piece.rise(part, t)) for t in (step, -step)]
        return float(np.nan_to_num(sum(gaps), nan=math.inf)) if changed_decisions(piece, part) else -1.0
    differences = judge.objective.differences(part, judge.gradient)
    return float(np.nan_to_num(abs(differences.bend(step)) + abs(differences.central(step) - analytic), nan=math.inf))
