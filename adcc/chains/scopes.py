"""`kernel.grad` in a custom backward function on a tape. Its chain is that call's own launches."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from adcc.chains.chain import Chain
from adcc.chains.history import History
from adcc.runtime import memory
from adcc.runtime.copies import SMALL, Kept, sample
from adcc.runtime.log import COPY, Log
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.runtime.threads import this_thread

_MOST_HELD = 16 << 20  # by all scopes: a custom gradient is often there to save memory
_held = [0]


class Scope:
    """Keeps plain tuples, since most are never asked. It copies only what a launch both reads and overwrites."""

    def __init__(self, earlier: Scope | None = None) -> None:
        self._steps: list[tuple[Any, ...]] = earlier._steps[:] if earlier else []
        self._chain: Chain | None = None

    def restarted(self) -> Scope:
        """The checker may call a forward function again."""
        self._steps, self._chain = [], None
        return self

    @contextmanager
    def opened(self) -> Iterator[None]:
        outer, this_thread.scope = this_thread.scope, self
        try:
            yield
        finally:
            this_thread.scope = outer

    def launching(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> list[Any]:
        copies: dict[Storage, Kept] = {}
        both = program.reads.intersection(program.writes)
        if both and program.is_differentiable and not program.reads_gradients and program.overwrites(scalars):
            storages = program.storages(arrays)
            copies = {storages[buffer]: self._keep(storages[buffer]) for buffer in both}
        contents = [copies.get(array) or _contents(array) for array in arrays if array.foreign]
        self._steps.append((program, inputs := list(scalars), list(arrays), contents, copies))
        return inputs

    def write(self, storage: Storage, index: tuple[int, ...] | None) -> None:
        self._steps.append((storage, index))

    def _keep(self, storage: Storage) -> Kept:
        size = storage.nbytes
        if _held[0] + size > _MOST_HELD:
            return Kept(None)
        _held[0] += size
        weakref.finalize(self, _give_back, size)
        return Kept(memory.copy(storage.values))

    def is_as_left(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> bool:
        """A quick test for the usual call: its kernel was launched once, and nothing that it read has changed since."""
        if self._chain or program.kernel.seed or any(array.foreign for array in arrays) or program.overwrites(scalars):
            return False
        family, steps = program.origin.family, self._steps
        own = [k for k, step in enumerate(steps) if isinstance(step[0], Program) and step[0].origin.family == family]
        if len(own) != 1 or steps[own[0]][:3] != (program, list(scalars), arrays):
            return False
        read = {storage for buffer, storage in program.storages(arrays).items() if buffer in program.reads}
        for writer, _, *rest in steps[own[0] + 1 :]:
            written = [s for b, s in writer.storages(rest[0]).items() if b in writer.writes] if rest else [writer]
            if not read.isdisjoint(written):
                return False
        return True

    def chain(self) -> Chain:
        if self._chain is None:
            self._chain, self._alive = Chain(History(Log(makes_copies=False))), list[Any]()
        log = self._chain.history.log
        for step in self._steps:
            if isinstance(step[0], Storage):
                log.write_unseen(log.track(step[0]), step[1])
                continue
            program, inputs, arrays, contents, copies = step
            for storage, kept in copies.items():
                if not storage.foreign:
                    log.mark(COPY, (log.track(storage), kept))
            log.add(log.source(program, arrays), inputs, arrays, contents)
        self._alive += self._steps  # the log keeps nothing alive
        self._steps = []
        self._chain.history.update()
        return self._chain


def _contents(array: Storage) -> bytes | None:
    values = array.values
    return values.tobytes() if values.nbytes <= SMALL and not array.on_device else sample(values)


def _give_back(size: int) -> None:
    _held[0] -= size
