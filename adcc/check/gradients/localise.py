"""Bisects the tape for the step at which a gradient goes wrong.

Move the inputs along a direction, and at some point of the tape take the change of all memory times the gradient
that the backward pass has there. If the steps after that point are right, this is the true slope. If those before it
are, it is the analytic slope. So it changes across a step that is at fault, and nowhere else.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence

import numpy as np

from adcc.check.gradients.differences import Estimate, sharpest, window_at
from adcc.check.gradients.judge import MARGIN, Verdict
from adcc.check.gradients.objective import Arrays, dot
from adcc.check.options import Progress
from adcc.check.replay.inputs import STORED, FirstTouches
from adcc.check.replay.replayer import Replayer
from adcc.check.replay.replica import Replica
from adcc.ir.nodes import DUAL, GRAD
from adcc.tape.host_graph import Node, Read, Reads
from adcc.tape.steps import Custom, HostWrite, Launch, Step


def _points(steps: Sequence[Step]) -> list[int]:
    """The places between steps where Python holds no value that it will hand back, so memory is all the state."""
    positions = {step: k for k, step in enumerate(steps) if isinstance(step, Reads)}
    points, seen, earliest = [len(steps)], set[Node](), len(steps)
    for position, step in reversed(list(enumerate(steps))):
        pending = [step.source] if isinstance(step, HostWrite) and step.source else []
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                pending += node.parents
                earliest = min(earliest, positions.get(node.step, earliest)) if isinstance(node, Read) else earliest
        if position <= earliest:
            points.append(position)
    return points[::-1]


class Localiser:
    def __init__(self, verdict: Verdict, gradient: np.ndarray, given: Replica, progress: Progress) -> None:
        """Gradients are taken on the `given` replica, and differences on the verdict's."""
        self._verdict, self._gradient, self._progress = verdict, gradient, progress
        self._objective, self._replica = verdict.objective, verdict.objective.replica
        self._history = history = self._replica.history
        self._replayer = Replayer(given)
        self._carriers = [storage for storage in history.storages if history.recorder.activity.is_useful(storage)]
        plain = [launch for launch in history.distinct_launches if not launch.in_custom]
        written = {launch.storages[buffer] for launch in plain for buffer in launch.program.writes}
        self._touches = FirstTouches(history, [s for s in self._carriers if s in history.written and s not in written])
        self._toucher = Replayer(given, self._touches)
        self._probes, self._rounding = 0, 0.0 if given is self._replica else 1e-5
        history.live.clear()  # it compares states, so all of each must be reset

    def faulty_step(self) -> int:
        steps, points = self._history.steps, _points(self._history.steps)
        is_past_fault = self._has_changed if self._objective.probe is None else self._is_right_from
        found = bisect.bisect_left(points[1:-1], True, key=self._counted(is_past_fault))
        suspects = range(points[found], points[found + 1])
        return min(suspects, key=lambda k: (not isinstance(steps[k], Custom), not isinstance(steps[k], Launch)))

    def seeds_at(self, point: int) -> Arrays:
        """The gradients that the steps after this point hand to those before it."""
        return self._without_dead(self._adjoint_at(point), point)

    def _counted(self, test: Callable[[int], bool]) -> Callable[[int], bool]:
        def counted(point: int) -> bool:
            self._progress("bisecting the tape", self._probes, len(self._history.steps).bit_length())
            self._probes += 1
            return test(point)

        return counted

    def _has_changed(self, point: int) -> bool:
        verdict, objective = self._verdict, self._objective
        weights = self.seeds_at(point)
        if verdict.by_forward_mode:
            estimate = verdict.estimate._replace(slope=objective.forward_mode(verdict.direction, weights, point))
        else:

            def state() -> Arrays:
                objective.replayer.forward(0, point)
                return {storage: self._replica.values(storage) for storage in weights}

            estimate = self._slope(state, weights)
        # Each of many steps may carry a small share of the fault.
        share = verdict.difference / (4 * len(self._history.steps))
        share += self._rounding * abs(verdict.analytic)
        change = abs(estimate.slope - verdict.analytic)
        return change > min(max(MARGIN * estimate.error, share), verdict.difference / 2)

    def _is_right_from(self, point: int) -> bool:
        """Second order: whether the gradient at this point changes with the inputs as its tangent says."""
        generator = np.random.default_rng(point)
        weights = {storage: generator.uniform(-1, 1, storage.values.shape) for storage in self._carriers}
        tangents = self._adjoint_at(point, duals=True)
        analytic = sum(dot(weights[storage], tangents[storage]) for storage in weights)
        estimate = self._slope(lambda: self._rewind(self._objective.replayer, point, duals=False), weights)
        return abs(estimate.slope - analytic) <= MARGIN * estimate.error + 1e-6 * abs(analytic)

    def _slope(self, state: Callable[[], Arrays], weights: Arrays) -> Estimate:
        objective, direction = self._objective, self._verdict.direction
        masks = {storage: weight != 0 for storage, weight in weights.items()}
        objective.replayer.reset()
        before = {storage: array[masks[storage]] for storage, array in state().items()}

        def change() -> float:
            return sum(dot(weights[s][masks[s]], array[masks[s]] - before[s]) for s, array in state().items())

        differences = objective.differences(
            direction, self._gradient, lambda t: objective.attempt(direction, t, change)
        )
        return sharpest(differences.slopes(window_at(self._verdict.estimate.step)))

    def _adjoint_at(self, point: int, *, duals: bool = False) -> Arrays:
        self._replayer.reset()
        if duals:
            self._replayer.clear_tangents()
            self._verdict.direction.seed_tangent()
        return self._rewind(self._replayer, point, duals=duals)

    def _rewind(self, replayer: Replayer, point: int, *, duals: bool) -> Arrays:
        tape, found = replayer.new_tape(duals=duals), Arrays()
        replayer.record(tape, 0, point)

        def collect() -> None:
            for storage in self._carriers:
                carrier = tape.activity.carrier(replayer.replica.twin(storage))
                is_there = carrier.channels[GRAD] is not None
                found[storage] = (
                    carrier.channel(GRAD | DUAL * duals).astype(float) if is_there else np.zeros(carrier.values.shape)
                )

        tape.call_custom(lambda: None, collect)
        replayer.record(tape, point)
        replayer.backward(tape)
        return found

    def _without_dead(self, weights: Arrays, point: int) -> Arrays:
        """A custom backward function may leave a stale gradient in scratch memory, which does no harm by itself."""
        if self._touches.watched and any(weights[storage].any() for storage in self._touches.watched):
            self._toucher.reset()
            self._replayer.forward(0, point)
            self._toucher.forward(point)
            for storage in self._touches.watched:
                weights[storage][self._touches.of(storage) == STORED] = 0
        return weights
