"""What Taichi would refuse or get wrong in one recorded tape.

Refusals are read off the kernels. If there are none, Taichi's backward pass is imitated, and a possible cause is
reported only if the gradient really comes out otherwise.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from adcc.check.faults.outcomes import outcomes
from adcc.check.portability import arrays, causes
from adcc.check.portability.backward import TaichiBackward, reversed_by_tape
from adcc.check.portability.overwrites import needed_reads, overwrites
from adcc.check.portability.refusals import in_either_mode, in_reverse_mode
from adcc.check.portability.rules import Problem, as_findings
from adcc.check.portability.written import original
from adcc.check.replay.inputs import Input
from adcc.check.replay.replayer import Replayer
from adcc.check.replay.replica import Replica
from adcc.check.report import Finding, finding
from adcc.ir.diagnostics import KernelError, Span
from adcc.lang import registry
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage

_STACK_SIZE = 32  # unless `ti.init` sets one
_TOLERANCES = {2: 5e-2, 4: 1e-3, 8: 1e-8}  # of an input's largest gradient, by the bytes in the narrowest float
_BEYOND_ROUNDING = 0.05  # a difference of this share is reported even if no cause is found


def findings(
    declared: Replica,
    inputs: Sequence[Input],
    loss: Storage | None,
    place: Span | None,
    *,
    reversed_programs: Sequence[Program] = (),
) -> list[Finding]:
    """`reversed_programs` are those whose `grad` the program calls. It moves the replica's values and gradients.

    With no `loss`, there is no `Tape` in Taichi either, and the seeds stand as they are.
    """
    if loss is None and not (inputs and declared.history.seeds):
        return []  # nobody would ask Taichi for this gradient
    launches = [launch for launch in declared.history.distinct_launches if not launch.in_custom]
    if solves := [launch for launch in launches if launch.is_linalg]:
        return as_findings([Problem("solver", solves[0].caller)])
    for program in dict.fromkeys([*(launch.program for launch in launches), *reversed_programs]):
        if any(storage.is_bookkeeping for storage in program.fields.values()) and not any(in_either_mode(program)):
            message = "adcc cannot foresee Taichi's gradient through a sparse layout, so this one was not compared"
            return [finding("not-portable", place, message, "run it under Taichi too", level="warning")]
    return _Comparison(declared, inputs, loss, place).findings(reversed_programs)


class _Difference(NamedTuple):
    """An input that gets another gradient: by what `share` of its largest entry, and the worst one in words."""

    share: float
    input: Input | None
    symptom: str


class _Comparison:
    def __init__(self, replica: Replica, inputs: Sequence[Input], loss: Storage | None, place: Span | None) -> None:
        self.replica, self.history, self.inputs, self.loss, self.place = replica, replica.history, inputs, loss, place
        self.taichi = TaichiBackward(replica, loss)

    def findings(self, reversed_programs: Sequence[Program]) -> list[Finding]:
        history, launches = self.history, self.history.distinct_launches
        certain = list(arrays.layouts(launches))
        if self.loss is not None:
            certain += [*arrays.views(launches), *arrays.leftovers(launches, self.loss)]
        programs = [*([] if history.by_hand else reversed_by_tape(history)), *reversed_programs]
        differences = [] if any(any(in_reverse_mode(program)) for program in programs) else self._differences()
        programs = list(dict.fromkeys([*programs, *self.taichi.programs]))
        if refused := [problem for program in programs for problem in in_reverse_mode(program)]:
            return as_findings([*refused, *certain, *self._likely_causes(programs)])
        found = as_findings([*certain, *self._overflows()])
        if not differences:
            return found
        share, _, symptom = max(differences, key=lambda difference: difference.share)
        differing = [difference.input for difference in differences if difference.input]
        problems = [
            *self._likely_causes(programs),
            *(problem for problem, _ in self._noted() if problem.rule != "stack"),
        ]
        problems += causes.loaded_inputs(history, differing) if self.loss else ()
        problems = problems or list(self._possible_causes(programs))
        if not (problems or found) and share > _BEYOND_ROUNDING:
            problems = [Problem("unexplained", self.place)]
        return found + as_findings(problems, symptom)

    def _differences(self) -> list[_Difference]:
        history, inputs = self.history, self.inputs
        results = outcomes(Replayer(self.replica), inputs)
        right = [np.array(gradient, np.float64) for _, gradient in results[len(results) - len(inputs) :]]
        try:
            gradients = self.taichi.gradients(inputs)
        except KernelError as failure:
            return [_Difference(np.inf, None, f"its backward pass fails at {failure.diagnostic.span}")]
        sizes = [storage.values.itemsize for storage in history.storages if storage.values.dtype.kind == "f"]
        tolerance = _TOLERANCES[min(sizes, default=8)]
        scales = [float(abs(ours[np.isfinite(ours)]).max(initial=0)) for ours in right]
        differences = []
        for item, ours, scale in zip(inputs, right, scales, strict=True):
            theirs = gradients[item]
            errors = np.where(np.isfinite(ours), np.nan_to_num(abs(theirs - ours), nan=np.inf), 0)
            scale = max(scale, tolerance * max(scales), 1e-300)  # a gradient that cancels is all rounding
            if errors[entry := int(errors.argmax())] > tolerance * scale:
                element = history.element(item.storage, item.index(entry), ".grad")
                symptom = f"`{element}` would be {theirs[entry]:.6g}, not {ours[entry]:.6g}"
                differences.append(_Difference(errors[entry] / scale, item, symptom))
        return differences

    def _noted(self) -> Iterator[tuple[Problem, float]]:
        return (noted for adjoint in self.taichi.adjoints for noted in adjoint.ledger.noted())

    def _overflows(self) -> Iterator[Problem]:
        size = registry.init_options.get("ad_stack_size") or _STACK_SIZE
        for problem, needed in self._noted():
            if problem.rule == "stack" and needed > size:
                yield problem._replace(words={"needed": int(needed), "size": size, "enough": 2 * int(needed)})

    def _likely_causes(self, programs: Sequence[Program]) -> Iterator[Problem]:
        history, kernels = self.history, set(map(original, programs))
        needed = {
            program: needed_reads(program) for program in reversed_by_tape(history) if original(program) in kernels
        }
        yield from overwrites(self.replica, needed)
        yield from causes.repeated_writes(history, needed)
        yield from (problem for program in programs for problem in causes.in_kernel(program))
        yield from causes.cuts(history) if history.by_hand is None else ()
        yield from causes.seed(history, self.loss, self.place) if self.loss else ()

    def _possible_causes(self, programs: Sequence[Program]) -> Iterator[Problem]:
        """These are often harmless, so they count only if nothing else explains a difference."""
        history, by_hand = self.history, self.history.by_hand
        yield from (problem for program in programs for problem in causes.loop_orders(program))
        yield from causes.unseen_stores(history)
        in_customs = {launch.program for launch in history.distinct_launches if launch.in_custom}
        yield from (overwritten := list(overwrites(self.replica, {p: needed_reads(p) for p in in_customs})))
        for custom in history.customs if not (overwritten or by_hand) else ():
            yield Problem("custom-state", custom.span, custom.name, {"name": custom.backward_name})
