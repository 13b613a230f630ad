"""Makes a history of one call of a `torch.autograd.Function`, as a function of its tensors that can be called again."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from adcc.check.gradients.objective import signed
from adcc.check.replay.history import History
from adcc.check.replay.off_tape import no_context
from adcc.check.replay.touched import Part, read_parts, written_parts
from adcc.check.replay.variables import Changes
from adcc.check.watch.events import Launched, Written
from adcc.check.watch.recording import Recording
from adcc.compiler.boxes import box_of, overlaps
from adcc.ir.diagnostics import Span
from adcc.ir.nodes import GRAD
from adcc.lang.ad.handlers import TapeHandler, handling_tapes
from adcc.lang.tensors import is_tensor
from adcc.runtime.memory import in_use, zero
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.tape.access import host_read, host_write
from adcc.tape.steps import definition

_LOOKED_AT = 64  # events


class FunctionCall:
    """The `ByHand` of one call. The program's own backward pass was `given` some seeds, and `returned` gradients."""

    holds_data = False
    caller: Span | None = None

    def __init__(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], recording: Recording) -> None:
        self.function, self.recording, self.position = function, recording, len(recording.events)
        self._args, self._kwargs = [_kept(arg) for arg in args], kwargs
        self.name, self.span = f"`{function.__name__}.backward`", definition(function.backward)
        self.scratch: Collection[Storage] | None = None
        self.stale: dict[Storage, np.ndarray] = {}
        self.variables: Changes = []
        self.number, self.end = 0, self.position
        self.given: Sequence[Any] | None = None
        self.returned: Sequence[Any] = ()
        self.is_self_contained = True  # whether no gradient reached its backward function through a field
        self.state: Sequence[Storage] = ()  # the fields in which each call hands its results to the next
        self.taped: Sequence[Storage] = ()  # what the tapes use that it opens itself
        self.inputs: dict[int, Storage] = {}
        self._results: dict[int, Storage] = {}

    @property
    def is_a_step(self) -> bool:
        return bool(self.state)

    def _written(self) -> list[Part]:
        launches = (e for e in self.recording.events[self.position : self.end] if isinstance(e, Launched))
        return [part for launch in launches for part in written_parts(launch.program, launch.scalars, launch.arrays)]

    def taken_from(self, earlier: FunctionCall) -> list[Storage]:
        """The fields with gradients in which it starts from what that call's kernels left."""
        left, own, taken = earlier._written(), list[Part](), dict[Storage, None]()

        def meets(part: Part, others: Sequence[Part]) -> bool:
            return any(part.storage is other.storage and overlaps(part.box, other.box) for other in others)

        for event in self.recording.events[self.position : self.end][:_LOOKED_AT]:
            if isinstance(event, Written) and not event.channel:
                own.append(Part(None, event.storage, 0, box_of(event.index, event.storage.values.shape)))
            elif isinstance(event, Launched):
                launch = event.program, event.scalars, event.arrays
                reads = [part for part in read_parts(*launch) if part.buffer.needs_grad and not part.storage.foreign]
                taken |= {part.storage: None for part in reads if meets(part, left) and not meets(part, own)}
                own += written_parts(*launch)
        return list(taken)

    def record(self, memory_limit: int | None, seed: int) -> History:
        """Leaves random seeds in the results' gradients."""
        names = list(inspect.signature(self.function.forward).parameters)
        names = names[self.function.setup_context is sys.modules["torch"].autograd.Function.setup_context :]
        for position, arg in enumerate(self._args):
            if is_tensor(arg) and arg.requires_grad:
                name = names[position] if position < len(names) else f"argument {position}"
                self.inputs[position] = _storage(arg.detach().numpy().copy(), name)
        history = History(memory_limit=memory_limit)
        history.by_hand = self
        unseen = [s for s in (*self.recording.storages, *self.taped) if not s.foreign] if self.taped else []
        history.written.update(dict.fromkeys(map(history.recorder.use, unseen)))
        history.variables.watch(self.function.forward, self.function.backward, *self._args)
        with history.recorder.intercepting():  # opening it would take launches off the tape for another thread's
            history.recorder.call_custom(self.forward, lambda: None)
        for storage in history.storages:
            if storage.channels[GRAD] is not None:
                zero(storage.channel(GRAD))
        for number, storage in self._results.items():
            storage.channel(GRAD)[...] = signed(np.random.default_rng([seed, number]), storage.values.shape)
        last = {part.storage: part._replace(channel=GRAD) for part in self._written() if part.storage in self.state}
        for part in last.values():
            view = in_use(part.view())
            view[...] = signed(np.random.default_rng(seed), view.shape)
        return history

    def forward(self) -> None:
        torch, args = sys.modules["torch"], [_kept(arg) for arg in self._args]
        for position, storage in self.inputs.items():
            args[position] = torch.from_numpy(host_read(storage, 0)).requires_grad_()
        self._tensors = [args[position] for position in self.inputs]
        self._is_wide = any(
            tensor.dtype != self._args[k].dtype for k, tensor in zip(self.inputs, self._tensors, strict=True)
        )
        if self._is_wide:
            is_narrow = (is_tensor(arg) and arg.is_floating_point() and not arg.requires_grad for arg in args)
            args = [arg.double() if widens else arg for arg, widens in zip(args, list(is_narrow), strict=True)]
        with torch.enable_grad(), self._running():
            results = self.function.apply(*args, **self._kwargs)
        results = results if isinstance(results, tuple) else (results,)
        self._outputs = {k: result for k, result in enumerate(results) if is_tensor(result) and result.requires_grad}
        for number, output in self._outputs.items():
            values = output.detach().numpy()
            if number not in self._results:
                self._results[number] = _storage(values.copy(), f"result {number}" if len(results) > 1 else "result")
            host_write(self._results[number], 0, None, values)

    def seed(self, seeds: dict[Storage, np.ndarray]) -> None:
        """The gradients of the program's other fields are its own to clear."""
        self._seeds = seeds
        for storage in seeds.keys() & set(self.state):
            host_write(storage, GRAD, None, seeds[storage])

    def backward(self) -> None:
        torch = sys.modules["torch"]
        seeds = [torch.tensor(self._seeds[self._results[k]], dtype=out.dtype) for k, out in self._outputs.items()]
        with self._running():
            found = torch.autograd.grad(
                [*self._outputs.values()], self._tensors, seeds, retain_graph=True, allow_unused=True
            )
        for storage, gradient in zip(self.inputs.values(), found, strict=True):
            host_write(storage, GRAD, None, 0 if gradient is None else gradient.numpy())

    def place_of(self, program: Program) -> Span | None:
        return None

    def seeds_given(self) -> dict[Storage, np.ndarray]:
        assert self.given is not None
        given = {storage: self.given[number] for number, storage in self._results.items()}
        return {s: np.zeros(s.values.shape) if seed is None else seed.numpy() for s, seed in given.items()}

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Tensors that the function makes follow its arguments into f64. One that opens tapes is left to itself."""
        torch = sys.modules["torch"]
        usual = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64 if self._is_wide else usual)
        try:
            with no_context() if self.taped else nullcontext(), handling_tapes(TapeHandler()):
                yield
        finally:
            torch.set_default_dtype(usual)


def _kept(value: Any) -> Any:
    return value.detach().clone().requires_grad_(value.requires_grad) if is_tensor(value) else value


def _storage(values: np.ndarray, name: str) -> Storage:
    storage = Storage(values, np.zeros_like(values))
    storage.name = name
    return storage
