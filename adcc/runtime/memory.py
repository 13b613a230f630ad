"""What the runtime does to an array, whether it lies in the host's memory or a device's.

A device's array stands in for a NumPy one. Like it, it has `shape`, `strides`, `dtype`, `nbytes` and `flags`, views
by slicing, assignment, `item`, `fill`, `any` and `copy`, which stays on the device. The rest goes through here.
"""

import math
import mmap
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from adcc.runtime import native

Array = Any  # a NumPy array, or a device's stand-in for one
CACHE_LINE = 64
_MAPPED = 1 << 20


class Channels(Protocol):
    """What a back end needs of a `Storage`."""

    name: str

    def channel(self, channel: int) -> Array: ...


class Borrowed:
    """A CPU tensor's memory, for NumPy to view. Unlike `tensor.numpy()`, this lets PyTorch resize it afterwards."""

    def __init__(self, tensor: Any) -> None:
        self.tensor, self.address = tensor, tensor.data_ptr()
        dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
        strides = tuple([stride * dtype.itemsize for stride in tensor.stride()])
        layout = {"shape": tuple(tensor.shape), "strides": strides, "typestr": dtype.str}
        self.__array_interface__ = {"version": 3, "data": (self.address or id(self), False), **layout}


class Reserved:
    """The owner of an array of which only the first `rows()` were ever written.

    The functions here copy, clear and compare just that part, of the array and of any view that keeps its axes.
    """

    def __init__(self, whole: Array, rows: Callable[[], int]) -> None:
        self.rows, self._whole = rows, whole
        self.address, self.ndim, self.row_bytes = address(whole), whole.ndim, whole.strides[0]

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return self._whole.__array_interface__

    def whole(self) -> Array:
        return self._whole.owned_by(self) if on_device(self._whole) else np.asarray(self)


