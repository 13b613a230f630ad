"""Joins PyTorch's graph to a tape's: what Python reads becomes a tensor in it, and a tensor comes back as a node.

To first order, one run of PyTorch's engine covers the whole tape. It takes its nodes last first, and at each tensor
that came back, takes the tape back to there. Tangents and replays need each such tensor's Jacobian by itself, so they
use the slower `_Jacobian` nodes.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch._C import DisableTorchFunctionSubclass
from torch.autograd.graph import get_gradient_edge

from adcc.ir.diagnostics import AdccError
from adcc.parse.trace import error
from adcc.runtime import memory
from adcc.runtime.arch import backend_for
from adcc.runtime.storage import Storage, Tensor
from adcc.tape.host_graph import HostGraph, Node, State
from adcc.tape.journal import BackwardPass
from adcc.tape.taped_numbers import Owner
from adcc.tape.taped_tensors import LentOutput, mark


class _Running(threading.local):
    graph: TorchGraph


_running = _Running()
_USUAL_TYPES = (torch.float32, torch.float64)
_NOTHING = torch.zeros((), device="cpu")


def as_tensor(array: memory.Array) -> torch.Tensor:
    """Without a copy, wherever it lies."""
    return torch.from_dlpack(array) if memory.on_device(array) else torch.from_numpy(array)


class _Return(torch.autograd.Function):
    """Its result only gives the engine a place to start."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, node: Node) -> torch.Tensor:
        ctx.node, ctx.device = node, None if tensor.is_cpu else tensor.device
        return _NOTHING.detach()

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> Any:
        bar = _running.graph.go_back_to(ctx.node.serial).bars.pop(ctx.node, None)
        gradient = None if bar is None else as_tensor(bar[0, ...])  # the engine converts its type
        return gradient if gradient is None or ctx.device is None else gradient.to(ctx.device), None


# PyTorch's own ways in prepare for `torch.func`, and would add a twentieth to a small closed loop.
_return = super(torch.autograd.Function, _Return).apply
_Return._backward_cls.apply = _Return.backward


def _leaves(start: Any, seen: set[Any]) -> Iterator[Any]:
    """Those that a node of PyTorch's depends on, apart from those behind the `seen` nodes."""
    pending = [(start, 0)]
    for function, _ in pending:
        if function is not None and function not in seen:
            seen.add(function)
            if edges := function.next_functions:
                pending += edges
            elif hasattr(function, "variable"):
                yield function.variable


class _Returned(Node):
    """A tensor whose gradient the engine takes."""

    __slots__ = ("_function", "_search")
    may_be_input, passes_on = True, False

    def __init__(self, tensor: torch.Tensor, shape: tuple[int, ...], search: _Search) -> None:
        super().__init__((), shape)
        self._function, self._search = tensor.grad_fn or get_gradient_edge(tensor).node, search

    def sources(self) -> Iterable[Node]:
        function, self._function = self._function, None
        if function is not None:
            self._search.roots.append(self._search.unused.pop(self))
        return self._search.exports_behind(function)


class _Search:
    """Walks each part of PyTorch's graph once. An export is a copy of a hidden leaf, which stands for a node."""

    def __init__(self, owner: Owner) -> None:
        self._owner, self._seen = owner, set[Any]()
        self.leaves: list[torch.Tensor] = []
        self.exports: list[Any] = []
        self.unused: dict[Node, torch.Tensor] = {}  # the results of `_Return`, until their nodes prove useful
        self.roots: list[torch.Tensor] = []

    def node_of(self, leaf: torch.Tensor) -> Node | None:
        owner, node = getattr(leaf, "_stands_for", (None, None))
        return node if owner is self._owner else None

    def exports_behind(self, function: Any) -> Iterator[Node]:
        for leaf in _leaves(function, self._seen):
            node = self.node_of(leaf)
            (self.leaves if node is None else self.exports).append(leaf)
            if node is not None:
                yield node


