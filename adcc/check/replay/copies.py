"""Copies that take memory only where they are not zero, as most of a field with a time axis is before a run."""

import ctypes
import mmap
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from adcc.runtime import memory

_PIECE = 1 << 20  # bytes


def pieces(array: np.ndarray) -> Iterator[Any]:
    """Subscripts that cover the array, so that work on it needs no temporary of its size."""
    if array.nbytes <= _PIECE:
        yield ...
        return
    rows = max(_PIECE * len(array) // array.nbytes, 1)
    yield from (slice(start, start + rows) for start in range(0, len(array), rows))


def zeros_alike(array: np.ndarray, dtype: Any = None) -> np.ndarray:
    """With the same strides in elements. Pages that are never written cost nothing."""
    dtype = np.dtype(dtype or array.dtype)
    return memory.host_zeros(dtype, array.shape, [step // array.itemsize * dtype.itemsize for step in array.strides])


def sparse_copy(array: np.ndarray, dtype: Any = None) -> np.ndarray:
    if memory.reservation(array) and dtype is None:
        return memory.copy(array)
    if array.nbytes <= _PIECE or min(array.strides) <= 0:
        return array.astype(dtype or array.dtype)
    copy = zeros_alike(array, dtype)
    for piece in pieces(array):
        if memory.bits(array[piece]).any():
            copy[piece] = array[piece]
    return copy


def are_equal(a: np.ndarray, b: np.ndarray) -> bool:
    return all(memory.known_equal(a[at], b[at]) or np.array_equal(a[at], b[at], equal_nan=True) for at in pieces(a))


def release(array: np.ndarray) -> None:
    """Hands the pages of an array that adcc allocated back to the system. Its contents are then undefined."""
    start, stop = byte_bounds(array)
    first, last = -(-start // mmap.PAGESIZE) * mmap.PAGESIZE, stop // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform == "linux" and last - first >= _PIECE:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(last - first), mmap.MADV_DONTNEED)
