"""Keeps one thread's tape from clearing the derivatives that another thread is working with."""

import os
import threading
from collections.abc import Iterable

from adcc.ir.nodes import GRAD
from adcc.runtime import memory
from adcc.runtime.clearing import clear_gradient
from adcc.runtime.storage import Storage

_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def claim(storage: Storage) -> None:
    with _lock:
        storage.claimant = threading.current_thread()


def clear_unclaimed(storages: Iterable[Storage], channel: int) -> dict[Storage, int]:
    """Zeroes the channel, but for storages that another live thread used last. Returns those, with the channel."""
    me, spared = threading.current_thread(), {}
    with _lock:
        for storage in storages:
            if (array := storage.channels[channel]) is None:
                continue
            if storage.claimant is None or storage.claimant is me or not storage.claimant.is_alive():
                if channel == GRAD:
                    clear_gradient(storage)
                    storage.leftover = False
                else:
                    memory.zero(array)
            else:
                spared[storage] = channel
    return spared
