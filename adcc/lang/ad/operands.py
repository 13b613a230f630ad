"""Checks on what users hand to the differentiation functions."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from adcc.ir.nodes import DUAL, GRAD
from adcc.lang.arrays import as_storage, refuse_pooled
from adcc.lang.container import as_numpy
from adcc.lang.dtypes import ArgumentError
from adcc.lang.tensors import is_tensor
from adcc.parse.trace import error
from adcc.parse.values import describe
from adcc.runtime.storage import Storage
from adcc.tape.context import current


def differentiable(operand: Any, role: str, *, forward: bool = False, in_any_order: bool = False) -> Storage:
    """The operand's memory. It needs a gradient or, for `forward` mode, either kind of derivative."""
    storage = as_storage(operand)
    if not in_any_order:
        refuse_pooled(storage, f"the {role}")
    if storage.channels[GRAD] is None and not (forward and storage.channels[DUAL] is not None):
        remedy = f"make it with `needs_{'dual' if forward else 'grad'}=True`, or for a tensor `requires_grad=True`"
        raise error("no-gradient", f"the {role} has no derivative", remedy, ArgumentError)
    return storage


def scalar_loss(loss: Any) -> Storage:
    storage = differentiable(loss, "loss")
    if storage.values.size != 1:
        message = f"the loss must be one number, but it has the shape {storage.values.shape}"
        raise error("bad-shape", message, "sum it into a field made with `shape=()`", ArgumentError)
    return storage


def shaped_like(numbers: Any, storage: Storage, role: str) -> np.ndarray:
    """One number for each of the storage's, given in its shape or flat."""
    array = as_numpy(numbers.to_numpy() if hasattr(numbers, "to_numpy") else numbers)
    shape = storage.values.shape
    if array.shape != shape and not (array.ndim <= 1 and array.size == storage.values.size):
        message = f"the {role} has the shape {array.shape}, but it must have {shape}"
        raise error("shape-mismatch", message, "give one number for each element", ArgumentError)
    return array.reshape(shape)


def torch_parameters(given: Any) -> list[Any]:
    """Those of the tensors that are not frozen."""
    tensors = [given] if is_tensor(given) or not np.iterable(given) else list(given)
    if not tensors and isinstance(given, Iterator):
        remedy = "pass `net.parameters()` anew for each tape, or keep them in a list"
        raise error(
            "bad-arguments", "`parameters` is empty, as an iterator is once it has been used", remedy, ArgumentError
        )
    for tensor in tensors:
        if not (is_tensor(tensor) and tensor.is_leaf):
            message = f"`parameters` holds {'a computed tensor' if is_tensor(tensor) else describe(tensor)}"
            raise error("bad-arguments", message, "pass leaf tensors, as `net.parameters()` gives", ArgumentError)
    return [tensor for tensor in tensors if tensor.requires_grad]


def refuse_nesting(what: str) -> None:
    if current() is not None:
        message = f"{what} cannot start while a tape or forward mode is open"
        raise error("nested-tape", message, "close that first; for second derivatives use `ti.ad.hvp`")
