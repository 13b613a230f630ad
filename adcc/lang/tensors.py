"""What lending a tensor to a kernel owes to PyTorch. Nothing here imports it: a tensor means that it is loaded."""

from __future__ import annotations

import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cached_property, partial
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from adcc.lang.dtypes import ArgumentError
from adcc.parse.trace import error
from adcc.runtime.arch import backend_for
from adcc.runtime.config import settings
from adcc.runtime.memory import Borrowed, is_direct
from adcc.runtime.storage import Storage
from adcc.tape.context import current

_own_writes: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # by PyTorch's storage, whose views share a version


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def released(tensor: Any) -> Any:
    """Without any derivative that it had on a tape that has ended."""
    module = sys.modules.get("adcc.tape.taped_tensors")
    return tensor if module is None else module.released(tensor)


def host_view(tensor: Any) -> np.ndarray:
    """Raises TypeError or RuntimeError for a tensor that NumPy cannot view."""
    with unwatched():
        tensor = tensor.detach().resolve_conj().resolve_neg()
    if not tensor.is_cpu:
        raise TypeError("it is not in the host's memory")
    return np.asarray(Borrowed(tensor))


def borrowed(array: Any, label: str) -> Any:
    try:
        values = backend_for(settings.options.arch).borrow(array)
    except ValueError as failure:
        remedy = "copy it to the host, or to the GPU that `ti.init(arch=ti.cuda)` uses"
        raise error("bad-array", f"{label} cannot be used: {failure}", remedy, ArgumentError) from None
    if not is_direct(values):
        remedy = "pass a copy made by `tensor.contiguous()` or `cupy.ascontiguousarray`"
        raise error("bad-array", f"{label} is on the GPU, but is not contiguous in C order", remedy, ArgumentError)
    return values


def on_gpu(tensor: Any, dtype: np.dtype | None = None) -> Any:
    """A CUDA tensor's values, without a copy if they are contiguous and of that type."""
    with unwatched():
        wanted = tensor.dtype if dtype is None else getattr(sys.modules["torch"], dtype.name)
        return borrowed(tensor.detach().resolve_neg().to(wanted).contiguous(), "the tensor")


