"""Finds, on the real data, the writes that change an element after a read that an adjoint would repeat."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from adcc.adjoint.reverse import reverse_stage
from adcc.check.portability.loops import Loops
from adcc.check.portability.rules import Problem
from adcc.check.portability.written import is_under_no_grad
from adcc.check.replay.instrument import Instrument, KernelEdit
from adcc.check.replay.replayer import Replayer
from adcc.check.replay.replica import Replica
from adcc.ir.diagnostics import Span
from adcc.ir.effects import WRITES
from adcc.ir.nodes import Block, Buffer, Role, Stmt, const
from adcc.ir.rewrite import Rewriter
from adcc.ir.types import I32
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.tape.steps import HostWrite, flattened

Reads = set[tuple[Span | None, Buffer]]
# For each element, the sites of its last needed read, of its first overwrite, and of the read which that spoilt.
_SHADOWS = ("read", "overwritten", "spoilt")


def needed_reads(program: Program) -> Reads:
    """A read that only feeds a linear update is not among them."""
    if is_under_no_grad(program):
        return set()
    loads = (stmt for stmt in reverse_stage(Loops(program).body).walk() if stmt.op == "load")
    return {
        (load.span, load.target) for load in loads if not load.target.channel and load.target.role is not Role.SCRATCH
    }


def overwrites(replica: Replica, needed: dict[Program, Reads]) -> Iterator[Problem]:
    history, watcher = replica.history, _Watcher(replica, needed)
    replayer = Replayer(replica, watcher)
    replayer.reset()
    if watcher.watched:
        replayer.forward()
    for storage in watcher.watched:
        pairs = watcher.shadow("overwritten", I32, storage).values
        readers = watcher.shadow("spoilt", I32, storage).values
        for writer, first in zip(*np.unique(pairs, return_index=True), strict=True):
            if writer:
                index = np.unravel_index(first, pairs.shape)
                (span, kernel), (read, _) = watcher.sites[writer - 1], watcher.sites[readers[index] - 1]
                words = {"name": history.element(storage, [*map(int, index)]), "field": history.name(storage)}
                yield Problem("overwrite", span, kernel, {**words}, ("it is read here", read))


class _Watcher(Instrument):
    def __init__(self, replica: Replica, needed: dict[Program, Reads]) -> None:
        super().__init__()
        self._needed, history = needed, replica.history
        self.sites: list[tuple[Span | None, str | None]] = []
        read = (
            launch.storages[buffer]
            for launch in history.distinct_launches
            for _, buffer in needed.get(launch.program, ())
        )
        self.watched = dict.fromkeys(storage for storage in read if storage in history.written)
        self._buffers = {
            buffer for launch in history.distinct_launches for buffer, s in launch.storages.items() if s in self.watched
        }
        self._host_writes: dict[Storage, list[HostWrite]] = {storage: [] for storage in self.watched}
        for step in reversed(list(flattened(history.steps))):
            if isinstance(step, HostWrite) and step.storage in self.watched:
                self._host_writes[step.storage].append(step)

    def site(self, span: Span | None, kernel: str | None) -> int:
        if not self.sites or self.sites[-1] != (span, kernel):
            self.sites.append((span, kernel))
        return len(self.sites)

    def host_access(self, storage: Storage, where: Any, op: str) -> None:
        if op != "load" and self._host_writes.get(storage):
            site = self.site(self._host_writes[storage].pop().caller, None)
            reader, writer, spoilt = (self.shadow(key, I32, storage).values for key in _SHADOWS)
            is_new = (reader[where] != 0) & (writer[where] == 0)
            writer[where], spoilt[where] = (
                np.where(is_new, site, writer[where]),
                np.where(is_new, reader[where], spoilt[where]),
            )

    def rewrite(self, edit: KernelEdit) -> Block | None:
        pairs = zip(edit.origin.kernel.buffers, edit.kernel.buffers, strict=False)
        watched = {new: old for old, new in pairs if old in self._buffers}
        return _Marker(self, edit, watched, self._needed.get(edit.origin, set())).run(edit.body) if watched else None


class _Marker(Rewriter):
    """`watched` gives the user's buffer for each of the edited kernel's."""

    def __init__(self, watcher: _Watcher, edit: KernelEdit, watched: dict[Buffer, Buffer], needed: Reads) -> None:
        super().__init__()
        self.watcher, self.edit, self.watched, self.needed = watcher, edit, watched, needed

    def stmt(self, stmt: Stmt) -> None:
        if stmt.buffer not in self.watched:
            super().stmt(stmt)
            return
        b, at = self.b, self.all(stmt.indices)
        site = const(self.watcher.site(stmt.span, self.edit.kernel.name))
        reader, writer, spoilt = (self.edit.shadow(stmt.target, key, I32) for key in _SHADOWS)
        old = b.load(stmt.target, at)
        if stmt.op != "store" and (stmt.span, self.watched[stmt.target]) in self.needed:
            b.store(reader, at, site)
        super().stmt(stmt)

        def note() -> None:
            b.store(writer, at, site)
            b.store(spoilt, at, b.load(reader, at))

        if stmt.op in WRITES:
            is_first = b.op("and", b.op("ne", b.load(reader, at), 0), b.op("eq", b.load(writer, at), 0))
            b.branch(b.op("and", is_first, b.op("ne", old, b.load(stmt.target, at))), note)
