"""Reuses the memory of saved copies. Faulting in new pages costs several times as much as the copy itself."""

from __future__ import annotations

import threading

import numpy as np

from adcc.runtime import memory

_SMALLEST = 32 << 10
_MOST_KEPT = 256 << 20


class _Spares(threading.local):
    """A miss frees as much as it allocates, so spares never raise the peak."""

    def __init__(self) -> None:
        self._by_form: dict[object, list[np.ndarray]] = {}
        self._bytes = 0

    def copy_of(self, view: memory.Array) -> memory.Array:
        if view.nbytes < _SMALLEST or memory.on_device(view):
            return view.copy(order="K")
        if arrays := self._by_form.get((view.shape, view.strides, view.dtype)):
            copy = arrays.pop()
            self._bytes -= copy.nbytes
            np.copyto(copy, view)
            return copy
        self._shrink(self._bytes - view.nbytes)
        return view.copy(order="K")

    def give_back(self, view: memory.Array, copy: memory.Array) -> None:
        if _SMALLEST <= copy.nbytes <= _MOST_KEPT - self._bytes and not memory.on_device(view):
            self._by_form.setdefault((view.shape, view.strides, view.dtype), []).append(copy)
            self._bytes += copy.nbytes

    def _shrink(self, size: int) -> None:
        # Listing the items would allocate, and a garbage collection then may call `give_back`.
        for form, arrays in self._by_form.copy().items():
            while arrays and self._bytes > size:
                self._bytes -= arrays.pop().nbytes
            if not arrays:
                del self._by_form[form]


spares = _Spares()
