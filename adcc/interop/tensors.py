"""Between PyTorch's tensors and NumPy's arrays, without copies."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from adcc.interop.functions import Spec
from adcc.ir.types import FROM_NUMPY
from adcc.lang.dtypes import ArgumentError
from adcc.lang.tensors import host_view
from adcc.parse.trace import error

TORCH_TYPES = {dtype: getattr(torch, dtype.name) for dtype in FROM_NUMPY}
_NUMPY_TYPES = {theirs: ours for ours, theirs in TORCH_TYPES.items()}


def spec_of(tensor: torch.Tensor) -> Spec:
    if tensor.device.type != "cpu":
        message = f"a tensor is on the device `{tensor.device}`, but this function takes CPU tensors"
        raise error("bad-array", message, "pass `tensor.cpu()`, which carries the gradient", ArgumentError)
    if tensor.layout != torch.strided or tensor.is_nested:
        raise error("bad-array", "a tensor is sparse or nested", "pass a dense one", ArgumentError)
    if tensor.dtype not in _NUMPY_TYPES:
        message = f"a tensor holds {tensor.dtype}, which kernels cannot use"
        raise error("bad-array", message, "convert it, for example with `.float()`", ArgumentError)
    return Spec(tuple(tensor.shape), _NUMPY_TYPES[tensor.dtype])


def gradient_may_follow(tensors: Sequence[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def to_arrays(tensors: Sequence[torch.Tensor]) -> list[np.ndarray]:
    return [host_view(tensor) for tensor in tensors]


def to_tensors(arrays: Sequence[np.ndarray]) -> tuple[torch.Tensor, ...]:
    return tuple(map(torch.from_numpy, arrays))


@contextmanager
def recording_operations() -> Iterator[None]:
    """PyTorch turns autograd off within a node or an operator, but a simulation's own tensors need it."""
    if torch.is_inference_mode_enabled():
        yield
        return
    keys, included = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with torch.enable_grad(), included(keys.AutogradFunctionality, False), included(keys.ADInplaceOrView, False):
        yield
