"""Compares the analytic gradient with differences, input by input, in f64."""

import zlib
from collections.abc import Sequence

import numpy as np

from adcc.check.gradients import explain
from adcc.check.gradients.coverage import Coverage, cover_directions, cover_entries
from adcc.check.gradients.judge import Judge, Outcome, Tolerance, Verdict
from adcc.check.gradients.objective import Arrays, Objective, reverse_mode
from adcc.check.gradients.plots import summarise
from adcc.check.options import CheckOptions, Progress
from adcc.check.replay.inputs import Input
from adcc.check.replay.replayer import Replayer
from adcc.check.replay.replica import ENDLESS_LOOP, Replica
from adcc.check.replay.widen import has_narrow_floats
from adcc.check.report import Check, Finding, counted, finding
from adcc.ir.diagnostics import KernelError
from adcc.ir.types import I32
from adcc.tape.steps import Launch, flattened

# An input is checked entry by entry up to the first size, and up to the second if the tape is short.
_ALWAYS_SMALL, _SOMETIMES_SMALL, _MOST_WORK = 64, 512, 500_000
# The share of the largest gradient that the declared precision may lose without a warning.
_TOLERABLE_LOSS = 0.02


def limit_loops(replica: Replica) -> None:
    """A moved input may keep a `while` loop from ending, so each gets many more trips than it needs, but no more."""
    if not any(stmt.op == "while" for program in replica.history.programs for stmt in program.kernel.walk()):
        return
    replayer = Replayer(replica)
    for limit in (1 << 10, 1 << 16, 1 << 22, 1 << 27):
        replica.trip_limit.values[...] = limit
        replayer.reset()
        try:
            replayer.forward()
        except KernelError as failure:
            if failure.diagnostic.code != ENDLESS_LOOP.code:
                raise
        else:
            break
    replica.trip_limit.values[...] = min(16 * limit, I32.limits[1])


