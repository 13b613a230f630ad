"""What Python computes between reading a tape's memory and handing the result back.

Nodes never change, so every recorder that replays a journal shares them. Each has a `HostGraph` for its own numbers.
A `bar` is an array whose first axis holds the gradient and, under second order, that gradient's tangent.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from adcc.ir.diagnostics import AdccError, Diagnostic, Span
from adcc.ir.nodes import DUAL, GRAD
from adcc.runtime.storage import Storage
from adcc.tape.context import add_to, read
from adcc.tape.host_rules import SLOPES, scaled, slope_tangents

serials = itertools.count()


class State(NamedTuple):
    value: Any
    dot: Any = 0.0


class Node:
    """`value` is what Python got, if that is kept. `lost` is an ancestor that no derivative can cross.

    One that is `on_device` is a whole storage that only PyTorch uses, and its bar stays on the GPU too.
    """

    __slots__ = ("lost", "on_device", "parents", "serial", "shape", "value")
    passes_on = True  # whether the graph does that with its bar, rather than a step or PyTorch
    may_be_input = False  # whether writing it can make a new input, whose gradient the program may pass on by hand

    def __init__(self, parents: Sequence[Node], shape: tuple[int, ...], value: Any = None) -> None:
        self.parents, self.shape, self.value, self.serial = parents, shape, value, next(serials)
        self.lost: Lost | None = None
        self.on_device = False
        for parent in parents:
            self.lost = self.lost or parent.lost

    def sources(self) -> Iterable[Node]:
        """Enough of its ancestors to reach all reads that no earlier call has given."""
        return self.parents

    def forward(self, graph: HostGraph) -> State:
        """From the states of its parents."""
        return State(self.value)

    def backward(self, graph: HostGraph, bar: np.ndarray) -> None:
        """Adds to the bars of its parents."""


class Reads:
    """The step for all that Python read between two other steps. It lists only those that came back to the tape."""

    __slots__ = ("serial", "used")
    given: Sequence[Any] = ()
    caller: Span | None = None

    def __init__(self) -> None:
        self.serial = next(serials)
        self.used: dict[Read, None] = {}


class Read(Node):
    """One element of a storage or, with no index, all."""

    __slots__ = ("index", "step", "storage")
    passes_on = False

    def __init__(self, step: Reads, storage: Storage, index: tuple[int, ...] | None, value: Any) -> None:
        super().__init__((), storage.values.shape if index is None else (), value)
        self.step, self.storage, self.index = step, storage, index


class Operation(Node):
    """`operands` holds what each operand was, and `places` says which of them the parents are."""

    __slots__ = ("function", "operands", "places")

    def __init__(self, function: np.ufunc, operands: Sequence[Any], parents: dict[int, Node], value: Any) -> None:
        super().__init__(list(parents.values()), getattr(value, "shape", ()), value)
        self.function, self.operands, self.places = function, operands, list(parents)

    def _states(self, graph: HostGraph) -> tuple[list[Any], list[Any]]:
        values, dots = [np.float64(operand) for operand in self.operands], [0.0] * len(self.operands)
        for place, parent in zip(self.places, self.parents, strict=True):
            if state := graph.states.get(parent):
                dots[place] = state.dot
                values[place] = values[place] if state.value is parent.value else np.float64(state.value)
        return values, dots

    def forward(self, graph: HostGraph) -> State:
        values, dots = self._states(graph)
        slopes = SLOPES[self.function](*values)
        dot = sum(scaled(dots[place], slopes[place]) for place in self.places)
        return State(self.function(*values) if graph.has_moved(self.parents) else self.value, dot)

    def backward(self, graph: HostGraph, bar: np.ndarray) -> None:
        values, dots = self._states(graph)
        slopes, changes = SLOPES[self.function](*values), slope_tangents(self.function, values, dots)
        for place, parent in zip(self.places, self.parents, strict=True):
            part = scaled(bar, slopes[place])
            part[1:] += scaled(bar[0], changes[place])
            graph.bar(parent)[...] += part.reshape(len(part), -1).sum(1)


class Selection(Node):
    """The parent's elements at these positions, counted in C order."""

    __slots__ = ("positions",)

    def __init__(self, parent: Node, positions: Any, value: Any = None) -> None:
        super().__init__([parent], np.shape(positions), value)
        self.positions = positions

    def forward(self, graph: HostGraph) -> State:
        (parent,) = self.parents
        value, dot = (np.broadcast_to(part, parent.shape).flat[self.positions] for part in graph.states[parent])
        return State(value if self.value is None or graph.has_moved(self.parents) else self.value, dot)

    def backward(self, graph: HostGraph, bar: np.ndarray) -> None:
        for total, part in zip(graph.bar(self.parents[0]).reshape(len(bar), -1), bar, strict=True):
            np.add.at(total, self.positions, part)


class Stack(Node):
    """An array of numbers, of which those at `places` are the parents."""

    __slots__ = ("places",)

    def __init__(self, value: np.ndarray, parents: dict[int, Node]) -> None:
        super().__init__(list(parents.values()), value.shape, value)
        self.places = list(parents)

    def forward(self, graph: HostGraph) -> State:
        value, dot = self.value.astype(np.float64), np.zeros(self.shape)
        for place, parent in zip(self.places, self.parents, strict=True):
            dot.flat[place] = graph.states[parent].dot
            if graph.has_moved([parent]):
                value.flat[place] = graph.states[parent].value
        return State(value if graph.has_moved(self.parents) else self.value, dot)

    def backward(self, graph: HostGraph, bar: np.ndarray) -> None:
        for place, parent in zip(self.places, self.parents, strict=True):
            graph.bar(parent)[...] += bar.reshape(len(bar), -1)[:, place]


