"""Tensors that have a derivative only because of an open tape. Afterwards, and for logging, they act as plain ones."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass

from adcc.parse.trace import error
from adcc.runtime.storage import Storage
from adcc.tape.context import current
from adcc.tape.taped_numbers import Owner, TapedFloat, node_of, plain

# PyTorch refuses these, or warns, for a tensor that requires a gradient.
_ON_VALUES = {"__array__", "__float__", "__complex__", "__reduce_ex__", "__repr__", "__format__", "__dlpack__"}
# These are about the tensor rather than its values.
_ABOUT_IT = {
    "size", "dim", "numel", "stride", "storage_offset", "data_ptr", "untyped_storage", "element_size", "is_contiguous",
    "is_floating_point", "is_inference", "is_neg", "__len__", "__hash__", "__get__", "__set__", "detach", "item",
    "tolist", "requires_grad_", "register_hook", "retain_grad", "new_zeros", "new_empty", "zeros_like", "empty_like",
    "resize_", "set_", "detach_", "__getitem__", *_ON_VALUES,
}  # fmt: skip


_linear = torch.nn.functional.linear


def _tensors(tree: Any) -> Iterator[Any]:
    for part in tree:
        if isinstance(part, Tensor):
            yield part
        elif isinstance(part, list | tuple):
            yield from _tensors(part)


def _mapped(change: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) in (list, tuple):
        return type(tree)([_mapped(change, part) for part in tree])
    return {key: _mapped(change, part) for key, part in tree.items()} if type(tree) is dict else change(tree)


def mark(tensor: Any, owner: Owner) -> Any:
    if type(tensor) is Tensor:
        tensor.__class__ = TapedTensor
    if type(tensor) is TapedTensor:
        tensor._owner = owner
    return tensor


def released(tensor: Any) -> Any:
    """Plain, if its tape has ended. The tensor itself becomes so, unless it is a view, which cannot."""
    if type(tensor) is not TapedTensor or tensor._owner.is_open:
        return tensor
    with DisableTorchFunctionSubclass():
        if tensor.grad_fn is not None:
            if tensor._is_view():
                return tensor.detach()
            tensor.detach_()
    tensor.__class__ = Tensor
    del tensor._owner
    return tensor


class TapedTensor(Tensor):
    """What depends on a tensor that the program itself differentiates is a plain tensor, as it is off a tape."""

    _owner = Owner()

    @property
    def is_taped(self) -> bool:
        return self._owner.is_open and self.requires_grad

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(types) > 1 and (LentOutput in types or TapedFloat in types):
            return NotImplemented  # they go first
        kwargs = kwargs or {}
        with DisableTorchFunctionSubclass():
            if func is _linear and len(types) == 1 and type(args[0]) is cls and _is_plainly_followed(*args[:2]):
                return func(*args, **kwargs)
            name = getattr(func, "__name__", "")
            if torch.compiler.is_compiling() or _is_going_back():  # `checkpoint` must recompute what it computed
                return func(*args, **kwargs)
            owner, is_ours = None, True
            for tensor in _tensors((args, *kwargs.values()) if kwargs else args):
                if type(tensor) is not cls:
                    is_ours = is_ours and not tensor.requires_grad
                elif (owner := tensor._owner).is_open is False:
                    args, kwargs = _mapped(released, (args, kwargs))
                    break
                elif (context := current()) is not None and not context.follows_host and name != "__get__":
                    args, kwargs = _mapped(lambda x: x.detach() if type(x) is cls else x, (args, kwargs))
                    return func(*args, **kwargs)
            else:
                result = _SPECIAL[name](func, *args, **kwargs) if name in _SPECIAL else _call(func, args, kwargs)
                is_made = _is_view_of(result, args[0]) if name == "__get__" else name != "requires_grad_"
                if is_ours and is_made:
                    for tensor in _tensors([result, *args[: name == "__setitem__"]]):
                        if tensor.requires_grad or name == "detach":  # `nn.Parameter` insists on the class
                            _mark_with_base(tensor, owner)
                return result
        return func(*args, **kwargs)


def _is_plainly_followed(tensor: Any, weight: Any = None) -> bool:
    """A quick test for a network's first layer."""
    is_trained = type(weight) is torch.nn.Parameter and weight.requires_grad
    return is_trained and tensor._owner.is_open and (context := current()) is not None and context.follows_host


def _is_going_back() -> bool:
    return torch._C._current_graph_task_id() != -1 and torch.is_grad_enabled()


def _mark_with_base(tensor: Any, owner: Any) -> None:
    """Writing into a plain tensor, such as a log, gives all of that a derivative."""
    mark(tensor, owner)
    if tensor._base is not None:
        mark(tensor._base, owner)


def _is_view_of(result: Any, tensor: Any) -> bool:
    return isinstance(result, Tensor) and result._base is not None and result._base is _base_of(tensor)


