"""Reuses the memory of saved copies. Faulting in new pages costs several times as much as the copy itself."""

import threading

import numpy as np

from adcc.runtime import memory, native
from adcc.runtime.monitors import monitors

_SMALLEST = 32 << 10
_MOST_KEPT = 256 << 20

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

    def __del__(self) -> None:
        for form, copies in self._copies.items():
            _spares.give_back(form, copies)

    def copy_of(self, view: memory.Array) -> memory.Array:
        if monitors:
            monitors[-1].holding(self, view.nbytes)
        if view.nbytes < _SMALLEST or memory.on_device(view):
            return view.copy(order="K")
        if (copy := _spares.take(form := (view.shape, view.strides, view.dtype), view.nbytes)) is None:
            copy = view.copy(order="K")
        else:
            native.copy(copy, view)
        self._copies.setdefault(form, []).append(copy)
        return copy

    def room(self, size: int) -> int:
        """The address of so many bytes."""
        if (array := _spares.take(form := (size,), size)) is None:
            array = np.empty(size, np.uint8)
        self._copies.setdefault(form, []).append(array)
        return native.address(array)
