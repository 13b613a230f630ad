"""Copies of memory that `kernel.grad` may need, within a budget of space and of time."""

import time
from collections import deque
from typing import Any

import numpy as np

from adcc.runtime import memory

MOST_HELD = 96 << 20
SMALL = 2 << 10  # an array that is quicker to copy than to account for
_FULL_CREDIT = 256 << 20
_CREDIT_PER_SECOND = 20e6  # about a hundredth of what can be copied in that time
_SAMPLED = 32


class Kept:
    """`array` becomes None when its room is needed. The `sample` still shows most changes."""

    __slots__ = ("array", "sample")

    def __init__(self, array: memory.Array | None, sample: Any = None) -> None:
        self.array, self.sample = array, sample


class Copies:
    """Each copy spends credit, which time earns slowly. So a program that never uses them soon stops paying."""

    def __init__(self) -> None:
        self._held: deque[tuple[Kept, int]] = deque()
        self._bytes = 0
        self.refill()

    def refill(self) -> None:
        self.credit: float = _FULL_CREDIT
        self._earned_at = time.monotonic()

    def earn(self) -> None:
        now = time.monotonic()
        self.credit = min(self.credit + (now - self._earned_at) * _CREDIT_PER_SECOND, _FULL_CREDIT)
        self._earned_at = now

    def spend(self, size: int) -> bool:
        if size > self.credit:
            return False
        self.credit -= size
        return True

    def keep(self, array: memory.Array) -> Kept:
        """The oldest copies make room for this one."""
        size = max(memory.in_use(array).nbytes, SMALL)
        if size > MOST_HELD or not self.spend(size):
            return Kept(None)
        self._shrink(MOST_HELD - size)
        kept = Kept(memory.copy(array))
        self._held.append((kept, size))
        self._bytes += size
        return kept

    def clear(self) -> None:
        self._shrink(0)
        self.refill()

    def _shrink(self, size: int) -> None:
        while self._bytes > size:
            kept, freed = self._held.popleft()
            kept.array = None
            self._bytes -= freed


def sample(array: memory.Array) -> bytes | None:
    """Of a C-contiguous array. A device is not asked, since that would mean waiting for it."""
    return array.ravel()[:: sample_step(array.size)].tobytes() if isinstance(array, np.ndarray) else None


def sample_step(size: int) -> int:
    return size // _SAMPLED | 1
