"""Lets a custom backward function's kernels find in Python what its forward function's kernels did.

A tape restores the memory that it was lent. This restores the rest: captured values, and strided arrays, of which
kernels get copies.
"""

import contextlib
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from adcc.parse.captures import Captures, Read
from adcc.parse.helpers import dependencies
from adcc.parse.source import MISSING
from adcc.parse.values import Record, Tensor, members_of
from adcc.tape.snapshot import Saved
from adcc.tape.steps import Launch

_copies: WeakValueDictionary[int, Saved] = WeakValueDictionary()  # by the id of the array


class _Variable(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    value: Any


class Contents:
    """What the lists, dicts, sets and NumPy arrays among a call's arguments hold. They stay the same objects, so that
    a backward function can leave results in them.
    """

    def __init__(self, arguments: Iterable[Any]) -> None:
        self._kept: dict[int, tuple[Any, Any]] = {}
        pending = list(arguments)
        while pending:
            value = pending.pop()
            if isinstance(value, tuple):
                pending += value
            elif id(value) not in self._kept and (held := _held(value)) is not None:
                self._kept[id(value)] = value, held
                if not isinstance(value, np.ndarray):
                    pending += held.values() if isinstance(held, dict) else held

    def forget_results(self) -> None:
        """Call it after the forward function. What that changed, it left for the backward function."""
        pending = [value for value, held in self._kept.values() if not _is_same(value, held)]
        self._kept |= Contents(pending)._kept

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for value, held in self._kept.values():
                if not _is_same(value, held):
                    undo.callback(_put, value, _held(value))
                    _put(value, held)
            yield


def _held(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return _copy_of(value) if value.dtype.kind in "biuf" else None
    if isinstance(value, Tensor) and isinstance(value._entries, list):
        return value._entries[:]
    return dict(value) if isinstance(value, dict) else list(value) if isinstance(value, (list, set, deque)) else None


def _copy_of(array: np.ndarray) -> Saved:
    """Calls that are given the same unchanged array share one copy."""
    saved = _copies.get(id(array))
    if saved is None or saved.pairs[0][0] is not array or not saved.is_current():
        saved = _copies[id(array)] = Saved([array])
    return saved


def _is_same(value: Any, held: Any) -> bool:
    if isinstance(held, Saved):
        return held.is_current()
    now = _held(value)
    pairs = (
        zip([*now, *now.values()], [*held, *held.values()], strict=True)
        if isinstance(now, dict)
        else zip(now, held, strict=True)
    )
    return len(now) == len(held) and all(a is b for a, b in pairs)


def _put(value: Any, held: Any) -> None:
    if isinstance(held, Saved):
        held.restore()
        return
    target = value._entries if isinstance(value, Tensor) else value
    target.clear()
    (target.update if isinstance(target, (dict, set)) else target.extend)(held)


class PythonState:
    """As it is now, as far as these launches depend on it."""

    def __init__(self, launches: Iterable[Launch]) -> None:
        self._variables: dict[tuple[int, Any], _Variable] = {}
        self._arrays: dict[int, tuple[np.ndarray, Saved]] = {}
        seen: set[Captures | None] = {None}
        for launch in launches:
            for original in (array.original for array in launch.arrays if array.original is not None):
                self._keep_contents(original)
            if (captures := launch.program.captures) not in seen:
                seen.add(captures)
                self._keep_reads(captures.reads.values() if captures else ())

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """What had to be changed for this is changed back afterwards."""
        with contextlib.ExitStack() as undo:
            for get, put, value in self._variables.values():
                with contextlib.suppress(LookupError, AttributeError, ValueError):  # it is gone
                    if (now := get()) is not value:
                        put(value)
                        undo.callback(put, now)
            for array, saved in self._arrays.values():
                if not saved.is_current():
                    undo.callback(Saved([array]).restore)
                    saved.restore()
            yield

    def _keep_reads(self, reads: Iterable[Read]) -> None:
        now: dict[Read, Any] = {}
        for read in reads:
            if read.function not in (getattr, operator.getitem):
                for function, (holder, key), _ in read.dependencies:
                    self._keep_contents(self._keep(function, holder, key))
                continue
            holder, key = (now.get(x, MISSING) if isinstance(x, Read) else x for x in read.operands[:2])
            if holder is not MISSING and key is not MISSING:
                now[read] = self._keep(read.function, holder, key)
                if read.taken is not MISSING or read.pinned is not MISSING:
                    self._keep_contents(now[read])

    def _keep(self, function: Callable[..., Any], holder: Any, key: Any) -> Any:
        """Returns what the holder has there."""
        try:
            value = function(holder, key)
        except (LookupError, AttributeError, ValueError):
            return MISSING
        computed = getattr(type(holder), key, None) if function is getattr else None
        if isinstance(computed, property):
            for inner, (owner, name), _ in dependencies(computed.fget, holder)[0]:
                self._keep_contents(self._keep(inner, owner, name))
        elif isinstance(holder, np.ndarray):
            if function is not getattr:
                self._keep_contents(holder[(*np.index_exp[key], ...)])
        elif function is getattr or isinstance(holder, (list, dict)):
            put = setattr if function is getattr else operator.setitem
            self._variables[id(holder), repr(key)] = _Variable(
                partial(function, holder, key), partial(put, holder, key), value
            )
        return value

    def _keep_contents(self, value: Any) -> None:
        parts = (
            value._entries if isinstance(value, Tensor) else members_of(value) if isinstance(value, Record) else value
        )
        if isinstance(parts, np.ndarray) and parts.dtype.kind in "biuf" and id(parts) not in self._arrays:
            self._arrays[id(parts)] = parts, Saved([parts])
        elif isinstance(parts, (list, tuple, dict)):
            for key in parts if isinstance(parts, dict) else range(len(parts)):
                self._keep_contents(self._keep(operator.getitem, parts, key))
