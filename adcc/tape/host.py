"""The host's access to field memory, through the open tape if there is one. `lang` uses nothing else."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from adcc.runtime.storage import Storage
from adcc.tape.context import current, read, write


def read_element(storage: Storage, channel: int, index: tuple[int, ...] | None) -> Any:
    """One scalar as a Python number. `index` is in bounds, from 0, and covers the element's axes too."""
    context = current()
    return read(storage, channel, index) if context is None else context.host_read(storage, channel, index)


def write_element(storage: Storage, channel: int, index: tuple[int, ...] | None, value: Any) -> None:
    """Pass the user's number as it is: on a tape, its type tells `x[i] += c` from `x[i] = c`."""
    context = current()
    (write if context is None else context.host_write)(storage, channel, index, value)


def read_all(storage: Storage, channel: int) -> Any:
    """A C-ordered copy."""
    return read_element(storage, channel, None)


def write_all(storage: Storage, channel: int, values: Any) -> None:
    """Assigns anything that NumPy can broadcast to the storage's shape."""
    write_element(storage, channel, None, values)


def note_constants(numbers: Iterable[Any], destination: str) -> None:
    """The numbers are about to go into an array, where a tape could no longer tell that it made them."""
    if context := current():
        for number in numbers:
            context.note_constant(number, destination)
