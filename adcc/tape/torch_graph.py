"""Joins PyTorch's graph to a tape's: what Python reads becomes a tensor in it, and a tensor comes back as a node.

To first order, one run of PyTorch's engine covers the whole tape. It takes its nodes last first, and at each tensor
that came back, takes the tape back to there. Tangents and replays need each such tensor's Jacobian by itself, so they
use the slower `_Jacobian` nodes.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch._C import DisableTorchFunctionSubclass
from torch.autograd.graph import GradientEdge, get_gradient_edge

from adcc.ir.diagnostics import AdccError
from adcc.parse.trace import error
from adcc.runtime.storage import Storage, Tensor
from adcc.tape.host_graph import HostGraph, Node, State
from adcc.tape.journal import BackwardPass
from adcc.tape.taped_numbers import Owner
from adcc.tape.taped_tensors import mark


class _Running(threading.local):
    backward: BackwardPass | None = None  # in the program's own calls of `backward`, the tape takes no part


_running = _Running()
_ANCHOR = torch.zeros((), device="cpu", requires_grad=True)


class _Export(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, node: Node, values: np.ndarray) -> torch.Tensor:
        ctx.node = node
        ctx.set_materialize_grads(False)
        return torch.from_numpy(values)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        if _running.backward and gradient is not None:
            _running.backward.graph.add(ctx.node, gradient.numpy(force=True).astype(np.float64)[None])
        return None, None, None


class _Return(torch.autograd.Function):
    """Its result only gives the engine a place to start."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, node: Node) -> torch.Tensor:
        ctx.node, ctx.like = node, (tensor.device, tensor.dtype)
        return _ANCHOR.detach()

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> Any:
        backward = _running.backward
        assert backward is not None
        backward.go_back_to(ctx.node.serial)
        bar = backward.graph.bars.pop(ctx.node, None)
        return None if bar is None else torch.from_numpy(bar[0, ...]).to(*ctx.like), None


# The public `apply` prepares for `torch.func`, which would double the cost.
_export = super(torch.autograd.Function, _Export).apply
_return = super(torch.autograd.Function, _Return).apply


def _ends(start: Any, seen: set[Any]) -> Iterator[Any]:
    """The exports and the leaves that a node of PyTorch's depends on, apart from those behind the `seen` ones."""
    pending = [start]
    while pending:
        function = pending.pop()
        if function is None or function in seen:
            continue
        seen.add(function)
        if type(function) is _Export._backward_cls or not (earlier := function.next_functions):
            yield function
        else:
            pending += [edge[0] for edge in earlier]


class _Returned(Node):
    """A tensor whose gradient the engine takes."""

    __slots__ = ("_function", "_search")
    may_be_input = True

    def __init__(self, tensor: torch.Tensor, search: _Search) -> None:
        super().__init__((), tuple(tensor.shape))
        self._function, self._search = tensor.grad_fn or get_gradient_edge(tensor).node, search

    def sources(self) -> Iterable[Node]:
        function, self._function = self._function, None
        return self._search.exports_behind(function)


class _Search:
    """Walks each part of PyTorch's graph once."""

    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self.seen: set[Any] = set()
        self.leaves: list[torch.Tensor] = []
        self.has_exports = False

    def exports_behind(self, function: Any) -> list[Node]:
        exports = []
        for end in _ends(function, self.seen):
            if hasattr(end, "variable"):
                self.leaves.append(end.variable)
            elif getattr(end, "owner", None) is self._owner:
                exports.append(end.node)
        self.has_exports |= bool(exports)
        return exports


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
        self._roots: list[torch.Tensor] = []

    def export(self, values: np.ndarray, node: Node | None) -> torch.Tensor:
        if node is None or not torch.is_grad_enabled():
            return torch.from_numpy(values)
        tensor = _export(_ANCHOR, node, values)
        tensor.grad_fn.owner = self._owner
        return mark(tensor, self._owner)

    def receive(self, tensor: torch.Tensor, values: np.ndarray, read: Callable[[Storage], Node]) -> Node | None:
        """None if no derivative can pass."""
        if not torch.is_grad_enabled():
            return None
        self.has_returns = True
        with DisableTorchFunctionSubclass():
            if not self.is_explicit:
                node = _Returned(tensor, self._search)
                self._roots.append(_return(tensor, node))
                return node
            parents, inputs = [], []
            for end in _ends(get_gradient_edge(tensor).node, set()):
                lent = self._lent.get(id(end.variable)) if hasattr(end, "variable") else None
                if lent is None and self._capture and hasattr(end, "variable"):
                    lent = self._capture(end.variable)
                if lent or getattr(end, "owner", None) is self._owner:
                    parents.append(read(lent.storage()) if lent else end.node)
                    inputs.append(GradientEdge(end, 0))
            return _Jacobian(tensor, values, parents, inputs) if parents else None

    def lead(self, backward: BackwardPass) -> None:
        named = set(map(id, self.parameters))
        leaves = [leaf for leaf in self._search.leaves if id(leaf) in named or id(leaf) in self._lent]
        if not (leaves or self._search.has_exports):
            return
        seeds, call, is_enabled = [_ANCHOR.detach()] * len(self._roots), backward.call, torch.is_grad_enabled()
        backward.call = lambda custom: _as_the_program(call, custom, is_enabled)
        with _running_as(backward), _explained(), torch.autograd.set_multithreading_enabled(False):
            if not any(id(leaf) in self._lent for leaf in leaves):
                torch.autograd.backward(self._roots, seeds, retain_graph=True, inputs=[*leaves, _ANCHOR])
                return
            gradients = _gradients(self._roots, [*leaves, _ANCHOR], seeds)
        backward.go_back_to(-1)  # PyTorch used their first values, so this comes after the adjoints of all stores
        for leaf, gradient in zip(leaves, gradients, strict=False):
            if gradient is not None:
                if lent := self._lent.get(id(leaf)):
                    lent.show_gradient()
                leaf.grad = gradient.clone() if leaf.grad is None else leaf.grad.add_(gradient)


def _as_the_program(call: Callable[[Any], object], custom: Any, is_enabled: bool) -> None:
    """A custom backward function may use PyTorch's autograd for its own ends."""
    with _running_as(None), torch.set_grad_enabled(is_enabled):
        call(custom)


@contextmanager
def _running_as(backward: BackwardPass | None) -> Iterator[None]:
    outer, _running.backward = _running.backward, backward
    try:
        yield
    finally:
        _running.backward = outer
