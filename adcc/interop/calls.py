"""One call of a bridged function, and its derivatives. None of them leaves a trace in any field.

Derivatives are lists with an array for each input, or for each output, that holds floats.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np

from adcc.interop.functions import Function, Lent, Template
from adcc.interop.journal import Journal, Pass, Replay, Step, copy_of
from adcc.ir.nodes import DUAL, GRAD
from adcc.lang.ad.operands import refuse_nesting
from adcc.runtime import memory
from adcc.runtime.config import settings
from adcc.runtime.storage import Storage
from adcc.tape.sandbox import Sandbox
from adcc.tape.watch import Saved

Arrays = Sequence[np.ndarray]

# Any two functions may share fields, and frameworks call from threads of their own.
lock = threading.RLock()


class Call:
    """Keeps the state that the call started from, and its steps. The inputs are the framework's to keep."""

    def __init__(self, function: Function, template: Template) -> None:
        self._function, self._template = function, template
        self._start: dict[Storage, Saved] = {}
        self._steps: list[Step] = []

    def forward(
        self, inputs: Arrays, note: Callable[..., None] | None = None, *, is_quiet: bool = False
    ) -> list[np.ndarray]:
        """The outputs. `note` is shown everything that decides them."""
        function = self._function

        def keep(storage: Storage) -> None:
            latest = function.latest_copies.get(storage)
            self._start[storage] = latest if latest and latest.is_current() else copy_of(storage)
            if note:
                note(memory.to_host(storage.values))

        with lock:
            with ExitStack() as cleanup:
                journal = Journal(cleanup, note, is_quiet=is_quiet)
                _isolate(journal, cleanup, keep)
                outputs = self._load(journal, inputs)
                with journal.opened():
                    function.run(self._template, journal.inputs)
                results, draws = _contents(outputs, 0), settings.launches_with_random
            settings.launches_with_random = draws  # the next call gets other random numbers
            self._steps, function.latest_copies = journal.steps, self._start
        return results

    def push(self, inputs: Arrays, tangents: Arrays) -> list[np.ndarray]:
        """The Jacobian times `tangents`."""
        with self._again(inputs, tangents, reverses=False) as (_, outputs):
            return _contents(outputs, DUAL)

    def pull(self, inputs: Arrays, cotangents: Arrays, tangents: Arrays | None = None) -> list[np.ndarray]:
        """`cotangents` times the Jacobian or, with `tangents`, the derivative of that along them."""
        with self._again(inputs, tangents, reverses=True) as (tape, outputs):
            seeds: dict[Storage, np.ndarray] = {}
            for storage, cotangent in zip(outputs, cotangents, strict=True):
                seeds[storage] = seeds[storage] + cotangent if storage in seeds else cotangent
                storage.channel(GRAD)[...] = seeds[storage]
            tape.backward()
            return _contents(_floats(tape.inputs), GRAD if tangents is None else GRAD | DUAL)

    @contextmanager
    def _again(
        self, inputs: Arrays, tangents: Arrays | None, *, reverses: bool
    ) -> Iterator[tuple[Replay, list[Storage]]]:
        with lock, ExitStack() as cleanup:
            tape = Replay(cleanup, duals=tangents is not None, reverses=reverses)
            _isolate(tape, cleanup)
            for storage, saved in self._start.items():
                tape.use(storage)
                saved.restore()
            outputs = self._load(tape, inputs)
            for storage, tangent in zip(_floats(tape.inputs), tangents or (), strict=tangents is not None):
                storage.channel(DUAL)[...] = tangent
            tape.play(self._steps)
            yield tape, _floats(outputs)

    def _load(self, tape: Pass, inputs: Arrays) -> list[Storage]:
        """Returns the outputs' storages."""
        tape.inputs = self._function.load(tape, self._template, inputs)
        return [tape.use(storage) for storage in self._function.outputs(self._template, tape.inputs)]


def _isolate(tape: Pass, cleanup: ExitStack, on_first_use: Callable[[Storage], None] | None = None) -> None:
    """Has `cleanup` undo all that the tape does."""
    refuse_nesting("a function from `to_torch` or `to_jax`")
    sandbox = cleanup.enter_context(Sandbox())

    def add(storage: Storage) -> None:
        if isinstance(storage, Lent):
            return
        sandbox.add(storage)
        cleanup.callback(setattr, storage, "claimant", None)  # a framework's thread lives on, but has done with it
        if not storage.values.flags.writeable:
            cleanup.callback(copy_of(storage).restore)  # it may be a view of memory that the host writes
        if on_first_use:
            on_first_use(storage)

    tape.on_first_use = add
    cleanup.callback(setattr, tape, "on_first_use", None)  # without the cycle, the copies are freed at once


def _floats(storages: Sequence[Storage]) -> list[Storage]:
    return [storage for storage in storages if storage.values.dtype.kind == "f"]


def _contents(storages: Sequence[Storage], channel: int) -> list[np.ndarray]:
    return [s.channel(channel) if isinstance(s, Lent) else memory.to_host(s.channel(channel)) for s in storages]
