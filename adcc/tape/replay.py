"""Takes recorded steps again, without the Python that made them: for checkpoints, the bridges and the checker."""

from collections.abc import Callable, Iterable

from adcc.runtime import reports
from adcc.runtime.monitors import monitors, timing
from adcc.tape.steps import Custom, Launch, Step


def replay(steps: Iterable[Step], add: Callable[[Step], None]) -> None:
    """`add` is a runner's, or a recorder's, which needs launches of its own: see `bind`. Kernels print nothing."""
    for step in steps:
        for saved in step.given:
            saved.restore()
        if isinstance(step, Launch) and (monitors or step.prepared.program.prints):
            with timing("recompute", step.program), reports.silenced(step.block):
                add(step)
        else:
            add(step)
            if isinstance(step, Custom) and step.set_tangents:
                step.set_tangents()
