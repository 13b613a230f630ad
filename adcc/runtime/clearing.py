"""Zeroes a field's gradient, but for the parts that are known to be zero already (see `Storage.dirty`)."""

import functools
import math
from collections.abc import Sequence

from adcc.compiler.boxes import Box, view_of
from adcc.ir.nodes import GRAD
from adcc.runtime import memory
from adcc.runtime.storage import Storage

_CALL = 16 << 10  # bytes that could be zeroed in the time that starting on another box takes
_SCATTERED = 2 * memory.CACHE_LINE  # the same for another row of one


def clear_gradient(storage: Storage) -> None:
    dirty, gradient = storage.dirty, storage.channel(GRAD)
    if dirty is None or (dirty and _cost(tuple(dirty), gradient.strides) >= gradient.nbytes):
        memory.zero(gradient)
    else:
        for box in dirty:
            memory.zero(view_of(gradient, box))
    storage.dirty = ()


@functools.lru_cache(maxsize=256)
def _cost(boxes: Sequence[Box], strides: tuple[int, ...]) -> int:
    """In bytes of dense memory."""
    total = 0
    for box in boxes:
        axes = sorted(
            zip(strides, [high - low + 1 for low, high in zip(box[::2], box[1::2], strict=True)], strict=False)
        )
        run = axes[0][0] if axes else 0
        while axes and axes[0][0] == run:
            run *= axes.pop(0)[1]
        total += _CALL + (run + _SCATTERED) * math.prod(extent for _, extent in axes)
    return total
