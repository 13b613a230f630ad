"""Device memory that repeated work finds at the same addresses, as a CUDA graph needs, with no call to the driver."""

import heapq
from collections import deque
from collections.abc import Callable

from adcc.runtime.cuda.driver import Driver

_SPARE_BYTES = 64 << 20


class Block:
    """It may die on any thread and between any two lines, so its death is only noted then."""

    __slots__ = ("_dead", "_entry")

    def __init__(self, dead: deque[tuple[int, int]], size: int, address: int) -> None:
        self._dead, self._entry = dead, (size, address)

    def __del__(self) -> None:
        self._dead.append(self._entry)


class Heap:
    """Of the spare blocks of a size, it hands out the lowest. `flush` sends all work that may still name them."""

    def __init__(self, driver: Driver, flush: Callable[[], None]) -> None:
        self._driver, self._flush = driver, flush
        self._spares: dict[int, list[int]] = {}  # addresses, by size
        self._owners: dict[int, object] = {}
        self._dead: deque[tuple[int, int]] = deque()
        self._bytes = 0

    @property
    def spare_bytes(self) -> int:
        while self._dead:
            size, address = self._dead.popleft()
            heapq.heappush(self._spares.setdefault(size, []), address)
            self._bytes += size
        return self._bytes

    def allocate(self, size: int) -> tuple[Block, int]:
        """Raises MemoryError."""
        if self.spare_bytes and self._spares.get(size):
            self._bytes -= size
            address = heapq.heappop(self._spares[size])
        else:
            self.shrink(max(self._bytes - size, _SPARE_BYTES))  # so that spares hardly raise the peak
            address = self._from_driver(size)
        return Block(self._dead, size, address), address

    def _from_driver(self, size: int) -> int:
        try:
            owner, address = self._driver.allocate(size)
        except MemoryError:
            self.shrink(0)
            owner, address = self._driver.allocate(size)
        self._owners[address] = owner
        return address

    def shrink(self, limit: int) -> None:
        if self.spare_bytes > limit:
            self._flush()
        for size, spares in list(self._spares.items()) if self._bytes > limit else ():
            while spares and self._bytes > limit:
                del self._owners[spares.pop()]
                self._bytes -= size
            if not spares:
                del self._spares[size]
