"""NumPy arrays and PyTorch tensors as memory that kernels can use."""

from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from adcc.ir.diagnostics import AdccError
from adcc.ir.nodes import MAX_EXTENT
from adcc.ir.types import FROM_NUMPY
from adcc.lang.container import Container
from adcc.lang.dtypes import ArgumentError
from adcc.lang.tensors import LentTensor, borrowed, host_view, is_tensor, released, unwatched
from adcc.parse.memory import Memory
from adcc.parse.trace import error
from adcc.parse.values import describe
from adcc.runtime.memory import address, is_direct
from adcc.runtime.storage import Storage
from adcc.tape.context import current

_CPU = 1  # to DLPack
# A tape tells memory apart by its Storage, so one stretch of memory has one for as long as anything holds it.
_foreign: WeakValueDictionary[tuple[Any, ...], Storage] = WeakValueDictionary()


class Foreign(NamedTuple):
    values: np.ndarray
    grad: np.ndarray | None = None
    tensor: LentTensor | None = None


def is_array(value: Any) -> bool:
    """Whether this is a NumPy array, a tensor, or another library's array, such as CuPy's or JAX's."""
    if isinstance(value, np.ndarray) or is_tensor(value) or hasattr(type(value), "__cuda_array_interface__"):
        return True
    return hasattr(type(value), "__dlpack_device__") and not isinstance(value, Container)


def as_storage(obj: Any) -> Storage:
    """The memory of a field, an ndarray, a tensor, or a C-contiguous NumPy array."""
    if isinstance(obj, Container):
        return obj._storage
    if isinstance(obj, Memory):
        message = "a struct field, or one component of a field, cannot stand here"
        raise error("type-mismatch", message, "pass its members, or the whole field", ArgumentError)
    if not is_array(obj):
        message = f"expected a field or an array, but this is {describe(obj)}"
        raise error("type-mismatch", message, "pass a field, an ndarray, a NumPy array or a tensor", ArgumentError)
    values, grad, tensor = memory_of(obj, "the array")
    if tensor is None and not is_direct(values):
        message = "the array is not contiguous in C order with the machine's byte order"
        raise error("bad-array", message, "pass a copy made by `np.ascontiguousarray`", ArgumentError)
    if tensor is not None:
        tensor.show_gradient()
    return foreign_storage(values, grad, tensor)


def refuse_pooled(storage: Storage, label: str) -> None:
    """For what needs an element of memory for each of the field's."""
    if storage.pool:
        message = f"{label} is a sparse field, whose inactive cells have no memory"
        raise error("type-mismatch", message, "use a dense field here, and copy it in a kernel", ArgumentError)


def foreign_storage(values: np.ndarray, grad: np.ndarray | None, tensor: LentTensor | None = None) -> Storage:
    flags, is_plain = values.flags, grad is None
    key: Any = (address(values), values.shape, flags.c_contiguous or values.strides, values.dtype, flags.writeable)
    storage = _foreign.get(key := (*key, is_plain or address(grad)))
    if storage is None or storage.has_moved:
        storage = _foreign[key] = Storage(values, grad, foreign=True)
    storage.tensor = tensor or storage.tensor
    return storage


def memory_of(array: Any, label: str) -> Foreign:
    """The values of a NumPy array or a tensor, and its gradient if it has one, without a copy."""
    if isinstance(array, np.ndarray):
        found = Foreign(np.asarray(array))
    elif is_tensor(array):
        array = released(array)
        with unwatched():
            found = _tensor_memory(array, label)
    elif hasattr(type(array), "__dlpack_device__") and array.__dlpack_device__()[0] == _CPU:
        found = Foreign(np.from_dlpack(array))
    else:
        found = Foreign(borrowed(array, label))
    values = found.values
    if values.dtype not in FROM_NUMPY and values.dtype.newbyteorder("=") not in FROM_NUMPY:
        message = f"{label} holds {values.dtype}, which kernels cannot use"
        raise error("bad-array", message, "convert it to booleans, integers or floats of up to 64 bits", ArgumentError)
    if max(values.shape, default=0) > MAX_EXTENT:
        message = f"{label} has over {MAX_EXTENT:,} elements on one axis"
        raise error("too-large", message, "reshape it to more axes", ArgumentError)
    return found


def _view(tensor: Any, label: str) -> np.ndarray:
    if tensor.is_cuda:
        return borrowed(tensor.detach(), label)
    # Only `numpy()` keeps PyTorch from freeing the memory, and it does so for good.
    needs_pinning = (context := current()) is not None and context.outlives_block
    return tensor.detach().numpy() if needs_pinning or tensor.is_neg() else host_view(tensor)


def _tensor_memory(tensor: Any, label: str) -> Foreign:
    try:
        values = _view(tensor, label)
    except AdccError:
        raise
    except (KeyError, TypeError, RuntimeError) as failure:
        message = f"{label} is a tensor ({tensor.dtype}, on {tensor.device}) that kernels cannot use: {failure}"
        raise error("bad-array", message, "pass a dense tensor of a type that NumPy has", ArgumentError) from None
    lent = LentTensor.of(tensor, _place)
    return Foreign(values, None if lent.gradient is None else _view(lent.gradient, label), lent)


def _place(lent: LentTensor) -> Storage:
    grad = None if lent.gradient is None else _view(lent.gradient, "the tensor")
    with unwatched():
        return foreign_storage(_view(lent.tensor, "the tensor"), grad, lent)
