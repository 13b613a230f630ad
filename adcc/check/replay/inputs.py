"""Which elements are inputs: those with a gradient that the work reads before it stores to them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from adcc.check.replay.history import History
from adcc.check.replay.instrument import Instrument, KernelEdit
from adcc.check.replay.replayer import Replayer
from adcc.check.replay.replica import Replica
from adcc.ir.effects import ACCESSES
from adcc.ir.nodes import GRAD, Block, Stmt, const
from adcc.ir.rewrite import Rewriter
from adcc.ir.types import U8
from adcc.runtime.storage import Storage

FIRST_TOUCH = {"load": 1, "store": 2, "accumulate": 3}


@dataclass(eq=False)
class Input:
    """`positions` count the storage's elements in C order."""

    name: str
    storage: Storage
    positions: np.ndarray

    def pick(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(-1)[self.positions]

    def index(self, entry: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(self.positions[entry], self.storage.values.shape)))


def find_inputs(replica: Replica, loss: Storage | None, wrt: Sequence[Storage] | None) -> list[Input]:
    """An element that starts by being accumulated into is a sum under construction, unless it holds something."""
    history = replica.history
    loaded = _loaded(history)
    chosen = [s for s in history.storages if s.channels[GRAD] is not None and s is not loss] if wrt is None else wrt
    touches = FirstTouches(history, [storage for storage in chosen if storage in history.written])
    if touches.watched:
        replayer = Replayer(replica, touches)
        replayer.reset()
        replayer.forward()
    inputs = []
    for storage in chosen:
        if storage in touches.watched:
            first = touches.of(storage)
            mask, summed = first == FIRST_TOUCH["load"], first == FIRST_TOUCH["accumulate"]
            if wrt is not None or history.initial[storage][summed].any():
                mask |= summed
        else:
            mask = np.full(storage.values.shape, wrt is not None or storage in loaded)
        if mask.any():
            inputs.append(Input(history.name(storage), storage, np.flatnonzero(mask)))
    return inputs


def _loaded(history: History) -> set[Storage]:
    loads = {p: {stmt.target for stmt in p.kernel.walk() if stmt.op == "load"} for p in history.programs}
    return history.read_by_python | {
        storage
        for launch in history.distinct_launches
        for buffer, storage in launch.storages.items()
        if buffer in loads[launch.program]
    }


class FirstTouches(Instrument):
    """Notes what first happens to each element of the watched storages."""

    def __init__(self, history: History, watched: Collection[Storage]) -> None:
        super().__init__()
        self.watched = set(watched)
        self._buffers = {
            buffer
            for launch in history.distinct_launches
            for buffer, storage in launch.storages.items()
            if storage in self.watched
        }

    def of(self, storage: Storage) -> np.ndarray:
        return self.shadow(None, U8, storage).values

    def start(self) -> None:
        for shadow in self.shadows.values():
            shadow.values.fill(0)

    def host_access(self, storage: Storage, where: Any, op: str) -> None:
        if storage in self.watched:
            first = self.of(storage)
            first[where] = np.where(first[where], first[where], FIRST_TOUCH[op])

    def rewrite(self, edit: KernelEdit) -> Block | None:
        pairs = zip(edit.origin.kernel.buffers, edit.kernel.buffers, strict=False)
        watched = {b for old, b in pairs if old in self._buffers or edit.origin.fields.get(old) in self.watched}

        class Marker(Rewriter):
            def stmt(self, stmt: Stmt) -> None:
                super().stmt(stmt)
                if stmt.op in ACCESSES and stmt.target in watched:
                    b, shadow, indices = self.b, edit.shadow(stmt.target, None, U8), self.all(stmt.indices)
                    first = b.load(shadow, indices)
                    b.store(
                        shadow, indices, b.op("select", b.op("eq", first, 0), const(FIRST_TOUCH[stmt.op], U8), first)
                    )

        return Marker().run(edit.body) if watched else None