class _Jacobian(Node):
    """A tensor as a function of its parents, to first order where a replay moves them."""

    __slots__ = ("_inputs", "_output", "_transposed", "_zero")

    def __init__(self, tensor: torch.Tensor, value: np.ndarray, parents: Sequence[Node], inputs: Sequence[Any]) -> None:
        super().__init__(parents, value.shape, value.copy())
        self._output, self._inputs, self._zero = get_gradient_edge(tensor), inputs, tensor.new_zeros(tensor.shape)
        self._transposed: tuple[torch.Tensor, Sequence[Any]] | None = None

    def _pull(self, bar: Any, *, create_graph: bool = False) -> Sequence[Any]:
        bar = bar if isinstance(bar, torch.Tensor) else torch.as_tensor(bar).to(self._zero)
        return _gradients([self._output], self._inputs, [bar], create_graph=create_graph)

    def _push(self, directions: Sequence[Any]) -> Any:
        if not any(np.any(direction) for direction in directions):
            return 0.0
        if self._transposed is None:
            bar = self._zero.clone().requires_grad_()
            self._transposed = bar, self._pull(bar, create_graph=True)
        bar, pulled = self._transposed
        if any(
            part is not None and not part.requires_grad and np.any(d)
            for part, d in zip(pulled, directions, strict=True)
        ):
            _refuse_flat(pulled, self._pull(torch.ones_like(self._zero)))
        return _numbers(_weighted(pulled, directions, [bar])[0])

    def forward(self, graph: HostGraph) -> State:
        states = [graph.states[parent] for parent in self.parents]
        value = self.value
        if graph.has_moved(self.parents):
            moves = [state.value - parent.value for state, parent in zip(states, self.parents, strict=True)]
            value = value.astype(np.float64) + self._push(moves)
        return State(value, self._push([state.dot for state in states]))

    def backward(self, graph: HostGraph, bar: np.ndarray) -> None:
        parts = [list(map(_numbers, self._pull(row))) for row in bar]
        if graph.duals and not graph.may_move:
            dots = [graph.states[parent].dot for parent in self.parents]
            curved = _weighted(self._pull(bar[0], create_graph=True), dots, self._inputs)
            parts[1] = [part + _numbers(bend) for part, bend in zip(parts[1], curved, strict=True)]
        for parent, *rows in zip(self.parents, *parts, strict=True):
            for total, row in enumerate(rows):
                graph.bar(parent)[total] += row


def _refuse_flat(pulled: Sequence[Any], at_ones: Sequence[Any]) -> None:
    """A backward function that PyTorch cannot differentiate would pass for a slope of zero."""
    if any(a is not None and not a.requires_grad and b.any() for a, b in zip(pulled, at_ones, strict=True)):
        message = "tangents cannot cross a PyTorch operation on the tape, whose backward pass has no derivative itself"
        raise error("cut-gradient", message, "write that backward pass with PyTorch's operations, or use reverse mode")


def _weighted(outputs: Sequence[Any], weights: Sequence[Any], inputs: Sequence[Any]) -> Sequence[Any]:
    """The gradients of the outputs' weighted sum. Those that are None or constant are left out."""
    pairs = [
        (y, torch.as_tensor(w).to(y).expand(y.shape))
        for y, w in zip(outputs, weights, strict=True)
        if y is not None and y.requires_grad
    ]
    return _gradients([y for y, _ in pairs], inputs, [w for _, w in pairs]) if pairs else [None] * len(inputs)


def _gradients(outputs: Sequence[Any], inputs: Sequence[Any], bars: Sequence[Any], **options: Any) -> Sequence[Any]:
    with _explained(), DisableTorchFunctionSubclass(), torch.enable_grad():
        return torch.autograd.grad(outputs, inputs, bars, retain_graph=True, allow_unused=True, **options)


def _numbers(tensor: torch.Tensor | None) -> Any:
    return 0.0 if tensor is None else tensor.detach().to("cpu", torch.float64).numpy()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except AdccError:
        raise
    except RuntimeError as failure:
        if (remedy := next((text for sign, text in _REMEDIES.items() if sign in str(failure)), None)) is None:
            raise
        message = f"PyTorch cannot go back through its part of the tape: {str(failure).split('. ')[0]}"
        raise error("cut-gradient", message, remedy) from None


_REMEDIES = {
    "a second time": "pass `retain_graph=True` to the earlier `backward`, or compute the tensor anew for each tape",
    "inplace operation": "give PyTorch a `clone()` of what changes later, and update parameters after the tape",
    "not implemented": "use another operation, or `.detach()` its result if that is a constant",
}


