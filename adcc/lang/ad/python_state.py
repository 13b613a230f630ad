"""Lets a custom backward function's kernels find in Python what its forward function's kernels did.

A tape restores the memory that it was lent. This restores the rest: captured values, and strided arrays, of which
kernels get copies.
"""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from adcc.parse.captures import Captures, Read
from adcc.parse.helpers import dependencies
from adcc.parse.source import MISSING
from adcc.parse.values import Record, Tensor, members_of
from adcc.tape.snapshot import Saved
from adcc.tape.steps import Launch


class _Variable(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    value: Any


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
