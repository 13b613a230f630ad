"""Replays a history on a replica, with its kernels instrumented."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from adcc.check.replay.instrument import Instrument, KernelEdit, Scope
from adcc.check.replay.off_tape import OffTape
from adcc.check.replay.replica import Replica
from adcc.check.replay.variables import apply
from adcc.compiler.passes import Variant
from adcc.ir.nodes import DUAL, GRAD, Buffer
from adcc.runtime.binding import Binding
from adcc.runtime.commands import Command, Commands, python
from adcc.runtime.log import Origin, log
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.tape.context import Context, current
from adcc.tape.host_graph import HostGraph, Reads
from adcc.tape.recorder import Recorder
from adcc.tape.replay import replay
from adcc.tape.steps import Custom, HostWrite, Launch, Step, flattened


class _Instrumented:
    """A user's program as a replayer launches it."""

    def __init__(self, replayer: Replayer, origin: Program, scope: Scope | None) -> None:
        self._replica = replica = replayer.replica
        self.program = replica.program(origin)
        self._companions: list[Callable[[Sequence[Storage]], Storage]] = []
        if scope is not None:
            edit = KernelEdit(replayer.instrument, origin, self.program.kernel, scope)
            if body := replayer.instrument.rewrite(edit):
                fields, options = self.program.fields | edit.tables, origin.pipeline.options
                self.program = replayer.instrument.program(edit.finish(body), fields, options)
                self._companions = list(edit.companions.values())
        self._origin = origin.origin

    def for_one_pass(self, token: object) -> _Instrumented:
        """With a program whose `grad` finds only the launches made with this token."""
        other = copy.copy(self)
        other.program = self.program.renamed(Origin((token, self._origin.family), self._origin.explicit))
        return other

    def arrays(self, arrays: Sequence[Storage]) -> list[Storage]:
        return [*map(self._replica.twin, arrays), *(companion(arrays) for companion in self._companions)]


def replay_tape(
    *, duals: bool = False, reverses: bool = True, everywhere: bool = False, memory_limit: int | None = None
) -> Recorder:
    """With `everywhere`, memory without a gradient carries tangents too, so they follow what really happens."""

    def tangents(program: Program) -> frozenset[Buffer]:
        return frozenset(b for b in program.kernel.buffers if b.needs_grad or (everywhere and b.dtype.is_float))

    def give_tangent(storage: Storage) -> None:
        if everywhere and storage.values.dtype.kind == "f":
            storage.channel(DUAL)

    return Recorder(
        tangents=tangents if duals else None, reverses=reverses, memory_limit=memory_limit, on_first_use=give_tangent
    )


