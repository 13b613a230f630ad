"""Tells the open tape what the host does to field memory. `lang` calls these for every access from Python."""

from __future__ import annotations

from typing import Any

from adcc.runtime.storage import Storage


def read_element(storage: Storage, channel: int, index: tuple[int, ...]) -> Any:
    """One scalar as a Python number. `index` is in bounds, from 0, and covers the element's axes too."""
    return storage.channel(channel)[index].item()


def write_element(storage: Storage, channel: int, index: tuple[int, ...], value: Any) -> None:
    """Pass the user's number as it is: on a tape, its type tells `x[i] += c` from `x[i] = c`."""
    storage.channel(channel)[index] = value


def read_all(storage: Storage, channel: int) -> Any:
    """A C-ordered copy."""
    return storage.channel(channel).copy(order="C")


def write_all(storage: Storage, channel: int, values: Any) -> None:
    """Assigns anything that NumPy can broadcast to the storage's shape."""
    storage.channel(channel)[...] = values
