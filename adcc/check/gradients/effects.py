"""What each part of a backward pass adds to each gradient, as a few random projections that can be compared."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import numpy as np

from adcc.check.replay.instrument import Scope
from adcc.check.replay.replayer import Redirect, Replayer
from adcc.check.replay.touched import Part, read_parts, written_parts
from adcc.compiler.boxes import Box, overlaps, slices
from adcc.ir.diagnostics import Span
from adcc.ir.nodes import GRAD
from adcc.parse.trace import caller_span
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.tape.context import Context
from adcc.tape.steps import Launch, Step, launches

_PROJECTIONS = 3


@dataclass(eq=False)
class Effect:
    """On a gradient, or on plain memory that may stand for one. `added` and `stored` leave out what was cleared."""

    storage: Storage
    is_gradient: bool
    added: np.ndarray
    stored: np.ndarray
    size: float


@dataclass(eq=False)
class Act:
    """A launch, a call of `grad` or a write by Python. It `is_fed` if some gradient that it read was not zero."""

    program: Program | None
    scalars: Sequence[Any]
    is_derived: bool
    caller: Span | None
    is_fed: bool = True
    sources: Sequence[Part] = ()  # the gradients of fields that it reads
    effects: list[Effect] = field(default_factory=list)

    def takes(self, launch: Launch) -> bool:
        """Whether it reads the gradient of something that the launch wrote."""
        results = written_parts(launch.program, launch.inputs, launch.arrays)
        return any(a.storage is b.storage and overlaps(a.box, b.box) for a in self.sources for b in results)


@lru_cache(maxsize=256)
def _weights(axis: int, extent: int) -> np.ndarray:
    generator = np.random.default_rng([axis, extent])
    return generator.uniform(0.5, 1.5, (_PROJECTIONS, extent)) * generator.choice([-1, 1], (_PROJECTIONS, extent))


def _projections(values: np.ndarray, shape: Sequence[int], box: Box) -> np.ndarray:
    """The weights are products of one for each axis, so they take no memory."""
    result = np.broadcast_to(values, (_PROJECTIONS, *values.shape))
    for axis, (extent, at) in enumerate(zip(shape or (1,), slices(box), strict=True)):
        result = np.einsum("ka...,ka->k...", result, _weights(axis, extent)[:, at])
    return result


def _effect(part: Part, before: np.ndarray, after: np.ndarray) -> Effect:
    changed, shape = (after != before) & (after != 0), part.storage.values.shape
    added, stored = (np.where(changed, numbers, 0.0).astype(np.float64) for numbers in (after - before, after))
    # Memory that was never initialised makes the difference meaningless.
    size = float(np.fmin(*(np.sqrt(np.square(numbers).sum()) for numbers in (added, stored))))
    added, stored = (_projections(numbers, shape, part.box) for numbers in (added, stored))
    return Effect(part.storage, bool(part.channel), added, stored, size)


def _adjoint_parts(parts: Sequence[Part]) -> list[Part]:
    return [part._replace(channel=GRAD) for part in parts if part.buffer.dtype.is_float and not part.channel]


class Spy(Redirect):
    """Notes the effects of a hand-written backward pass. `at_start` has the gradients that its first kernel found."""

    def __init__(self, replayer: Replayer, inner: Context, scope: Scope) -> None:
        super().__init__(replayer, inner, scope)
        self.acts: list[Act] = []
        self.at_start: dict[Storage, np.ndarray] | None = None
        self._forward = {program.origin.family for program in replayer.history.programs}

    def launch(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> Sequence[Any]:
        run = partial(super().launch, program, scalars, arrays)
        if program.origin.family in self._forward and not program.touches_gradients:
            return run()  # it only recomputes
        reads = read_parts(program, scalars, arrays)
        incoming = [part for part in reads if part.channel] or reads
        writes = [part for part in written_parts(program, scalars, arrays) if part.buffer.dtype.is_float]
        return self._note(Act(program, scalars, False, self._caller()), incoming, writes, run) if reads else run()

    def launch_adjoint(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> None:
        incoming, writes = (
            [part for part in _adjoint_parts(parts(program, scalars, arrays)) if part.buffer.needs_grad]
            for parts in (written_parts, read_parts)
        )
        run = partial(super().launch_adjoint, program, scalars, arrays)
        self._note(Act(program, scalars, True, self._caller()), incoming, writes, run)

    def host_write(self, storage: Storage, channel: int, index: tuple[int, ...] | None, value: Any) -> None:
        super().host_write(storage, channel, index, value)
        if channel == GRAD and self.at_start is not None and np.any(value):
            self.acts.append(Act(None, (), False, self._caller()))

    def _caller(self) -> Span | None:
        by_hand = self._replayer.history.by_hand
        return (by_hand and by_hand.caller) or caller_span()

    def _note(self, act: Act, incoming: Sequence[Part], writes: Sequence[Part], run: Callable[[], Any]) -> Any:
        twin = self._replica.twin
        self._replica.absorb()
        if self.at_start is None:
            declared = (s for s in self._replayer.history.written if s.channels[GRAD] is not None)
            self.at_start = {s: twin(s).channel(GRAD).copy() for s in declared if twin(s).channel(GRAD).any()}
        act.is_fed = any(part.view(twin(part.storage)).any() for part in incoming)
        act.sources = [part for part in incoming if part.channel and not part.storage.foreign]
        before = [part.view(twin(part.storage)).copy() for part in writes]
        result = run()
        act.effects = [_effect(p, old, p.view(twin(p.storage))) for p, old in zip(writes, before, strict=True)]
        self.acts.append(act)
        return result


def true_effects(
    replayer: Replayer, steps: Sequence[Step], seeds: dict[Storage, np.ndarray]
) -> list[tuple[Launch, Effect]]:
    """Those of the derived adjoints, in the order of the backward pass. Memory must be as the steps found it."""
    tape, twin, found = replayer.new_tape(), replayer.replica.twin, list[tuple[Launch, Effect]]()
    for storage in dict.fromkeys(storage for launch in launches(steps) for storage in launch.storages.values()):
        tape.activity.follow(tape.use(twin(storage)))
    before: list[np.ndarray] = []

    def gradient(part: Part) -> np.ndarray:
        return part.view(tape.activity.carrier(twin(part.storage)))

    def keep(parts: list[Part]) -> None:
        before[:] = [gradient(part).copy() for part in parts]

    def note(launch: Launch, parts: list[Part]) -> None:
        found.extend((launch, _effect(part, old, gradient(part))) for part, old in zip(parts, before, strict=True))

    def seed() -> None:
        for storage, numbers in seeds.items():
            tape.activity.carrier(twin(storage)).channel(GRAD)[...] = numbers

    for step in steps:
        if not isinstance(step, Launch):
            replayer.record_steps(tape, [step], derives=True)
            continue
        parts = _adjoint_parts(read_parts(step.program, step.inputs, step.arrays))
        parts = [part for part in parts if tape.activity.is_varied(twin(part.storage))]
        tape.call_custom(lambda: None, partial(note, step, parts))
        replayer.record_steps(tape, [step], derives=True)
        tape.call_custom(lambda: None, partial(keep, parts))
    tape.call_custom(lambda: None, seed)
    replayer.replica.set_gradients({})
    tape.backward()
    return [(launch, effect) for launch, effect in found if effect.size]
