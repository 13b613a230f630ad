"""Goes back over a recorded tape as Taichi would: from the memory that the forward pass left, restoring nothing."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, TypeGuard

import numpy as np

from adcc.chains.scopes import Scope
from adcc.check.portability.adjoint import TaichiAdjoint
from adcc.check.portability.written import is_under_no_grad
from adcc.check.replay.history import History
from adcc.check.replay.instrument import Scope as Caller
from adcc.check.replay.replayer import Redirect, Replayer
from adcc.check.replay.replica import Replica
from adcc.compiler.passes import Variant
from adcc.ir.nodes import GRAD
from adcc.runtime.program import Binding, Program
from adcc.runtime.storage import Storage
from adcc.tape.context import Context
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
    """It is also the context of custom backward functions, whose writes stay until the pass is over."""

    def __init__(self, replica: Replica) -> None:
        super().__init__()
        self._replica, self._history = replica, replica.history
        self.adjoints: dict[Program, TaichiAdjoint] = {}
        self._bound: dict[Program, Binding] = {}

    def gradients(self, seeds: dict[Storage, np.ndarray], wanted: Sequence[Storage]) -> dict[Storage, np.ndarray]:
        replica, replayer = self._replica, Replayer(self._replica)
        replayer.reset()
        replayer.forward()
        replica.set_gradients(seeds)
        with Snapshot(of_host=True) as snapshot:
            self.on_first_use = snapshot.add
            for step in reversed(self._history.recorder.journal):
                if isinstance(step, Launch) and not (step.in_custom or is_under_no_grad(step.program)):
                    self.launch_adjoint(step.program, step.inputs, [*map(replica.twin, step.arrays)])
                elif isinstance(step, Custom):
                    with _Forgetful().opened():
                        Redirect(replayer, self, Caller.BACKWARD).call(_as_written(step))
                elif _is_whole_write(step):
                    self._go_back_over(step)
            return replica.gradients(wanted)

    def launch_adjoint(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> None:
        if program not in self.adjoints:
            self.adjoints[program] = TaichiAdjoint(program)
            self._bound[program] = Binding(self.adjoints[program].program, Variant())
            for storage in program.fields.values():
                self.use(storage)
        bound = self._bound[program]
        bound.run(scalars, [self.use(array) for array in arrays[: len(bound.program.arrays)]])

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
