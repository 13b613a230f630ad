"""Replays a history on a bench, with an instrument fitted to its kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from adcc.check.bench import Bench
from adcc.check.history import QuietTape
from adcc.check.instrument import Fitting, Instrument, Scope
from adcc.check.steps import Custom, Launch, Step, Write
from adcc.compiler.pipeline import Variant
from adcc.ir.nodes import DUAL, GRAD
from adcc.runtime import native
from adcc.runtime.config import settings
from adcc.runtime.program import Binding, Program
from adcc.runtime.reports import deferred, raise_failure
from adcc.runtime.storage import Storage
from adcc.tape.context import Context, current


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


class ReplayTape(QuietTape):
    """With `everywhere`, memory without a gradient carries tangents too, so they follow what really happens."""

    def __init__(self, *, duals: bool = False, reverses: bool = True, everywhere: bool = False) -> None:
        super().__init__(duals=duals, reverses=reverses, on_first_use=self._give_tangent if everywhere else None)
        self.everywhere = everywhere
        self.slope: float | None = None

    def _give_tangent(self, storage: Storage) -> None:
        if storage.values.dtype.kind == "f":
            storage.channel(DUAL)

    def variant(self, program: Program, direction: str) -> Variant:
        buffers = program.kernel.buffers
        chosen = frozenset(b for b in buffers if b.needs_grad or (self.everywhere and b.dtype.is_float))
        return Variant(direction, chosen if self.duals else None)

    def slope_of_update(self, storage: Storage, index: tuple[int, ...] | None, value: Any) -> float | None:
        return self.slope

    def on_rewinding_here(self, callback: Callable[[], object]) -> None:
        self.track.on_rewind(callback)


class Machine:
    def __init__(self, bench: Bench, instrument: Instrument | None = None) -> None:
        self.bench = bench
        self.history = bench.history
        self.instrument = instrument or Instrument()
        self._fitted: dict[tuple[Program, Scope | None], _Fitted] = {}
        self._bindings: dict[Program, Binding] = {}
        self._plans: dict[tuple[int, int | None], list[Callable[[], object]]] = {}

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
            self._plans[start, stop] = self._plan(self.history.steps[start:stop])
        for action in self._plans[start, stop]:
            action()

    def _plan(self, steps: Sequence[Step]) -> list[Callable[[], object]]:
        flat: list[Any] = [
            s for step in steps for s in (step.steps if isinstance(step, Custom) and not step.is_live else [step])
        ]
        actions: list[Callable[[], object]] = []
        for kind, group in groupby(flat, type):
            if kind is Launch:
                actions.append(self._native_run(list(group)))
            else:
                actions += [partial(self._write if kind is Write else self._call_again, step) for step in group]
        return actions

    def _native_run(self, launches: list[Launch]) -> Callable[[], None]:
        functions, packed = [], []
        for launch in launches:
            program, scalars, arrays = self._prepare(launch)
            if program not in self._bindings:
                self._bindings[program] = Binding(program, Variant())
            functions.append(self._bindings[program].executable.address)
            packed.append(self._bindings[program].block(program.inputs(scalars), arrays))
        replay = native.Replay(functions, [block for block, _ in packed])

        def run() -> None:
            status, index = replay.run()
            if status or deferred:
                raise_failure(status, packed[min(index, len(packed) - 1)][0])

        return run

    def _prepare(self, launch: Launch) -> tuple[Program, Sequence[Any], list[Storage]]:
        fitted = self.fitted(launch.program, _scope(launch))
        settings.launches_with_random = launch.draws
        return fitted.program, launch.scalars, fitted.arrays(launch.arrays)

    def _write(self, step: Write) -> None:
        values = self.bench.values(step.storage)
        values[... if step.index is None else step.index] = step.outcome(values)
        where = step.index if step.index is not None else ... if step.mask is None else step.mask
        self.instrument.host_access(step.storage, where, "store" if step.slope is None else "accumulate")

    def _call_again(self, custom: Custom, inner: Context | None = None) -> None:
        custom.draws.restore()
        Relay(self, inner or Context(), Scope.LIVE).call(custom.forward)

    # On a tape

    def record(self, tape: ReplayTape, start: int = 0, stop: int | None = None) -> None:
        self._record(tape, self.history.steps[start:stop])

    def backward(self, tape: ReplayTape) -> None:
        self.bench.set_gradients(self.history.seeds)
        self.history.final_draws.restore()
        tape.backward()

    def call_backward(self, custom: Custom) -> None:
        """For a tape to call while it rewinds."""
        inner = current()
        assert inner is not None
        Relay(self, inner, Scope.BACKWARD).call(custom.backward)

    def _record(self, tape: ReplayTape, steps: Iterable[Step]) -> None:
        for step in steps:
            if isinstance(step, Launch):
                tape.launch(*self._prepare(step))
            elif isinstance(step, Write):
                self._record_write(tape, step)
            else:
                forward = (
                    partial(self._call_again, step, tape) if step.is_live else partial(self._record, tape, step.steps)
                )
                tape.call_custom(forward, partial(self.call_backward, step))

    def _record_write(self, tape: ReplayTape, step: Write) -> None:
        twin = self.bench.twin(step.storage)
        if step.unseen:
            self._write(step)
        else:
            tape.slope = step.slope
            tape.host_write(twin, 0, step.index, step.outcome(twin.values))
        if tape.everywhere and step.slope is None and twin.channels[DUAL] is not None:
            twin.channel(DUAL)[step.index if step.index is not None else ... if step.mask is None else step.mask] = 0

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
