"""Records what Python reads from memory and writes to it, so that derivatives can pass through Python."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from adcc.ir.nodes import DUAL, GRAD
from adcc.parse.trace import caller_span
from adcc.runtime.storage import Storage, Tensor
from adcc.tape.context import read, write
from adcc.tape.host_graph import Node, Read, Reads
from adcc.tape.journal import Journal
from adcc.tape.observer import Observer
from adcc.tape.steps import HostWrite
from adcc.tape.strays import refusing_strays
from adcc.tape.taped_numbers import Owner, TapedArray, TapedFloat, node_of, plain
from adcc.tape.usage import Usage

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


class HostJournal(Journal):
    """With an `observer`, the journal is fit to be replayed after the program has gone on.

    Without `new_inputs`, every write by the host is an overwrite.
    """

    def __init__(self, observer: Observer | None, new_inputs: bool, *options: Any) -> None:
        super().__init__(*options)
        self.observer, self.outlives_block = observer, observer is not None
        self.seeded: set[Storage] = set()
        self._new_inputs = new_inputs
        self._usages: dict[Storage, Usage] = {}
        self._owner = Owner()
        self.capture: Callable[[Any], Tensor] | None = None  # lends any leaf that PyTorch's part depends on
        self.on_close = ExitStack()

    @contextmanager
    def opened(self) -> Iterator[None]:
        vars(self._owner).update(is_open=True, to_tensor=self._to_tensor, from_tensor=self.from_tensor)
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

    @property
    def follows_host(self) -> bool:
        return not (self.in_custom or self.is_detached)

    # Reads

    def host_read(self, storage: Storage, channel: int, index: tuple[int, ...] | None) -> Any:
        if self.observer:
            self.observer.before_read(storage, channel)
        value = read(self.use(storage), channel, index)
        if channel or self.in_custom or not self.activity.is_varied(storage):
            return value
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
        return node

    def _origin(self, storage: Storage, index: tuple[int, ...]) -> object:
        """Equal for as long as no launch has come between, and the element is the same."""
        return storage, index, len(self.journal) - self._other_steps, storage.values.item(index)

    # Writes

    def host_write(self, storage: Storage, channel: int, index: tuple[int, ...] | None, value: Any) -> None:
        self.use(storage)
        if channel:
            self.seeded.update([storage] if channel == GRAD else ())
            if channel == GRAD and self.duals and not np.any(value):
                write(storage, GRAD | DUAL, index, 0)
            write(storage, channel, index, plain(value))
            return
        step = HostWrite(storage, index, plain(value), None, self._source(value), in_custom=self.in_custom)
        if (
            type(value) is _Summand
            and value.is_sum
            and index is not None
            and value.origin == self._origin(storage, index)
        ):
            step.old = storage.values.item(index)
        self.record_write(step)

    def record_write(self, step: HostWrite) -> None:
        """Decides what it hides."""
        storage, value, source = step.storage, step.value, step.source
        if storage.values.dtype.kind != "f" or storage.stops_gradient:
            step.source = source = None
        if source is not None and source.lost is not None:
            source.lost.returns_at = source.lost.returns_at or caller_span()
        may_be_input = self._new_inputs and not self.in_custom and self.activity.is_declared(storage)
        if step.old is not None:
            step.hides = None
        elif may_be_input and (source is None or source.may_be_input):
            step.hides = self._hidden_by(step)
        else:
            step.hides = step.where
            if may_be_input:
                self._usage(storage).add(step.where)
        self.add(step)
        if isinstance(value, np.ndarray):  # the host may reuse its array
            step.value = value.copy() if self.observer or self._is_replayed else None
        if self.observer:
            self.observer.after_write(step, value)

    def _hidden_by(self, step: HostWrite) -> Any:
        """A write is a new input, except where it hides an old value that an earlier step used."""
        if len(self.journal) == self._other_steps and step.storage not in self._usages:
            return None
        hidden = self._usage(step.storage).hidden_by_write(self.journal, step.index)
        return hidden if hidden is None or step.mask is None else step.mask if hidden is ... else step.mask & hidden

    def _usage(self, storage: Storage) -> Usage:
        return self._usages.get(storage) or self._usages.setdefault(storage, Usage(storage))

    def _source(self, value: Any) -> Node | None:
        """None too for what another thread's tape is following."""
        node = node_of(value) if self.follows_host else None
        return node if node is not None and value.owner is self._owner else None

    # PyTorch

    @cached_property
    def torch(self) -> TorchGraph:
        from adcc.tape.torch_graph import TorchGraph  # most programs never load PyTorch

        return TorchGraph(self._owner, self.tensors, self.capture, is_explicit=self.duals or self.observer is not None)

    def _to_tensor(self, value: Any) -> Any:
        return self.torch.export(np.asarray(plain(value)), node_of(value) if self.follows_host else None)

    def from_tensor(self, tensor: Any, values: np.ndarray) -> Any:
        node = self.torch.receive(tensor, values, self._read_leaf) if self.follows_host else None
        return values if node is None else TapedArray.of(np.asarray(values, order="C"), self._owner, node)

    def _read_leaf(self, storage: Storage) -> Node:
        return self.read_node(self.use(storage), None, read(storage, 0, None))
