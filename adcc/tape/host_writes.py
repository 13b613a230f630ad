"""What a write by the host does to the derivatives of the elements that it changes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

from adcc.ir.nodes import DUAL, GRAD
from adcc.runtime.storage import Storage
from adcc.tape.undo import Forward
from adcc.tape.usage import Launch, Usage


class HostWrites:
    """`launches` is the tape's own list, which grows."""

    def __init__(self, launches: Sequence[Launch], duals: bool) -> None:
        self._launches = launches
        self._duals = duals
        self._usages: dict[Storage, Usage] = {}

    def scale_derivatives(
        self, track: Forward, storage: Storage, index: tuple[int, ...] | None, slope: float | None
    ) -> None:
        """A plain write is a new input. It hides the old value only from launches that came before it."""
        if slope is None and not self._launches and storage not in self._usages:
            return
        if storage not in self._usages:
            self._usages[storage] = Usage(storage)
        used, where = self._usages[storage].mask(self._launches), cast(Any, index)
        if slope is not None:
            used[where] = True
        elif not (used.any() if index is None else used[index]):
            return
        elif index is None:
            where = ... if used.all() else used.copy()

        def scale(channel: int) -> None:
            array = storage.channel(channel)
            array[where] = array[where] * slope if slope else 0

        track.on_rewind(partial(scale, GRAD))
        if self._duals:
            track.write(storage, index, partial(scale, DUAL))
            track.on_rewind(partial(scale, GRAD | DUAL))