def untouched_zeros(dtype: np.dtype, shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    """For memory of which little will be touched. The allocator may clear all of a block that it reuses."""
    pages = mmap.mmap(-1, reach(shape, strides, dtype.itemsize), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return np.ndarray(shape, dtype, pages, 0, strides)


def reservation(array: Array) -> Reserved | None:
    owner = array.base if isinstance(array, np.ndarray) else getattr(array, "owner", None)
    owner = owner.base if type(owner) is np.ndarray else owner
    return owner if type(owner) is Reserved and array.ndim == owner.ndim else None


def in_use(array: Array) -> Array:
    """All of it, unless it is reserved."""
    reserved = reservation(array)
    return array if reserved is None else array[: max(reserved.rows() - _first_row(array, reserved), 0)]


def _first_row(view: Array, reserved: Reserved) -> int:
    return (address(view) - reserved.address) // reserved.row_bytes


def has_moved(array: Array) -> bool:
    owner = getattr(array, "base", None)
    return isinstance(owner, Borrowed) and owner.tensor.data_ptr() != owner.address


def on_device(array: Array) -> bool:
    return not isinstance(array, np.ndarray)


def is_array(value: object) -> bool:
    """In either place."""
    return isinstance(value, np.ndarray) or hasattr(value, "download")


def is_direct(array: Array) -> bool:
    """Whether compiled code can use the array where it lies."""
    flags = array.flags
    return flags.c_contiguous and flags.aligned and array.dtype.isnative


def address(array: Array) -> int:
    return native.address(array) if isinstance(array, np.ndarray) else array.address


def allocation(array: np.ndarray) -> tuple[int, int]:
    """The address and the size of the block of memory that the array views."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    owner: Any = array.base
    tensor = owner.tensor if isinstance(owner, Borrowed) else owner
    if hasattr(tensor, "untyped_storage"):
        return tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
    if isinstance(getattr(owner, "base", None), np.ndarray):  # as `as_strided` leaves it
        return allocation(owner.base)
    start, stop = byte_bounds(array)
    return start, stop - start


def reach(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> int:
    """The bytes from the start of the first element to the end of the last."""
    return itemsize + sum(max(extent - 1, 0) * stride for extent, stride in zip(shape, strides, strict=True))


def host_zeros(dtype: np.dtype, shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    raw = np.zeros(reach(shape, strides, dtype.itemsize) + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % CACHE_LINE, strides)


def zeros_like(array: Array) -> Array:
    """With the same strides, in the same place."""
    if reserved := reservation(array):  # the array may be just the first rows for now
        return Reserved(sparse_zeros_like(reserved._whole), reserved.rows).whole()[: array.shape[0]]
    return host_zeros(array.dtype, array.shape, array.strides) if isinstance(array, np.ndarray) else array.zeros_like()


def sparse_zeros_like(array: Array) -> Array:
    """For memory of which little will be touched."""
    if on_device(array) or array.nbytes < _MAPPED or reservation(array):
        return zeros_like(array)
    return untouched_zeros(array.dtype, array.shape, array.strides)


def copy(array: Array) -> Array:
    """In the same place, with its axes in the same order in memory. On a device, it has just the rows in use."""
    if on_device(array) or not (reserved := reservation(array)) or not array.size:
        return in_use(array).copy(order="K")
    rows, first, used = reserved.rows, _first_row(array, reserved), in_use(array)
    twin = Reserved(untouched_zeros(array.dtype, array.shape, _packed_like(array)), lambda: rows() - first).whole()
    twin[: len(used)] = used
    return twin


def _packed_like(array: np.ndarray) -> list[int]:
    """Strides without gaps."""
    steps = array.strides
    inner = [[n for j, n in enumerate(array.shape) if (steps[j], -j) < (step, -k)] for k, step in enumerate(steps)]
    return [array.itemsize * math.prod(extents) for extents in inner]


def to_host(array: Array) -> np.ndarray:
    """A C-ordered copy."""
    return array.copy(order="C") if isinstance(array, np.ndarray) else array.download()


def put_back(array: Array, copy: Array) -> None:
    if reservation(array):
        used = in_use(array)
        rows = min(used.shape[0], copy.shape[0])
        used[:rows], used[rows:] = copy[:rows], 0
    elif on_device(array):
        array[...] = copy
    elif array.flags.writeable:
        native.copy(array, copy)
    elif not known_equal(array, copy):
        # It changed, so it is a read-only view of memory that is writable.
        array.flags.writeable = True
        np.copyto(array, copy)
        array.flags.writeable = False


def zero(array: Array) -> None:
    if isinstance(array, np.ndarray):
        native.zero(in_use(array))
    else:
        in_use(array).fill(0)


def add(array: np.ndarray, amount: np.ndarray) -> None:
    """Elements may share memory, as those of a broadcast array do."""
    if array.flags.c_contiguous or not _may_overlap_itself(array):
        array += amount
        return
    steps = [stride // array.itemsize for stride in array.strides]
    places = np.tensordot(steps, np.indices(array.shape), 1)
    np.add.at(as_strided(array, (reach(array.shape, steps, 1),), (array.itemsize,)), places, amount)


def _may_overlap_itself(array: np.ndarray) -> bool:
    axes = sorted((abs(stride), n) for stride, n in zip(array.strides, array.shape, strict=True) if n > 1)
    return not axes[0][0] or any(a * n > b for (a, n), (b, _) in pairwise(axes))


def bits(array: np.ndarray) -> np.ndarray:
    return array.view(f"u{array.itemsize}")


def known_equal(a: Array, b: Array) -> bool:
    """Whether the bits are the same. A device is not asked, since that would mean waiting for it."""
    if isinstance(a, np.ndarray) and reservation(a) and reservation(b):
        rows = max(len(in_use(a)), len(in_use(b)))
        a, b = a[:rows], b[:rows]
    return isinstance(a, np.ndarray) and np.array_equal(bits(a), bits(b))


def overlap(a: Array, b: Array) -> bool:
    """On a device, whether the stretches of memory that the arrays span do."""
    if on_device(a) or on_device(b):
        if not (on_device(a) and on_device(b) and a.size and b.size):
            return False
        return all(x.address < y.address + reach(y.shape, y.strides, y.itemsize) for x, y in ((a, b), (b, a)))
    try:
        return np.shares_memory(a, b, max_work=100_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
