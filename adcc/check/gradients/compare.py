"""Compares the analytic gradient with differences, in f64."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from adcc.check.gradients import explain
from adcc.check.gradients.by_input import ByInput, largest_of
from adcc.check.gradients.coverage import cover_suspects
from adcc.check.gradients.empty import zero_gradient
from adcc.check.gradients.judge import Outcome, Tolerance
from adcc.check.gradients.objective import Objective, derived_gradients, generator_for, hessian_times, reverse_mode
from adcc.check.gradients.screen import Joint, Screened, screen, suspects
from adcc.check.gradients.ties import joint_edge
from adcc.check.gradients.variations import variations
from adcc.check.replay.inputs import Entries, Input
from adcc.check.replay.replayer import Replayer
from adcc.check.replay.replica import ENDLESS_LOOP, Replica
from adcc.check.report import Check, Finding, InputResult, finding
from adcc.ir.diagnostics import AdccError, KernelError, Span
from adcc.ir.nodes import DUAL, GRAD
from adcc.ir.types import I32

# The share of the largest gradient that the declared precision may lose without a warning.
_TOLERABLE_LOSS = 0.02
_UNMEASURED = 1e-3  # the relative error allowed to a gradient whose rounding is not known


def failure_in_f64(failure: KernelError) -> str:
    where = f" at {failure.diagnostic.span}" if failure.diagnostic.span else ""
    return f"the program fails in f64{where}: {failure.diagnostic.message}"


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


class Comparison(ByInput):
    """Gets the analytic gradient, and checks the inputs together where one by one would take long."""

    _derived: Entries | None = None

    def first_order(self, declared: Replica, gradients: Entries, wide: Entries | None, place: Span | None) -> None:
        """`gradients` are those that the user gets, and `wide` the same in f64, if those have been taken."""
        try:
            objective = Objective(self._replica)
        except KernelError as failure:
            self._check.give_up(failure_in_f64(failure))
            return
        if not self._can_replay(objective):
            return
        if objective.has_cuts:
            self._check.notes.append(
                "`no_grad` or `stop_grad` cuts the gradient, so differences leave that path out too"
            )
        analytic = (not self._uses.holds_data and wide) or self._analytic(declared, gradients)
        if not all(np.isfinite(gradient).all() for gradient in analytic.values()):
            self._check.give_up("the gradient is not finite in f64, though it is in the declared precision")
            return
        if self._most_entries is None and not self._options.full:
            self._compare_together(objective, analytic)
        else:
            self._compare(objective, analytic, self._inputs)
        if not self._has_errors:
            largest = largest_of(analytic)
            self._add([self._lost_precision(item, gradients[item], analytic[item], largest) for item in self._inputs])
        is_explained = any(found.kind in ("cut-gradient", "nonsmooth") for found in self._check.findings)
        if not (self._has_errors or is_explained) and (empty := zero_gradient(self._replica, analytic, place)):
            self._leave_open(empty)

    def _analytic(self, declared: Replica, gradients: Entries) -> Entries:
        """In f64, unless the backward pass cannot be had so. Then it may be off by what the derived one is."""
        replica = self._replica
        if not (self._is_narrow or any(replica.twin(storage) is not storage for storage in self._history.storages)):
            return gradients
        self._progress("the gradient in f64", 0, 1)
        if not self._uses.holds_data:
            try:
                return reverse_mode(replica, self._inputs)
            except AdccError as failure:  # a limit, or a chain's log, may not hold the wider values
                if failure.diagnostic.code not in ("memory-limit", "overwritten-value"):
                    raise
        rough, self._derived = (derived_gradients(one, self._inputs) for one in (declared, replica))
        slack = _UNMEASURED
        if rough and self._derived:
            errors = (abs(rough[item] - exact).max() / (abs(exact).max() or 1) for item, exact in self._derived.items())
            slack = 30 * max(1e-6, *errors)
        if slack > _TOLERABLE_LOSS:
            self._check.give_up(f"the declared precision hides any error below {slack:.0%}; use `default_fp=ti.f64`")
        self._tolerance = Tolerance.choose(self._options, approximate=True, slack=slack)
        self._given = declared
        return {item: gradient.astype(np.float64) for item, gradient in gradients.items()}

    def try_variations(self) -> None:
        if self._given is not self._replica:
            return
        is_costly = self._most_entries is None
        for variation in variations(self._replica, self._inputs, self._uses, self._options.seed, is_costly=is_costly):
            if self._has_errors:
                return
            self._progress(f"trying {variation.label}", 0, 1)
            other = Comparison(
                self._replica.of(variation.history),
                self._inputs,
                self._options,
                Check("", ""),
                self._progress,
                self._uses,
            )
            with variation.applied(self._replica), suppress(AdccError):
                other._label = variation.label
                other._look_for_errors()
            self._add([found for found in other._check.findings if found.kind == "wrong-gradient"])

    def _look_for_errors(self) -> None:
        analytic = reverse_mode(self._replica, self._inputs)
        if all(np.isfinite(gradient).all() for gradient in analytic.values()):
            objective = Objective(self._replica)
            if self._can_replay(objective):
                self._compare_together(objective, analytic, trusts_derived=True)

    def second_order(self) -> None:
        if self._has_errors or self._check.status == "inconclusive":
            return
        if self._history.by_hand:
            self._check.give_up("a backward pass made by hand has no second order to check")
            return
        probe = {item.storage: np.zeros(item.storage.values.shape) for item in self._inputs}
        for item in self._inputs:
            item.put(probe[item.storage], generator_for(self._options.seed, item, 2).uniform(-1, 1, item.size))
        products = hessian_times(self._replica, self._inputs, probe)
        if all(np.isfinite(product).all() for product in products.values()):
            self._compare(Objective(self._replica, probe), products, self._inputs)
        else:
            self._check.give_up("the Hessian-vector product is not finite at these inputs")

    def _can_replay(self, objective: Objective) -> bool:
        if not objective.is_usable:
            self._check.give_up(
                "too many values pass through `no_grad` or `stop_grad` to hold; check a smaller problem"
            )
        elif not all(np.isfinite(result).all() for result in objective.baseline):
            self._check.give_up("the result is not finite in f64, though it is in the declared precision")
        return self._check.status != "inconclusive"

    # All inputs at once

    def _compare_together(self, objective: Objective, analytic: Entries, *, trusts_derived: bool = False) -> None:
        if self._uses.has_arithmetic:
            self._progress("comparing with derived adjoints", 0, 1)
            self._derived = self._derived or derived_gradients(self._replica, self._inputs)
            if self._study_suspects(objective, analytic) or (trusts_derived and self._derived):
                return
        self._replica.release([GRAD])
        result = self._screen(objective, analytic, self._inputs)
        if result.outcome in (Outcome.NONSMOOTH, Outcome.UNDECIDED):
            result = result._replace(outcome=self._without_differences(objective, result))
        results = dict.fromkeys(self._inputs, result)
        if result.outcome is Outcome.WRONG and len(results) > 1:
            results = {item: self._screen(objective, analytic, [item]) for item in self._inputs}
        for item, one in results.items():
            if result.outcome is Outcome.WRONG and one.outcome is not Outcome.OK:
                self._compare(objective, analytic, [item])
                if self._has_errors:
                    return
            else:
                extent = "with the others" if len(one.direction.inputs) > 1 else "1 direction"
                numbers = one.direction.analytic, one.numerical, one.step
                self._check.inputs.append(
                    InputResult(item.name, item.size, extent, one.outcome.value, "a direction", *numbers)
                )

    def _screen(self, objective: Objective, analytic: Entries, inputs: Sequence[Input]) -> Screened:
        direction = Joint(self._replica, analytic, inputs, self._options.seed)
        return screen(objective, direction, self._tolerance, self._options, self._progress)

    def _study_suspects(self, objective: Objective, analytic: Entries) -> bool:
        """Differences have the last word, since a search or a solver may have a better gradient than its steps do."""
        for item, derived in (self._derived or {}).items():
            start = item.pick(self._history.initial[item.storage])
            if entries := suspects(item, start, analytic[item], derived, self._tolerance):
                coverage = cover_suspects(
                    self._judge(objective, item, analytic[item], largest_of(analytic)), item, entries
                )
                if coverage.outcome is Outcome.WRONG:
                    self._conclude(coverage, objective, largest_of(analytic))
                    return True
        return False

    def _without_differences(self, objective: Objective, result: Screened) -> Outcome:
        """Forward mode decides whether a doubt is worth the time of a closer look."""
        direction = result.direction
        witness = objective.forward_mode(direction)
        self._replica.release([DUAL])
        if not abs(witness - direction.analytic) <= max(1e-6, self._tolerance.rtol) * direction.norm:
            return Outcome.WRONG
        if edge := joint_edge(self._replica, direction):
            self._add([edge])
            return Outcome.NONSMOOTH
        message = (
            f"no step gives a usable difference: along a random direction the gradient is {direction.analytic:.6g}"
        )
        message += f", and the best difference {result.numerical:.6g}; forward mode agrees with the gradient"
        span = explain.declaration(self._history, self._inputs[0].storage)
        self._leave_open(finding("ill-conditioned", span, message, explain.SHORTEN, level="warning"))
        return Outcome.UNDECIDED

    def _lost_precision(self, item: Input, given: np.ndarray, true: np.ndarray, largest: float) -> Finding | None:
        if given is true:
            return None
        losses = abs(given - true)
        entry = int(losses.argmax())
        if losses[entry] <= _TOLERABLE_LOSS * max(true.max(), -true.min(), 1e-4 * largest):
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
