"""Takes recorded steps again, without the Python that made them: for checkpoints, the bridges and the checker."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol

from adcc.runtime import reports
from adcc.runtime.monitors import timing
from adcc.tape.steps import Launch, Step


class Target(Protocol):
    """A recorder, or the `Runner` beneath one."""

    def add(self, step: Step) -> None: ...


def replay(steps: Iterable[Step], onto: Target) -> None:
    """Kernels print nothing. A recorder needs launches of its own: see `Recorder.bind`."""
    for step in steps:
        for saved in step.given:
            saved.restore()
        if isinstance(step, Launch):
            with timing("recompute", step.program), reports.silenced(step.block if step.program.prints else None):
                onto.add(step)
        else:
            onto.add(step)
