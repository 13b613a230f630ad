"""The Python variables that a forward pass moves, such as a step counter, so that each replay can move them again.

What only backward functions change is left alone: that would leak into the next pass.
"""

import dis
import functools
import operator
from collections import deque
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from adcc.driver.failures import is_users_file
from adcc.driver.inventory import is_users
from adcc.parse.source import MISSING
from adcc.parse.trace import is_internal

_MOST_HOLDERS, _LONGEST, _DEPTH = 256, 1 << 16, 6

# A holder with the name of a variable in it or, for a whole list, dictionary, set or cell, None.
Changes = list[tuple[Any, str | None, Any]]


class Variables:
    """`start` has the first value of each variable that has moved, and `end` its last."""

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}
        self._latest: dict[tuple[int, str | None], tuple[Any, str | None, Any]] = {}
        self._first: dict[tuple[int, str | None], tuple[Any, str | None, Any]] = {}
        self._attributes: dict[int, tuple[Any, dict[str, Any]]] = {}

    @property
    def start(self) -> Changes:
        return list(self._first.values())

    def now(self) -> Changes:
        """The present values of those that have moved."""
        return [(holder, name, _get(holder, name)) for holder, name, _ in self._first.values()]

    def watch(self, *roots: Any) -> None:
        """All that these functions and objects can reach through the user's code."""
        pending = deque((root, 0) for root in roots)
        while pending and len(self._latest) + len(self._attributes) < _MOST_HOLDERS:
            value, depth = pending.popleft()
            if isinstance(value, functools.partial | MethodType) or hasattr(type(value), "__func__"):
                pending += ((part, depth) for part in _bound_parts(value))
            elif isinstance(value, FunctionType) and hasattr(value, "__wrapped__") and is_internal(_home(value)):
                pending.append((value.__wrapped__, depth))
            elif id(value) not in self._seen and depth < _DEPTH and not isinstance(value, int | float | str):
                self._seen[id(value)] = value
                pending += ((part, depth + 1) for part in self._hold(value))

    def changes(self) -> Changes:
        """Since it was last asked."""
        found: Changes = []
        for key, (holder, name, before) in self._latest.items():
            if not _is_same(before, now := _get(holder, name), is_whole=name is None):
                self._first.setdefault(key, (holder, name, before))
                self._latest[key] = holder, name, now
                found.append((holder, name, now))
        for number, (holder, before) in self._attributes.items():
            if not _is_same(before, now := dict(vars(holder)), is_whole=True):
                self._attributes[number] = holder, now
                for name in [n for n in before | now if before.get(n, MISSING) is not now.get(n, MISSING)]:
                    if not name.startswith(("_adcc", "__")):
                        self._first.setdefault((number, name), (holder, name, before.get(name, MISSING)))
                        found.append((holder, name, now.get(name, MISSING)))
        self.watch(*[value for _, name, value in found if name and isinstance(value, list | deque | dict)])
        return found

    def _hold(self, value: Any) -> Iterable[Any]:
        """Starts watching it, and gives what it leads to."""
        if isinstance(value, FunctionType):
            if not (is_users_file(value.__code__.co_filename) or value.__code__.co_filename.startswith("<")):
                return ()
            names = [name for name in _global_names(value.__code__) if name in value.__globals__]
            for name in names:
                self._latest[id(value.__globals__), name] = value.__globals__, name, value.__globals__[name]
            return [*(value.__globals__[name] for name in names), *(value.__closure__ or ())]
        if isinstance(value, tuple):
            return value[:_MOST_HOLDERS]
        if isinstance(value, CellType) or (isinstance(value, list | deque | set | dict) and len(value) < _LONGEST):
            self._latest[id(value), None] = value, None, (held := _get(value, None))
            return list(held.values() if isinstance(held, dict) else held)[:_MOST_HOLDERS]
        if hasattr(value, "__dict__") and is_users(value):
            self._attributes[id(value)] = value, dict(vars(value))
            return () if isinstance(value, ModuleType) else [*vars(value).values(), *_kinds(value)]
        return ()


def apply(changes: Changes) -> None:
    for holder, name, value in changes:
        if isinstance(holder, CellType):
            holder.cell_contents = value[0] if value else None
        elif name is None:
            holder.clear()
            (holder.update if isinstance(holder, dict | set) else holder.extend)(value)
        elif isinstance(holder, type):
            if value is not MISSING:
                setattr(holder, name, value)
        elif value is MISSING:
            _names_of(holder).pop(name, None)
        else:
            _names_of(holder)[name] = value


def _names_of(holder: Any) -> Any:
    return holder if isinstance(holder, dict) else vars(holder)


def _get(holder: Any, name: str | None) -> Any:
    if name is not None:
        return _names_of(holder).get(name, MISSING)
    if isinstance(holder, CellType):
        try:
            return [holder.cell_contents]
        except ValueError:
            return []
    return dict(holder) if isinstance(holder, dict) else list(holder)


def _is_same(before: Any, now: Any, *, is_whole: bool) -> bool:
    if not is_whole:
        return before is now
    pair = (before.values(), now.values()) if isinstance(before, dict) else (before, now)
    return len(before) == len(now) and all(map(operator.is_, *pair))


def _home(function: FunctionType) -> str:
    return function.__globals__.get("__name__", "")


def _bound_parts(call: Any) -> list[Any]:
    if isinstance(call, functools.partial):
        return [call.func, *call.args, *call.keywords.values()]
    return [call.__func__, getattr(call, "__self__", None)]


def _kinds(value: Any) -> Iterable[type]:
    return value.__bases__ if isinstance(value, type) else [type(value)]


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (op.argval for op in dis.get_instructions(code) if op.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _global_names(inner)
