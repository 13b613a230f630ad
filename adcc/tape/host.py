"""Records what Python reads from memory and writes to it, so that derivatives can pass through Python."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from adcc.ir.nodes import DUAL, GRAD
from adcc.parse.trace import caller_span
from adcc.runtime import memory
from adcc.runtime.storage import Storage, Tensor
from adcc.tape.context import copy_on_device, read, write
from adcc.tape.directions import Directions
from adcc.tape.host_graph import Node, Read, Reads
from adcc.tape.journal import Journal
from adcc.tape.observer import Observer
from adcc.tape.steps import HostWrite
from adcc.tape.strays import refusing_strays
from adcc.tape.taped_numbers import Owner, TapedArray, TapedFloat, node_of, plain

if TYPE_CHECKING:
    from adcc.tape.torch_graph import TorchGraph


class _Summand(float):
    """An element as `no_grad` reads it. As in a kernel, only adding to it leaves its gradient alone."""

    origin: object
    is_sum = False

    def __iadd__(self, other: Any) -> Any:  # type: ignore[misc]
        total = float(self) + plain(other)
        if not isinstance(total, float):
            return total
        result = _Summand(total)
        result.origin, result.is_sum = self.origin, True
        return result

    def __isub__(self, other: Any) -> Any:  # type: ignore[misc]
        return self.__iadd__(-other)

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)


class _Result(NamedTuple):
    values: np.ndarray
    source: Node | None


class HostJournal(Journal):
    """With an `observer`, the journal is fit to be replayed after the program has gone on.

    Without `new_inputs`, every write by the host is an overwrite.
    """

    def __init__(self, observer: Observer | None, new_inputs: bool, *options: Any) -> None:
        super().__init__(*options)
        self.observer, self.outlives_block = observer, observer is not None
        self.seeded: set[Storage] = set()
        self._new_inputs, self._is_forward_mode = new_inputs, not self.reverses
        self._owner = Owner()
        self.capture: Callable[[Any], Tensor] | None = None  # lends any leaf that PyTorch's part depends on
        self.on_close = ExitStack()

    @contextmanager
    def opened(self) -> Iterator[None]:
        vars(self._owner).update(is_open=True, to_tensor=self._to_tensor, from_tensor=self.from_tensor)
        if self.duals and self._new_inputs:
            self._follow_directions()
        try:
            with self.intercepting(), refusing_strays(self):
                yield
        finally:
            vars(self._owner).clear()
            self.on_close.close()
        if self.observer or self.duals:
            self.activity.settle()
        if self.duals:
            self.activity.refuse_lost_tangents()
        if self.directions:
            self._correct_tangents(self.directions)

    def _follow_directions(self) -> None:
        self.directions = Directions(self.journal, self.inputs, self.activity)
        for storage in self.storages:
            self.directions.see(storage)
        # Whoever prepares a storage at its first use leaves it no tangent.
        self.on_first_use = self.on_first_use or self.directions.see

    @property
    def follows_host(self) -> bool:
        return not (self.in_custom or self.is_detached)

    # Reads

    def host_read(self, storage: Storage, channel: int, index: tuple[int, ...] | None) -> Any:
        if self.observer:
            self.observer.before_read(storage, channel)
        value = read(self.use(storage), channel, index)
        if self.in_custom and not channel:
            self.inputs.note_custom_read(storage, index)
        if channel or self.in_custom:
            return value
        if not self.activity.is_varied(storage):
            may_vary = index is None and self.follows_host and value.dtype.kind == "f"  # if a kernel writes to it
            return TapedArray.of(value, self._owner, None) if may_vary else value
        if not self.is_detached:
            return self._taped(storage, index, value)
        if index is not None:
            value = _Summand(value)
            value.origin = self._origin(storage, index)
        return value

    def _taped(self, storage: Storage, index: tuple[int, ...] | None, value: Any) -> Any:
        if index is not None:
            return TapedFloat(value, self._owner, self.read_node(storage, index, value))
        return TapedArray.of(value, self._owner, self.read_node(storage, None, value.copy() if self.observer else None))

    def read_node(self, storage: Storage, index: tuple[int, ...] | None, value: Any) -> Read:
        step = self.journal[-1] if self.journal else None
        if type(step) is not Reads:
            self.add(step := Reads())
            if self.observer:
                self.observer.after_reads(step)
        node = Read(step, storage, index, value)
        if self.duals:
            self.activity.graph.take([node])
        if self.directions:
            self.directions.read_by_python.add(storage)
        return node

    def _origin(self, storage: Storage, index: tuple[int, ...]) -> object:
        """Equal for as long as no launch has come between, and the element is the same."""
        return storage, index, len(self.journal) - self._other_steps, storage.values.item(index)

    # Writes

    def host_write(self, storage: Storage, channel: int, index: tuple[int, ...] | None, value: Any) -> None:
        self.use(storage)
        if type(value) is _Result:
            return self.record_write(HostWrite(storage, None, value.values, None, value.source))
        if channel:
            self.seeded.update([storage] if channel == GRAD else ())
            if channel == GRAD and self.duals and not np.any(value):
                write(storage, GRAD | DUAL, index, 0)
            if channel == DUAL and self.directions:
                self.directions.set_seed(storage, index, plain(value))
            return write(storage, channel, index, plain(value))
        step = HostWrite(storage, index, plain(value), None, self._source(value), in_custom=self.in_custom)
        if (
            type(value) is _Summand
            and value.is_sum
            and index is not None
            and value.origin == self._origin(storage, index)
        ):
            step.old = storage.values.item(index)
        return self.record_write(step)

    def record_write(self, step: HostWrite) -> None:
        """Decides what it hides."""
        storage, value, source = step.storage, step.value, step.source
        if storage.values.dtype.kind != "f" or storage.stops_gradient:
            step.source = source = None
        if source is not None and source.lost is not None:
            source.lost.returns_at = source.lost.returns_at or caller_span()
        step.hides = step.where if step.old is None else None
        directions = self.directions
        is_idle = directions and self._is_forward_mode and storage not in directions.seeds
        if self._new_inputs and self.activity.is_declared(storage) and not is_idle:
            self.inputs.consider(step)
        if directions:
            directions.before_write(step)
        self.add(step)
        if memory.is_array(value):  # the host may reuse its array
            step.value = value.copy() if self.observer or self._is_replayed else None
        if self.observer:
            self.observer.after_write(step, value)

    def _source(self, value: Any) -> Node | None:
        """None too for what another thread's tape is following."""
        node = node_of(value) if self.follows_host else None
        return node if node is not None and value.owner is self._owner else None

    # PyTorch

    @cached_property
    def torch(self) -> TorchGraph:
        from adcc.tape.torch_graph import TorchGraph  # most programs never load PyTorch

        return TorchGraph(self._owner, self.tensors, self.capture, is_explicit=self.duals or self.observer is not None)

    def read_tensor(self, storage: Storage) -> Any:
        if self.observer or self.in_custom or self.is_detached or not self.activity.is_varied(self.use(storage)):
            return None
        return self.torch.export(memory.to_host(storage.values), self.read_node(storage, None, None))

    @property
    def takes_device_arrays(self) -> bool:
        return not (self.observer or self.duals)

    def read_on_device(self, storage: Storage, channel: int) -> Any:
        values = copy_on_device(self.use(storage), channel)
        if self.in_custom and not channel:
            self.inputs.note_custom_read(storage, None)
        is_followed = self.follows_host and not channel and self.activity.is_varied(storage)
        return self.torch.export(values, self.read_node(storage, None, None) if is_followed else None)

    def return_tensor(self, tensor: Any, shape: tuple[int, ...], on_device: Any = None) -> _Result | None:
        if self.in_custom or self.is_detached or (on_device is None and "torch" not in self.__dict__):
            return None
        if not self.torch.is_usual(tensor) or (on_device is None and not tensor.is_cpu):
            return None
        values = tensor.detach().numpy() if on_device is None else on_device
        return _Result(values, self.torch.receive(tensor, values, self._read_leaf)) if values.shape == shape else None

    def _to_tensor(self, value: Any) -> Any:
        return self.torch.export(np.asarray(plain(value)), node_of(value) if self.follows_host else None)

    def from_tensor(self, tensor: Any, values: np.ndarray) -> Any:
        node = self.torch.receive(tensor, values, self._read_leaf) if self.follows_host else None
        return values if node is None else TapedArray.of(np.asarray(values, order="C"), self._owner, node)

    def _read_leaf(self, storage: Storage) -> Node:
        return self.read_node(self.use(storage), None, read(storage, 0, None))
