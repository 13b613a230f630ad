"""What lending a tensor to a kernel owes to PyTorch. Nothing here imports it: a tensor means that it is loaded."""

from __future__ import annotations

import sys
import traceback
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

import numpy as np

from adcc.runtime.memory import Borrowed
from adcc.runtime.storage import Storage
from adcc.tape.context import current

_lent: WeakValueDictionary[int, LentTensor] = WeakValueDictionary()  # by the tensor's `id`; storages keep them alive
_own_writes: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # by PyTorch's storage, whose views share a version


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def host_view(tensor: Any) -> np.ndarray:
    """Raises TypeError or RuntimeError for a tensor that NumPy cannot view."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if not tensor.is_cpu:
        raise TypeError("it is not in the host's memory")
    return np.asarray(Borrowed(tensor))


class LentTensor:
    """Kernels add to `gradient`. It becomes the tensor's `.grad` only once a gradient can reach it."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = ref(tensor)
        self._storage: ref[Storage] | None = None
        self.gradient: Any = _grad_of(tensor) if tensor.requires_grad else None
        self._is_shown = self.gradient is not None
        if self.gradient is None:
            self.gradient = tensor.new_zeros(tensor.shape) if tensor.requires_grad else None
        elif not self.gradient.is_contiguous() or _is_autograds(self.gradient):
            self.gradient = tensor.grad = tensor.new_empty(tensor.shape).copy_(self.gradient.detach())

    @classmethod
    def of(cls, tensor: Any) -> LentTensor:
        """An open tape keeps using the gradient that it started with."""
        known, context = _lent.get(id(tensor)), current()
        storage = known._storage() if known and known._storage and known._tensor() is tensor else None
        is_in_use = context is not None and storage in context.storages and tensor.requires_grad
        if known is None or not is_in_use or known.gradient.shape != tensor.shape:
            return cls(tensor)
        known.adopt_gradient()
        return known

    def backing(self, storage: Storage) -> LentTensor:
        """Lets a tape notice what PyTorch does to a tensor that has a gradient."""
        tensor: Any = self._tensor()
        if self.gradient is not None:
            storage.edits = tensor._version - _own_writes.get(tensor.untyped_storage(), 0)
            storage.adopt_gradient, self._storage = self.adopt_gradient, ref(storage)
            _lent[id(tensor)] = self
        return self

    def adopt_gradient(self) -> None:
        """Takes over what Python has assigned to `.grad`."""
        tensor = self._tensor()
        if tensor is None or (assigned := _grad_of(tensor)) is self.gradient or tensor.shape != self.gradient.shape:
            return
        if assigned is not None or self._is_shown:
            self.gradient.zero_() if assigned is None else self.gradient.copy_(assigned.detach())
            tensor.grad, self._is_shown = self.gradient, True

    def show_gradient(self) -> None:
        if self.gradient is not None and not self._is_shown and (tensor := self._tensor()) is not None:
            tensor.grad, self._is_shown = self.gradient, True

    def note_write(self) -> None:
        """So that PyTorch refuses a backward pass that had saved the old values."""
        tensor: Any = self._tensor()
        if not tensor.is_inference():
            sys.modules["torch"].autograd.graph.increment_version(tensor)
            _own_writes[tensor.untyped_storage()] = _own_writes.get(tensor.untyped_storage(), 0) + 1


def backward_may_follow() -> bool:
    """Whether a launch now can be part of a gradient. A hand-made `autograd.Function` runs under `no_grad`."""
    if (context := current()) is not None:
        return context.needs_backward or context.in_custom
    return sys.modules["torch"].is_grad_enabled() or any(_autograd_frames("Function", "BackwardCFunction"))


def _grad_of(tensor: Any) -> Any:
    if tensor.is_leaf:
        return tensor.grad
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch warns about the `.grad` of a tensor that is not a leaf
        return tensor.grad


def _is_autograds(gradient: Any) -> bool:
    """Whether it is a `grad_output` of a backward function under way. Other nodes may need that unchanged."""
    memory = gradient.untyped_storage().data_ptr()
    incoming = (given for frame in _autograd_frames("BackwardCFunction") for given in frame.f_locals.get("args", ()))
    return any(
        is_tensor(given) and not given.is_sparse and given.untyped_storage().data_ptr() == memory for given in incoming
    )


def _autograd_frames(*classes: str) -> Iterator[FrameType]:
    module = sys.modules["torch"].autograd.function
    methods = [getattr(module, name).apply for name in classes]
    codes = [getattr(method, "__func__", method).__code__ for method in methods]
    return (frame for frame, _ in traceback.walk_stack(sys._getframe()) if any(frame.f_code is code for code in codes))
