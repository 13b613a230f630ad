"""Lets a program run, and be differentiated, without leaving a trace."""

from __future__ import annotations

import numpy as np

from adcc.ir.nodes import GRAD
from adcc.runtime.config import settings
from adcc.runtime.storage import Storage


class Sandbox:
    """A storage that is added gets new, zeroed derivatives. On exit it has its old ones again, and its old values."""

    def __init__(self) -> None:
        self._gradients_of_tensors: dict[Storage, np.ndarray] = {}
        self._originals: list[tuple[Storage, np.ndarray, list[np.ndarray | None], list[int]]] = []

    def __enter__(self) -> Sandbox:
        self._launches_with_random = settings.launches_with_random
        return self

    def add(self, storage: Storage) -> None:
        self._originals.append((storage, storage.values.copy(order="K"), storage.channels[:], storage.addresses[:]))
        for channel, array in enumerate(storage.channels):
            if channel == GRAD and array is not None and storage.foreign:  # Python reaches it as `tensor.grad`
                self._gradients_of_tensors[storage] = array.copy()
                array.fill(0)
            elif channel and array is not None:
                storage.channels[channel] = None
                storage.channel(channel)

    def __exit__(self, *details: object) -> None:
        settings.launches_with_random = self._launches_with_random
        for storage, values, channels, addresses in reversed(self._originals):
            storage.channels[:], storage.addresses[:] = channels, addresses
            if storage.has_moved:
                continue
            if storage in self._gradients_of_tensors:
                storage.channel(GRAD)[...] = self._gradients_of_tensors[storage]
            if storage.values.flags.writeable:
                storage.values[...] = values