def _base_of(tensor: Any) -> Any:
    return tensor if tensor._base is None else tensor._base


def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """PyTorch has no derivatives for `out=`."""
    if not isinstance(out := kwargs.get("out"), Tensor):
        return func(*args, **kwargs)
    result = func(*args, **{name: value for name, value in kwargs.items() if name != "out"})
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def _to_numpy(func: Any, tensor: Any, **options: Any) -> Any:
    values, follow = func(tensor.detach(), **options), tensor._owner.from_tensor
    return follow(tensor, values) if follow and tensor.requires_grad else values


def _require_gradient(func: Any, tensor: Any, requires_grad: bool = True) -> Any:
    """It keeps its derivative on the tape, and gets a `.grad` as a leaf would."""
    if not requires_grad:
        return tensor.detach_()
    tensor.requires_grad_() if tensor.is_leaf else tensor.retain_grad()
    if not tensor.is_leaf:
        tensor.__class__ = Tensor
    return tensor


def _set(func: Any, tensor: Any, value: Any) -> None:
    _require_gradient(func, tensor, value) if func.__self__ is Tensor.requires_grad else func(tensor, value)


_SPECIAL: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_ON_VALUES, lambda func, tensor, *args, **options: func(tensor.detach(), *args, **options)),
    "__deepcopy__": lambda func, tensor, memo: tensor.clone(),
    "numpy": _to_numpy,
    "requires_grad_": _require_gradient,
    "__set__": _set,
}


class Outputs:
    """A tape's reads and writes of tensors that its launches wrote. `place` gives one's storage, and notes a write."""

    def __init__(self, recorder: Any, place: Callable[[Any], tuple[Storage, Callable[[], None]]]) -> None:
        self._recorder, self._place = recorder, place
        self._was_enabled = torch.is_grad_enabled()

    def is_hidden_by_a_function(self) -> bool:
        """Its `apply` takes its arguments without telling their class."""
        apply = torch.autograd.Function.apply.__func__.__code__
        return self._was_enabled and any(frame.f_code is apply for frame, _ in traceback.walk_stack(None))

    @property
    def is_following(self) -> bool:
        return self._recorder.follows_host and current() is self._recorder

    def watch(self, tensor: Any) -> Any:
        with DisableTorchFunctionSubclass():
            for part in (tensor, _base_of(tensor)):
                if type(part) in (Tensor, TapedTensor, torch.nn.Parameter):
                    self._recorder.on_close.callback(_restore, ref(part), type(part))
                    part.__class__, part._access = LentOutput, self
        return tensor

    def read(self, tensor: Any) -> Any:
        values = self._recorder.read_lent(self._place(tensor)[0])
        return self._recorder.torch.export(plain(values), node_of(values)).to(tensor.device)

    def write(self, tensor: Any, new: Any) -> None:
        (storage, note_write), values = self._place(tensor), new.detach().cpu().numpy()
        note_write()
        self._recorder.write_lent(storage, self._recorder.from_tensor(new, values) if new.requires_grad else values)


def _restore(reference: ref[Any], kind: type) -> None:
    if (tensor := reference()) is not None:
        tensor.__class__ = kind
        del tensor._access


class LentOutput(Tensor):
    """Until the tape ends, a tensor that its launches wrote. PyTorch computes on copies that the tape reads for it."""

    _access: Outputs

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        with DisableTorchFunctionSubclass():
            lent = {id(tensor): tensor for tensor in _tensors((args, *kwargs.values())) if type(tensor) is cls}
            access = next(iter(lent.values()))._access
            if name in _ABOUT_IT or not access.is_following:
                result = func(*args, **kwargs)
                if args and id(args[0]) in lent and _is_view_of(result, args[0]) and current():
                    return access.watch(result)
                if name != "__getitem__" or not access.is_following:
                    return result
            if not torch.is_grad_enabled() and access.is_hidden_by_a_function():
                message = "an `autograd.Function` takes a tensor that a kernel wrote, so its derivative would be lost"
                raise error("cut-gradient", message, "pass the function `tensor.clone()`")
            with torch.enable_grad():
                copies = {key: access.read(tensor) for key, tensor in lent.items()}
            versions = {key: copy._version for key, copy in copies.items()}
        result = func(*_mapped(lambda x: copies.get(id(x), x), args), **_mapped(lambda x: copies.get(id(x), x), kwargs))
        with DisableTorchFunctionSubclass():
            for key, copy in copies.items():
                if copy._version != versions[key]:
                    access.write(lent[key], copy)
                    result = lent[key] if result is copy else result
                elif any(part is copy or _is_view_of(part, copy) for part in _tensors([result])):
                    return _mapped(
                        lambda part: access.watch(part) if isinstance(part, Tensor) else part, func(*args, **kwargs)
                    )
        return result
