"""Notices a check that tested nothing, because the result depends on no real input."""

from adcc.check.replay.inputs import UNTOUCHED, Entries, FirstTouches, Input
from adcc.check.replay.replayer import Replayer
from adcc.check.replay.replica import Replica
from adcc.check.report import Finding, finding
from adcc.ir.diagnostics import Span
from adcc.tape.steps import HostWrite, Launch, Step, flattened


def all_zero(place: Span | None) -> Finding:
    message = "every gradient is zero: the result depends on none of the inputs here, so nothing was tested"
    remedy = "see that the loss reads what the kernels write, and start from values that are not all zero"
    return finding("zero-gradient", place, message, remedy, level="warning")


def zero_gradient(replica: Replica, gradients: Entries, place: Span | None) -> Finding | None:
    live = [item for item, gradient in gradients.items() if gradient.any()]
    if not live:
        return all_zero(place)
    history = replica.history
    if not all(_was_never_written(replica, item, gradients) for item in live):
        return None
    item = live[0]
    element = history.element(item.storage, item.index(int(abs(gradients[item]).argmax())))
    loads = (
        (stmt.span, launch.program.kernel.name)
        for launch in reversed(history.distinct_launches)
        for stmt in launch.program.kernel.walk()
        if stmt.op == "load" and launch.storages.get(stmt.target) is item.storage
    )
    span, kernel = next(loads, (place, None))
    message = (
        f"the result depends only on elements that nothing wrote, such as `{element}`; all other gradients are zero"
    )
    remedy = "look for an index that is off by one, or a step that is left out"
    return finding("zero-gradient", span, message, remedy, level="warning", kernel=kernel, element=element)


def _was_never_written(replica: Replica, item: Input, gradients: Entries) -> bool:
    """Whether its entries with a gradient are zeros that are first read after the field's last write."""
    history, chosen = replica.history, gradients[item] != 0
    if item.storage not in history.written or item.pick(history.initial[item.storage])[chosen].any():
        return False

    def writes(step: Step) -> bool:
        if isinstance(step, Launch):
            return any(step.storages[buffer] is item.storage for buffer in step.program.writes)
        return isinstance(step, HostWrite) and step.storage is item.storage

    writers = (k for k in reversed(range(len(history.steps))) if any(map(writes, flattened([history.steps[k]]))))
    if (last := next(writers, None)) is None:
        return False
    replayer = Replayer(replica, touches := FirstTouches(history, [item.storage]))
    replayer.reset()
    replayer.forward(0, last + 1)
    return bool((item.pick(touches.of(item.storage))[chosen] == UNTOUCHED).all())
