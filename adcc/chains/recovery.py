"""Which values an adjoint must find: its launch's, except those that the program has put back for it.

A write is *late* if it came after the launch, and the next call of `grad` was for something before it. Any other
write belongs to a forward pass, and is undone.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from adcc.chains.history import HostWrite, Launch
from adcc.chains.matching import Progress
from adcc.chains.rewinding import Past
from adcc.compiler.boxes import Box, contains, intersection, is_empty, overlaps, union, view_of, whole_box
from adcc.ir.diagnostics import Diagnostic, KernelError, Span
from adcc.ir.nodes import Buffer
from adcc.parse.trace import caller_span
from adcc.runtime import memory
from adcc.runtime.log import Track
from adcc.runtime.storage import Storage

REMEDY = "launch the kernels inside `ti.ad.Tape`, which saves what it needs, or put the values back before this call"
_DEEPEST = 8
Write = Launch | HostWrite


class Old(NamedTuple):
    """`doubt` is a write that the program may have meant as a new input."""

    storage: Storage
    box: Box
    values: memory.Array
    doubt: str | None = None

    def is_current(self) -> bool:
        return same(view_of(self.storage.values, self.box), self.values)


def same(a: memory.Array, b: memory.Array) -> bool:
    if memory.reservation(a):
        return memory.known_equal(a, b)
    return memory.to_host(a).tobytes() == memory.to_host(b).tobytes()


@contextmanager
def swapped_in(olds: list[Old]) -> Iterator[None]:
    with ExitStack() as undo:
        for old in olds:
            view = view_of(old.storage.values, old.box)
            undo.callback(memory.put_back, view, memory.copy(view))
            memory.put_back(view, old.values)
        yield


def gone(name: str, needer: str, writer: str, spans: Mapping[str, Span | None]) -> KernelError:
    message = f"`{needer}` needs values of `{name}` that {writer} overwrote, and they are no longer kept"
    notes = tuple((label, span) for label, span in spans.items() if span)
    return KernelError(Diagnostic("overwritten-value", message, caller_span(), REMEDY, notes=notes))


class Recovery:
    """For the event at `position`. Unless it is a `link` of a chain under way, every late write is meant for it.

    With no `past`, the position is only a bound, so no earlier values can be had.
    """

    def __init__(self, progress: Progress, past: Past | None, position: int, needer: str, *, is_link: bool) -> None:
        self._progress, self._history, self._past = progress, progress.history, past
        self._position, self._needer, self._is_link = position, needer, is_link

    def recover(
        self, track: Track, box: Box, span: Span | None, *, before: bool = False, is_input: bool = True
    ) -> Old | None:
        """As the event left the box, or found it `before`. Only an input can be put back. None if it is so now."""
        storage = track.storage()
        assert storage is not None
        box = intersection(box, whole_box(storage.values.shape))
        start, writes = self._position + (not before), self._history.writes[track]
        since = writes.hull_from(start)
        if since is None or not overlaps(since, box) or is_empty(box):
            return None
        if (latest := next(writes.overlapping(box, start), None)) is None:
            return None
        late = list(self._late(track, box, start))
        put_back = [(write, where) for write, where in late if self._is_respected(write, track, where)]
        changed = intersection(box, since)
        if is_input and any(contains(where, changed) for _, where in put_back):
            return None
        values = self._past.values(track, start) if self._past else None
        if values is None:
            if self._covers(track, box, start, late):
                return None
            *_, (first, _) = (latest, *writes.overlapping(box, start))
            spans = {"they are overwritten here": _span(first, track), "they are read here": span}
            raise gone(storage.name, self._needer, first.name, spans)
        values = memory.copy(view_of(values, changed))
        for _, where in put_back if is_input else ():
            if not is_empty(part := intersection(where, changed)):
                within = [end - changed[k & ~1] for k, end in enumerate(part)]
                memory.put_back(view_of(values, within), view_of(storage.values, part))
        doubts = (w.name for w, where in late if self._is_trailing(w) and self._restores(w, track, where, _DEEPEST))
        return Old(storage, changed, values, next(doubts, None))

    def _late(self, track: Track, box: Box, start: int) -> Iterator[tuple[Write, Box]]:
        """The latest first, for as long as they were meant for an event that saw the box as this one did."""
        progress, writes = self._progress, self._history.writes[track]
        for write, where in writes.overlapping(box, self._position + 1):
            run = progress.run_of(write.position)
            meant_for = progress.matched[run] if run < len(progress.matched) else self._position
            if meant_for >= write.position:
                return
            between = (start, meant_for) if meant_for > self._position else (meant_for, self._position)
            if meant_for != self._position and next(writes.overlapping(box, *between), None):
                return
            yield write, where

    def _is_trailing(self, write: Write) -> bool:
        """Whether no call of `grad` came between the event and the write, so it may be part of the forward pass."""
        return self._progress.run_of(write.position) == self._progress.run_of(self._position)

    def _is_respected(self, write: Write, track: Track, box: Box) -> bool:
        return not self._is_trailing(write) and (not self._is_link or self._restores(write, track, box, _DEEPEST))

    def _covers(self, track: Track, box: Box, start: int, late: list[tuple[Write, Box]]) -> bool:
        """With nothing to compare with: whether the program seems to have put back all that was overwritten."""

        def counts(write: Write, where: Box) -> bool:
            if isinstance(write, HostWrite) or self._restores(write, track, where, _DEEPEST):
                return True
            if _is_fill(write, track):
                last = next(self._history.writes[track].overlapping(where, 0, self._position), (None,))[0]
                return isinstance(last, Launch) and last.key == write.key
            return not (self._is_trailing(write) or (self._is_link and _is_update(write, track)))

        boxes = [where for write, where in late if counts(write, where)]
        if not boxes:
            return False
        hull, writes = reduce(union, boxes), self._history.writes[track]
        others = () if contains(hull, box) else writes.overlapping(box, start)
        return all(contains(hull, intersection(where, box)) for _, where in others)

    def _restores(self, write: Write, track: Track, box: Box, depth: int) -> bool:
        """Whether it copies values in, or repeats an earlier launch on the inputs which that had."""
        if isinstance(write, HostWrite):
            return write.index is not None or not isinstance(write.value, (int, float, np.number))
        program = write.program
        if program is None or _is_fill(write, track) or not depth:
            return False
        if _buffers(write, track) <= program.accesses.copied:
            return True
        twins = self._history.twins.get(write.key)
        if twins is None or twins.all[0].position > self._position:
            return False
        for buffer, read in program.accesses.reads(write.inputs).items():
            if isinstance(other := write.memory(buffer), Track):
                last = next(self._history.writes[other].overlapping(read, self._position + 1, write.position), None)
                if last is None and other is track and overlaps(read, box):
                    return False
                if last and not (_is_fill(last[0], other) or self._restores(last[0], other, last[1], depth - 1)):
                    return False
        return True


def _buffers(launch: Launch, track: Track) -> set[Buffer]:
    return {buffer for buffer, other in launch.source.memory.items() if other is track}


def _is_fill(write: Write, track: Track) -> bool:
    if isinstance(write, HostWrite):
        return write.index is None
    return write.program is not None and _buffers(write, track) <= write.program.accesses.filled


def _is_update(launch: Launch, track: Track) -> bool:
    return launch.program is None or not _buffers(launch, track).isdisjoint(launch.program.reads)


def _span(write: Write, track: Track) -> Any:
    if isinstance(write, Launch) and (program := write.program) is not None:
        return next((program.writes[buffer] for buffer in _buffers(write, track) if buffer in program.writes), None)
    return None
