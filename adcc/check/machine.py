"""Replays a history on a bench, with an instrument fitted to its kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from adcc.check.bench import Bench
from adcc.check.instrument import Fitting, Instrument, Scope
from adcc.compiler.pipeline import Variant
from adcc.ir.nodes import DUAL, GRAD, Buffer
from adcc.runtime.commands import Command, Commands, python
from adcc.runtime.program import Binding, Program
from adcc.runtime.storage import Storage
from adcc.tape.context import Context, current
from adcc.tape.recorder import Recorder
from adcc.tape.replay import replay
from adcc.tape.steps import Custom, HostWrite, Launch, Step


class _Fitted:
    """A user's program as a machine launches it."""

    def __init__(self, machine: Machine, origin: Program, scope: Scope | None) -> None:
        self._bench = bench = machine.bench
        self.program = bench.program(origin)
        self._companions: list[Callable[[Sequence[Storage]], Storage]] = []
        if scope is not None:
            fitting = Fitting(machine.instrument, origin, self.program.kernel, scope)
            if body := machine.instrument.rewrite(fitting):
                fields, options = self.program.fields | fitting.tables, origin.pipeline.options
                self.program = machine.instrument.program(fitting.fitted(body), fields, options)
                self._companions = list(fitting.companions.values())

    def arrays(self, arrays: Sequence[Storage]) -> list[Storage]:
        return [*map(self._bench.twin, arrays), *(companion(arrays) for companion in self._companions)]


def replay_tape(*, duals: bool = False, reverses: bool = True, everywhere: bool = False) -> Recorder:
    """With `everywhere`, memory without a gradient carries tangents too, so they follow what really happens."""

    def tangents(program: Program) -> frozenset[Buffer]:
        return frozenset(b for b in program.kernel.buffers if b.needs_grad or (everywhere and b.dtype.is_float))

    def give_tangent(storage: Storage) -> None:
        if everywhere and storage.values.dtype.kind == "f":
            storage.channel(DUAL)

    return Recorder(tangents=tangents if duals else None, reverses=reverses, on_first_use=give_tangent, warns=False)