class Replayer:
    def __init__(self, replica: Replica, instrument: Instrument | None = None) -> None:
        self.replica = replica
        self.history = replica.history
        self.instrument = instrument or Instrument()
        self._instrumented: dict[tuple[Program, Scope | None], _Instrumented] = {}
        self._bindings: dict[Program, Binding] = {}
        self._plans: dict[tuple[int, int | None], Commands] = {}
        self._graph = self._moving(HostGraph())
        self._this_pass: tuple[object, dict[Program, _Instrumented]] = object(), {}

    def _moving(self, graph: HostGraph) -> HostGraph:
        graph.place, graph.may_move = self.replica.twin, True
        return graph

    def instrumented(self, program: Program, scope: Scope | None) -> _Instrumented:
        """With no scope, the instrument is left out."""
        if (program, scope) not in self._instrumented:
            self._instrumented[program, scope] = _Instrumented(self, program, scope)
        return self._instrumented[program, scope]

    @property
    def is_instrumented(self) -> bool:
        """Whether the instrument may see anything of a forward pass."""
        return self.history.calls_python or any(
            self.instrumented(launch.program, _scope(launch)).program is not self.replica.program(launch.program)
            for launch in self.history.distinct_launches
        )

    def reset(self) -> None:
        self.replica.load(self.history.initial, self.history.live)
        apply(self.history.variables.start)
        self.instrument.start()
        self._graph.states.clear()

    # Forward only: launches that follow one another make one native call

    def forward(self, start: int = 0, stop: int | None = None) -> None:
        if (start, stop) not in self._plans:
            steps = self.history.steps[start:stop]
            self._plans[start, stop] = Commands(command for step in steps for command in self._commands(step))
        self._plans[start, stop].run()

    def _commands(self, step: Step) -> Iterator[Command]:
        if not isinstance(step, Custom) or step.is_live:
            yield self._command(step)
            return
        yield from map(self._command, step.steps)
        if self.history.calls_python:
            yield python(partial(self._move_variables, step))

    def _move_variables(self, custom: Custom) -> None:
        for changes in self.history.python_changes[custom]:
            apply(changes)

    def _command(self, step: Step) -> Command:
        if isinstance(step, Reads):
            return python(partial(self._read, step))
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
        instrumented = self.instrumented(launch.program, _scope(launch))
        return instrumented.program, instrumented.arrays(launch.arrays)

    def _read(self, step: Reads) -> None:
        self._graph.take(step.used)
        for read in step.used:
            self.instrument.host_access(read.storage, ... if read.index is None else read.index, "load")

    def _write(self, step: HostWrite) -> None:
        values = self.replica.values(step.storage)
        values[... if step.index is None else step.index] = step.outcome(values, self._graph)
        self.instrument.host_access(step.storage, step.where, "store" if step.old is None else "accumulate")

    def _call_again(self, custom: Custom, inner: Context | None = None) -> None:
        custom.random.restore()
        apply(self.history.python_changes[custom][0])
        Redirect(self, inner or Context(), Scope.LIVE).call(custom.forward)

    # On a tape

    def new_tape(self, *, duals: bool = False) -> Recorder:
        return replay_tape(duals=duals, memory_limit=self.history.memory_limit)

    def record(self, tape: Recorder, start: int = 0, stop: int | None = None) -> None:
        self.record_steps(tape, self.history.steps[start:stop])

    def record_steps(self, tape: Recorder, steps: Iterable[Step], *, derives: bool = False) -> None:
        """If it `derives`, the steps inside a custom gradient get adcc's own adjoints."""
        replay(self._moved(tape, flattened(steps) if derives else steps, derives), tape.add)

    def differentiate(self, between: Callable[[], object] = lambda: None) -> None:
        """Runs forward from the present state, and then backward as the program did."""
        if self.history.by_hand is None:
            self.record(tape := self.new_tape())
            between()
            self.backward(tape)
        else:
            self.forward_by_hand()
            between()
            self.backward_by_hand()

    # Off a tape, where `kernel.grad` finds its launches by itself

    def off_tape(self, program: Program) -> _Instrumented:
        token, known = self._this_pass
        return known.get(program) or known.setdefault(
            program, self.instrumented(program, Scope.LIVE).for_one_pass(token)
        )

    def forward_by_hand(self) -> None:
        assert self.history.by_hand is not None
        self._this_pass = object(), {}
        self.replica.set_gradients({})
        log.start_generation()  # the log has not seen the reset
        self.history.start_random.restore()
        Redirect(self, OffTape(), Scope.LIVE).call(self.history.by_hand.forward)
        apply(self.history.last_changes)

    def backward_by_hand(self, spy: Redirect | None = None, seeds: dict[Storage, np.ndarray] | None = None) -> None:
        by_hand, redirect = self.history.by_hand, Redirect(self, OffTape(), Scope.LIVE)
        assert by_hand is not None
        redirect.call(partial(by_hand.seed, seeds or self.history.seeds))
        (spy or redirect).call(by_hand.backward)

    def backward(self, tape: Recorder) -> None:
        self.replica.set_gradients(self.history.seeds)
        self.history.final.random.restore()
        apply(self.history.last_changes)
        tape.backward()

    def call_backward(self, custom: Custom) -> None:
        """For a tape to call while it rewinds."""
        inner = current()
        assert inner is not None
        Redirect(self, inner, Scope.BACKWARD).call(custom.backward)

    def _moved(self, tape: Recorder, steps: Iterable[Step], derives: bool = False) -> Iterator[Step]:
        """The steps on this replica. Each must be taken before the next is asked for."""
        twin, graph = self.replica.twin, self._moving(tape.activity.graph)
        for step in steps:
            if isinstance(step, Launch):
                yield tape.bind(step, *self._place(step), derives=derives)
            elif isinstance(step, Reads):
                yield step
            elif isinstance(step, HostWrite):
                storage = twin(step.storage)
                if step.unseen:
                    self._write(step)
                else:
                    value = step.outcome(storage.values, graph)
                    yield replace(step, storage=storage, value=value, in_custom=step.in_custom and not derives)
                if tape.duals and step.old is None and step.source is None and storage.channels[DUAL] is not None:
                    storage.channel(DUAL)[step.where] = 0
            elif step.is_live:
                tape.call_custom(partial(self._call_again, step, tape), partial(self.call_backward, step))
            else:
                yield from self._moved(tape, step.steps)
                self._move_variables(step)
                cuts = [(twin(storage), mask) for storage, mask in step.cuts]
                yield replace(step, backward=partial(self.call_backward, step), cuts=cuts)

    def clear_tangents(self) -> None:
        for storage in self.history.storages:
            for array in (self.replica.twin(storage).channels[channel] for channel in (DUAL, GRAD | DUAL)):
                if array is not None:
                    array.fill(0)


