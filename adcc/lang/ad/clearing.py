"""Zeroing the derivatives of all fields."""

from adcc.ir.nodes import GRAD
from adcc.lang import registry
from adcc.runtime import claims
from adcc.runtime.log import log
from adcc.runtime.storage import Storage
from adcc.runtime.watchers import watchers


def clear_all_gradients() -> None:
    """Zeroes the gradient of every field but those that another live thread's tape used last. Arrays keep theirs."""
    clear_channel(GRAD)
    log.note_cleared()
    for watcher in watchers[-1:]:
        watcher.cleared()


def clear_channel(channel: int) -> dict[Storage, int]:
    """Returns what it left, because another thread is using it."""
    return claims.clear_unclaimed([field._storage for field in registry.live_fields()], channel)
