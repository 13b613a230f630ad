"""Goes back over a recorded tape as Taichi would: from the memory that the forward pass left, restoring nothing."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, TypeGuard, cast

from adcc.chains.scopes import Scope
from adcc.check.portability.adjoint import TaichiAdjoint
from adcc.check.portability.refusals import in_reverse_mode
from adcc.check.portability.written import is_under_no_grad
from adcc.check.replay.history import History
from adcc.check.replay.inputs import Entries, Input, gradients_of
from adcc.check.replay.instrument import Scope as Caller
from adcc.check.replay.replayer import Redirect, Replayer
from adcc.check.replay.replica import Replica
from adcc.compiler.passes import Variant
from adcc.ir.nodes import GRAD
from adcc.runtime.binding import Binding
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.tape.context import Context
from adcc.tape.recorder import Recorder
from adcc.tape.snapshot import Snapshot
from adcc.tape.steps import Custom, HostWrite, Launch


def reversed_by_tape(history: History) -> list[Program]:
    """Those whose adjoints Taichi's tape launches."""
    programs = dict.fromkeys(launch.program for launch in history.distinct_launches if not launch.in_custom)
    return [program for program in programs if not is_under_no_grad(program)]


def whole_writes(history: History) -> Iterator[HostWrite]:
    """In Taichi `from_numpy` and its kin are kernels, which a tape records."""
    return (step for step in history.recorder.journal if _is_whole_write(step))


def _is_whole_write(step: object) -> TypeGuard[HostWrite]:
    return isinstance(step, HostWrite) and step.index is None and not (step.in_custom or step.storage.foreign)


class _Forgetful(Scope):
    def is_as_left(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> bool:
        """So that `kernel.grad` recovers nothing."""
        return True


class TaichiBackward(Context):
    """It is also the context of hand-written backward passes, whose writes stay until the pass is over.

    A `loss` gets a seed of 1. `programs` are all that it was asked to reverse, and `adjoints` those that Taichi can.
    """

    def __init__(self, replica: Replica, loss: Storage | None) -> None:
        super().__init__()
        self._replica, self._history, self._replayer, self._loss = replica, replica.history, Replayer(replica), loss
        self.is_off_tape = self._history.by_hand is not None
        self.programs: dict[Program, Binding | None] = {}
        self.adjoints: list[TaichiAdjoint] = []

    def gradients(self, inputs: Sequence[Input]) -> Entries:
        replayer = self._replayer
        replayer.reset()
        with Snapshot() as snapshot:
            self.on_first_use = lambda storage: None if storage in self._history.written else snapshot.add(storage)
            if self._history.by_hand:
                replayer.forward_by_hand()
                replayer.backward_by_hand(Redirect(replayer, self, Caller.LIVE))
            else:
                replayer.forward()
                replayer.backward(cast(Recorder, self))
            return gradients_of(self._replica, inputs)

    def backward(self) -> None:
        """In place of a tape's, once the seeds are set."""
        if self._loss is not None:
            self._replica.twin(self._loss).channel(GRAD).fill(1)
        for step in reversed(self._history.recorder.journal):
            if isinstance(step, Launch) and not (step.in_custom or is_under_no_grad(step.program)):
                self.launch_adjoint(step.program, step.inputs, [*map(self._replica.twin, step.arrays)])
            elif isinstance(step, Custom):
                with _Forgetful().opened():
                    Redirect(self._replayer, self, Caller.BACKWARD).call(_as_written(step))
            elif _is_whole_write(step):
                self._go_back_over(step)

    def launch_adjoint(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> None:
        if program not in self.programs:
            self.programs[program] = None if any(in_reverse_mode(program)) else self._bind(program)
        if bound := self.programs[program]:
            bound.run(scalars, [self.use(array) for array in arrays[: len(bound.program.arrays)]])

    def _bind(self, program: Program) -> Binding:
        for storage in program.fields.values():
            self.use(storage)
        self.adjoints.append(adjoint := TaichiAdjoint(program))
        return Binding(adjoint.program, Variant())

    def _go_back_over(self, write: HostWrite) -> None:
        storage = self.use(self._replica.twin(write.storage))
        if storage.channels[GRAD] is not None:
            storage.channel(GRAD).fill(0)
        elif write.value is not None:
            storage.values[...] = write.value


def _as_written(custom: Custom) -> Any:
    """Without the wrapper that shows it Python's state as the forward function left it."""
    inner = getattr(custom.backward, "__wrapped__", None)
    return inner if isinstance(inner, functools.partial) else custom.backward
