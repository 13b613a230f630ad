"""NumPy arrays and tensors, which the host can change unseen. The only way to know is to compare with a copy."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from adcc.runtime import memory
from adcc.runtime.storage import Storage
from adcc.tape.snapshot import Saved


class LatestCopies(dict[Any, Saved]):
    """By storage, or by another key. Memory is copied again only if it has changed."""

    def current(self, key: Any, save: Callable[[], Saved]) -> Saved:
        if key not in self or not self[key].is_current():
            self[key] = save()
        return self[key]

    def of(self, storage: Storage) -> Saved:
        return self.current(storage, lambda: Saved([storage.values]))


class ForeignArrays:
    """Tells what the host put in them, which a replay must put there too, from what kernels computed."""

    def __init__(self) -> None:
        self.latest = LatestCopies()
        self.changing: dict[Storage, None] = {}  # those that the host has changed, and those that the owner adds
        self.passing: dict[Storage, int] = {}  # how many more changes each may have before it counts as `changing`
        self.given_bytes = 0
        self._computed: list[Storage] = []  # those that are as a kernel left them, by address; they do not overlap

    @contextmanager
    def lending(self, arrays: Sequence[Storage]) -> Iterator[list[Saved]]:
        """Around a step that uses the arrays. Gives what must be restored before it is replayed."""
        for array in arrays:
            self._stop_relying_on_overlaps(array)
        yield [saved for array in arrays if (saved := self._given(array))]
        for array in arrays:
            if array in self.changing and self.latest[array] is not self.latest.of(array):
                position = self._stop_relying_on_overlaps(array)
                self._computed[position : position + self._is_computed(array)] = [array]

    def let_pass(self, array: Storage) -> None:
        """What kernels write to it is kept as if the host had. So is its final value."""
        if array not in self.passing:
            self.passing[array] = 2
            self.given_bytes += array.values.nbytes

    def computed(self) -> dict[int, Saved]:
        """By the identity of their values: those that a replay is relied on to give, as kernels left them."""
        return {id(array.values): self.latest[array] for array in self._computed}

    def as_computed(self, values: memory.Array) -> Saved | None:
        """One entry of `computed`."""
        position = bisect_left(self._computed, memory.address(values), key=lambda other: other.addresses[0])
        return next((self.latest[a] for a in self._computed[position : position + 1] if a.values is values), None)

    def _span(self, array: Storage) -> slice:
        """The part of `_computed` that the array overlaps."""
        start, computed = array.addresses[0], self._computed
        first = bisect_right(computed, start, key=lambda other: other.addresses[0] + other.values.nbytes)
        return slice(first, bisect_left(computed, start + array.values.nbytes, key=lambda other: other.addresses[0]))

    def _is_computed(self, array: Storage) -> bool:
        return array in self._computed[self._span(array)]

    def _stop_relying_on_overlaps(self, array: Storage) -> int:
        """What is put into this array goes into other views of its memory too, so a replay will not give them.

        Returns the array's place in `_computed`.
        """
        span = self._span(array)
        self.given_bytes += sum(other.values.nbytes for other in self._computed[span] if other is not array)
        self._computed[span] = [other for other in self._computed[span] if other is array]
        return span.start

    def _given(self, array: Storage) -> Saved | None:
        earlier, latest = self.latest.get(array), self.latest.of(array)
        if latest is earlier:
            return None if self._is_computed(array) else latest
        self.given_bytes += array.values.nbytes
        if earlier is not None:
            if self.passing.get(array):
                self.passing[array] -= 1
            else:
                self.changing[array] = None
            del self._computed[self._span(array)]
        return latest
