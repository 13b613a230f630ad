"""Chooses the adjoints of launches on undeclared memory, once it is known which of that memory is useful."""

from typing import NamedTuple

from adcc.compiler.passes import Variant
from adcc.ir.nodes import Buffer
from adcc.runtime.binding import Binding
from adcc.runtime.commands import Command
from adcc.tape.activity import Activity
from adcc.tape.steps import Launch


class LateAdjoint(NamedTuple):
    """Of one stage of a launch that is like this `step`, but for its block."""

    step: Launch
    stage: int


def useful_buffers(step: Launch, activity: Activity) -> frozenset[Buffer] | None:
    """Those of the followed ones that are. None if the launch writes nothing that has a gradient."""
    storages = step.storages
    useful = frozenset(buffer for buffer in step.prepared.followed if activity.is_useful(storages[buffer]))
    return useful if any(buffer.needs_grad or buffer in useful for buffer in step.program.writes) else None


class LateAdjoints:
    def __init__(self, activity: Activity) -> None:
        self._activity = activity
        self._bindings: dict[object, Binding] = {}
        self._known: dict[object, tuple[Binding, bytes] | None] = {}

    def commands(self, late: LateAdjoint, block: bytes) -> list[Command]:
        step, stage = late
        key = (step.prepared, *step.arrays)
        if key not in self._known:
            self._known[key] = self._bind(step)
        if (known := self._known[key]) is None:
            return []
        bound, addresses = known
        adjoint, program = bound.executable, bound.program
        function = adjoint.stage_address(program.build.stages - 1 - stage)
        return [Command(function, addresses + block[len(addresses) :], program)]

    def _bind(self, step: Launch) -> tuple[Binding, bytes] | None:
        """With the start of a block, which also has the addresses of the gradients that did not exist before."""
        prepared, useful = step.prepared, useful_buffers(step, self._activity)
        if useful is None:
            return None
        key = prepared.program, Variant("adjoint", prepared.bound.variant.duals, useful, prepared.followed)
        if key not in self._bindings:
            self._bindings[key] = Binding(*key, self._activity.stand_ins)
        bound = self._bindings[key]
        return bound, bound.block(step.inputs, step.arrays)[0][: prepared.program.layout.scratch_offset]
