"""Bridged functions as the custom operator `adcc::call`, which `torch.compile` keeps whole in its graph.

An operator takes and returns only tensors, numbers and text. So the function goes by a key, the nesting of its
arguments is spelt out, and the backward operator finds its call by a ticket.
"""

import ast
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from adcc.interop.calls import Call
from adcc.interop.functions import Function, Spec, Template
from adcc.interop.tensors import TORCH_TYPES, gradient_may_follow, recording_operations, spec_of, to_arrays, to_tensors
from adcc.interop.torch_random import Draws
from adcc.lang.trees import Slot, leaves, map_tree, pick, spread
from adcc.parse.trace import error

Tensors = Sequence[torch.Tensor]

_functions: weakref.WeakValueDictionary[str, Function] = weakref.WeakValueDictionary()
_calls: dict[int, Call] = {}  # each for as long as its ticket's memory lives
_function_numbers, _call_numbers = itertools.count(), itertools.count()


def register(function: Function) -> str:
    """PyTorch caches compiled graphs across processes, so the key includes whatever decides the outputs' shapes."""
    key = f"{function.name} {next(_function_numbers)} {function.signature}"
    _functions[key] = function
    return key


def accepts(tree: Any) -> bool:
    if type(tree) in (tuple, list):
        return all(accepts(branch) for branch in tree)
    return isinstance(tree, (torch.Tensor, int, float))


def apply(key: str, arguments: tuple[Any, ...]) -> Tensors:
    tensors = [leaf for leaf in leaves(arguments) if isinstance(leaf, torch.Tensor)]
    numbers = [leaf for leaf in leaves(arguments) if not isinstance(leaf, torch.Tensor)]
    modes = [gradient_may_follow(tensors), torch.is_grad_enabled()]
    # Under `checkpoint`, PyTorch saves the generator of the device that it finds among the operator's plain arguments.
    return torch.ops.adcc.call(key, _spell(arguments), tensors, numbers, modes, torch.empty(0, device="cpu"))[1:]


def _spell(tree: Any) -> str:
    """A Python literal, with True for a tensor and False for a number."""
    if isinstance(tree, (tuple, list)):
        return "[" + ",".join([_spell(branch) for branch in tree]) + "]"
    return "True" if isinstance(tree, torch.Tensor) else "False"


def _prepare(key: str, nesting: str, tensors: Tensors, numbers: Sequence[Any]) -> tuple[Template, list[Spec]]:
    slots, remaining = map(Slot, itertools.count()), iter(numbers)
    template = map_tree(lambda is_tensor: next(slots if is_tensor else remaining), ast.literal_eval(nesting))
    return template, _functions[key].results(template, [spec_of(tensor) for tensor in tensors])


@torch.library.custom_op(
    "adcc::call",
    mutates_args=(),
    schema="(str key, str nesting, Tensor[] tensors, Scalar[] numbers, bool[] modes, Tensor anchor) -> Tensor[]",
    tags=[torch.Tag.nondeterministic_seeded],  # two calls may draw different random numbers
)
def _call(key: str, nesting: str, tensors: Tensors, numbers: Sequence[Any], modes: list[bool], anchor: Any) -> Tensors:
    reverses, captures = modes
    call = Call(_functions[key], _prepare(key, nesting, tensors, numbers)[0], Draws(), captures=captures)
    # Nothing is lent: a compiled graph may reuse an input's memory, and compute the input again on the way back.
    with recording_operations():
        outputs, number = call.forward(to_arrays(tensors), reverses=reverses), next(_call_numbers)
    if call.captured:
        message = f"`{_functions[key].name}` uses tensors that require gradients, which a compiled graph cannot see"
        raise error("cut-gradient", message, "wrap the function in `torch.compiler.disable`, or detach them")
    ticket, _calls[number] = torch.tensor(number, device="cpu"), call
    weakref.finalize(ticket.untyped_storage(), _calls.pop, number)
    return [ticket, *to_tensors(outputs)]


@_call.register_fake
def _call_shapes(key: str, nesting: str, tensors: Tensors, numbers: Sequence[Any], *rest: Any) -> Tensors:
    results = _prepare(key, nesting, tensors, numbers)[1]
    device = tensors[0].device if tensors else "cpu"
    outputs = [torch.empty(spec.shape, dtype=TORCH_TYPES[spec.dtype], device=device) for spec in results]
    return [torch.empty((), dtype=torch.int64, device="cpu"), *outputs]


@torch.library.custom_op(
    "adcc::pull", mutates_args=(), schema="(Tensor ticket, Tensor[] inputs, Tensor[] cotangents) -> Tensor[]"
)
def _pull(ticket: torch.Tensor, inputs: Tensors, cotangents: Tensors) -> Tensors:
    if int(ticket) not in _calls:
        message = "the record of this call is gone, because its saved tensors were replaced by copies"
        raise error("unsupported", message, "leave it out of `torch.compile`, or of `saved_tensors_hooks`")
    return list(to_tensors(_calls[int(ticket)].pull(to_arrays(inputs), to_arrays(cotangents))))


@_pull.register_fake
def _pull_shapes(ticket: torch.Tensor, inputs: Tensors, cotangents: Tensors) -> Tensors:
    return [tensor.new_empty(tensor.shape) for tensor in inputs if tensor.is_floating_point()]


def _save(ctx: Any, inputs: Sequence[Any], output: Tensors) -> None:
    _, _, tensors, numbers, *_ = inputs
    ctx.save_for_backward(output[0], *tensors)
    ctx.float_outputs = [tensor.is_floating_point() for tensor in output]
    ctx.by_numbers = None if numbers else []  # PyTorch takes an empty list for one of tensors


def _backward(ctx: Any, given: Tensors) -> Any:
    ticket, *inputs = ctx.saved_tensors
    gradients = _pull(ticket, inputs, pick(ctx.float_outputs, given))
    return None, None, spread([tensor.is_floating_point() for tensor in inputs], gradients), ctx.by_numbers, None, None


_call.register_autograd(_backward, setup_context=_save)
