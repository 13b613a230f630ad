"""Writes down what a program does, and does it again on a tape.

The program's Python runs only once. So its derivatives stay right when it draws NumPy's random numbers or counts its
calls, and when what it read has changed by the time of the backward pass.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from adcc.ir.nodes import GRAD
from adcc.parse.trace import caller_span, error
from adcc.runtime import memory, reports
from adcc.runtime.config import settings
from adcc.runtime.program import Binding, Program
from adcc.runtime.storage import Storage
from adcc.tape import Tape
from adcc.tape.watch import Saved


@dataclass(slots=True)
class Launch:
    """A number among `arrays` is a position in the call's inputs. `unseen` is what the host may change unnoticed."""

    program: Program
    scalars: Sequence[Any]
    arrays: Sequence[Storage | int]
    is_detached: bool
    draws_before: int
    unseen: Sequence[Saved]


@dataclass(slots=True)
class Write:
    """`slope` is the derivative of the new value by the old."""

    storage: Storage
    index: tuple[int, ...] | None
    value: Any
    slope: float


@dataclass(slots=True)
class Custom:
    backward: Callable[[], object]
    steps: list[Step] = field(default_factory=list)


Step = Launch | Write | Custom


def copy_of(storage: Storage) -> Saved:
    return Saved([storage.values if storage.values.ndim else storage.values[None]])


class Pass(Tape):
    """A tape whose kernels print nothing if it `is_quiet`, for as long as `cleanup` is open."""

    def __init__(self, cleanup: ExitStack, *, is_quiet: bool, **options: Any) -> None:
        super().__init__(**options)
        self.inputs: Sequence[Storage] = ()
        self._cleanup, self._is_quiet = cleanup, is_quiet
        self._quiet_blocks: list[bytes] = []  # they are known by their addresses, so none may be freed

    def binding(self, program: Program, direction: str) -> Binding:
        bound = super().binding(program, direction)
        if self._is_quiet and program.prints:
            bound = copy.copy(bound)
            bound.pack = partial(self._pack_quietly, bound.pack)
            bound.pack_plain = partial(bound.pack, bound.header)
        return bound

    def _pack_quietly(self, pack: Callable[..., bytes], *values: Any) -> bytes:
        self._quiet_blocks.append(pack(*values))
        self._cleanup.enter_context(reports.silenced(self._quiet_blocks[-1:]))
        return self._quiet_blocks[-1]


class Journal(Pass):
    """Runs forward only. `note` is shown everything that decides what the steps compute."""

    outlives_block = True

    def __init__(self, cleanup: ExitStack, note: Callable[..., None] | None, *, is_quiet: bool) -> None:
        super().__init__(cleanup, is_quiet=is_quiet, reverses=False)
        self.steps: list[Step] = []
        self._note = note
        self._latest: dict[Storage, Saved] = {}

    @property
    def needs_backward(self) -> bool:
        return not (self.in_custom or self.is_detached)

    def launch(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> Sequence[Any]:
        draws_before = settings.launches_with_random
        unseen = [self._copy_foreign(array) for array in arrays if array.foreign]
        if program.touches_gradients and _reads_gradients(program):
            raise _uses_gradients(f"`{program.kernel.name}`")
        if self._note:
            self._note(id(program), tuple(scalars), self.is_detached, *[a.values for a in arrays if a.foreign])
        results = super().launch(program, scalars, arrays)
        places = [self.inputs.index(array) if array in self.inputs else array for array in arrays]
        self.steps.append(Launch(program, scalars, places, self.is_detached, draws_before, unseen))
        return results

    def _copy_foreign(self, array: Storage) -> Saved:
        if array.channels[GRAD] is not None and self.needs_backward:
            message = f"the tensor `{array.name}` requires a gradient, but only the function's inputs get one"
            self.cut_finder.report(message, caller_span(), "list an ndarray for it in `inputs`, or pass it detached")
        if array not in self._latest or not self._latest[array].is_current():
            self._latest[array] = copy_of(array)
        return self._latest[array]

    def launch_adjoint(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> None:
        raise _uses_gradients(f"`{program.kernel.name}.grad`")

    def call_custom(self, forward: Callable[[], Any], backward: Callable[[], object]) -> Any:
        if not self.needs_backward:
            return forward()
        outer, custom = self.steps, Custom(backward)
        outer.append(custom)
        self.steps = custom.steps
        try:
            return super().call_custom(forward, backward)
        finally:
            self.steps = outer

    def host_write(self, storage: Storage, channel: int, index: tuple[int, ...] | None, value: Any) -> None:
        slope = self.slope_of_update(storage, index, value) or 0.0
        super().host_write(storage, channel, index, value)
        if not channel:
            self.steps.append(Write(storage, index, value.copy() if isinstance(value, np.ndarray) else value, slope))
            if self._note:
                self._note(index, value, slope)


class Replay(Pass):
    """Unlike on other tapes, a write by the host is never a new input: it hides the old value from all derivatives."""

    def __init__(self, cleanup: ExitStack, *, duals: bool, reverses: bool) -> None:
        super().__init__(cleanup, is_quiet=True, duals=duals, reverses=reverses)
        self.set_memory_limit(settings.options.memory_limit)
        self._slope = 0.0

    def play(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Launch):
                self._repeat(step)
            elif isinstance(step, Write):
                self._slope = step.slope
                self.host_write(step.storage, 0, step.index, step.value)
            else:
                self.call_custom(partial(self.play, step.steps), step.backward)

    def slope_of_update(self, storage: Storage, index: tuple[int, ...] | None, value: Any) -> float:
        return self._slope

    def _repeat(self, step: Launch) -> None:
        for saved in step.unseen:
            saved.restore()
        settings.launches_with_random, self.is_detached = step.draws_before, step.is_detached
        arrays = [self.inputs[array] if isinstance(array, int) else array for array in step.arrays]
        self.launch(step.program, step.scalars, arrays)
        self.is_detached = False
        if step.program.touches_gradients:  # what a kernel writes there is no seed
            for storage in (*step.program.fields.values(), *arrays):
                if (gradient := storage.channels[GRAD]) is not None:
                    memory.zero(gradient)


def _reads_gradients(program: Program) -> bool:
    return any(stmt.op == "load" and stmt.target.channel == GRAD for stmt in program.kernel.walk())


def _uses_gradients(what: str) -> Exception:
    message = f"{what} reads gradients, whose memory the bridge needs for the function's own derivatives"
    return error("unsupported", message, "do that outside the function, or keep the data in an ordinary field")
