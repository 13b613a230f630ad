"""One call of a bridged function, and its derivatives. None of them leaves a trace in any field.

The function's Python runs only once, and derivatives replay its steps. So they stay right when it draws NumPy's random
numbers or counts its calls, and when what it read has changed by the time of the backward pass.

Derivatives are lists with an array for each input, or for each output, that holds floats.
"""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from adcc.interop.functions import Function, Lent, Template
from adcc.ir.nodes import DUAL, GRAD
from adcc.lang.ad.operands import refuse_nesting
from adcc.parse.trace import caller_span, error
from adcc.runtime import memory
from adcc.runtime.config import settings
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.tape.foreign import LatestCopies
from adcc.tape.observer import Observer
from adcc.tape.recorder import Recorder
from adcc.tape.replay import replay
from adcc.tape.snapshot import RandomState, Snapshot
from adcc.tape.steps import HostWrite, Launch, Step, launches

Arrays = Sequence[np.ndarray]
Note = Callable[..., None]

# Any two functions may share fields, and frameworks call from threads of their own.
lock = threading.RLock()


class Call:
    """Keeps the state that the call started from, and its journal. The inputs are the framework's to keep."""

    def __init__(self, function: Function, template: Template) -> None:
        self._function, self._template = function, template
        self._start = LatestCopies()
        self._journal: Sequence[Step] = ()
        self._inputs: Sequence[Storage] = ()
        self._random = RandomState()  # as the call left it

    def forward(self, inputs: Arrays, note: Note | None = None, *, is_quiet: bool = False) -> list[np.ndarray]:
        """The outputs. `note` is shown everything that decides them."""
        function = self._function

        def keep(storage: Storage) -> None:
            self._start[storage] = function.latest_copies.of(storage)
            if note:
                note(memory.to_host(storage.values))

        with lock:
            observer = _ForwardPass(note, is_quiet)
            # Unlike on other tapes, a write by the host is never a new input.
            with _isolated(keep, reverses=False, observer=observer, new_inputs=False) as recorder:
                observer.recorder = recorder
                self._inputs, outputs = self._load(recorder, inputs)
                with recorder.opened():
                    function.run(self._template, self._inputs)
                results, self._random = _contents(outputs, 0), RandomState()
            self._random.restore()  # the next call gets other random numbers
            self._journal, function.latest_copies = recorder.journal, LatestCopies(self._start)
        for storage in self._inputs:
            if isinstance(storage, Lent):
                storage.give_back()
        return results

    def push(self, inputs: Arrays, tangents: Arrays) -> list[np.ndarray]:
        """The Jacobian times `tangents`."""
        with self._again(inputs, tangents, reverses=False) as (_, _, outputs):
            return _contents(outputs, DUAL)

    def pull(self, inputs: Arrays, cotangents: Arrays, tangents: Arrays | None = None) -> list[np.ndarray]:
        """`cotangents` times the Jacobian or, with `tangents`, the derivative of that along them."""
        with self._again(inputs, tangents, reverses=True) as (recorder, loaded, outputs):
            seeds: dict[Storage, np.ndarray] = {}
            for storage, cotangent in zip(outputs, cotangents, strict=True):
                seeds[storage] = seeds[storage] + cotangent if storage in seeds else cotangent
                storage.channel(GRAD)[...] = seeds[storage]
            self._random.restore()
            recorder.backward()
            return _contents(loaded, GRAD if tangents is None else GRAD | DUAL)

    @contextmanager
    def _again(
        self, inputs: Arrays, tangents: Arrays | None, *, reverses: bool
    ) -> Iterator[tuple[Recorder, list[Storage], list[Storage]]]:
        """Gives the recorder, and those of its inputs and outputs that hold floats."""
        duals, limit = None if tangents is None else Program.buffers_with_duals, settings.options.memory_limit
        with lock, _isolated(None, tangents=duals, reverses=reverses, memory_limit=limit) as recorder:
            for storage, saved in self._start.items():
                recorder.use(storage)
                saved.restore()
            loaded, outputs = self._load(recorder, inputs)
            for storage, tangent in zip(_floats(loaded), tangents or (), strict=tangents is not None):
                storage.channel(DUAL)[...] = tangent
            places = dict(zip(self._inputs, loaded, strict=True))
            replay((_moved(step, recorder, places) for step in self._journal), recorder.add)
            writers = (step for step in launches(recorder.journal) if step.program.touches_gradients)
            for storage in {storage for step in writers for storage in step.storages.values()}:
                if (gradient := storage.channels[GRAD]) is not None:
                    memory.zero(gradient)  # what a kernel writes there is no seed
            yield recorder, _floats(loaded), _floats(outputs)

    def _load(self, recorder: Recorder, inputs: Arrays) -> tuple[list[Storage], list[Storage]]:
        """Returns the inputs' and the outputs' storages."""
        loaded = self._function.load(recorder, self._template, inputs)
        return loaded, [recorder.use(storage) for storage in self._function.outputs(self._template, loaded)]


