"""Lets a launch skip the checks of its arguments when it differs from an earlier one only in its scalars.

Packing the scalars checks those.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from ctypes import addressof, c_char
from typing import Any

from numpy import ndarray

from adcc.lang.compiled import Compiled
from adcc.lang.parameters import Arguments, Parameter
from adcc.parse.memory import Memory
from adcc.runtime.program import PackedArrays, SameArrays, this_thread

NO_SHORTCUT = object()
_MOST_PLACES = 256  # a caller may pass new memory every time

_first_byte: Callable[[Any], c_char] = c_char.from_buffer


_Shortcut = tuple[Compiled, Any, tuple[int, ...], list[Any]]  # with the arrays, their extents, and weak references


class Shortcuts:
    """Templates and ndarrays are known by their ids, and NumPy arrays by where they lie."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        others = [k for k, part in enumerate(parameters) if part.kind != "scalar"]
        self._arity = len(parameters)
        self._kinds = [parameters[k].kind for k in others]
        self._scalars_of = _getter([k for k in range(len(parameters)) if k not in others])
        self._others_of = _getter(others)
        self._by_id: dict[Hashable, _Shortcut] = {}
        self._by_place: dict[Hashable, _Shortcut] = {}

    def launch(self, args: tuple[Any, ...]) -> Any:
        """What the kernel returns, or `NO_SHORTCUT`."""
        if len(args) != self._arity:
            return NO_SHORTCUT
        others = self._others_of(args)
        known = self._by_id.get(tuple(map(id, others))) if self._by_id else None
        if known is None and self._by_place and this_thread.context is None:
            known = self._by_place.get(_places(others))
        if known is None:
            return NO_SHORTCUT
        compiled, arrays, extents, _ = known
        numbers = compiled.program.launch(self._scalars_of(args) + extents, arrays)
        return None if compiled.result is None else compiled.returned(numbers)

    def add(self, args: tuple[Any, ...], compiled: Compiled, arguments: Arguments) -> None:
        if len(args) != self._arity or (arguments.has_foreign and this_thread.context is not None):
            return
        others, extents = self._others_of(args), tuple(arguments.extents)
        if not all(map(_stays_the_same, self._kinds, others)):
            return
        arrays: Any
        if not arguments.has_foreign:
            table, key, arrays = self._by_id, tuple(map(id, others)), SameArrays(arguments.arrays)
        elif arguments.copies or compiled.program.backend.on_device or (key := _places(others)) is None:
            return
        else:
            table, arrays = self._by_place, PackedArrays.of(arguments.arrays)
            if len(table) >= _MOST_PLACES:
                table.clear()
        # An id may be reused once its owner is gone.
        mortal = [other for other, kind in zip(others, self._kinds, strict=True) if _may_die(kind, other)]
        watchers = [weakref.ref(other, lambda _: table.pop(key, None)) for other in mortal]
        table[key] = compiled, arrays or (), extents, watchers


def _getter(positions: list[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def _places(others: tuple[Any, ...]) -> Any:
    """None if a NumPy array is empty, read-only or not contiguous."""
    try:
        return tuple([(addressof(_first_byte(a)), a.shape, a.dtype) if type(a) is ndarray else id(a) for a in others])
    except (TypeError, ValueError):
        return None


def _stays_the_same(kind: str, value: Any) -> bool:
    if kind == "array":
        return type(value) is ndarray or isinstance(value, Memory)
    # Only a template that is equal to nothing but itself is the very one that its compilation keeps alive.
    return kind == "template" and type(value).__eq__ is object.__eq__ and type(value).__hash__ is object.__hash__


def _may_die(kind: str, value: Any) -> bool:
    return kind == "array" and type(value) is not ndarray
