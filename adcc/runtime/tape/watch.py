"""The tape's knowledge of one piece of memory: what the backward pass will need, and saved copies of it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from adcc.runtime import memory
from adcc.runtime.boxes import Box, empty_box, intersection, is_empty, slices, union, whole_box


class Watch:
    """`arrays` are the values and, under second order, their tangents. `needed` is only ever changed in place."""

    def __init__(self, arrays: Sequence[np.ndarray], *, foreign: bool = False) -> None:
        self.arrays = [array if array.ndim else array[None] for array in arrays]
        self.foreign = foreign
        self.whole = whole_box(self.arrays[0].shape)
        self.needed = empty_box(self.arrays[0].ndim)
        self.restored = empty_box(self.arrays[0].ndim)
        self._latest: Saved | None = None

    def need(self, box: Box) -> None:
        if not is_empty(box):
            self.needed[:] = union(self.needed, box)

    def before_write(self, box: Box) -> Saved | None:
        """Saves what a write within the box could destroy."""
        overlap = intersection(self.needed, box)
        if overlap == self.needed:
            self.needed[:] = empty_box(self.arrays[0].ndim)
        return self.save(overlap)

    def save(self, box: Box) -> Saved | None:
        box = intersection(box, self.whole)
        if is_empty(box):
            return None
        self.restored = union(self.restored, box)
        if not (self.foreign and self._latest and self._latest.box == box and self._latest.is_current()):
            self._latest = Saved(self, box)
        return self._latest

    def present_state(self) -> Saved | None:
        """All that restoring could disturb."""
        return None if is_empty(self.restored) else Saved(self, self.restored)


class Saved:
    def __init__(self, watch: Watch, box: Box) -> None:
        self.box = box
        self._pairs = [(view, view.copy(order="K")) for view in (array[slices(box)] for array in watch.arrays)]

    @property
    def nbytes(self) -> int:
        return sum(copy.nbytes for _, copy in self._pairs)

    def is_current(self) -> bool:
        return all(memory.known_equal(view, copy) for view, copy in self._pairs)

    def restore(self) -> None:
        for view, copy in self._pairs:
            if view.flags.writeable or memory.on_device(view):
                memory.copy(view, copy)
            elif not self.is_current():
                # It changed, so it is a read-only view of memory that is writable.
                view.flags.writeable = True
                np.copyto(view, copy)
                view.flags.writeable = False
