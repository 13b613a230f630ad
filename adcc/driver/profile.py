"""Time and tape memory by kernel."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter

from adcc.runtime.monitors import Activity, monitors
from adcc.runtime.program import Program


@dataclass
class Row:
    """Times are in seconds. `tape_bytes` is the most that tapes held at once of what this kernel overwrote."""

    name: str
    launches: int = 0
    compile: float = 0.0
    forward: float = 0.0
    backward: float = 0.0
    repeats: int = 0  # launches that a tape ran again, to stay within its memory limit
    recompute: float = 0.0
    tape_bytes: int = 0
    held_bytes: int = 0

    def hold(self, size: int) -> None:
        self.held_bytes += size
        self.tape_bytes = max(self.tape_bytes, self.held_bytes)


class _UnderWay(threading.local):
    row: Row | None = None
    timed = 0.0  # all that this thread's activities have been charged, so that an outer one is not charged it again


class Profiler:
    """A `Monitor`, from `start` to the end of the process."""

    def __init__(self) -> None:
        self._rows: dict[object, Row] = {}
        self._under_way = _UnderWay()

    def start(self) -> Profiler:
        monitors.append(self)
        return self

    def rows(self) -> list[Row]:
        """The slowest first."""
        return sorted(self._rows.values(), key=lambda row: -(row.forward + row.backward + row.recompute))

    @contextmanager
    def timing(self, activity: Activity, program: Program) -> Iterator[None]:
        row, now = self._row(program.kernel.name, program.kernel.span), self._under_way
        outer, now.row, timed, start = now.row, row, now.timed, perf_counter()
        try:
            yield
            program.backend.synchronise()
        finally:
            now.row = outer
        spent = perf_counter() - start - (now.timed - timed)
        now.timed += spent
        setattr(row, activity, getattr(row, activity) + spent)
        row.launches += activity == "forward"
        row.repeats += activity == "recompute"

    def holding(self, owner: object, size: int) -> None:
        row = self._under_way.row or self._row("(host)")
        row.hold(size)
        weakref.finalize(owner, row.hold, -size).atexit = False

    def _row(self, name: str, place: object = None) -> Row:
        if (name, place) not in self._rows:
            namesakes = sum(row.name.partition("#")[0] == name for row in self._rows.values())
            self._rows[name, place] = Row(name + f"#{namesakes + 1}" * bool(namesakes))
        return self._rows[name, place]