class LentTensor:
    """Kernels add to `gradient`. It becomes the tensor's `.grad` only once a gradient can reach it.

    On a tape, a view's gradient is part of its `base`'s. `place` gives the storage for a tensor's values and gradient.
    """

    def __init__(self, tensor: Any, place: Callable[[LentTensor], Storage]) -> None:
        self.tensor, self._place = tensor, place
        self.gradient: Any = _grad_of(tensor) if tensor.requires_grad else None
        self._is_shown = self.gradient is not None
        self._history: Any = None  # the node of PyTorch's graph that a tape knows to have made it
        base = _base_for_gradient(tensor)
        self.base = None if base is None else LentTensor.of(base, place)
        if self.base is not None:
            offset = tensor.storage_offset() - base.storage_offset() + self.base.gradient.storage_offset()
            self.gradient, self._is_shown = self.base.gradient.as_strided(tensor.shape, tensor.stride(), offset), False
        elif self.gradient is None:
            self.gradient = _zeros_laid_out_as(tensor) if tensor.requires_grad else None
        elif not _has_layout_of(self.gradient, tensor) or _is_autograds(self.gradient):
            self.gradient = tensor.grad = _zeros_laid_out_as(tensor).copy_(self.gradient.detach())

    @classmethod
    def of(cls, tensor: Any, place: Callable[[LentTensor], Storage]) -> LentTensor:
        """An open tape keeps using the gradient that it started with."""
        known: Any = context.tensors.get(id(tensor)) if (context := current()) and tensor.requires_grad else None
        if known is None or known.gradient.shape != tensor.shape:
            known = cls(tensor, place)
            known.enter(context.tensors if context else {})
        else:
            known.adopt_gradient()
        return known

    def enter(self, tensors: dict[int, Any]) -> None:
        if self.gradient is not None:
            tensors[id(self.tensor)] = self
            if self.base is not None:
                self.base.enter(tensors)

    @property
    def is_leaf(self) -> bool:
        return self.base is None and self.tensor.grad_fn is None

    def storage(self) -> Storage:
        return self._place(self)

    @property
    def edits(self) -> int:
        with unwatched():
            return self.tensor._version - _own_writes.get(self.tensor.untyped_storage(), 0)

    def join_graph(self) -> None:
        """Lets a tape's gradient go on into the operations that made the tensor."""
        context, made_by = current(), self.tensor.grad_fn
        if self.base is not None:
            self.base.join_graph()
        elif context is not None and context.follows_host and made_by is not None and made_by is not self._history:
            self._history, storage = made_by, self.storage()
            context.lend(storage, context.from_tensor(self.tensor, storage.values))

    def adopt_gradient(self) -> None:
        with unwatched():
            tensor = self.tensor
            if (assigned := _grad_of(tensor)) is self.gradient or tensor.shape != self.gradient.shape:
                return
            if assigned is not None or self._is_shown:
                self.gradient.zero_() if assigned is None else self.gradient.copy_(assigned.detach())
                tensor.grad, self._is_shown = self.gradient, True

    def show_gradient(self) -> None:
        if self.gradient is None or self._is_shown:
            return
        with unwatched():
            self.tensor.grad, self._is_shown = self.gradient, True
            if self.base is not None:
                self.base.show_gradient()
                if self.tensor.grad_fn is not None:
                    self.tensor.register_hook(partial(_unless_counted, self.gradient))

    def keep_leftover(self) -> None:
        vars(self).pop("has_leftover", None)
        if self.base is None:
            self.gradient._adcc_leftover = _fingerprint(self.gradient)

    @cached_property
    def has_leftover(self) -> bool:
        if self.base is not None:
            return self.base.has_leftover
        return hasattr(self.gradient, "_adcc_leftover") and self.gradient._adcc_leftover == _fingerprint(self.gradient)

    def note_write(self) -> None:
        """So that PyTorch refuses a backward pass that had saved the old values."""
        with unwatched():
            tensor = self.tensor
            if not tensor.is_inference():
                sys.modules["torch"].autograd.graph.increment_version(tensor)
                _own_writes[tensor.untyped_storage()] = _own_writes.get(tensor.untyped_storage(), 0) + 1

    def watch(self) -> None:
        from adcc.tape.taped_tensors import Outputs  # it needs PyTorch

        def access(tensor: Any) -> tuple[Storage, Callable[[], None]]:
            lent = LentTensor.of(tensor, self._place)
            lent.show_gradient()
            return lent.storage(), lent.note_write

        Outputs(current(), access).watch(self.tensor)


def unwatched() -> AbstractContextManager[Any]:
    """Around adcc's own use of a tensor, in which the tape takes no part."""
    return sys.modules["torch"]._C.DisableTorchFunctionSubclass()


def _base_for_gradient(view: Any) -> Any:
    """None for an argument of an `autograd.Function`, which returns the gradient for PyTorch to pass on."""
    base, node = view._base, view.grad_fn
    if base is None or current() is None or not view.requires_grad or base.dtype != view.dtype:
        return None
    if node is not None and not sys.modules["torch"].is_grad_enabled():
        return None
    if base.requires_grad:
        return base
    while node is not None and node.next_functions:  # to a leaf that is itself a view, as `reshape` may give
        node = node.next_functions[0][0]
    return getattr(node, "variable", None)


def _unless_counted(own: Any, gradient: Any) -> Any:
    """For `view.backward(view.grad)`, which the base has had already."""
    return gradient.new_zeros(gradient.shape) if gradient is not None and gradient.is_set_to(own) else None


def _zeros_laid_out_as(tensor: Any) -> Any:
    strides = tensor.stride()
    return tensor.new_zeros(tensor.shape) if 0 in strides else tensor.new_empty_strided(tensor.shape, strides).zero_()


def _has_layout_of(gradient: Any, tensor: Any) -> bool:
    return gradient.is_contiguous() if tensor.is_contiguous() else gradient.stride() == tensor.stride()


def _fingerprint(gradient: Any) -> tuple[int, str]:
    """Changes through `.data` or NumPy leave the version alone. A GPU is not asked, since that would mean waiting."""
    return gradient._version, float(gradient.sum()).hex() if gradient.is_cpu else ""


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
