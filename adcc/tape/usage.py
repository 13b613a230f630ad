"""Which elements the launches so far have used. Worked out only when the host writes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from adcc.compiler.boxes import is_empty, slices
from adcc.runtime.storage import Storage
from adcc.tape.recording import Recording

# What was launched, with its inputs, its arrays and its scratch memory.
Launch = tuple[Recording, Sequence[Any], Sequence[Storage], Any]


class Usage:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._used = np.zeros(storage.values.shape or (1,), bool)
        self._launches_seen = 0
        self._boxes_seen: set[tuple[int, ...]] = set()

    def mask(self, launches: Sequence[Launch]) -> np.ndarray:
        for recording, inputs, arrays, _ in launches[self._launches_seen :]:
            for buffer, storage in zip(recording.buffers, recording.storages(arrays), strict=True):
                if storage is self._storage:
                    self._mark({tuple(box_of(*inputs)) for box_of in recording.program.uses.get(buffer, ())})
        self._launches_seen = len(launches)
        return self._used.reshape(self._storage.values.shape)

    def _mark(self, boxes: set[tuple[int, ...]]) -> None:
        for box in boxes - self._boxes_seen:
            if not is_empty(box):
                self._used[slices(box)] = True
        self._boxes_seen |= boxes
