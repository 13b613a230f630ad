"""Putting things back as they were: pieces of arrays, the random stream, and whole storages with their derivatives."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from adcc.ir.nodes import DUAL, GRAD
from adcc.runtime import memory
from adcc.runtime.config import settings
from adcc.runtime.storage import Storage
from adcc.tape.spares import Loan


class Saved:
    """Each view with a copy of it. Many can share a `loan`, so that their memory is given back in one go."""

    def __init__(self, views: Sequence[memory.Array], loan: Loan | None = None) -> None:
        self._loan = loan or Loan()
        self.pairs = [(view, self._loan.copy_of(view)) for view in views]

    def is_current(self) -> bool:
        return bool(self.pairs) and all(memory.known_equal(view, copy) for view, copy in self.pairs)

    def restore(self) -> None:
        for view, copy in self.pairs:
            memory.put_back(view, copy)


class RandomState:
    """Where the stream of launches' seeds stands and, `of_host`, Python's, NumPy's and PyTorch's global generators."""

    def __init__(self, *, of_host: bool = False) -> None:
        self._launches = settings.launches_with_random
        self._host = (random.getstate(), np.random.get_state()) if of_host else None
        self._torch = sys.modules["torch"].get_rng_state() if of_host and sys.modules.get("torch") else None

    def restore(self) -> None:
        settings.launches_with_random = self._launches
        if self._host:
            random.setstate(self._host[0])
            np.random.set_state(self._host[1])
        if self._torch is not None:
            sys.modules["torch"].set_rng_state(self._torch)

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Launches in the block draw what they would have drawn then. Later ones are not affected."""
        with Snapshot():
            settings.launches_with_random = self._launches
            yield


class Snapshot:
    """The random stream, and the storages that are added. As a context manager, it restores them on exit."""

    def __init__(self, *, of_host: bool = False) -> None:
        self.random = RandomState(of_host=of_host)
        self.values: dict[Storage, np.ndarray] = {}
        self._kept: list[tuple[Storage, list[np.ndarray | None], dict[int, np.ndarray]]] = []

    def __enter__(self) -> Snapshot:
        return self

    def __exit__(self, *details: object) -> None:
        self.restore()

    def add(self, storage: Storage, channels: Iterable[int] = (0,)) -> None:
        """Keeps the contents of these channels. Those that the storage gains later will be dropped."""
        copies = {c: memory.copy(array) for c in channels if (array := storage.channels[c]) is not None}
        self._kept.append((storage, storage.channels[:], copies))
        if 0 in copies:
            self.values.setdefault(storage, copies[0])

    def add_and_clear(self, storage: Storage) -> None:
        """Keeps the values and the gradient, which it zeroes."""
        self.add(storage, (0, GRAD))
        if storage.channels[GRAD] is not None:
            memory.zero(storage.channel(GRAD))

    def isolate(self, storage: Storage) -> None:
        """Keeps the values, and gives the storage new derivatives, which cost nothing until they are touched."""
        if storage.foreign:  # Python reaches a tensor's gradient as `.grad`, so that stays where it is
            self.add_and_clear(storage)
        else:
            self.add(storage)
        for channel in (DUAL, GRAD | DUAL) if storage.foreign else (GRAD, DUAL, GRAD | DUAL):
            if (array := storage.channels[channel]) is not None:
                storage.attach(channel, memory.zeros_like(array))

    def restore(self) -> None:
        self.random.restore()
        self.restore_memory()

    def restore_memory(self) -> None:
        # Last first, since a storage may be a view of one that was added before it had changed.
        for storage, channels, copies in reversed(self._kept):
            for channel, array in enumerate(channels):
                if (0 if array is None else memory.address(array)) != storage.addresses[channel]:
                    storage.attach(channel, array)
            for channel, copy in () if storage.has_moved else copies.items():
                memory.put_back(storage.channel(channel), copy)
