"""Tells the next tape which parts of large gradients a backward pass has left zero, so that it need not clear them.

The adjoint of a store zeroes its element's gradient. So an element ends as zero if a launch surely stored to it before
any launch may have read it, as with all but the first step of a time axis. `sweep.py` collects both kinds of box.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from adcc.compiler.boxes import Box, difference, whole_box
from adcc.runtime.storage import Storage
from adcc.tape.watch import Watch

_MOST_BOXES = 32


@contextmanager
def noting_zeros(storages: Iterable[Storage], watches: Mapping[Storage, Watch]) -> Iterator[None]:
    """Around a backward pass that writes to these gradients only through the adjoints that the watches have seen.

    Whatever else writes to one resets its `dirty`, and so nothing is noted for it.
    """
    marked = []
    for storage in storages:
        before, storage.dirty = storage.dirty, None
        if (watch := watches.get(storage)) and (marks := watch.marks()):
            during = storage.dirty = [tuple(whole_box(storage.values.shape))]
            marked.append((storage, during, (*(during if before is None else before), *marks[0]), marks[1]))
    yield
    for storage, during, written, zeroed in marked:
        if storage.dirty is during:
            storage.dirty = _without(written, zeroed)


@functools.lru_cache(maxsize=256)
def _without(boxes: Sequence[Box], holes: Sequence[Box]) -> Sequence[Box] | None:
    """Boxes that do not overlap, or None if that takes many."""
    left: list[Box] = []
    for box in boxes:
        parts = [box]
        for hole in (*holes, *left):
            parts = [rest for part in parts for rest in difference(part, hole)]
        left += parts
        if len(left) > _MOST_BOXES:
            return None
    return tuple(left)
