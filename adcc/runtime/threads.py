"""Who takes over, or is told of, what each thread launches. A `program` is a `Program`."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from adcc.runtime.storage import Storage


class Interceptor(Protocol):
    """Takes over a thread's launches; see `tape/context.py`."""

    def launch(self, program: Any, scalars: Sequence[Any], arrays: Sequence[Storage]) -> Sequence[Any]: ...

    def launch_adjoint(self, program: Any, scalars: Sequence[Any], arrays: Sequence[Storage]) -> None: ...


class Scope(Protocol):
    """Is told what a custom gradient's functions do on a tape; see `chains/scopes.py`."""

    def launching(self, program: Any, scalars: Sequence[Any], arrays: Sequence[Storage]) -> list[Any]:
        """Gives the launch's inputs, to which its seed must be added."""

    def write(self, storage: Storage, index: tuple[int, ...] | None) -> None: ...


class Interposer(Protocol):
    """Shows earlier values to a custom backward function off a tape; see `chains/functions.py`."""

    def launching(
        self, program: Any, scalars: Sequence[Any], arrays: Sequence[Storage]
    ) -> AbstractContextManager[bool]:
        """Gives whether it changed any."""

    def reading(self, storage: Storage, index: tuple[int, ...] | None) -> AbstractContextManager[bool]: ...


class _PerThread(threading.local):
    context: Interceptor | None = None
    scope: Scope | None = None
    interposer: Interposer | None = None
    seed = 0  # of the latest launch that drew random numbers


this_thread = _PerThread()
interposers: list[Interposer] = []  # of all threads, since this is quicker to test than `this_thread`
