"""What a thread's launches and host accesses go through while a tape or forward mode is open."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, cast

import numpy as np

from adcc.compiler.passes import Variant
from adcc.ir.nodes import GRAD, Buffer
from adcc.runtime import claims, memory
from adcc.runtime.binding import Binding
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage, Tensor
from adcc.runtime.threads import this_thread
from adcc.runtime.watchers import no_shortcuts

Tangents = Callable[[Program], frozenset[Buffer]]  # which of its buffers have one


class Context:
    """Runs launches at once, with any `tangents`. `Recorder` adds recording.

    `on_first_use`, if given, sees each storage before anything in this context touches it.
    """

    has_recovered = False  # whether a call of `kernel.grad` in it needed values that had been overwritten
    is_off_tape = False  # whether it only passes launches on, and calls of `kernel.grad` before they are matched
    notes_zeros = False  # whether it keeps `Storage.dirty` right
    outlives_block = False  # whether it may touch the memory that it used after the program has gone on

    def __init__(
        self, *, tangents: Tangents | None = None, on_first_use: Callable[[Storage], None] | None = None
    ) -> None:
        self._tangents, self.duals = tangents, tangents is not None
        self.on_first_use = on_first_use
        self.storages: dict[Storage, None] = {}
        self.tensors: dict[int, Tensor] = {}  # those with gradients, by the identity of PyTorch's
        self.still_to_clear: dict[Storage, int] = {}  # a channel to zero at first use
        self.stand_ins: dict[Storage, Storage] = {}  # see `Activity`
        self.allocations: Container[int] = ()  # the addresses of its varied ones
        self.is_detached = False
        self.in_custom = False
        self._bindings: dict[tuple[Program, Variant], Binding] = {}

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        with in_context(self), no_shortcuts():  # so that the quickest launches need not ask whether there is one
            yield

    def suspended(self) -> AbstractContextManager[None]:
        """Around launches that it must not take in its usual way."""
        return nullcontext()

    def redirecting(self, inner: "Context") -> AbstractContextManager[None]:
        """Inside a context that was opened in this one: keeps up any change that this one makes to what is launched."""
        return nullcontext()

    def opened(self) -> AbstractContextManager[None]:
        return self.intercepting()

    @contextmanager
    def detached(self) -> Iterator[None]:
        """Whatever is written meanwhile counts as a constant."""
        outer, self.is_detached = self.is_detached, True
        try:
            with self.suspended():
                yield
        finally:
            self.is_detached = outer

    def use(self, storage: Storage) -> Storage:
        """Notes the storage, and keeps it alive: blocks of arguments point into it."""
        if storage not in self.storages:
            self.storages[storage] = None
            claims.claim(storage)
            if not self.notes_zeros:
                storage.dirty = None
            if storage.tensor:
                storage.tensor.enter(self.tensors)
            if storage in self.still_to_clear:
                memory.zero(storage.channel(self.still_to_clear[storage]))
            if self.on_first_use:
                self.on_first_use(storage)
        return storage

    def adopt_gradients(self) -> None:
        """Takes over what Python has assigned to the `.grad` of tensors in use."""
        for tensor in self.tensors.values():
            tensor.adopt_gradient()

    @property
    def needs_backward(self) -> bool:
        """Whether what is launched now will be differentiated in reverse."""
        return False

    def variant(self, program: Program, direction: str, followed: frozenset[Buffer] = frozenset()) -> Variant:
        return Variant(direction, self._tangents(program) | followed if self._tangents else None)

    def binding(self, program: Program, direction: str, followed: frozenset[Buffer] = frozenset()) -> Binding:
        key = program, self.variant(program, direction, followed)
        if key not in self._bindings:
            for storage in program.fields.values():
                self.use(storage)
            self._bindings[key] = Binding(*key, self.stand_ins if self.duals else None)
        return self._bindings[key]

    def launch(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> Sequence[Any]:
        program = program.detached if self.is_detached else program
        return self.binding(program, "forward").run(program.inputs(scalars), [self.use(array) for array in arrays])

    def launch_adjoint(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> None:
        program.run_adjoint(self.binding(program, "standalone"), scalars, [self.use(array) for array in arrays])

    @property
    def follows_host(self) -> bool:
        """Whether derivatives pass through what Python does now."""
        return False

    def from_tensor(self, tensor: Any, values: np.ndarray) -> Any:
        """The `values` of a tensor that requires a gradient, with that derivative."""
        return values

    @property
    def takes_device_arrays(self) -> bool:
        """Whether Python may read and write whole storages without their values coming to the host."""
        return False

    def read_tensor(self, storage: Storage) -> Any:
        """All values as a tensor with their derivative, or None if they have none. Spares a closed loop the array."""

    def read_on_device(self, storage: Storage, channel: int) -> Any:
        """A tensor on the GPU, with any derivative."""

    def return_tensor(self, tensor: Any, shape: tuple[int, ...], on_device: Any = None) -> Any:
        """What to write for the usual result of a network, if it has this shape; or None.

        Its values are in the host's memory, unless they are given `on_device`.
        """

    def recall(self, array: np.ndarray) -> Any:
        """The array, with any derivative that launches have left in its memory."""
        root = array
        while type(root.base) is np.ndarray:
            root = root.base
        # A plain view of a tensor, or of what the tape gave, asks for a cut.
        is_plain = type(array) is np.ndarray and root.base is None and array.dtype.kind == "f" and array.dtype.isnative
        is_varied = is_plain and self.follows_host and memory.allocation(array)[0] in self.allocations
        return self.read_lent(Storage(array, foreign=True)) if is_varied else array

    def read_lent(self, storage: Storage) -> Any:
        """What foreign memory that launches have written holds now, with its derivative."""
        return read(storage, 0, None)

    def lend(self, storage: Storage, values: Any) -> None:
        """Before a launch on foreign memory, whose `values` may have a derivative."""

    def call_custom(self, forward: Callable[[], Any], backward: Callable[[], object]) -> Any:
        """Runs a function that has a hand-written backward pass."""
        return forward()

    def host_read(self, storage: Storage, channel: int, index: tuple[int, ...] | None) -> Any:
        """One element as a Python number or, with no index, a copy of them all."""
        return read(self.use(storage), channel, index)

    def host_write(self, storage: Storage, channel: int, index: tuple[int, ...] | None, value: Any) -> None:
        write(self.use(storage), channel, index, value)


def current() -> Context | None:
    return cast(Context | None, this_thread.context)


class in_context:
    """Gives this thread another context, or none, for the block."""

    def __init__(self, context: Context | None) -> None:
        self._context = context

    def __enter__(self) -> None:
        self._outer = outer = current()
        self._suspension = outer.suspended() if outer else nullcontext()
        self._suspension.__enter__()
        this_thread.context = self._context

    def __exit__(self, *details: object) -> None:
        this_thread.context = self._outer
        self._suspension.__exit__(None, None, None)


def read(storage: Storage, channel: int, index: tuple[int, ...] | None) -> Any:
    if (array := storage.channels[channel]) is None:  # asking for a gradient counts as writing to it
        array = storage.channel(channel)
    return memory.to_host(array) if index is None else array.item(index)


def copy_on_device(storage: Storage, channel: int, index: None = None) -> memory.Array:
    array = storage.channels[channel]
    return (storage.channel(channel) if array is None else array).copy()


def write(storage: Storage, channel: int, index: tuple[int, ...] | None, value: Any) -> None:
    storage.channel(channel)[... if index is None else index] = value
    if channel == GRAD and storage.leftover is not False:
        storage.note_seed(index)


def add_to(storage: Storage, channel: int, index: tuple[int, ...] | None, amount: Any) -> None:
    array = storage.channel(channel)
    array = array[: amount.shape[0]] if storage.pool and index is None else array  # only the rows that were in use
    if index is None and not storage.on_device:
        memory.add(array, amount)
    elif index is None and memory.is_array(amount) and memory.on_device(amount):
        array.add(amount)  # type: ignore[attr-defined]
    else:
        array[... if index is None else index] = read(storage, channel, index) + amount