class TorchGraph:
    """`lent` are the tensors in use, by identity. The `parameters` get gradients as well."""

    def __init__(
        self, owner: Owner, lent: Mapping[int, Tensor], capture: Callable[[Any], Tensor] | None, *, is_explicit: bool
    ) -> None:
        self.parameters: Sequence[torch.Tensor] = ()
        self.has_returns, self._capture = False, capture
        self._owner, self._lent, self.is_explicit = owner, lent, is_explicit
        self._search = _Search(owner)
        self._backward: BackwardPass | None = None
        self._waiting: list[Any] = []  # the exports whose gradients it has yet to take

    def export(self, values: np.ndarray, node: Node | None) -> torch.Tensor:
        if node is None or not torch.is_grad_enabled():
            return as_tensor(values)
        leaf: Any = as_tensor(values).requires_grad_()
        node.on_device = memory.on_device(values)
        leaf._stands_for = self._owner, node
        return mark(leaf.clone(), self._owner)

    @staticmethod
    def is_usual(tensor: Any) -> bool:
        """Whether it is a plain result of operations."""
        is_result = type(tensor) is torch.Tensor and tensor.requires_grad and tensor.dtype in _USUAL_TYPES
        return is_result and not tensor.is_neg() and type(tensor._base) is not LentOutput

    def receive(self, tensor: torch.Tensor, values: np.ndarray, read: Callable[[Storage], Node]) -> Node | None:
        """None if no derivative can pass."""
        if not torch.is_grad_enabled():
            return None
        self.has_returns = True
        with DisableTorchFunctionSubclass():
            if not self.is_explicit:
                node = _Returned(tensor, values.shape, self._search)
                node.on_device = memory.on_device(values)
                self._search.unused[node] = _return(tensor, node)
                return node
            parents, inputs = [], []
            for leaf in _leaves(get_gradient_edge(tensor).node, set()):
                if (parent := self._search.node_of(leaf)) is None:
                    lent = self._lent.get(id(leaf)) or (self._capture(leaf) if self._capture else None)
                    parent = None if lent is None else read(lent.storage())
                if parent is not None:
                    parents.append(parent)
                    inputs.append(get_gradient_edge(leaf))
            return _Jacobian(tensor, values, parents, inputs) if parents else None

    def lead(self, backward: BackwardPass) -> None:
        search, named = self._search, set(map(id, self.parameters))
        leaves = [leaf for leaf in search.leaves if id(leaf) in named or id(leaf) in self._lent]
        if not (leaves or search.exports):
            return
        self._backward, self._waiting = backward, sorted(search.exports, key=lambda leaf: leaf._stands_for[1].serial)
        backward.call = partial(_with_grad_mode, torch.is_grad_enabled(), backward.call)
        # Kernels add to these gradients, and stores clear them. PyTorch used the first values, so it adds last.
        lent = [(leaf, leaf.new_zeros(leaf.shape)) for leaf in leaves if id(leaf) in self._lent]
        for leaf in search.exports:
            leaf.grad = None
        outer, _running.graph = getattr(_running, "graph", self), self
        try:
            with _explained(), torch.autograd.set_multithreading_enabled(False), ExitStack() as hooks:
                for leaf, total in lent:
                    hooks.enter_context(leaf.register_hook(partial(_divert, total)))
                    self._lent[id(leaf)].show_gradient()
                inputs = None if len(leaves) == len(search.leaves) else [*leaves, *search.exports]  # None is quicker
                torch.autograd.backward(search.roots, [_NOTHING] * len(search.roots), retain_graph=True, inputs=inputs)
            self.go_back_to(-1)
        finally:
            _running.graph, self._backward = outer, None
        for leaf, total in lent:
            leaf.grad.add_(total)

    def go_back_to(self, serial: int) -> HostGraph:
        """The engine has finished with all later exports."""
        backward, waiting = self._backward, self._waiting
        assert backward is not None
        while waiting and (node := waiting[-1]._stands_for[1]).serial > serial:
            if (gradient := waiting.pop().grad) is not None:
                bar = backend_for("cuda").borrow(gradient.contiguous()) if node.on_device else gradient.numpy()
                backward.graph.add(node, bar[None])
        backward.go_back_to(serial)
        return backward.graph


def _divert(total: torch.Tensor, gradient: torch.Tensor | None) -> torch.Tensor | None:
    if gradient is None:
        return None
    total.add_(gradient)
    return torch.zeros_like(gradient)


def _with_grad_mode(is_enabled: bool, call: Callable[[Any], object], custom: Any) -> None:
    """The engine turns it off, but a custom backward function may use autograd for its own ends."""
    with torch.set_grad_enabled(is_enabled):
        call(custom)
