"""Copying and zeroing of strided arrays, at once or as calls for a `Replay`."""

import ctypes
import functools
import math
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from adcc.runtime.native.calls import entry
from adcc.runtime.native.library import view_support

MOVE = "adcc_move"
_CHUNK_BYTES = 128 << 10
_CACHE_LINE = 64
_MAX_CHUNKS = 4096
_NUMPY_BYTES = 512 << 10  # NumPy is done with less than this sooner than a call can be planned and shared out.
_STREAM_BYTES = 16 << 20  # More than this will not stay in the cache, so zeroing goes around it.
_ITEM_SIZES = (8, 4, 2, 1)
_ADDRESSES = struct.Struct("2Q")
_DATA_OFFSET, _word_at = object.__basicsize__, ctypes.c_size_t.from_address

# How views.ll treats a row. The other kinds are the item sizes, for strided rows.
_COPY_ROW, _ZERO_ROW, _STREAM_ROW = -1, -2, -3


class Axis(NamedTuple):
    dst_stride: int
    src_stride: int
    extent: int


def address(array: np.ndarray) -> int:
    """`array.ctypes.data`, five times sooner: NumPy's C interface puts it first in the object."""
    return _word_at(id(array) + _DATA_OFFSET).value


def copy_call(dst: np.ndarray, src: np.ndarray) -> tuple[int, bytes]:
    """The function and argument block that copy `src` to `dst`, which the caller must keep alive and apart."""
    _check(dst, src)
    function, counts, layout = _plan(dst.shape, dst.itemsize, dst.strides, src.strides, _COPY_ROW)
    return function, counts + _ADDRESSES.pack(address(dst), address(src)) + layout


def zero_call(dst: np.ndarray) -> tuple[int, bytes]:
    """The function and argument block that zero `dst`, which the caller must keep alive."""
    _check(dst, dst)
    kind = _STREAM_ROW if dst.nbytes > _STREAM_BYTES else _ZERO_ROW
    function, counts, layout = _plan(dst.shape, dst.itemsize, dst.strides, (0,) * dst.ndim, kind)
    return function, counts + _ADDRESSES.pack(address(dst), view_support().address("adcc_zero")) + layout


def copy(dst: np.ndarray, src: np.ndarray) -> None:
    _check(dst, src)
    if dst.nbytes < _NUMPY_BYTES or np.may_share_memory(dst, src):
        np.copyto(dst, src)
    else:
        function, block = copy_call(dst, src)
        entry(function)(block)


def zero(dst: np.ndarray) -> None:
    if dst.size * _CACHE_LINE < _NUMPY_BYTES or _reach(dst.shape, dst.strides) < _NUMPY_BYTES:
        dst.fill(0)
    else:
        function, block = zero_call(dst)
        entry(function)(block)


@functools.lru_cache(maxsize=1024)
def _reach(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """About how many bytes pass through the cache, which for a column is a line for each item."""
    steps = [abs(stride) for extent, stride in zip(shape, strides, strict=True) if extent > 1]
    return math.prod(shape) * min([*steps, _CACHE_LINE])


def _check(dst: np.ndarray, src: np.ndarray) -> None:
    if dst.shape != src.shape or dst.dtype != src.dtype:
        raise ValueError(f"cannot copy {src.dtype} of shape {src.shape} to {dst.dtype} of shape {dst.shape}")
    if not dst.flags.writeable:
        raise ValueError("the destination array is read-only")
    if dst.dtype.hasobject:
        raise ValueError("native code cannot write an array of Python objects")


@functools.lru_cache(maxsize=1024)  # a simulation that steps in place saves the same few boxes at every launch
def _plan(
    shape: tuple[int, ...], itemsize: int, dst_strides: tuple[int, ...], src_strides: tuple[int, ...], dense_kind: int
) -> tuple[int, bytes, bytes]:
    """The function, and the parts of its block before and after the two addresses."""
    before, after = _words(shape, itemsize, dst_strides, src_strides, dense_kind)
    return view_support().address(MOVE), struct.pack("2q", *before), struct.pack(f"{len(after)}q", *after)


def move_words(itemsize: int, axes: Sequence[Axis], *, zeroes: bool) -> tuple[list[int], list[int]]:
    """For exported code, which has its own copy of `views.ll`: the words before and after the two addresses."""
    dst_strides, src_strides, shape = (tuple([axis[k] for axis in axes]) for k in range(3))
    return _words(shape, itemsize, dst_strides, src_strides, _ZERO_ROW if zeroes else _COPY_ROW)


def _words(
    shape: tuple[int, ...], itemsize: int, dst_strides: tuple[int, ...], src_strides: tuple[int, ...], dense_kind: int
) -> tuple[list[int], list[int]]:
    item = next(size for size in _ITEM_SIZES if itemsize % size == 0)
    dense_step = (item, item if dense_kind == _COPY_ROW else 0)
    within_element = Axis(*dense_step, itemsize // item)
    axes = merged_axes([within_element, *map(Axis, dst_strides, src_strides, shape)])
    axes += [Axis(0, 0, 1)] * (2 - len(axes))
    row = axes[0]
    is_dense = (row.dst_stride, row.src_stride) == dense_step and row.extent * item >= 64
    items = math.prod(axis.extent for axis in axes)
    chunks = min(max(_reach(shape, dst_strides) // _CHUNK_BYTES, min(items, 1)), _MAX_CHUNKS)
    return [chunks, items], [dense_kind if is_dense else item, len(axes), *(number for axis in axes for number in axis)]


def merged_axes(axes: Iterable[Axis]) -> list[Axis]:
    """The fewest axes that visit the same items, the one that moves least through the destination first."""
    merged: list[Axis] = []
    for axis in sorted((axis for axis in axes if axis.extent != 1), key=lambda axis: abs(axis.dst_stride)):
        if merged:
            dst_stride, src_stride, extent = merged[-1]
            if (axis.dst_stride, axis.src_stride) == (dst_stride * extent, src_stride * extent):
                merged[-1] = Axis(dst_stride, src_stride, extent * axis.extent)
                continue
        merged.append(axis)
    return merged
