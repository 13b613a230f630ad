"""Successive contents of a NumPy array or a tensor that differ in few elements, kept as their differences."""

from collections.abc import Callable, Sequence

import numpy as np

from adcc.runtime import memory
from adcc.runtime.commands import Restore
from adcc.runtime.memory import bits
from adcc.tape.snapshot import Saved

_FEW = 16  # a difference is kept if at most one element in this many changed

_Change = list[tuple[np.ndarray, np.ndarray]]  # for each view: places in C order, and the bits that flip there


class Versions:
    """They start from a full copy. One more copy moves from version to version, as restoring needs it."""

    def __init__(self, first: Saved) -> None:
        self._first = first
        self._views = [view for view, _ in first.pairs]
        self._moving: Sequence[np.ndarray] = ()
        self._changes: list[_Change] = []
        self._at = 0

    def add(self, admit: Callable[[int], bool]) -> Saved | Restore | None:
        """What puts the present contents back. None if they need a full copy. `admit` is told of the bytes it takes."""
        self._move_to(len(self._changes))
        latest = self._moving or [copy for _, copy in self._first.pairs]
        masks = [bits(view) != bits(copy) for view, copy in zip(self._views, latest, strict=True)]
        count = sum(map(np.count_nonzero, masks))
        if not masks or count * _FEW > sum(mask.size for mask in masks):
            return None
        if count:
            admit(count * (8 + latest[0].itemsize) + (0 if self._moving else sum(copy.nbytes for copy in latest)))
            self._moving = self._moving or [copy.copy(order="C") for copy in latest]
            triples = zip(self._views, latest, masks, strict=True)
            self._changes.append([(np.flatnonzero(mask), bits(a)[mask] ^ bits(b)[mask]) for a, b, mask in triples])
        return Restore(self._restore, len(self._changes)) if self._changes else self._first

    def _restore(self, version: int) -> None:
        self._move_to(version)
        for view, copy in zip(self._views, self._moving, strict=True):
            memory.put_back(view, copy)

    def _move_to(self, version: int) -> None:
        for change in self._changes[min(self._at, version) : max(self._at, version)]:
            for copy, (places, flips) in zip(self._moving, change, strict=True):
                bits(copy).reshape(-1)[places] ^= flips
        self._at = version
