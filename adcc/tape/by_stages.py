"""Takes one launch stage by stage, and saves between them what the backward pass will need."""

from collections.abc import Iterable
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
from adcc.tape.spares import Loan
from adcc.tape.steps import Launch
from adcc.tape.watch import LEAST_BOX, Meter, Watch


class ByStages:
    """One launch, as `forward_sweep` needs it. A scratch cell is watched only if a stage overwrites what it needs."""

    def __init__(self, step: Launch, watches: Iterable[Watch | None], loan: Loan, logs: ElementLogs) -> None:
        self._logs, self._next_stage = logs, 0
        self._log: StageLog | None = None
        self._step, self._prepared, self._watches = step, step.prepared, list(watches)
        self._stages = step.prepared.footprint.stages
        self._cells: list[Watch] = []
        for number in step.prepared.footprint.overwritten_cells:
            state = step.program.cell_state(step.scratch, step.prepared.buffers[number])
            watch = self._watches[number] = Watch(state, Meter(), loan)
            self._cells.append(watch)

    def run(self) -> list[Command]:
        added: list[Command] = []
        for buffer, box_of in self._prepared.footprint.steering:
            added += self.need(buffer, box_of)
        added += forward_sweep(self._stages, self)
        for watch in self._cells:  # so that the backward pass can run again
            added += restoring(watch.save(watch.whole))
        return added

    def stage(self, number: int) -> list[Command]:
        block, forward, adjoint = self._step.block, self._prepared.bound.executable, self._prepared.adjoint
        last = len(self._stages) - 1
        status = (native.entry(forward.stage_address(number)) if last else forward.call)(block)
        if status or deferred:
            raise_failure(status, block)
        self._next_stage = number + 1
        if self._log:
            self._log.finish()
            self._log = None
        if adjoint is None:
            return [commands.python(LateAdjoint(self._step, number if last else None))] * self._prepared.reverses
        return [
            Command(adjoint.stage_address(last - number) if last else adjoint.address, block, self._prepared.program)
        ]

    def need(self, buffer: int, box_of: BoxOf) -> list[Command]:
        watch = self._watches[buffer]
        if watch and watch.foreign:  # the host may change it unseen, so it is saved at once
            return restoring(watch.save(box_of(*self._step.inputs)))
        if watch:
            watch.need(box_of(*self._step.inputs))
        return []

    def save(self, buffer: int, box_of: BoxOf) -> list[Command]:
        if (watch := self._watches[buffer]) is None:
            return []
        box = box_of(*self._step.inputs)
        elements = self._elements(buffer, watch, box) if watch.nbytes >= LEAST_BOX else None
        return restoring(watch.save(box)) if elements is None else elements

    def save_needed(self, buffer: int, box_of: BoxOf) -> list[Command]:
        if (watch := self._watches[buffer]) is None:
            return []
        box = box_of(*self._step.inputs)
        elements = self._elements(buffer, watch, box, if_needed=True) if watch.nbytes >= LEAST_BOX else None
        return restoring(watch.before_write(box)) if elements is None else elements

    def _elements(self, buffer: int, watch: Watch, box: Box, *, if_needed: bool = False) -> list[Command] | None:
        site = self._logs.sites(self._prepared.program)[self._next_stage, buffer]
        if site.is_dense or watch.foreign or (size := watch.size_within(box)) < LEAST_BOX:
            return None
        if (if_needed and not watch.needs_any(box)) or site.is_copied(size):
            return None
        self._log = self._log or StageLog(self._logs, self._step, self._next_stage, self._watches)
        return self._log.save(buffer, watch, box)


def restoring(saved: Saved | Restore | None) -> list[Command]:
    if not isinstance(saved, Saved):
        return [commands.python(saved)] if saved else []
    return list(starmap(commands.restore, saved.pairs))
