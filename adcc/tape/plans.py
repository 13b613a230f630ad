"""Binds a program's bytecode to one undo log's watches, for `sweep.py`."""

import ctypes
from array import array as Words
from collections.abc import Sequence

from adcc.tape.late import LateAdjoint
from adcc.tape.steps import Launch
from adcc.tape.sweep import Plan, Tally, Watched
from adcc.tape.watch import Watch

_NOTHING = Words("q", [0, -1])  # an empty box, and an empty region
_UNWATCHED = Watched(2, _NOTHING.buffer_info()[0], needed=_NOTHING.buffer_info()[0])


class BoundPlan(Plan):
    """Starts with the `watches` of a launch, which has none for its scratch cells. Its owner sets the `ledger`."""

    def __init__(self, step: Launch, watches: Sequence[Watch | None], tallies: ctypes.Array[Tally]) -> None:
        prepared, footprint = step.prepared, step.prepared.footprint
        self.watched = list(watches)
        self._words = Words("q", [watch.address if watch else ctypes.addressof(_UNWATCHED) for watch in watches])
        self._words.extend(prepared.stage_addresses)
        self._words += footprint.registers
        self.watches = self._words.buffer_info()[0]
        self.stages = self.watches + 8 * len(watches)
        self.registers = self.stages + 8 * len(prepared.stage_addresses)
        self.pieces = self.watches + 8 * (len(self._words) - footprint.room)
        self.code = footprint.code.buffer_info()[0]
        self.tallies, self._tallies = ctypes.addressof(tallies), tallies
        self.is_late = prepared.reverses and prepared.adjoint is None
        self.address = ctypes.addressof(self)
        self.needs_python = False
        self.take_arrays(step, [self.watched[number] for number in prepared.array_numbers])

    def take_arrays(self, step: Launch, watches: Sequence[Watch | None]) -> None:
        """Fits it to another launch of the program."""
        prepared = step.prepared
        self.needs_python = bool(prepared.footprint.overwritten_cells)
        for number, watch in zip(prepared.array_numbers, watches, strict=True):
            assert watch is not None
            self.watched[number], self._words[number] = watch, watch.address
            watch.state.marks_left = 0  # only fields get them
            self.needs_python |= watch.foreign and number in prepared.footprint.all_needs
        if self.is_late:
            stages = range(len(prepared.stage_addresses))
            self.adjoints = tuple([part for stage in stages for part in (0, LateAdjoint(step, stage))])
        else:
            self.adjoints = prepared.adjoint_commands