class Machine:
    def __init__(self, bench: Bench, instrument: Instrument | None = None) -> None:
        self.bench = bench
        self.history = bench.history
        self.instrument = instrument or Instrument()
        self._fitted: dict[tuple[Program, Scope | None], _Fitted] = {}
        self._bindings: dict[Program, Binding] = {}
        self._plans: dict[tuple[int, int | None], Commands] = {}

    def fitted(self, program: Program, scope: Scope | None) -> _Fitted:
        """With no scope, the instrument is left out."""
        if (program, scope) not in self._fitted:
            self._fitted[program, scope] = _Fitted(self, program, scope)
        return self._fitted[program, scope]

    @property
    def is_fitted_anywhere(self) -> bool:
        """Whether the instrument may see anything of a forward pass."""
        return self.history.calls_python or any(
            self.fitted(launch.program, _scope(launch)).program is not self.bench.program(launch.program)
            for launch in self.history.distinct_launches
        )

    def reset(self) -> None:
        self.bench.load(self.history.initial)
        self.instrument.start()

    # Forward only: launches that follow one another make one native call

    def forward(self, start: int = 0, stop: int | None = None) -> None:
        if (start, stop) not in self._plans:
            steps = self.history.steps[start:stop]
            flat = (
                s for step in steps for s in (step.steps if isinstance(step, Custom) and not step.is_live else [step])
            )
            self._plans[start, stop] = Commands(map(self._command, flat))
        self._plans[start, stop].run()

    def _command(self, step: Step) -> Command:
        if not isinstance(step, Launch):
            return python(
                partial(self._write, step) if isinstance(step, HostWrite) else partial(self._call_again, step)
            )
        program, arrays = self._place(step)
        if program not in self._bindings:
            self._bindings[program] = Binding(program, Variant())
        block, scratch = self._bindings[program].block(step.inputs, arrays)
        return Command(self._bindings[program].executable.address, block, scratch)

    def _place(self, launch: Launch) -> tuple[Program, list[Storage]]:
        fitted = self.fitted(launch.program, _scope(launch))
        return fitted.program, fitted.arrays(launch.arrays)

    def _write(self, step: HostWrite) -> None:
        values = self.bench.values(step.storage)
        values[... if step.index is None else step.index] = step.outcome(values)
        self.instrument.host_access(step.storage, step.where, "store" if step.slope is None else "accumulate")

    def _call_again(self, custom: Custom, inner: Context | None = None) -> None:
        custom.random.restore()
        Relay(self, inner or Context(), Scope.LIVE).call(custom.forward)

    # On a tape

    def record(self, tape: Recorder, start: int = 0, stop: int | None = None) -> None:
        replay(self._moved(tape, self.history.steps[start:stop]), tape)

    def backward(self, tape: Recorder) -> None:
        self.bench.set_gradients(self.history.seeds)
        self.history.final.random.restore()
        tape.backward()

    def call_backward(self, custom: Custom) -> None:
        """For a tape to call while it rewinds."""
        inner = current()
        assert inner is not None
        Relay(self, inner, Scope.BACKWARD).call(custom.backward)

    def _moved(self, tape: Recorder, steps: Iterable[Step]) -> Iterator[Step]:
        """The steps on this bench. Each must be taken before the next is asked for."""
        twin = self.bench.twin
        for step in steps:
            if isinstance(step, Launch):
                yield tape.bind(step, *self._place(step))
            elif isinstance(step, HostWrite):
                storage = twin(step.storage)
                if step.unseen:
                    self._write(step)
                else:
                    yield replace(step, storage=storage, value=step.outcome(storage.values))
                if tape.duals and step.slope is None and storage.channels[DUAL] is not None:
                    storage.channel(DUAL)[step.where] = 0
            elif step.is_live:
                tape.call_custom(partial(self._call_again, step, tape), partial(self.call_backward, step))
            else:
                yield from self._moved(tape, step.steps)
                yield replace(step, backward=partial(self.call_backward, step))

    def clear_tangents(self) -> None:
        for storage in self.history.storages:
            for array in (self.bench.twin(storage).channels[channel] for channel in (DUAL, GRAD | DUAL)):
                if array is not None:
                    array.fill(0)


def _scope(launch: Launch) -> Scope:
    return Scope.CUSTOM if launch.in_custom else Scope.PLAIN


class Relay(Context):
    """Stands between the user's Python code and a context, and turns what it does towards the machine."""

    def __init__(self, machine: Machine, inner: Context, scope: Scope) -> None:
        super().__init__()
        self._machine, self._bench, self._inner, self._scope = machine, machine.bench, inner, scope

    def call(self, function: Callable[[], object]) -> None:
        self._bench.publish()
        with self.opened():
            function()
        self._bench.absorb()

    def launch(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> Sequence[Any]:
        return self._relay(self._inner.launch, self._machine.fitted(program, self._scope), scalars, arrays)

    def launch_adjoint(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> None:
        fitted = self._machine.fitted(program, None)
        fitted.program.seeds.adopt(program.seeds, scalars)
        self._relay(self._inner.launch_adjoint, fitted, scalars, arrays)

    def _relay(self, launch: Callable[..., Any], fitted: _Fitted, scalars: Any, arrays: Sequence[Storage]) -> Any:
        self._bench.absorb()
        try:
            return launch(fitted.program, scalars, fitted.arrays(arrays))
        finally:
            self._bench.publish()

    def host_read(self, storage: Storage, channel: int, index: tuple[int, ...] | None) -> Any:
        if not channel:
            self._machine.instrument.host_access(storage, ... if index is None else index, "load")
        value = self._inner.host_read(self._bench.twin(storage), channel, index)
        return value if index is not None or self._bench.python_sees_wide else value.astype(storage.values.dtype)

    def host_write(self, storage: Storage, channel: int, index: tuple[int, ...] | None, value: Any) -> None:
        if not channel:
            self._machine.instrument.host_access(storage, ... if index is None else index, "store")
        self._inner.host_write(self._bench.twin(storage), channel, index, value)
