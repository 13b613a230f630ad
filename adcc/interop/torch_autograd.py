"""A bridged function in PyTorch's eager autograd, to second order in either mode.

With J the Jacobian at x, c a cotangent and t a tangent, each node's derivatives are made of the others:

    node                    backward, given w               forward, given dx, dc
    _Forward  f(x)          x: Pull(w)                      Push(dx)
    _Pull     c J           x: Curve(c, w)   c: Push(w)     Curve(c, dx) + Pull(dc)
    _Push     J t           x: Curve(w, t)   t: Pull(w)
    _Curve    d(c J)/dx t                    t: Curve(c, w)

Every node takes a `_Calls` and then tensors. A ticket is a tensor with a position in the `_Calls`, so that under
`vmap` each sample finds its own call. A call keeps its tape for as long as its ticket's memory lives, so PyTorch frees
the tape when it frees the node's saved tensors.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from adcc.interop.calls import Call
from adcc.interop.functions import Function, are_floats
from adcc.interop.tensors import gradient_may_follow, recording_operations, spec_of, to_arrays, to_tensors
from adcc.interop.torch_random import Draws
from adcc.lang.trees import pick, split, spread
from adcc.parse.trace import error

Tensors = Sequence[torch.Tensor]


def apply(function: Function, arguments: tuple[Any, ...]) -> Tensors:
    calls = _Calls(function, arguments)
    inputs = split(arguments, torch.Tensor)[1]
    results = _Forward.apply(calls, *inputs)
    if captured := calls.join_captured():  # only now are they known, so the node is made again
        results = _Forward.apply(calls, *inputs, *captured)
    calls.results.clear()
    return results[1:]


class _Calls:
    """Those that one use of the function made: one, or under `vmap` one for each sample. It dies with the graph."""

    def __init__(self, function: Function, arguments: tuple[Any, ...]) -> None:
        self.function = function
        self.template, inputs = split(arguments, torch.Tensor)
        given = [spec_of(tensor) for tensor in inputs]
        self.float_inputs = are_floats(given)
        self.float_outputs = are_floats(function.results(self.template, given))
        self.made: list[Call] = []
        self.results: list[Tensors] = []  # of those, until the node is final
        self.is_done, self.captures = False, torch.is_grad_enabled()
        self.reverses = gradient_may_follow(inputs)
        self.batched_tickets: list[torch.Tensor] | None = None  # `vmap` passes on only copies of them

    def join_captured(self) -> Tensors:
        """Makes inputs of the tensors that the function itself used, such as a network's parameters."""
        captured = [list(call.captured.values()) for call in self.made]
        if any(list(map(id, other)) != list(map(id, captured[0])) for other in captured):
            message = f"`{self.function.name}` uses other parameters from one sample to the next"
            raise error("unsupported", message, "call it in a loop instead of `vmap`")
        self.float_inputs, self.is_done = self.float_inputs + [True] * len(captured[0]), True
        return [tensor.clone() for tensor in captured[0]]  # a later call may write to them

    def parts(self, tensors: Tensors) -> tuple[torch.Tensor, Tensors, Tensors]:
        """The ticket, the inputs and the rest."""
        end = 1 + len(self.float_inputs)
        return tensors[0], tensors[1:end], tensors[end:]


class _Node(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensors) -> None:
        ctx.calls = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        _refuse_order()

    @classmethod
    def vmap(cls, info: Any, axes: Sequence[int | None], *operands: Any) -> tuple[Tensors, tuple[int, ...]]:
        def sample(number: int) -> list[Any]:
            return [x if axis is None else x.select(axis, number) for x, axis in zip(operands, axes, strict=True)]

        if not info.batch_size:
            raise error("bad-shape", "the batch is empty", "give `vmap` at least one sample")
        samples = [cls.apply(*sample(number)) for number in range(info.batch_size)]
        stacked = tuple(map(torch.stack, zip(*samples, strict=True)))
        return stacked, (0,) * len(stacked)


