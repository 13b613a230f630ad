"""One call of a bridged function, and its derivatives. None of them leaves a trace in any field.

The function's Python runs only once. A first derivative in reverse goes back over the tape of that run, if it was kept,
and any other replays its steps. So derivatives stay right when the function draws NumPy's random numbers or counts its
calls, and when what it read has changed by the time of the backward pass.

Derivatives are lists with an array for each input, or for each output, that holds floats.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from adcc.interop.functions import Function, Lent, Template, give_back
from adcc.interop.isolation import isolated, lock
from adcc.interop.kept import OBJECT_BYTES, KeptTape, Shelf, make_room
from adcc.ir.nodes import DUAL, GRAD
from adcc.lang.arrays import memory_of
from adcc.parse.trace import error
from adcc.runtime import memory
from adcc.runtime.config import Stream, settings
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.runtime.watchers import differentiating
from adcc.tape.agreement import disagreement, modes_agree, random_weights
from adcc.tape.context import add_to
from adcc.tape.foreign import LatestCopies
from adcc.tape.host_graph import Reads
from adcc.tape.observer import Observer
from adcc.tape.recorder import Recorder
from adcc.tape.replay import replay
from adcc.tape.steps import Custom, HostWrite, Launch, Step, launches

Arrays = Sequence[np.ndarray]
Note = Callable[..., None]
Pass = tuple[Recorder, Sequence[Storage], Sequence[Storage]]  # a recorder that has run forward, its inputs and outputs


class Call:
    """Keeps the state that the call started from, and its journal. The inputs are the framework's to keep.

    `seed_of` gives the seeds of its launches, as in a `Stream`. If it `captures`, the tensors that the function
    itself uses, and that require gradients, are further inputs after the given ones.
    """

    def __init__(
        self, function: Function, template: Template, seed_of: Callable[[int], int], *, captures: bool = False
    ) -> None:
        self._function, self._template = function, template
        self._captures, self._on_gpu = captures, False
        self.captured: dict[Storage, Any] = {}
        self._start = LatestCopies()
        self._journal: Sequence[Step] = ()
        self._inputs: Sequence[Storage] = ()
        self._stream = Stream(seed_of)
        self.shelf = Shelf()
        self.nbytes = 0  # roughly, less its tape and what it shares with the call before

    def forward(
        self, inputs: Arrays, *, reverses: bool, lends: bool = False, note: Note | None = None, is_quiet: bool = False
    ) -> list[np.ndarray]:
        """The outputs. If it `reverses`, it keeps a tape. `note` is shown everything that decides the outputs.

        A caller that `lends` the inputs will not change them before the backward pass, so the tape need not copy them.
        """
        function, observer = self._function, _ForwardPass(note, is_quiet)
        self._on_gpu = any(map(memory.on_device, inputs))

        def keep(storage: Storage) -> None:
            earlier = function.latest_copies.get(storage)
            self._start[storage] = function.latest_copies.of(storage)
            self.nbytes += OBJECT_BYTES + (self._start[storage] is not earlier) * storage.values.nbytes
            if note:
                note(storage.values)

        with lock, settings.drawing_from(self._stream):
            # Unlike on other tapes, a write by the host is never a new input.
            recorder = _recorder(reverses=reverses, observer=observer, new_inputs=False)
            recorder.capture = _lend if self._captures else None
            with isolated(recorder, keep):
                arrays = [array.copy() for array in inputs] if reverses and not lends else inputs
                self._inputs, outputs = self._load(recorder, arrays)
                with recorder.opened():
                    function.run(self._template, self._inputs)
                if self._captures:
                    leaves = [lent for lent in list[Any](recorder.tensors.values()) if lent.is_leaf]
                    self.captured = {recorder.use(lent.storage()): lent.tensor for lent in leaves}
                results, drawn = self._contents(outputs, 0, is_kept=reverses), self._stream.launches
                if reverses:
                    self.shelf.put(KeptTape(recorder, self._start, inputs, self._inputs, outputs))
            self._journal, function.latest_copies = recorder.journal, LatestCopies(self._start)
            self._stream.launches = drawn  # a backward function that draws goes on from here
        self.nbytes += observer.nbytes + OBJECT_BYTES * len(self._journal)
        if not reverses:
            give_back(self._inputs)
        return results

    def push(self, inputs: Arrays, tangents: Arrays) -> list[np.ndarray]:
        """The Jacobian times `tangents`."""
        self._announce(inputs)
        with lock, self._again(inputs[: len(self._inputs)], tangents, reverses=False) as (_, _, outputs):
            pushed, weights = self._contents(_floats(outputs), DUAL, is_kept=False), random_weights(_floats(outputs))
        if self._has_customs:
            reverse = zip(map(memory.to_host, self.pull(inputs, weights)), map(memory.to_host, tangents), strict=False)
            forward = zip(weights, map(memory.to_host, pushed), strict=True)
            if not modes_agree([*self._start, *outputs], forward, reverse):
                raise disagreement(self._journal)
        return pushed

    @property
    def _has_customs(self) -> bool:
        return any(isinstance(step, Custom) for step in self._journal)

    def pull(self, inputs: Arrays, cotangents: Arrays, tangents: Arrays | None = None) -> list[np.ndarray]:
        """`cotangents` times the Jacobian or, with `tangents`, the derivative of that along them."""
        self._announce(inputs)
        if tangents is not None and self._has_customs:
            self.push(inputs, tangents)  # which refuses tangents that are wrong
        with lock, settings.drawing_from(self._stream):
            tape, inputs = self.shelf.tape, inputs[: len(self._inputs)]
            tape = tape if tape and tangents is None and tape.fits(inputs) else None
            with (
                tape.resumed() if tape else self._again(inputs, tangents, reverses=True) as (recorder, loaded, outputs)
            ):
                seeded = set[Storage]()
                for storage, cotangent in zip(_floats(outputs), cotangents, strict=True):
                    if storage in seeded:
                        add_to(storage, GRAD, None, cotangent)
                    else:
                        storage.channel(GRAD)[...] = cotangent
                    seeded.add(storage)
                recorder.backward()
                channel = GRAD if tangents is None else GRAD | DUAL
                return self._contents([*_floats(loaded), *self.captured], channel, is_kept=tape is not None)

    def _contents(self, storages: Sequence[Storage], channel: int, *, is_kept: bool) -> list[np.ndarray]:
        """Copies, but for lent memory that no tape will use again. They lie where the inputs, or a parameter, do."""

        def contents(storage: Storage) -> np.ndarray:
            array = storage.channel(channel)
            if isinstance(storage, Lent) and not is_kept:
                return array
            return array.copy(order="C") if self._on_gpu or storage in self.captured else memory.to_host(array)

        return list(map(contents, storages))

    def _announce(self, inputs: Arrays) -> None:
        def recording(recorder: Recorder, begin: Callable[[], None]) -> tuple[Sequence[Storage], Sequence[Storage]]:
            """The function's Python runs once more, since only a new recording has what the checker needs."""
            recorder.capture = _lend if self._captures else None
            for storage, saved in self._start.items():
                recorder.use(storage)
                saved.restore()
            loaded, outputs = self._load(recorder, [array.copy() for array in inputs[: len(self._inputs)]])
            begin()
            with recorder.opened():
                self._function.run(self._template, loaded)
            return [*_floats(loaded), *self.captured], _floats(outputs)

        with lock:
            differentiating(f"the bridged `{self._function.name}`", recording, is_step=True)

    @contextmanager
    def _again(self, inputs: Arrays, tangents: Arrays | None, *, reverses: bool) -> Iterator[Pass]:
        """Replays the journal on a new recorder."""
        recorder = _recorder(tangents=None if tangents is None else Program.buffers_with_duals, reverses=reverses)
        with isolated(recorder):
            for storage, saved in self._start.items():
                recorder.use(storage)
                saved.restore()
            loaded, outputs = self._load(recorder, inputs)
            # Under forward mode, PyTorch asks for a tangent before the captured tensors have become inputs.
            for storage, tangent in zip([*_floats(loaded), *self.captured], tangents or (), strict=False):
                storage.channel(DUAL)[...] = tangent
            places = dict(zip(self._inputs, loaded, strict=True))
            replay((_moved(step, recorder, places) for step in self._journal), recorder.add)
            writers = (step for step in launches(recorder.journal) if step.program.touches_gradients)
            for storage in {storage for step in writers for storage in step.storages.values()}:
                if (gradient := storage.channels[GRAD]) is not None:
                    memory.zero(gradient)  # what a kernel writes there is no seed
            yield recorder, loaded, outputs

    def _load(self, recorder: Recorder, inputs: Arrays) -> tuple[list[Storage], list[Storage]]:
        """Returns the inputs' and the outputs' storages."""
        loaded = self._function.load(recorder, self._template, inputs)
        return loaded, [recorder.use(storage) for storage in self._function.outputs(self._template, loaded)]


