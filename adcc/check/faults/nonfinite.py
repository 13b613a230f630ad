"""Reports a NaN or an infinity in a result or a gradient."""

from contextlib import AbstractContextManager, nullcontext

import numpy as np

from adcc.check.faults.origins import Origin, Origins
from adcc.check.replay.inputs import Entries
from adcc.check.replay.replayer import Replayer, replay_tape
from adcc.check.replay.replica import Replica
from adcc.check.report import Finding, finding
from adcc.ir.diagnostics import AdccError, Span
from adcc.ir.nodes import DUAL, GRAD
from adcc.runtime.storage import Storage
from adcc.tape.recorder import Recorder
from adcc.tape.steps import Custom

_CAUSES = {
    "sqrt": "the square root of a negative number",
    "log": "the logarithm of a number that is not positive",
    "div": "a division by zero, or one that overflows",
    "asin": "the arcsine of a number outside -1..1",
    "acos": "the arccosine of a number outside -1..1",
    "pow": "a power that is undefined or overflows",
    "exp": "an exponential that overflows",
    "cast": "a conversion that overflows",
}
_GUARD = "keep the argument away from the singular point, as in `ti.sqrt(x + 1e-12)` or `v.norm(1e-12)`, or guard it"


def check_finite(replica: Replica, gradients: Entries, place: Span | None) -> Finding | None:
    history = replica.history
    for storage, values in history.results.items():
        for entry in np.flatnonzero(~np.isfinite(values))[:1]:
            index = tuple(np.argwhere(history.seeds[storage] != 0)[entry])
            return trace(replica, storage, 0, index, values[entry], place)
    for item, gradient in gradients.items():
        for entry in np.flatnonzero(~np.isfinite(gradient))[:1]:
            return trace(replica, item.storage, GRAD, item.index(entry), gradient[entry], place)
    return None


def forward_origin(replica: Replica, moved: AbstractContextManager[None]) -> Origin | None:
    """What makes a result non-finite once the inputs are moved."""
    origins = Origins()
    try:
        _run(Replayer(replica, origins), moved)
    except AdccError:
        return None
    numbers = (replica.twin(storage).channel(DUAL)[seed != 0].max() for storage, seed in replica.history.seeds.items())
    return origins.numbered(max(numbers))


def _run(replayer: Replayer, moved: AbstractContextManager[None]) -> Recorder:
    tape = replay_tape(duals=True, everywhere=True, memory_limit=replayer.history.memory_limit)
    replayer.reset()
    replayer.clear_tangents()
    with moved:
        replayer.record(tape)
    return tape


class _Watcher(Replayer):
    """Notices a custom backward function whose Python code makes a gradient non-finite."""

    culprit: Custom | None = None

    def call_backward(self, custom: Custom) -> None:
        was_traced = self._is_traced()
        super().call_backward(custom)
        if was_traced and not self._is_traced():
            self.culprit = self.culprit or custom

    def _is_traced(self) -> bool:
        twins = [self.replica.twin(storage) for storage in self.history.storages if storage.channels[GRAD] is not None]
        return all((np.isfinite(twin.channel(GRAD)) | (twin.channel(GRAD | DUAL) > 0)).all() for twin in twins)


def trace(
    replica: Replica, storage: Storage, channel: int, index: tuple[int, ...], value: float, place: Span | None
) -> Finding:
    origins, history = Origins(), replica.history
    replayer = _Watcher(replica, origins)
    tape = _run(replayer, nullcontext())
    if channel:
        replayer.backward(tape)
    element = history.element(storage, index, ".grad" * channel)
    symptom = f"`{element}` is {'NaN' if np.isnan(value) else 'infinite'}"
    origin = origins.numbered(replica.twin(storage).channel(channel | DUAL)[index])
    if replayer.culprit and (origin is None or origin.stmt.op == "load"):
        custom = replayer.culprit
        message = f"{symptom}: `{custom.backward_name}` writes a gradient that is not finite"
        return finding("non-finite", custom.span, message, _GUARD, kernel=custom.name, element=element)
    if origin is None:
        return _untraced(replica, storage, symptom, element, place)
    cause, remedy = explain(origin)
    direction = "backward" if origin.in_adjoint else "forward"
    return finding(
        "non-finite",
        origin.stmt.span,
        f"{symptom}: {cause}",
        remedy,
        kernel=origin.kernel,
        element=element,
        direction=direction,
    )


def _untraced(replica: Replica, storage: Storage, symptom: str, element: str, place: Span | None) -> Finding:
    """Every term was finite, so it was their sum, or else the host's doing."""
    for launch in reversed(replica.history.distinct_launches):
        for stmt in launch.program.kernel.walk():
            if stmt.op == "accumulate" and launch.storages.get(stmt.target) is storage:
                message, kernel = f"{symptom}: this sum overflows", launch.program.kernel.name
                return finding("non-finite", stmt.span, message, "rescale, or use f64", kernel=kernel, element=element)
    message = f"{symptom}, though no operation in a kernel made it so"
    return finding("non-finite", place, message, "look at the seeds, and at what Python writes", element=element)


def explain(origin: Origin) -> tuple[str, str]:
    stmt = origin.stmt
    if stmt.op == "load":
        return f"it is read here from `{stmt.target.name}`, where no kernel put it", "look at what fills that field"
    if origin.in_adjoint:
        return "the derivative of this operation is not finite at these inputs", _GUARD
    cause = _CAUSES.get(stmt.op, "an operation that overflows or has an infinite operand")
    return f"it starts here, with {cause}", "clamp or guard the argument, or rescale the problem"
