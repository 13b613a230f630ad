"""`lang` reaches memory through these alone. An `index` is in bounds, from 0, and covers the element's axes too."""

from typing import Any

from adcc.runtime.storage import Storage
from adcc.tape.context import current, read, write


def host_read(storage: Storage, channel: int, index: tuple[int, ...] | None = None) -> Any:
    context = current()
    return (read if context is None else context.host_read)(storage, channel, index)


def host_write(storage: Storage, channel: int, index: tuple[int, ...] | None, value: Any) -> None:
    """Pass the user's value as it is: on a tape, it may carry a derivative."""
    context = current()
    (write if context is None else context.host_write)(storage, channel, index, value)
