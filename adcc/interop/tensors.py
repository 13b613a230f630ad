"""Between PyTorch's tensors and NumPy's arrays or a GPU's, without copies."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from adcc.interop.functions import Spec
from adcc.ir.types import FROM_NUMPY
from adcc.lang.dtypes import ArgumentError
from adcc.lang.tensors import host_view, on_gpu
from adcc.parse.trace import error
from adcc.runtime.config import settings
from adcc.tape.torch_graph import as_tensor

TORCH_TYPES = {dtype: getattr(torch, dtype.name) for dtype in FROM_NUMPY}
_NUMPY_TYPES = {theirs: ours for ours, theirs in TORCH_TYPES.items()}


def spec_of(tensor: torch.Tensor) -> Spec:
    if tensor.device.type not in ("cpu", settings.options.arch):
        message = f"a tensor is on the device `{tensor.device}`, but kernels run on `{settings.options.arch}`"
        remedy = "pass `tensor.cpu()`, which carries the gradient" + ", or use `ti.init(arch=ti.cuda)`" * tensor.is_cuda
        raise error("bad-array", message, remedy, ArgumentError)
    if tensor.layout != torch.strided or tensor.is_nested:
        raise error("bad-array", "a tensor is sparse or nested", "pass a dense one", ArgumentError)
    if tensor.dtype not in _NUMPY_TYPES:
        message = f"a tensor holds {tensor.dtype}, which kernels cannot use"
        raise error("bad-array", message, "convert it, for example with `.float()`", ArgumentError)
    return Spec(tuple(tensor.shape), _NUMPY_TYPES[tensor.dtype])


def gradient_may_follow(tensors: Sequence[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def to_arrays(tensors: Sequence[torch.Tensor]) -> list[np.ndarray]:
    if len({tensor.is_cuda for tensor in tensors}) > 1:
        message = "some of the tensors are on the GPU, and some are not"
        raise error("bad-array", message, "move them to one device with `.to(...)`", ArgumentError)
    return [on_gpu(tensor) if tensor.is_cuda else host_view(tensor) for tensor in tensors]


def to_tensors(arrays: Sequence[np.ndarray]) -> tuple[torch.Tensor, ...]:
    return tuple(map(as_tensor, arrays))


@contextmanager
def recording_operations() -> Iterator[None]:
    """PyTorch turns autograd off within a node or an operator, but a simulation's own tensors need it."""
    if torch.is_inference_mode_enabled():
        yield
        return
    keys, included = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with torch.enable_grad(), included(keys.AutogradFunctionality, False), included(keys.ADInplaceOrView, False):
        yield