class Comparison:
    def __init__(
        self, replica: Replica, inputs: Sequence[Input], options: CheckOptions, check: Check, progress: Progress
    ) -> None:
        self._replica, self._inputs, self._options, self._check, self._progress = (
            replica,
            inputs,
            options,
            check,
            progress,
        )
        self._history = history = replica.history
        self._is_narrow = any(has_narrow_floats(program.kernel) for program in history.programs)
        self._tolerance = Tolerance.choose(options, approximate=self._is_approximate())

    def first_order(self, declared: Arrays) -> None:
        """`declared` has the gradients that the user gets."""
        objective = Objective(self._replica)
        if not self._can_replay(objective):
            return
        if objective.has_cuts:
            self._check.notes.append(
                "`no_grad` or `stop_grad` cuts the gradient, so differences leave that path out too"
            )
        is_widened = self._is_narrow or any(self._replica.twin(s) is not s for s in self._history.storages)
        analytic = reverse_mode(self._replica, self._inputs) if is_widened else declared
        if not all(np.isfinite(item.pick(analytic[item.storage])).all() for item in self._inputs):
            self._check.give_up("the gradient is not finite in f64, though it is in the declared precision")
            return
        self._compare(objective, analytic)
        if not self._has_errors:
            self._check.findings += filter(
                None, (self._lost_precision(item, declared, analytic) for item in self._inputs)
            )

    def second_order(self) -> None:
        if self._has_errors or self._check.status == "inconclusive":
            return
        probe = {}
        for item in self._inputs:
            tangent = np.zeros(item.storage.values.size)
            tangent[item.positions] = self._generator(item, 2).uniform(-1, 1, len(item.positions))
            probe[item.storage] = tangent.reshape(item.storage.values.shape)
        products = reverse_mode(self._replica, self._inputs, probe)
        if all(np.isfinite(item.pick(products[item.storage])).all() for item in self._inputs):
            self._compare(Objective(self._replica, probe), products)
        else:
            self._check.give_up("the Hessian-vector product is not finite at these inputs")

    @property
    def _has_errors(self) -> bool:
        return any(
            found.kind in ("wrong-gradient", "cut-gradient") and found.level == "error"
            for found in self._check.findings
        )

    def _is_approximate(self) -> bool:
        """Custom gradients of iterative methods are only as right as the iteration, and f32 constants as f32."""
        customs = list(self._history.customs)
        inside = {step.program for custom in customs for step in custom.steps if isinstance(step, Launch)}
        if any(custom.is_live or len(custom.steps) > 4 for custom in customs):
            return True
        if any(stmt.op in ("while", "for") and stmt.results for program in inside for stmt in program.kernel.walk()):
            return True
        primitives = any(stmt.op == "custom" for program in self._history.programs for stmt in program.kernel.walk())
        return self._is_narrow and (bool(customs) or primitives)

    def _can_replay(self, objective: Objective) -> bool:
        if not objective.is_usable:
            self._check.give_up(
                "too many values pass through `no_grad` or `stop_grad` to hold; check a smaller problem"
            )
        elif not all(np.isfinite(result).all() for result in objective.baseline):
            self._check.give_up("the result is not finite in f64, though it is in the declared precision")
        return self._check.status != "inconclusive"

    def _generator(self, item: Input, purpose: int) -> np.random.Generator:
        """The same for one input whichever others are checked."""
        return np.random.default_rng([self._options.seed, purpose, zlib.crc32(item.name.encode(errors="replace"))])

    def _compare(self, objective: Objective, analytic: Arrays) -> None:
        check, other_steps, probes = self._check, 0, 0
        largest = max(float(abs(item.pick(analytic[item.storage])).max()) for item in self._inputs)
        for item in self._inputs:
            coverage = self._cover(objective, item, item.pick(analytic[item.storage]), largest)
            if unexplained := self._without_lost_paths(coverage, objective, largest):
                self._explain(unexplained, objective)
            coverage = coverage if self._has_errors else unexplained or coverage  # a cut that was asked for is no fault
            check.inputs.append(summarise(coverage, self._affordable_entries(objective) * self._options.plots))
            decided = [verdict for verdict in coverage.verdicts if verdict.outcome in (Outcome.OK, Outcome.WRONG)]
            other_steps += sum(self._needed_other_steps(verdict, coverage) for verdict in decided)
            probes += len(decided)
        if other_steps:
            what = f"{other_steps:,} of {counted(probes, 'probe')}"
            check.notes.append(f"a step of {self._options.eps:g} could not resolve {what}, so other steps decided")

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

    def _cover(self, objective: Objective, item: Input, gradient: np.ndarray, largest: float) -> Coverage:
        judge = Judge(objective, gradient, largest, self._tolerance, self._options.eps)
        if self._options.full or len(item.positions) <= self._affordable_entries(objective):
            return cover_entries(judge, item, self._progress)
        return cover_directions(judge, item, self._generator(item, 1), self._progress)

    def _affordable_entries(self, objective: Objective) -> int:
        """Goes by size, not by the clock, so that a check does the same on every run."""
        history = self._history
        if objective.probe is not None or history.calls_python:
            return _ALWAYS_SMALL
        work = sum(1 for _ in flattened(history.steps)) + sum(s.values.size for s in history.storages) / 100
        return max(_ALWAYS_SMALL, min(int(_MOST_WORK / work), _SOMETIMES_SMALL))

    def _explain(self, coverage: Coverage, objective: Objective) -> None:
        if coverage.outcome is Outcome.WRONG:
            self._add([explain.wrong_gradient(coverage, self._progress)])
            return
        self._add(explain.nonsmooth(coverage, objective))
        if undecided := coverage.having(Outcome.UNDECIDED):
            self._add([explain.unresolved(coverage)])
            if len(undecided) == len(coverage.verdicts):
                self._check.status = "inconclusive"

    def _add(self, findings: Sequence[Finding]) -> None:
        """A cause that spoils several inputs is reported once."""
        known = {(found.kind, found.file, found.line) for found in self._check.findings}
        self._check.findings += [found for found in findings if (found.kind, found.file, found.line) not in known]

    def _lost_precision(self, item: Input, declared: Arrays, wide: Arrays) -> Finding | None:
        given, true = item.pick(declared[item.storage]), item.pick(wide[item.storage])
        entry = int(abs(given - true).argmax())
        largest = max(float(abs(other.pick(wide[other.storage])).max()) for other in self._inputs)
        if abs(given - true)[entry] <= _TOLERABLE_LOSS * max(float(abs(true).max()), 1e-4 * largest):
            return None
        element = self._history.element(item.storage, item.index(entry), ".grad")
        return finding(
            "ill-conditioned",
            explain.declaration(self._history, item.storage),
            "the declared precision loses the gradient: "
            f"`{element}` is {given[entry]:.6g}, but {true[entry]:.6g} in f64",
            "use `default_fp=ti.f64`, or rearrange the sums that cancel",
            level="warning",
            input=item.name,
        )
