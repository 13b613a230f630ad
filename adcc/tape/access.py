"""`lang` reaches memory through these alone. An `index` is in bounds, from 0, and covers the element's axes too."""

from typing import Any

from numpy import ndarray

from adcc.ir.nodes import GRAD
from adcc.runtime.log import INLINE, UNKNOWN, log
from adcc.runtime.storage import Storage
from adcc.runtime.threads import interposers, this_thread
from adcc.runtime.watchers import watchers
from adcc.tape.context import read, write

_watched, _entries = log.watched.get, log.entries
_MOST_READS = 4096


def host_read(storage: Storage, channel: int, index: tuple[int, ...] | None = None, read: Any = read) -> Any:
    """Off a tape, `read` takes the values."""
    context: Any = this_thread.context
    if context is not None:
        return context.host_read(storage, channel, index)
    if watchers:
        watchers[-1].reading(storage, channel, index)
    if not channel and (track := _watched(id(storage))) is not None:
        if index is None:
            track.read_at = log.base + (len(_entries) >> 1)
        elif len(reads := track.reads) < _MOST_READS:
            reads[index] = log.base + (len(_entries) >> 1)
        else:
            track.reads = {None: log.end}
        if interposers and this_thread.interposer:
            with this_thread.interposer.reading(storage, index):
                return read(storage, channel, index)
    return read(storage, channel, index)


def host_write(storage: Storage, channel: int, index: tuple[int, ...] | None, value: Any) -> None:
    """Pass the user's value as it is: on a tape, it may carry a derivative."""
    context: Any = this_thread.context
    track = _watched(id(storage))
    if context is not None:
        if not channel:
            if track is not None:
                log.write_unseen(track, index)
            if this_thread.scope is not None:
                this_thread.scope.write(storage, index)
        return context.host_write(storage, channel, index, value)
    if watchers:
        watchers[-1].writing(storage, channel, index, value)
    if track is not None:
        if channel:
            if log.calls and channel == GRAD:
                log.write_gradient(track, index, value)
        elif track.left <= 0 or storage.on_device:
            log.write(track, index, value)
        elif not track.is_chained:
            track.left -= 1
            extend = track.extend
            extend((track, UNKNOWN))
        elif index is not None or type(value) is not ndarray:
            track.left -= 1
            extend = track.extend
            extend((track, (index, value, track.read_at, track.element_read_at(index))))
        elif value.nbytes <= INLINE:
            track.left -= 1
            extend = track.extend
            extend((track, (None, value.tobytes(), track.read_at, -1, value.dtype, value.shape)))
        else:
            log.write(track, index, value)
    if channel:
        return write(storage, channel, index, value)
    storage.values[... if index is None else index] = value
    return None
