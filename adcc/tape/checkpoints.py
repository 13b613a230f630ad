"""Runs a long program backward in bounded memory, by recomputing it from snapshots.

Going forward, steps are only logged, and grouped into runs that an undo log could cover within the limit. Going back,
each run is recomputed from the nearest checkpoint, recorded by a new undo log, and rewound. The same launches meet the
same values in the same order, so the gradient has the same bits as without a limit.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from adcc.runtime import reports
from adcc.runtime.storage import Storage, refuse_moved
from adcc.tape.budget import Budget
from adcc.tape.demand import Demand, write_weight
from adcc.tape.recording import Recording
from adcc.tape.schedule import Schedule
from adcc.tape.undo import Forward, UndoLog
from adcc.tape.watch import Saved

_Snapshot = dict[int, Saved]

# A method of `Forward` by name, its arguments, and the contents to put in foreign arrays first.
_Step = tuple[str, tuple[Any, ...], Sequence[Saved]]


class Checkpoints(Forward):
    """Takes over from `earlier`, which has recorded the program so far."""

    def __init__(self, earlier: UndoLog, duals: bool, budget: Budget, demand: Demand) -> None:
        self._earlier, self._duals, self._budget, self._demand = earlier, duals, budget, demand
        self._runs: list[list[_Step]] = [[]]
        self._run_weight = self._heaviest_run = 0
        self._schedule: Schedule[_Snapshot] = Schedule({})
        self._first: _Snapshot = self._schedule.checkpoints[0].state

    # Forward

    def launch(
        self, recording: Recording, block: bytes, inputs: Sequence[Any], arrays: Sequence[Storage], scratch: Any
    ) -> None:
        weight = self._demand.add_launch(recording, arrays)
        with self._demand.lending(arrays) as contents:
            self._log("launch", (recording, block, inputs, arrays, scratch), weight, contents)
            super().launch(recording, block, inputs, arrays, scratch)

    def write(self, storage: Storage, index: tuple[int, ...] | None, apply: Callable[[], object]) -> None:
        self._log("write", (storage, index, apply), write_weight(storage, index, self._duals))
        apply()

    def on_rewind(self, callback: Callable[[], object]) -> None:
        self._log("on_rewind", (callback,), 0)

    def custom_backward(self, callback: Callable[[], object], foreign: Sequence[Storage]) -> None:
        with self._demand.lending(foreign) as contents:
            self._log("custom_backward", (callback, foreign), sum(array.values.nbytes for array in foreign), contents)

    def _log(self, method: str, args: tuple[Any, ...], weight: int, contents: Sequence[Saved] = ()) -> None:
        if len(self._first) < len(self._demand.state):
            self._keep_originals()
        if self._budget.is_strict and self._demand.least_limit > self._budget.limit:
            return  # the tape will fail at its end, when it knows how much it needs
        if self._run_weight + weight > self._longest_run() and self._run_weight:
            self._schedule.reach(len(self._runs), self._slots(), lambda: self._capture(self._demand.computed()))
            self._runs.append([])
            self._run_weight = 0
        self._run_weight += weight
        self._heaviest_run = max(self._heaviest_run, self._run_weight)
        self._runs[-1].append((method, args, contents))

    def _keep_originals(self) -> None:
        """An array that is about to change for the first time is as it was at every checkpoint."""
        for key, original in self._capture(self._demand.computed(), leave=self._first).items():
            for checkpoint in self._schedule.checkpoints:
                checkpoint.state[key] = original

    def _capture(self, computed: _Snapshot | None = None, leave: Container[int] = ()) -> _Snapshot:
        """What is `computed` stands for the array itself, in which the host may have put something else for a while."""
        refuse_moved(() if leave else self._demand.foreign)
        kept = {key: saved for key, saved in (computed or {}).items() if key not in leave}
        others = (key for key in self._demand.state if key not in kept and key not in leave)
        return kept | {key: Saved([self._demand.state[key]]) for key in others}

    def _room(self) -> int:
        return self._budget.limit - self._earlier.meter.bytes - self._demand.given_bytes

    def _longest_run(self) -> int:
        return min(self._room() // 3, self._room() - 8 * self._demand.state_bytes)

    def _slots(self) -> int:
        """One state's worth is set aside for the final values."""
        run = max(self._longest_run(), self._heaviest_run, self._demand.largest_step)
        return (self._room() - run) // max(self._demand.state_bytes, 1) - 1

    # Backward

    def rewind(self) -> None:
        final = [Saved([array]) for key, array in self._demand.state.items() if key not in self._demand.gradients]
        final += [Saved([array]) for array in self._demand.changed_since_lent()]
        try:
            for number in reversed(range(len(self._runs))):
                undo = UndoLog(self._duals)
                with self._recomputing():
                    self._advance_to(number)
                    self._repeat(number, undo)
                undo.rewind_only()
            with self._recomputing():
                self._advance_to(0)
            self._earlier.rewind()
        finally:
            for saved in final:
                saved.restore()

    @contextmanager
    def _recomputing(self) -> Iterator[None]:
        """A kernel that uses `x.grad` as data must not meet, or spoil, the gradients of the way back."""
        gradients = Saved(list(self._demand.gradients.values()))
        yield
        gradients.restore()

    def _advance_to(self, number: int) -> None:
        start, _, snapshot = self._schedule.return_to(number)
        # Last first: an array that joined the snapshot afterwards may be a view of one that was in it.
        for saved in reversed(snapshot.values()):
            saved.restore()
        for passed in range(start, number):
            self._repeat(passed, Forward())
            if passed + 1 < number:
                self._schedule.reach(passed + 1, self._slots(), self._capture)

    def _repeat(self, number: int, track: Forward) -> None:
        launches = [args for method, args, _ in self._runs[number] if method == "launch"]
        with reports.silenced(block for recording, block, *_ in launches if recording.program.prints):
            for method, args, contents in self._runs[number]:
                for saved in contents:
                    saved.restore()
                getattr(track, method)(*args)
