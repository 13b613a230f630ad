"""Turns a wrong gradient into a finding at the step, and then the kernel or call, that is at fault."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from adcc.check.gradients.blame import Blame, blame_by_hand, blame_in_custom
from adcc.check.gradients.coverage import Coverage
from adcc.check.gradients.explain import declaration, subject, symptom_of
from adcc.check.gradients.localise import Localiser
from adcc.check.gradients.variations import recorded_anew
from adcc.check.options import Progress
from adcc.check.replay.history import History
from adcc.check.replay.replica import Replica
from adcc.check.report import Finding, finding
from adcc.ir.diagnostics import Span
from adcc.ir.nodes import GRAD
from adcc.tape.steps import Custom, Launch, Step, flattened

Related = list[tuple[str, Span | None]]


def untraced(coverage: Coverage) -> Finding:
    verdict = coverage.worst
    message = f"{symptom_of(verdict)}; the cause has not been traced yet"
    return finding("wrong-gradient", declaration(verdict.objective.history, coverage.input.storage), message, "")


def wrong_gradient(coverage: Coverage, given: Replica, noise: float, label: str, progress: Progress) -> Finding | None:
    """`given` is the replica that gave the gradient, with this relative `noise`. `label` names any variation.

    None if Python set gradients in the middle of a chain, since those may be seeds that the checker knows nothing of.
    """
    verdict = coverage.worst
    history, symptom = verdict.objective.history, f"{label}, " * bool(label) + symptom_of(verdict)
    details: dict[str, Any] = {
        "input": coverage.input.name,
        "entry": subject(verdict),
        "analytic": verdict.analytic,
        "numerical": verdict.estimate.slope,
        "step": verdict.estimate.step,
        "position": 0,
        "order": 1 if verdict.objective.probe is None else 2,
    }
    if history.by_hand and details["order"] == 1:
        progress("tracing the backward pass", 0, 1)
        with recorded_anew(given) if label and history.calls_python else nullcontext(given) as replica:
            return _by_hand(replica.history, blame_by_hand(replica, coverage.input.storage, noise), symptom, details)
    localiser = Localiser(verdict, coverage.analytic, given, progress)
    position = details["position"] = localiser.faulty_step()
    step, when = history.steps[position], _which_call(history.steps, history.steps[position], "first at call")
    if isinstance(step, Custom):
        related = [("the forward function", step.forward_span), ("it is called here", step.caller)]
        if details["order"] == 2:
            message = f"`{step.backward_name}` is right to first order only{when}: {symptom}"
            remedy = "compute it in kernels, so that tangents can follow it"
            return finding("wrong-gradient", step.span, message, remedy, kernel=step.name, related=related, **details)
        blame = blame_in_custom(given, position, localiser.seeds_at(position + 1), coverage.input.storage, noise)
        whole = f"`{step.backward_name}` is not the derivative of `{step.name}`{when}"
        related.insert(0, ("the backward function", step.span))
        if found := _in_part(history, step.steps, blame, f"{whole}: {symptom}", related, details):
            return found
        remedy = "correct the backward function, or remove `grad_replaced` and let adcc derive it"
        message = f"{whole}: {_gap(history, step.steps, blame)}{symptom}"
        name = blame.launch.program.kernel.name if blame.launch else step.name
        return finding("wrong-gradient", step.span, message, remedy, kernel=name, related=related, **details)
    if not isinstance(step, Launch):
        message = f"the gradient goes wrong across this write by Python: {symptom}"
        return finding("wrong-gradient", step.caller, message, "make the change in a kernel", **details)
    kernel = step.program.kernel
    message = f"the adjoint of `{kernel.name}` is wrong{when}: {symptom}"
    remedy = "adcc derived this adjoint, so unless the kernel builds floats with `bit_cast`, please report a bug"
    related = [("it is launched here", step.caller)]
    return finding("wrong-gradient", kernel.span, message, remedy, kernel=kernel.name, related=related, **details)


def _by_hand(history: History, blame: Blame, symptom: str, details: dict[str, Any]) -> Finding | None:
    by_hand, steps = history.by_hand, list(flattened(history.steps))
    assert by_hand is not None
    if blame.follows_python and not history.calls_python:
        return None
    if found := _in_part(history, steps, blame, symptom, [("the backward pass", by_hand.span)], details):
        return found
    message = f"{by_hand.name} is not the derivative of its forward pass: {_gap(history, steps, blame)}{symptom}"
    remedy = "reverse every launch once, last first, and hand on each gradient; `ti.ad.Tape` does that for you"
    if blame.launch is None:
        remedy = "no one kernel is at fault: look at the seeds that it sets, and at what it clears, scales and returns"
    kernel = blame.launch.program.kernel.name if blame.launch else None
    related: Related = [("it is launched here", blame.launch.caller)] if blame.launch else []
    span = (blame.launch and by_hand.place_of(blame.launch.program)) or by_hand.span
    return finding("wrong-gradient", span, message, remedy, kernel=kernel, related=related, **details)


def _in_part(
    history: History, steps: Sequence[Step], blame: Blame, symptom: str, related: Related, details: dict[str, Any]
) -> Finding | None:
    """If one kernel, one call or one field is to blame."""
    act, launch, storage = blame.act, blame.launch, blame.storage
    if act is None and launch and storage and storage.channels[GRAD] is None and not storage.foreign:
        name = history.name(storage)
        message = f"`{name}` has no gradient, so `{launch.program.kernel.name}.grad` cannot pass one on: {symptom}"
        remedy = f"declare `{name}` with needs_grad=True; only a Tape follows fields that have none"
        related = [("it is read here", launch.program.accesses.reads.spans.get(history.buffers[storage])), *related]
        return finding("cut-gradient", declaration(history, storage), message, remedy, related=related, field=name)
    if act is None or act.program is None:
        return None
    kernel = act.program.kernel
    forward = f"`{launch.program.kernel.name}`{_which_call(steps, launch, 'launch')}" if launch else ""
    if act.is_derived or blame.timing or not act.is_fed:
        called = f"`{kernel.name}{'.grad' * act.is_derived}`"
        if blame.timing == "twice":
            problem = f"{called} is called twice for one launch"
        elif blame.timing:
            problem = f"{called} is called too late for {forward}: what needs its result has gone before it"
        elif launch is None:
            problem = f"{called} adds a gradient that no launch accounts for"
        else:
            problem = f"{called} is called for {forward}, while the gradients of its results are not the right ones"
        remedy = "reverse every launch once, last first, with its own arguments, and clear no gradient before its use"
        message = f"{problem}: {symptom}"
        return finding("wrong-gradient", act.caller, message, remedy, kernel=kernel.name, related=related, **details)
    by = f" by `{history.name(storage)}`" if storage else ""
    problem = f"`{kernel.name}` is not the derivative of {forward}{by}" if launch else f"`{kernel.name}` is wrong"
    places = [
        ("it is launched here", act.caller),
        ("the forward kernel", launch.program.kernel.span if launch else None),
    ]
    remedy = "correct this kernel or its arguments, or call the forward kernel's `grad` in its place"
    message = f"{problem}; {symptom}"
    return finding(
        "wrong-gradient", kernel.span, message, remedy, kernel=kernel.name, related=places + related, **details
    )


def _gap(history: History, steps: Sequence[Step], blame: Blame) -> str:
    if blame.launch is None or blame.storage is None:
        return ""
    launch = f"`{blame.launch.program.kernel.name}`{_which_call(steps, blame.launch, 'launch')}"
    return f"nothing takes the gradient back through {launch} to `{history.name(blame.storage)}`; "


def _which_call(steps: Sequence[Step], chosen: Step, words: str) -> str:
    def identity(step: Step) -> object:
        return step.program if isinstance(step, Launch) else step.name if isinstance(step, Custom) else None

    alike = [step for step in steps if identity(step) == identity(chosen)]
    return f" ({words} {alike.index(chosen) + 1:,} of {len(alike):,})" if len(alike) > 1 else ""
