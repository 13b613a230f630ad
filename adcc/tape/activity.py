"""Which undeclared memory holds values that depend on an input, and which of that reaches a declared gradient.

The first is known as the program runs, and only ever grows. The second is known at its end, so gradients are
allocated, and adjoints compiled, only then, and only for memory that is both.
"""

from collections.abc import Callable, Hashable, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from adcc.adjoint.flows import flows
from adcc.ir.nodes import DUAL, GRAD, Buffer
from adcc.runtime import memory
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.tape.host_graph import HostGraph, Lost, Node, Read

_DECLARED = "any storage with a derivative of its own"
_targets: WeakKeyDictionary[Program, dict[Buffer, set[Buffer]]] = WeakKeyDictionary()


def targets_of(program: Program) -> dict[Buffer, set[Buffer]]:
    """Where what it reads from each field and array goes."""
    if program not in _targets:
        _targets[program] = {b: {write.target for write in writes} for b, writes in flows(program.kernel).items()}
    return _targets[program]


class Allocation:
    """A block of the host's memory, which any number of foreign storages may view."""

    def __init__(self, address: int, size: int) -> None:
        self._address, self._size = address, size
        self._shadows: dict[Hashable, np.ndarray] = {}

    def shadow(self, key: Hashable, view: np.ndarray) -> np.ndarray:
        """The view's place in another block, which starts as zeros."""
        if key not in self._shadows:
            self._shadows[key] = np.zeros(self._size, np.uint8)
        offset = memory.address(view) - self._address
        return np.ndarray(view.shape, view.dtype, self._shadows[key], offset, view.strides)


class _StandIn(Storage):
    """A storage's values, with derivatives that only one recorder knows of."""

    def __init__(self, storage: Storage, allocation: Allocation | None) -> None:
        super().__init__(storage.values, foreign=storage.foreign)
        self.name, self._allocation = storage.name, allocation
        self.attach(DUAL, storage.channels[DUAL])

    def channel(self, channel: int) -> np.ndarray:
        if self._allocation and self.channels[channel] is None:
            self.attach(channel, self._allocation.shadow(channel, self.values))
        return super().channel(channel)


class Activity:
    """`stand_ins` has one for each undeclared storage that is varied. Those `on_growth` are told of more."""

    def __init__(self, *, duals: bool, reverses: bool) -> None:
        self.duals, self._is_forward_mode = duals, duals and not reverses
        self.on_growth: list[Callable[[], None]] = []
        self.stand_ins: dict[Storage, Storage] = {}
        self.graph = HostGraph(self._carrier_of_read, duals=duals)
        self.useful: set[object] = set()
        self.allocations: dict[int, Allocation] = {}  # the varied ones, by address
        self._sources: dict[object, dict[object, None]] = {}  # of each place: other places, and the host's nodes
        self._sources_of: dict[Storage, dict[object, None]] = {}  # the same, by storage

    def carrier(self, storage: Storage) -> Storage:
        return self.stand_ins.get(storage, storage)

    def _carrier_of_read(self, storage: Storage) -> Storage:
        """In a replay, a read may be the first use of a view of varied memory."""
        return self.carrier(storage) if self.is_varied(storage) else storage

    def join_views(self, storage: Storage) -> bool:
        """Gives an undeclared view that is new to the tape any derivatives that others have left in its memory."""
        is_new = bool(self.allocations) and storage not in self.stand_ins and not self.is_declared(storage)
        return is_new and self.allocation(storage) is not None and self._vary(storage)

    def is_declared(self, storage: Storage) -> bool:
        return storage.channels[GRAD] is not None or (self._is_forward_mode and storage.channels[DUAL] is not None)

    def is_varied(self, storage: Storage) -> bool:
        if self.is_declared(storage) or storage in self.stand_ins:
            return True
        if self.duals and storage.channels[DUAL] is not None:
            return self._vary(storage)
        return self.join_views(storage)

    def is_useful(self, storage: Storage) -> bool:
        """As of the last `settle`."""
        return (
            storage in self.useful
            or self.is_declared(storage)
            or (storage in self.stand_ins and self._place(storage) in self.useful)
        )

    def follow(self, storage: Storage) -> None:
        """Gives it a gradient, wherever its values come from and go to."""
        if self.is_varied(storage) or self._vary(storage):
            self.useful.add(self._place(storage))

    def allocation(self, storage: Storage) -> Allocation | None:
        return self.allocations.get(memory.allocation(storage.values)[0]) if _may_be_view(storage) else None

    def follow_launch(self, program: Program, arrays: Sequence[Storage]) -> frozenset[Buffer]:
        """Returns the undeclared buffers that are varied afterwards."""
        storages = program.storages(arrays)
        undeclared = [b for b, storage in storages.items() if b.dtype.is_float and not self.is_declared(storage)]
        if not any(buffer in program.writes or self.is_varied(storages[buffer]) for buffer in undeclared):
            return frozenset()
        targets = targets_of(program)
        pending = [buffer for buffer in targets if self.is_varied(storages[buffer])]
        reached = set(pending)
        while pending:
            source = pending.pop()
            for target in targets.get(source, ()):
                if self.connect(self._place(storages[source]), storages[target]) and target not in reached:
                    reached.add(target)
                    pending.append(target)
        return frozenset(buffer for buffer in undeclared if self.is_varied(storages[buffer]))

    def connect(self, source: object, target: Storage) -> bool:
        """Notes that a derivative flows into the target, and returns whether that takes it."""
        if (sources := self._sources_of.get(target)) is None:
            if not (self.is_varied(target) or self._vary(target)):
                return False
            sources = self._sources_of[target] = self._sources.setdefault(self._place(target), {})
        if source is not _DECLARED:
            sources[source] = None
        return True

    def settle(self) -> None:
        """Finds what is useful, and lists the useful reads in their steps."""
        reached, place = set[object](), self.graph.place
        pending: list[object] = [_DECLARED, *self.useful]
        while pending:
            if (item := pending.pop()) in reached:
                continue
            reached.add(item)
            if type(item) is Read:
                item.step.used[item] = None
                pending.append(self._place(place(item.storage)))
            else:
                pending += item.sources() if isinstance(item, Node) else self._sources.get(item, ())
        self.useful = reached

    def refuse_lost_tangents(self) -> None:
        """Forward mode has no later chance to find that a lost value did not matter."""
        lost = [item for item in self.useful if type(item) is Lost]
        if lost:
            raise min(lost, key=lambda node: node.serial).error()

    def clear_gradients(self) -> None:
        self.graph.clear_bars()
        for stand_in in self.stand_ins.values():
            for channel in self.graph.channels:
                if (gradient := stand_in.channels[channel]) is not None:
                    memory.zero(gradient)

    def _place(self, storage: Storage) -> object:
        return _DECLARED if self.is_declared(storage) else self.allocation(storage) or storage

    def _vary(self, storage: Storage) -> bool:
        if storage.stops_gradient or storage.is_gradient or storage.values.dtype.kind != "f":
            return False
        if _may_be_view(storage) and self.allocation(storage) is None:
            address, size = memory.allocation(storage.values)
            self.allocations[address] = Allocation(address, size)
        stand_in = self.stand_ins[storage] = _StandIn(storage, self.allocation(storage))
        if self.duals:
            stand_in.channel(DUAL)
        for tell in self.on_growth:
            tell()
        return True


def _may_be_view(storage: Storage) -> bool:
    return storage.foreign and not storage.on_device and storage.values.size > 0
