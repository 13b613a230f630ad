"""Time and tape memory by kernel.

The profiler wraps a few functions of the runtime for the rest of the process, so that unprofiled launches pay nothing.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from adcc.compiler.pipeline import Variant
from adcc.lang.session import sync
from adcc.runtime import native
from adcc.runtime.program import Program
from adcc.tape.context import current
from adcc.tape.recording import Recording
from adcc.tape.undo import Forward, UndoLog
from adcc.tape.watch import Saved

_HOST = "(host)"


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


class _Launching(threading.local):
    row: Row | None = None


class Profiler:
    def __init__(self) -> None:
        self._rows: dict[object, Row] = {}
        self._prepared: weakref.WeakKeyDictionary[Program, set[Variant]] = weakref.WeakKeyDictionary()
        self._by_address: dict[int, Row] = {}
        self._launching = _Launching()

    def start(self) -> Profiler:
        launch, launch_adjoint, replay, save = Program.launch, Program.launch_adjoint, native.replay, Saved.__init__

        def counted_save(saved: Saved, *args: Any, **kwargs: Any) -> None:
            save(saved, *args, **kwargs)
            self._count(saved)

        wrappers = [
            (Program, "launch", lambda program, *args: self._timed(launch, "forward", program, args)),
            (
                Program,
                "launch_adjoint",
                lambda program, *args: self._timed(launch_adjoint, "standalone", program, args),
            ),
            (native, "replay", lambda functions, blocks: self._replay(replay, functions, blocks)),
            (Saved, "__init__", counted_save),
            *((track, "launch", self._counting_repeats(track.launch)) for track in (Forward, UndoLog)),
        ]
        for owner, name, wrapper in wrappers:
            setattr(owner, name, wrapper)
        return self

    def rows(self) -> list[Row]:
        """The slowest first."""
        return sorted(self._rows.values(), key=lambda row: -(row.forward + row.backward + row.recompute))

    def _row(self, name: str, place: object = None) -> Row:
        if (name, place) not in self._rows:
            namesakes = sum(row.name.partition("#")[0] == name for row in self._rows.values())
            self._rows[name, place] = Row(name + f"#{namesakes + 1}" * bool(namesakes))
        return self._rows[name, place]

    def _timed(self, launch: Any, direction: str, program: Program, args: Sequence[Any]) -> Any:
        row = self._row(program.kernel.name, program.kernel.span)
        self._prepare(row, program, direction)
        outer, self._launching.row = self._launching.row, row
        start = perf_counter()
        try:
            result = launch(program, *args)
            program.backend.synchronise()
        finally:
            self._launching.row = outer
        if direction == "forward":
            row.forward += perf_counter() - start
            row.launches += 1
        else:
            row.backward += perf_counter() - start
        return result

    def _counting_repeats(self, launch: Any) -> Any:
        """A launch that reaches a tape's track from outside `Program.launch` is a recomputation."""

        def wrapper(track: Forward, recording: Recording, *args: Any) -> None:
            if self._launching.row:
                launch(track, recording, *args)
                return
            kernel = recording.program.kernel
            row = self._launching.row = self._row(kernel.name, kernel.span)
            start = perf_counter()
            try:
                launch(track, recording, *args)
                sync()
            finally:
                self._launching.row = None
            row.recompute += perf_counter() - start
            row.repeats += 1

        return wrapper

    def _prepare(self, row: Row, program: Program, direction: str) -> None:
        """Compiles now what the launch would compile, to keep that out of its time."""
        context = current()
        directions = [direction, *["adjoint"] * bool(direction == "forward" and context and context.needs_backward)]
        for variant in (context.variant(program, one) if context else Variant(one) for one in directions):
            if variant not in self._prepared.setdefault(program, set()):
                self._prepared[program].add(variant)
                start = perf_counter()
                executable = program.executable(variant)
                if variant.direction == "adjoint":
                    stages = map(executable.stage_address, range(len(program.footprint.stages)))
                    self._by_address.update(dict.fromkeys([executable.address, *stages], row))
                row.compile += perf_counter() - start

    def _replay(self, replay: Any, functions: Sequence[int], blocks: Sequence[bytes]) -> tuple[int, int]:
        """Replays each run of one kernel's steps by itself."""
        done = 0
        for row, run in itertools.groupby(functions, self._by_address.get):
            stop, start = done + len(list(run)), perf_counter()
            status, index = replay(functions[done:stop], blocks[done:stop])
            sync()
            (row or self._row(_HOST)).backward += perf_counter() - start
            if status:
                return status, done + index
            done = stop
        return 0, done

    def _count(self, saved: Saved) -> None:
        row, size = self._launching.row or self._row(_HOST), saved.nbytes
        row.held_bytes += size
        row.tape_bytes = max(row.tape_bytes, row.held_bytes)
        weakref.finalize(saved, _release, row, size).atexit = False


def _release(row: Row, size: int) -> None:
    row.held_bytes -= size
