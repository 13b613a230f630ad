"""Earlier values, by replaying the log on memory of its own. The program's memory is only read."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection
from typing import Any, NamedTuple

from adcc.chains.history import Event, History, HostWrite, Launch, position_of
from adcc.compiler.boxes import view_of
from adcc.compiler.passes import Variant
from adcc.ir.diagnostics import KernelError
from adcc.runtime import memory
from adcc.runtime.binding import Binding
from adcc.runtime.copies import Kept
from adcc.runtime.log import STATE, Source, Track
from adcc.runtime.monitors import timing
from adcc.runtime.reports import deferred, raise_failure, silenced
from adcc.runtime.storage import Storage

_ROOM = 64 << 20  # for the way back
_OVERHEAD = 512


def direct(history: History, track: Track, position: int) -> memory.Array | None:
    """The values before the event at this position, if a copy or the storage itself still has them."""
    writes, copies = history.writes[track], history.copies.get(track, ())
    written, first = writes.first_from(position), bisect_left(copies, writes.last_before(position), key=position_of)
    for copy in map(copies.__getitem__, range(first, len(copies))):
        if copy.position > written:
            break
        if copy.kept.array is not None:
            return copy.kept.array
    storage = track.storage()
    return storage.values if storage is not None and written == float("inf") else None


class _Undo(NamedTuple):
    position: int
    known: set[Track]
    saved: list[tuple[memory.Array, memory.Array]]
    size: int


class Rewinder:
    """Replays what `wanted` depends on, from `start` to at most `stop`. Going back a step at a time is cheap."""

    def __init__(self, history: History, start: int, stop: int, wanted: Collection[Track]) -> None:
        self._history, self.start, self.stop = history, start, stop
        sources = {event.source for event in history.between(start, stop) if isinstance(event, Launch)}
        self.wanted = set(wanted)
        while more := [source for source in sources if not self.wanted.isdisjoint(source.written)]:
            sources.difference_update(more)
            self.wanted.update(track for source in more if not source.opaque for track in _reads(source))
        self._position = start
        self._shadows: dict[Track, Storage] = {}
        self._known: set[Track] = set()  # those whose shadows hold their values at this position
        self._undos: list[_Undo] = []
        self._bindings: dict[Source, tuple[list[Any], Binding]] = {}
        self._shadow_bytes = self._undo_bytes = 0

    def values(self, track: Track, position: int) -> memory.Array | None:
        """Valid until the next call."""
        self._go_back(position)
        while self._position < position:
            for event in self._history.between(self._position, self._prepare(position)):
                self._replay(event)
                self._position += 1
        if track not in self._known:
            self._shadow(track)
        return self._shadows[track].values if track in self._known else None

    def _go_back(self, position: int) -> None:
        while self._position > position:
            if not self._undos:
                self._position, self._known = self.start, set()
                return
            self._position, self._known, saved, size = self._undos.pop()
            self._undo_bytes -= size
            for view, copy in saved:
                memory.put_back(view, copy)

    def _prepare(self, target: int) -> int:
        """Saves what the next stretch will overwrite, and returns its end: one step if all fit, or else halfway."""
        steps = target - self._position
        views = self._written(self._position + 1)
        size = _OVERHEAD + sum(memory.in_use(view).nbytes + _OVERHEAD for view in views)
        whole = _OVERHEAD + sum(memory.in_use(view).nbytes + _OVERHEAD for view in self._written(target))
        room = _ROOM - self._undo_bytes
        if steps <= 16 and (size + whole) * steps <= room:
            stop = self._position + 1
        else:
            stop = self._position + (steps + 1) // 2 if 2 * whole <= room or not self._known else target
            views = self._written(stop)
            size = _OVERHEAD + sum(memory.in_use(view).nbytes + _OVERHEAD for view in views)
        if size > room:  # the stretch before this one must now be undone from the start
            self._undos.clear()
            self._undo_bytes = 0
            return target
        self._undos.append(_Undo(self._position, set(self._known), [(v, memory.copy(v)) for v in views], size))
        self._undo_bytes += size
        return stop

    def _written(self, stop: int) -> list[memory.Array]:
        hulls = ((track, self._history.writes[track].hull(self._position, stop)) for track in self._known)
        return [view for track, box in hulls if box and (view := view_of(self._shadows[track].values, box)).size]

    def _replay(self, event: Event) -> None:
        if isinstance(event, HostWrite) and event.track in self.wanted:
            value = event.value.array if isinstance(event.value, Kept) else event.value
            shadow = None if value is None else self._shadow(event.track)
            if shadow is not None and (event.index is None or event.track in self._known):
                shadow.values[... if event.index is None else event.index] = value
                self._known.add(event.track)
            else:
                self._known.discard(event.track)
        elif isinstance(event, Launch) and not self.wanted.isdisjoint(event.source.written):
            if not self._launch(event):
                self._known.difference_update(event.source.written)
        elif isinstance(event, Launch):
            self._known.difference_update(event.source.written)

    def _shadow(self, track: Track) -> Storage | None:
        """Loads it if it can."""
        storage = track.storage()
        if track not in self._shadows:
            if storage is None or self._shadow_bytes + storage.nbytes > 2 * STATE:
                return None
            self._shadows[track] = Storage(memory.sparse_zeros_like(storage.values))
            self._shadow_bytes += storage.nbytes
        shadow = self._shadows[track]
        if track not in self._known and (values := direct(self._history, track, self._position)) is not None:
            memory.put_back(shadow.values, values)
            self._known.add(track)
        return shadow

    def _launch(self, event: Launch) -> bool:
        source, program = event.source, event.program
        if source.opaque or program is None:
            return False
        storages = {}
        for buffer, place in source.memory.items():
            if isinstance(place, int):
                if (lent := event.stand_in(place)) is None:
                    return False
                storages[buffer] = lent
                continue
            real = place.storage()
            is_constant = self._history.writes[place].first_from(event.position) == float("inf")
            if real is not None and is_constant and buffer not in program.sets_gradients:
                storages[buffer] = real
            elif (shadow := self._shadow(place)) is None or (buffer in program.reads and place not in self._known):
                return False
            else:
                storages[buffer] = shadow
        fields = [storages[buffer] for buffer in program.fields]
        if source not in self._bindings or self._bindings[source][0] != fields:
            stand_ins = dict(zip(program.fields.values(), fields, strict=True))
            self._bindings[source] = fields, Binding(program, Variant(), stand_ins)
        bound, arrays = self._bindings[source][1], [storages[buffer] for buffer in program.arrays]
        block, _scratch = bound.block(event.inputs, arrays)
        try:
            with timing("recompute", program), silenced(block):
                status = bound.call(block)
                if status or deferred:
                    raise_failure(status, block)
        except KernelError:
            return False
        return True


def _reads(source: Source) -> list[Track]:
    program = source.program()
    reads = program.reads if program is not None else ()
    return [track for buffer, track in source.memory.items() if buffer in reads and isinstance(track, Track)]


class Past:
    """Keeps a rewinder for as long as it serves."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._rewinder: Rewinder | None = None

    def release(self) -> None:
        self._rewinder = None

    def values(self, track: Track, position: int) -> memory.Array | None:
        """Those before the event at this position, valid until the next call."""
        history, starts = self._history, self._history.log.starts
        if position < history.base:
            return None
        if (values := direct(history, track, position)) is not None:
            return values
        # With no write since, they are what the last write left, which may be in an earlier generation.
        last = history.writes[track].last_before(position)
        number = bisect_right(starts, last) - 1
        if number < 0:
            return None
        if number + 1 < len(starts):
            position = min(position, starts[number + 1])
        start, rewinder, self._rewinder = starts[number], self._rewinder, None  # an interrupted one is unusable
        wanted, stop = (rewinder.wanted, rewinder.stop) if rewinder and rewinder.start == start else (set(), -1)
        if rewinder is None or position > stop or track not in wanted:
            del rewinder  # its memory comes free first
            rewinder = Rewinder(history, start, max(stop, position), {*wanted, track})
            if start == starts[-1]:  # so that the next chain need not replay this one
                history.log.start_generation()
        values, self._rewinder = rewinder.values(track, position), rewinder
        return values