def _scope(launch: Launch) -> Scope:
    return Scope.CUSTOM if launch.in_custom else Scope.PLAIN


class Redirect(Context):
    """Stands between the user's Python code and a context, and turns what it does towards the replayer."""

    def __init__(self, replayer: Replayer, inner: Context, scope: Scope | None) -> None:
        super().__init__()
        self._replayer, self._replica, self._inner, self._scope = replayer, replayer.replica, inner, scope
        self.is_off_tape, self.duals = inner.is_off_tape, inner.duals

    def redirecting(self, inner: Context) -> AbstractContextManager[None]:
        return Redirect(self._replayer, inner, None).opened()

    def call(self, function: Callable[[], object]) -> None:
        self._replica.publish()
        with self.opened():
            function()
        self._replica.absorb()

    def launch(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> Sequence[Any]:
        return self._redirect(self._inner.launch, self._placed(program, self._scope), scalars, arrays)

    def launch_adjoint(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> None:
        self._redirect(self._inner.launch_adjoint, self._placed(program, None), scalars, arrays)

    def _placed(self, program: Program, scope: Scope | None) -> _Instrumented:
        return self._replayer.off_tape(program) if self.is_off_tape else self._replayer.instrumented(program, scope)

    def _redirect(
        self, launch: Callable[..., Any], instrumented: _Instrumented, scalars: Any, arrays: Sequence[Storage]
    ) -> Any:
        arrays = instrumented.arrays(arrays)
        self._replica.absorb()
        try:
            return launch(instrumented.program, scalars, arrays)
        finally:
            self._replica.publish()

    def host_read(self, storage: Storage, channel: int, index: tuple[int, ...] | None) -> Any:
        if not channel and self._scope is not None:
            self._replayer.instrument.host_access(storage, ... if index is None else index, "load")
        value = self._inner.host_read(self._replica.twin(storage), channel, index)
        return value if index is not None or self._replica.python_sees_wide else value.astype(storage.values.dtype)

    def host_write(self, storage: Storage, channel: int, index: tuple[int, ...] | None, value: Any) -> None:
        if not channel and self._scope is not None:
            self._replayer.instrument.host_access(storage, ... if index is None else index, "store")
        self._inner.host_write(self._replica.twin(storage), channel, index, value)
