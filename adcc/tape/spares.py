"""Reuses the memory of saved copies. Faulting in new pages costs several times as much as the copy itself."""

import threading
from array import array as Words
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from adcc.runtime import memory, native
from adcc.runtime.monitors import monitors

_SMALLEST = 32 << 10
_MOST_KEPT = 256 << 20
_SLACK = 8  # on a device, at most one part in so many is taken before it is needed

_Form = tuple[object, ...]


class _Spares(threading.local):
    """A miss frees as much as it allocates, so spares never raise the peak."""

    def __init__(self) -> None:
        self._by_form: dict[_Form, list[np.ndarray]] = {}
        self._bytes = 0

    def take(self, form: _Form, size: int) -> np.ndarray | None:
        if arrays := self._by_form.get(form):
            self._bytes -= size
            return arrays.pop()
        self._shrink(self._bytes - size)
        return None

    def give_back(self, form: _Form, copies: list[np.ndarray]) -> None:
        kept = copies[: (_MOST_KEPT - self._bytes) // copies[0].nbytes]
        self._by_form.setdefault(form, []).extend(kept)
        self._bytes += len(kept) * copies[0].nbytes

    def _shrink(self, size: int) -> None:
        # Listing the items would allocate, and a garbage collection then may call `give_back`.
        for form, arrays in self._by_form.copy().items():
            while arrays and self._bytes > size:
                self._bytes -= arrays.pop().nbytes
            if not arrays:
                del self._by_form[form]


_spares = _Spares()


class Loan:
    """Its copies become spares when it is dropped, so whatever uses one must keep it alive."""

    def __init__(self) -> None:
        self._copies: dict[_Form, list[np.ndarray]] = {}
        self._on_device: list[object] = []
        self._device_bytes = 0

    @cached_property
    def stretch(self) -> Words:
        """Where the unused part of the latest `room` on a device starts and stops."""
        return Words("q", [0, 0])

    def __del__(self) -> None:
        for form, copies in self._copies.items():
            _spares.give_back(form, copies)

    def copy_of(self, view: memory.Array) -> memory.Array:
        if monitors:
            monitors[-1].holding(self, memory.in_use(view).nbytes)
        if view.nbytes < _SMALLEST or memory.on_device(view) or memory.reservation(view):
            return memory.copy(view)
        if (copy := _spares.take(form := (view.shape, view.strides, view.dtype), view.nbytes)) is None:
            copy = view.copy(order="K")
        else:
            native.copy(copy, view)
        self._copies.setdefault(form, []).append(copy)
        return copy

    def room(self, size: int, subject: Sequence[Any]) -> int:
        """The address of so many bytes, beside the array with which a watch's `subject` ends."""
        if memory.on_device(subject[-1]):
            device = subject[-1].device
            taken = max(size, min(self._device_bytes // _SLACK, device.largest_stretch) // size * size)
            owner, address = device.allocate(taken)
            self._on_device.append(owner)
            self._device_bytes += taken
            self.stretch[0], self.stretch[1] = address + size, address + taken
            return address
        if (array := _spares.take(form := (size,), size)) is None:
            array = np.empty(size, np.uint8)
        self._copies.setdefault(form, []).append(array)
        return native.address(array)