class _Forward(_Node):
    """Returns a ticket, and then the outputs."""

    @staticmethod
    def forward(calls: _Calls, *inputs: torch.Tensor) -> Tensors:
        if calls.is_done:
            return tuple([tensor.detach() for tensor in calls.results.pop(0)])
        call = Call(calls.function, calls.template, Draws(), captures=calls.captures)
        ticket = torch.tensor(len(calls.made), device="cpu")
        with recording_operations():
            outputs = call.forward(to_arrays(inputs), reverses=calls.reverses, lends=True)
        calls.made.append(call)
        if calls.reverses:
            weakref.finalize(ticket.untyped_storage(), _drop_tape, weakref.ref(call))
        if calls.batched_tickets is not None:
            calls.batched_tickets.append(ticket.detach())
        calls.results.append((ticket, *to_tensors(outputs)))
        return calls.results[-1]

    @classmethod
    def vmap(cls, info: Any, axes: Sequence[int | None], *operands: Any) -> tuple[Tensors, tuple[int, ...]]:
        calls, *inputs = operands
        calls.reverses |= gradient_may_follow(inputs)  # a batched tensor hides that it requires one
        calls.batched_tickets = calls.batched_tickets or []
        return super().vmap(info, axes, *operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensors) -> None:
        _Node.setup_context(ctx, (inputs[0], output[0], *inputs[1:]), output)
        ctx.mark_non_differentiable(*[tensor for tensor in output if not tensor.is_floating_point()])

    @staticmethod
    def backward(ctx: Any, _: Any, *given: torch.Tensor) -> Any:
        calls = ctx.calls
        gradients = _Pull.apply(calls, *ctx.saved_tensors, *pick(calls.float_outputs, given))
        return None, *spread(calls.float_inputs, gradients)

    @staticmethod
    def jvp(ctx: Any, *given: Any) -> Any:
        calls = ctx.calls
        tangents = _Push.apply(calls, *ctx.saved_tensors, *pick(calls.float_inputs, given[1:]))
        return None, *spread(calls.float_outputs, tangents)


class _Pull(_Node):
    @staticmethod
    def forward(calls: _Calls, *tensors: torch.Tensor) -> Tensors:
        ticket, inputs, cotangents = calls.parts(tensors)
        return to_tensors(calls.made[int(ticket)].pull(to_arrays(inputs), to_arrays(cotangents)))

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor) -> Any:
        calls = ctx.calls
        ticket, inputs, cotangents = calls.parts(ctx.saved_tensors)
        is_needed = any(calls.parts(ctx.needs_input_grad[1:])[2])
        by_cotangents = _Push.apply(calls, ticket, *inputs, *given) if is_needed else [None] * len(cotangents)
        by_inputs = _curve(calls, ticket, inputs, cotangents, given)
        return None, None, *spread(calls.float_inputs, by_inputs), *by_cotangents

    @staticmethod
    def jvp(ctx: Any, *given: Any) -> Any:
        calls = ctx.calls
        ticket, inputs, cotangents = calls.parts(ctx.saved_tensors)
        _, of_inputs, of_cotangents = calls.parts(given[1:])
        curved = _curve(calls, ticket, inputs, cotangents, pick(calls.float_inputs, of_inputs))
        return tuple(map(torch.add, curved, _Pull.apply(calls, ticket, *inputs, *of_cotangents)))


class _Push(_Node):
    @staticmethod
    def forward(calls: _Calls, *tensors: torch.Tensor) -> Tensors:
        ticket, inputs, tangents = calls.parts(tensors)
        return to_tensors(calls.made[int(ticket)].push(to_arrays(inputs), to_arrays(tangents)))

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor) -> Any:
        calls = ctx.calls
        ticket, inputs, tangents = calls.parts(ctx.saved_tensors)
        by_inputs = _curve(calls, ticket, inputs, given, tangents)
        return None, None, *spread(calls.float_inputs, by_inputs), *_Pull.apply(calls, ticket, *inputs, *given)


class _Curve(_Node):
    """Use it through `_curve`."""

    @staticmethod
    def forward(calls: _Calls, *tensors: torch.Tensor) -> Tensors:
        ticket, inputs, rest = calls.parts(tensors)
        count, arrays = sum(calls.float_outputs), to_arrays(rest)
        return to_tensors(calls.made[int(ticket)].pull(to_arrays(inputs), arrays[:count], arrays[count:]))

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor) -> Any:
        fixed = ctx.saved_tensors[: -len(given)]
        return None, *[None] * len(fixed), *_Curve.apply(ctx.calls, *fixed, *given)


class _Wall(_Node):
    """A zero that depends on its arguments, and fails if a derivative is really asked of it."""

    @staticmethod
    def forward(calls: _Calls, *tensors: torch.Tensor) -> Tensors:
        return (torch.zeros((), device="cpu"),)

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor) -> Any:
        _refuse_order()


def _curve(calls: _Calls, ticket: torch.Tensor, inputs: Tensors, cotangents: Tensors, tangents: Tensors) -> Tensors:
    """Differentiable by the tangents alone, which `torch.autograd.functional.hvp` relies on."""
    (zero,) = _Wall.apply(calls, *inputs, *cotangents)
    curved = _Curve.apply(calls, ticket, *[tensor.detach() for tensor in (*inputs, *cotangents)], *tangents)
    return [tensor + zero.to(tensor.dtype) for tensor in curved]


def _drop_tape(reference: weakref.ref[Call]) -> None:
    if call := reference():
        call.shelf.clear()


def _refuse_order() -> NoReturn:
    message = "a function from `to_torch` has no third derivatives, and no forward mode over forward mode"
    raise error("unsupported", message, "take at most two derivatives, one of them in reverse mode")
