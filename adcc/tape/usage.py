"""Which elements the launches so far have used. Worked out only when the host writes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from adcc.compiler.boxes import is_empty, slices
from adcc.runtime.storage import Storage
from adcc.tape.steps import Step, launches


class Usage:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._used = np.zeros(storage.values.shape or (1,), bool)
        self._steps_seen = 0
        self._boxes_seen: set[tuple[int, ...]] = set()

    def add(self, where: Any) -> None:
        self._used.reshape(self._storage.values.shape)[where] = True

    def hidden_by_write(self, journal: Sequence[Step], index: tuple[int, ...] | None) -> Any:
        """The used elements among those written, as a subscript, or None."""
        for step in launches(journal[self._steps_seen :]):
            for buffer, storage in (step.storages if step.arrays else step.program.fields).items():
                if storage is self._storage:
                    self._mark({tuple(box_of(*step.inputs)) for box_of in step.program.uses.get(buffer, ())})
        self._steps_seen, used = len(journal), self._used.reshape(self._storage.values.shape)
        if index is not None:
            return index if used[index] else None
        return None if not used.any() else ... if used.all() else used.copy()

    def _mark(self, boxes: set[tuple[int, ...]]) -> None:
        for box in boxes - self._boxes_seen:
            if not is_empty(box):
                self._used[slices(box)] = True
        self._boxes_seen |= boxes
