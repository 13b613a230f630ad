"""The backward pass as a list of steps: native calls, with Python callbacks between them."""

from __future__ import annotations

from collections.abc import Callable

from adcc.runtime import native
from adcc.runtime.reports import deferred, raise_failure


class Reel:
    """Steps are added in forward order. Native ones are appended straight to `functions` and `blocks`."""

    def __init__(self) -> None:
        self.functions: list[int] = []
        self.blocks: list[bytes] = []
        self._callbacks: list[tuple[int, Callable[[], object]]] = []

    def add_callback(self, callback: Callable[[], object]) -> None:
        self._callbacks.append((len(self.blocks), callback))

    def rewind(self) -> None:
        """Runs the steps, last first."""
        stop = len(self.blocks)
        for start, callback in reversed(self._callbacks):
            self._run(start, stop)
            callback()
            stop = start
        self._run(0, stop)

    def _run(self, start: int, stop: int) -> None:
        if start < stop:
            blocks = self.blocks[start:stop][::-1]
            status, index = native.replay(self.functions[start:stop][::-1], blocks)
            if status or deferred:
                raise_failure(status, blocks[min(index, len(blocks) - 1)])
