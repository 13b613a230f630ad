"""Checks inputs one by one, and reports what it finds."""

from collections.abc import Sequence

import numpy as np

from adcc.check.faults.reentrancy import Uses
from adcc.check.gradients import explain
from adcc.check.gradients.coverage import Coverage, cover_directions, cover_entries
from adcc.check.gradients.exactness import is_approximate
from adcc.check.gradients.judge import Judge, Outcome, Tolerance, Verdict
from adcc.check.gradients.objective import Objective, generator_for
from adcc.check.gradients.plots import summarise
from adcc.check.gradients.wrong import untraced, wrong_gradient
from adcc.check.ignoring import is_ignored
from adcc.check.options import CheckOptions, Progress
from adcc.check.replay.cost import replay_seconds
from adcc.check.replay.inputs import Entries, Input
from adcc.check.replay.replica import Replica
from adcc.check.replay.widen import has_narrow_floats
from adcc.check.report import Check, Finding, counted

# Inputs are checked by themselves if that fits this time, and entry by entry up to the largest size that fits.
_SPARE_SECONDS, _SIZES = 0.25, (512, 64, 8)
_SHORT_REPLAY = 1e-3  # above this, a check costs what its replays do, and not what starting it does
_FOR_CHARTS = 20  # times as long, since only inputs that are checked by themselves have any
_REPLAYS_FOR_ENTRY, _REPLAYS_FOR_DIRECTIONS, _SECONDS_FOR_ENTRY = 4, 24, 2e-8
_SET_BY_PYTHON = (
    "the gradient is not that of the first seeds, but Python sets more in the middle of the backward pass, "
    "so the checker cannot tell what it is meant to be"
)


def affordable_entries(replica: Replica, inputs: Sequence[Input], options: CheckOptions) -> int | None:
    """The size up to which inputs can be checked entry by entry. None if they have to be checked together."""
    seconds, patience = replay_seconds(replica.history), _FOR_CHARTS if options.plots else 1
    if options.is_brief or seconds > patience * _SHORT_REPLAY:
        return None

    def cost(item: Input, most: int) -> float:
        if item.size <= most:
            return _REPLAYS_FOR_ENTRY * item.size * seconds
        return _REPLAYS_FOR_DIRECTIONS * (seconds + _SECONDS_FOR_ENTRY * item.size)

    return next(
        (most for most in _SIZES if sum(cost(item, most) for item in inputs) <= patience * _SPARE_SECONDS), None
    )


def largest_of(gradients: Entries) -> float:
    return max(float(max(gradient.max(), -gradient.min())) for gradient in gradients.values())


class ByInput:
    def __init__(
        self,
        replica: Replica,
        inputs: Sequence[Input],
        options: CheckOptions,
        check: Check,
        progress: Progress,
        uses: Uses,
    ) -> None:
        self._replica, self._inputs, self._options = replica, inputs, options
        self._check, self._progress, self._uses, self._label = check, progress, uses, ""
        self._history = history = replica.history
        self._given = replica  # which gave the analytic gradient
        self._is_narrow = any(has_narrow_floats(program.kernel) for program in history.programs)
        self._tolerance = Tolerance.choose(options, approximate=is_approximate(history, uses))
        self._most_entries = affordable_entries(replica, inputs, options)

    @property
    def _has_errors(self) -> bool:
        return any(
            found.kind in ("wrong-gradient", "cut-gradient") and found.level == "error"
            for found in self._check.findings
        )

    def _compare(self, objective: Objective, analytic: Entries, inputs: Sequence[Input]) -> None:
        other_steps, probes, largest = 0, 0, largest_of(analytic)
        for item in inputs:
            coverage = self._conclude(self._cover(objective, item, analytic[item], largest), objective, largest)
            decided = [verdict for verdict in coverage.verdicts if verdict.outcome in (Outcome.OK, Outcome.WRONG)]
            other_steps += sum(self._needed_other_steps(verdict, coverage) for verdict in decided)
            probes += len(decided)
        if other_steps:
            what = f"{other_steps:,} of {counted(probes, 'probe')}"
            self._check.notes.append(
                f"a step of {self._options.eps:g} could not resolve {what}, so other steps decided"
            )

    def _conclude(self, coverage: Coverage, objective: Objective, largest: float) -> Coverage:
        if unexplained := self._without_lost_paths(coverage, objective, largest):
            self._explain(unexplained, objective)
        coverage = coverage if self._has_errors else unexplained or coverage  # a cut that was asked for is no fault
        self._check.inputs.append(summarise(coverage, (self._most_entries or 1) * self._options.plots))
        return coverage

    def _without_lost_paths(self, coverage: Coverage, objective: Objective, largest: float) -> Coverage | None:
        """Reports the fields in which the gradient is lost, if any, and checks what is left of it."""
        if coverage.outcome is not Outcome.WRONG or not (lossy := explain.lossy_buffers(self._history)):
            return coverage
        held = Objective(self._replica, objective.probe, lossy)
        if not (lost := explain.lost_gradients(coverage.worst, held, coverage)):
            return coverage
        self._add(lost)
        return self._cover(held, coverage.input, coverage.analytic, largest) if held.is_usable else None

    def _needed_other_steps(self, verdict: Verdict, coverage: Coverage) -> bool:
        """Other steps also sharpen many a difference that `eps` had right, which is not worth a word."""
        slope, typical = verdict.estimate.slope, float(abs(coverage.analytic).mean())
        return not abs(verdict.differences.central(self._options.eps) - slope) <= 1e-5 * max(abs(slope), typical)

    def _judge(self, objective: Objective, item: Input, gradient: np.ndarray, largest: float) -> Judge:
        return Judge(objective, item, gradient, largest, self._tolerance, self._options.eps)

    def _cover(self, objective: Objective, item: Input, gradient: np.ndarray, largest: float) -> Coverage:
        judge = self._judge(objective, item, gradient, largest)
        most = min(self._most_entries or _SIZES[-1], _SIZES[objective.probe is not None])
        if self._options.full or item.size <= most:
            return cover_entries(judge, item, self._progress)
        return cover_directions(judge, item, generator_for(self._options.seed, item, 1), self._progress)

    def _explain(self, coverage: Coverage, objective: Objective) -> None:
        if coverage.outcome is Outcome.WRONG:
            noise = max(self._tolerance.slack, 1e-9 if self._replica.python_sees_wide else 1e-6)
            self._check.findings.append(untraced(coverage))  # in case time runs out
            found = wrong_gradient(coverage, self._given, noise, self._label, self._progress)
            self._check.findings.pop()
            if found:
                self._add([found])
            elif _SET_BY_PYTHON not in self._check.notes:
                self._check.give_up(_SET_BY_PYTHON)
            return
        self._add(explain.nonsmooth(coverage, objective))
        if undecided := coverage.having(Outcome.UNDECIDED):
            self._add([found := explain.unresolved(coverage)])
            if len(undecided) == len(coverage.verdicts):
                self._leave_open(found)

    def _leave_open(self, found: Finding) -> None:
        self._add([found])
        if not is_ignored(found, self._options.ignore):
            self._check.status = "inconclusive"

    def _add(self, findings: Sequence[Finding | None]) -> None:
        """A cause that spoils several inputs is reported once."""
        known = {found._key for found in self._check.findings}
        self._check.findings += [f for f in findings if f and f._key not in known]