class _ForwardPass(Observer):
    def __init__(self, note: Note | None, is_quiet: bool) -> None:
        self._note, self.is_quiet = note, is_quiet
        self._foreign = LatestCopies()
        self.nbytes = 0  # of what the host supplied, at most

    def before_launch(self, step: Launch) -> None:
        program, foreign = step.program, [array for array in step.arrays if array.foreign]
        if program.touches_gradients and _reads_gradients(program):
            raise _uses_gradients(program.kernel.name)
        step.given = [self._foreign.of(array) for array in foreign]
        self.nbytes += sum(array.values.nbytes for array in foreign)
        if self._note:
            self._note(id(program), tuple(step.inputs), *[array.values for array in foreign])

    def before_adjoint(self, name: str) -> None:
        raise _uses_gradients(f"{name}.grad")

    def after_write(self, step: HostWrite, number: Any) -> None:
        self.nbytes += getattr(step.value, "nbytes", 0)
        if self._note:
            self._note(step.index, number, step.old)


def _moved(step: Step, recorder: Recorder, places: dict[Storage, Storage]) -> Step:
    if isinstance(step, Reads):
        return step
    if not isinstance(step, Launch):
        return copy.copy(step)
    again = recorder.bind(step, step.program, [places.get(array, array) for array in step.arrays])
    again.given = step.given
    return again


def _lend(tensor: Any) -> Any:
    return memory_of(tensor, "a parameter").tensor


def _recorder(*, reverses: bool, **options: Any) -> Recorder:
    if reverses:
        make_room()
    return Recorder(reverses=reverses, memory_limit=settings.options.memory_limit if reverses else None, **options)


def _reads_gradients(program: Program) -> bool:
    return any(stmt.op == "load" and stmt.target.channel == GRAD for stmt in program.kernel.walk())


def _uses_gradients(name: str) -> Exception:
    message = f"`{name}` reads gradients, whose memory the bridge needs for the function's own derivatives"
    return error("unsupported", message, "do that outside the function, or keep the data in an ordinary field")


def _floats(storages: Sequence[Storage]) -> list[Storage]:
    return [storage for storage in storages if storage.values.dtype.kind == "f"]