class Lost(Node):
    """A result whose derivative is unknown. That is an error if a gradient ever gets here."""

    __slots__ = ("cause", "made_at", "mask", "remedy", "returns_at")

    def __init__(self, shape: tuple[int, ...], cause: str, remedy: str, made_at: Span | None) -> None:
        super().__init__((), shape, 0.0)
        self.lost, self.cause, self.remedy, self.made_at = self, cause, remedy, made_at
        self.returns_at: Span | None = None
        self.mask: Any = ...  # the elements that are lost

    def backward(self, graph: HostGraph, bar: np.ndarray) -> None:
        if bar[:, self.mask].any():
            raise self.error()

    def error(self) -> AdccError:
        span = self.returns_at or self.made_at
        notes = (("it is computed here", self.made_at),) if self.made_at and self.made_at != span else ()
        message = f"the gradient cannot follow this value, since {self.cause}"
        return AdccError(Diagnostic("cut-gradient", message, span, self.remedy, notes=notes))


class HostGraph:
    """`carrier` gives the storage that has the derivatives of a read's memory. A replay may `place` reads elsewhere.

    States exist only under forward mode and second order, and where a replay moves the inputs.
    """

    def __init__(self, carrier: Callable[[Storage], Storage] = lambda storage: storage, *, duals: bool = False) -> None:
        self.carrier, self.duals = carrier, duals
        self.place: Callable[[Storage], Storage] = lambda storage: storage
        self.may_move = False
        self.channels = (GRAD, GRAD | DUAL)[: 1 + duals]
        self.states: dict[Node, State] = {}
        self.bars: dict[Node, np.ndarray] = {}
        self._waiting: list[tuple[int, Node]] = []

    # Forward

    def take(self, reads: Iterable[Read]) -> None:
        """Makes the reads now."""
        for node in reads if self.duals or self.may_move else ():
            storage = self.carrier(self.place(node.storage))
            value = read(storage, 0, node.index)
            has_dual = self.duals and storage.channels[DUAL] is not None
            is_same = node.value is not None and np.array_equal(value, node.value)
            self.states[node] = State(
                node.value if is_same else value, read(storage, DUAL, node.index) if has_dual else 0.0
            )

    def has_moved(self, nodes: Iterable[Node]) -> bool:
        return self.may_move and any(self.states[node].value is not node.value for node in nodes)

    def evaluate(self, node: Node) -> State:
        pending, states = [node], self.states
        with np.errstate(all="ignore"):
            while pending:
                if missing := [parent for parent in pending[-1].parents if parent not in states]:
                    pending += missing
                elif (ready := pending.pop()) not in states:
                    states[ready] = ready.forward(self)
        return states[node]

    # Backward

    def bar(self, node: Node) -> np.ndarray:
        """For its children to add to."""
        if node not in self.bars:
            self.add(node, np.zeros((len(self.channels), *node.shape)))
        elif not node.passes_on:
            self.bars[node] = np.asarray(self.bars[node], np.float64, "C")
        return self.bars[node]

    def add(self, node: Node, bar: np.ndarray) -> None:
        """May keep the array."""
        if node in self.bars:
            self.bars[node] = np.add(self.bars[node], bar, dtype=np.float64, order="C")
        elif node.passes_on:
            self.bars[node] = np.asarray(bar, np.float64, "C")
            heapq.heappush(self._waiting, (-node.serial, node))
        else:
            self.bars[node] = bar

    def pull(self, node: Node, storage: Storage, index: tuple[int, ...] | None, *, clears: bool = False) -> None:
        """Gives the node the gradient of the elements that it was written to. It `clears` all of the storage's."""
        if index is None and not self.duals and storage.on_device is node.on_device:
            bar = storage.channel(GRAD)[None].copy()
        else:
            bar = np.array([read(storage, channel, index) for channel in self.channels], np.float64)
        for channel in self.channels if clears else ():
            storage.channel(channel).fill(0)
        if bar.shape[1:] != node.shape:  # it filled them all
            bar = bar.reshape(len(bar), -1, int(np.prod(node.shape))).sum(1).reshape(-1, *node.shape)
        self.add(node, bar)

    def go_back_to(self, serial: int) -> None:
        """Passes on the bars of all later nodes."""
        waiting = self._waiting
        if waiting and -waiting[0][0] > serial:
            with np.errstate(all="ignore"):
                while waiting and -waiting[0][0] > serial:
                    node = heapq.heappop(waiting)[1]
                    if node in self.bars:
                        node.backward(self, self.bars.pop(node))

    def push(self, step: Reads) -> None:
        """Adds the reads' bars to the gradients of what they read."""
        if self._waiting:
            self.go_back_to(step.serial)
        for node in step.used:
            if (bar := self.bars.pop(node, None)) is not None:
                storage = self.carrier(self.place(node.storage))
                for k, channel in enumerate(self.channels):
                    add_to(storage, channel, node.index, bar[k, ...] if node.on_device else bar[k])

    def clear_bars(self) -> None:
        self.bars.clear()
        self._waiting.clear()
