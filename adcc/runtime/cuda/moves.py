"""A *move* copies one strided array of a device to another, fills it, adds to it, or takes its digest."""

import ctypes
import functools
import math
import struct
from collections.abc import Sequence

from adcc.runtime.cuda.queue import COPY, Move
from adcc.runtime.native.views import Axis, merged_axes

_HEAD = struct.Struct("=4Q3q")


def move_block(
    first_word: int,
    to: int,
    source: int,
    item: int,
    shape: Sequence[int],
    to_strides: Sequence[int],
    source_strides: Sequence[int],
    filling: int = 0,
    operation: int = COPY,
) -> bytes:
    """As `queue.Move` has it. If the address `source` is 0, the items become the bits of `filling`."""
    head = _HEAD.pack(first_word, to, source, filling, item, math.prod(shape), operation)
    return head + _axes(tuple(shape), tuple(to_strides), tuple(source_strides))


def read_move(address: int) -> tuple[int, int, int, int, tuple[Axis, ...]]:
    """Of the block of a copy or a fill: the destination, the source, the filling, the item's size and the axes."""
    move = Move.from_address(address)
    words = (ctypes.c_int64 * (3 * move.rank)).from_address(address + ctypes.sizeof(Move))
    axes = merged_axes(map(Axis, words[1::3], words[2::3], words[::3]))
    return move.to, move.source, move.filling % 2**64, move.item, tuple(axes)


@functools.lru_cache(maxsize=1024)
def _axes(shape: tuple[int, ...], to_strides: tuple[int, ...], source_strides: tuple[int, ...]) -> bytes:
    axes = merged_axes(map(Axis, to_strides, source_strides, shape))
    words = [len(axes), *(word for axis in axes for word in (axis.extent, axis.dst_stride, axis.src_stride))]
    return struct.pack(f"={len(words)}q", *words)