class _ForwardPass(Observer):
    recorder: Recorder

    def __init__(self, note: Note | None, is_quiet: bool) -> None:
        self._note, self.is_quiet = note, is_quiet
        self._foreign = LatestCopies()

    def before_launch(self, step: Launch) -> None:
        program, foreign = step.program, [array for array in step.arrays if array.foreign]
        for array in foreign:
            if array.channels[GRAD] is not None and self.recorder.needs_backward:
                message = f"the tensor `{array.name}` requires a gradient, but only the function's inputs get one"
                remedy = "list an ndarray for it in `inputs`, or pass it detached"
                self.recorder.cut_finder.report(message, caller_span(), remedy)
        if program.touches_gradients and _reads_gradients(program):
            raise _uses_gradients(program.kernel.name)
        step.given = [self._foreign.of(array) for array in foreign]
        if self._note:
            self._note(id(program), tuple(step.inputs), *[array.values for array in foreign])

    def before_adjoint(self, name: str) -> None:
        raise _uses_gradients(f"{name}.grad")

    def after_write(self, step: HostWrite, number: Any) -> None:
        if self._note:
            self._note(step.index, number, step.slope)


def _moved(step: Step, recorder: Recorder, places: dict[Storage, Storage]) -> Step:
    if not isinstance(step, Launch):
        return copy.copy(step)
    again = recorder.bind(step, step.program, [places.get(array, array) for array in step.arrays])
    again.given = step.given
    return again


@contextmanager
def _isolated(on_first_use: Callable[[Storage], None] | None, **options: Any) -> Iterator[Recorder]:
    """A recorder, all of whose work is undone afterwards."""
    refuse_nesting("a function from `to_torch` or `to_jax`")

    def add(storage: Storage) -> None:
        if not isinstance(storage, Lent):
            snapshot.isolate(storage)
            if on_first_use:
                on_first_use(storage)

    with Snapshot() as snapshot:
        recorder = Recorder(on_first_use=add, **options)
        try:
            yield recorder
        finally:
            recorder.observer = None  # without the cycle, the copies are freed at once
            for storage in recorder.storages:
                storage.claimant = None  # a framework's thread lives on, but has done with it


def _reads_gradients(program: Program) -> bool:
    return any(stmt.op == "load" and stmt.target.channel == GRAD for stmt in program.kernel.walk())


def _uses_gradients(name: str) -> Exception:
    message = f"`{name}` reads gradients, whose memory the bridge needs for the function's own derivatives"
    return error("unsupported", message, "do that outside the function, or keep the data in an ordinary field")


def _floats(storages: Sequence[Storage]) -> list[Storage]:
    return [storage for storage in storages if storage.values.dtype.kind == "f"]


def _contents(storages: Sequence[Storage], channel: int) -> list[np.ndarray]:
    return [s.channel(channel) if isinstance(s, Lent) else memory.to_host(s.channel(channel)) for s in storages]
