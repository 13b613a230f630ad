"""Takes the stages that `sweep.py` leaves to Python, and saves what the backward pass will need.

Those have huge or sparse boxes to save, or memory that native code cannot copy: a GPU's, foreign arrays, and tangents.
"""

from collections.abc import Callable, Iterable
from itertools import starmap

from adcc.compiler.boxes import Box
from adcc.compiler.footprint import BoxOf
from adcc.compiler.stage_order import forward_sweep
from adcc.runtime import commands, native
from adcc.runtime.commands import Command, Restore
from adcc.runtime.reports import deferred, raise_failure
from adcc.tape.elements import ElementLogs, StageLog
from adcc.tape.late import LateAdjoint
from adcc.tape.snapshot import Saved
from adcc.tape.steps import Launch
from adcc.tape.watch import Watch


class ByStages:
    """One launch, as `forward_sweep` needs it. A scratch cell is watched only if a stage overwrites what it needs."""

    def __init__(
        self, step: Launch, watches: Iterable[Watch | None], watch_cell: Callable[..., Watch], logs: ElementLogs
    ) -> None:
        self._logs, self._stage = logs, 0
        self._log: StageLog | None = None
        self._step, self._prepared, self._watches = step, step.prepared, list(watches)
        self._stages = step.prepared.footprint.stages
        self._cells: dict[int, Watch] = {}
        for number in step.prepared.footprint.overwritten_cells:
            state = step.program.cell_state(step.scratch, step.prepared.buffers[number])
            self._watches[number] = self._cells[number] = watch_cell(state)

    def take(self, stage: int) -> list[Command]:
        self._stage, added = stage, list[Command]()
        for buffer, box_of in () if stage else self._prepared.footprint.steering:
            added += self.need(buffer, box_of)
        added += forward_sweep(self._stages[stage : stage + 1], self)
        for watch in self._cells.values() if stage == len(self._stages) - 1 else ():
            added += restoring(watch.save(watch.whole))  # so that the backward pass can run again
        return added

    def stage(self, number: int) -> list[Command]:
        prepared, block, stage = self._prepared, self._step.block, self._stage
        call = native.entry(prepared.stage_addresses[stage]) if self._stages[1:] else prepared.bound.call
        status = call(block)
        if status or deferred:
            raise_failure(status, block)
        if self._log:
            self._log.finish()
            self._log = None
        if prepared.adjoint is None:
            return [Command(0, block, LateAdjoint(self._step, stage))] * prepared.reverses
        return [Command(prepared.adjoint_commands[2 * stage], block, prepared.program)]

    def need(self, buffer: int, box_of: BoxOf) -> list[Command]:
        """Native code notes all other needs."""
        watch = self._watches[buffer]
        if watch and watch.foreign:  # the host may change it unseen, so it is saved at once
            return restoring(watch.save(box_of(*self._step.inputs)))
        if buffer in self._cells:
            self._cells[buffer].need(box_of(*self._step.inputs))
        return []

    def save(self, buffer: int, box_of: BoxOf) -> list[Command]:
        if (watch := self._watches[buffer]) is None:
            return []
        box = box_of(*self._step.inputs)
        elements = self._elements(buffer, watch, box) if watch.nbytes >= watch.least_logged else None
        return restoring(watch.save(box)) if elements is None else elements

    def save_needed(self, buffer: int, box_of: BoxOf) -> list[Command]:
        if (watch := self._watches[buffer]) is None:
            return []
        box = box_of(*self._step.inputs)
        elements = self._elements(buffer, watch, box, if_needed=True) if watch.nbytes >= watch.least_logged else None
        return restoring(watch.before_write(box)) if elements is None else elements

    def _elements(self, buffer: int, watch: Watch, box: Box, *, if_needed: bool = False) -> list[Command] | None:
        site = self._logs.sites(self._prepared.program)[self._stage, buffer]
        if site.is_dense or watch.foreign or watch.is_reserved or (size := watch.size_within(box)) < watch.least_logged:
            return None
        if (if_needed and not watch.needs_any(box)) or site.is_copied(size):
            return None
        self._log = self._log or StageLog(self._logs, self._step, self._stage, self._watches)
        return self._log.save(buffer, watch, box)


def restoring(saved: Saved | Restore | None) -> list[Command]:
    if not isinstance(saved, Saved):
        return [commands.python(saved)] if saved else []
    return list(starmap(commands.restore, saved.pairs))
