"""The plain way to run a program backward: save memory where a write would destroy what the way back will read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from adcc.compiler.boxes import Box
from adcc.compiler.footprint import StageFootprint
from adcc.emit.abi import SLOT
from adcc.ir.nodes import DUAL, Role
from adcc.runtime import native
from adcc.runtime.reports import deferred, raise_failure
from adcc.runtime.storage import Storage
from adcc.tape.recording import Recording
from adcc.tape.reel import Reel
from adcc.tape.watch import Meter, Saved, Watch, state_of

_WatchAt = Callable[[int], Watch | None]


class Forward:
    """Carries out the steps of a program, and records nothing. Subclasses make the way back possible."""

    def launch(
        self, recording: Recording, block: bytes, inputs: Sequence[Any], arrays: Sequence[Storage], scratch: Any
    ) -> None:
        status = recording.bound.call(block)
        if status or deferred:
            raise_failure(status, block)

    def write(self, storage: Storage, index: tuple[int, ...] | None, apply: Callable[[], object]) -> None:
        """The host changes one element, or with no index all of them."""
        apply()

    def on_rewind(self, callback: Callable[[], object]) -> None:
        """The way back calls this when it reaches the present point."""

    def custom_backward(self, callback: Callable[[], object], foreign: Sequence[Storage]) -> None:
        """Like `on_rewind`, for Python code that may read any field, and the foreign arrays, as they are now."""

    def rewind(self) -> None:
        """Runs the way back, and leaves all values as it found them."""


class UndoLog(Forward):
    def __init__(self, duals: bool, meter: Meter | None = None) -> None:
        self.meter = meter or Meter()
        self._duals = duals
        self._reel = Reel()
        self._watches: dict[object, Watch] = {}
        self._of_fields: dict[Recording, tuple[list[Watch | None], list[Any]]] = {}
        self._needs_everything = False

    def rewind(self) -> None:
        final = [watch.present_state() for watch in self._watches.values()]
        try:
            self._reel.rewind()
        finally:
            for saved in filter(None, final):
                saved.restore()

    def rewind_only(self) -> None:
        """Leaves whatever was written in no particular state."""
        self._reel.rewind()

    @property
    def peak_bytes(self) -> int:
        """Those saved, and those that `rewind` will hold besides."""
        return self.meter.bytes + sum(watch.size_of(watch.restored) for watch in self._watches.values())

    def write(self, storage: Storage, index: tuple[int, ...] | None, apply: Callable[[], object]) -> None:
        watch = self._watch(storage)
        self._restore_here([watch.before_write([i for i in index for _ in "lh"] if index else watch.whole)])
        apply()

    def on_rewind(self, callback: Callable[[], object]) -> None:
        self._reel.add_callback(callback)

    def custom_backward(self, callback: Callable[[], object], foreign: Sequence[Storage]) -> None:
        self._reel.add_callback(callback)
        self._restore_here(watch.save(watch.whole) for watch in map(self._watch, foreign))
        self.need_everything()

    def need_everything(self) -> None:
        self._needs_everything = True
        for watch in self._watches.values():
            watch.need(watch.whole)

    def launch(
        self, recording: Recording, block: bytes, inputs: Sequence[Any], arrays: Sequence[Storage], scratch: Any
    ) -> None:
        watches, needed = self._of_fields.get(recording) or self._watch_fields(recording)
        needs_foreign = False
        if arrays:
            watches, needed = watches.copy(), needed.copy()
            for number, array in zip(recording.array_numbers, arrays, strict=True):
                watch = watches[number] = self._watch(array)
                needed[number] = watch.needed
                needs_foreign |= array.foreign and number in recording.footprint.needs
        if needs_foreign or not recording.footprint.admit(needed, inputs):
            self._run_by_stages(recording, block, inputs, partial(self._watch_at, recording, list(watches), scratch))
            return
        status = recording.bound.call(block)
        if status or deferred:
            raise_failure(status, block)
        if recording.adjoint:
            self._reel.functions.append(recording.adjoint.address)
            self._reel.blocks.append(block)

    def _watch(self, storage: Storage) -> Watch:
        if storage not in self._watches:
            watch = self._watches[storage] = Watch(state_of(storage, self._duals), self.meter, foreign=storage.foreign)
            if storage.is_gradient:
                watch.save_nothing()
            elif self._needs_everything:
                watch.need(watch.whole)
        return self._watches[storage]

    def _watch_fields(self, recording: Recording) -> tuple[list[Watch | None], list[Any]]:
        fields = recording.program.fields
        watches = [self._watch(fields[buffer]) if buffer.role is Role.FIELD else None for buffer in recording.buffers]
        self._of_fields[recording] = watches, [watch and watch.needed for watch in watches]
        return self._of_fields[recording]

    def _watch_at(self, recording: Recording, watches: list[Watch | None], scratch: Any, number: int) -> Watch | None:
        """A scratch cell is watched only if a stage overwrites what it needs of it."""
        if watches[number] is None and any(number in stage.needs_before for stage in recording.footprint.stages):
            program = recording.program
            slots = program.backend.scratch_array(scratch)[program.layout.offset(recording.buffers[number]) // SLOT :]
            watches[number] = self._watches[object()] = Watch([slots[:1], slots[DUAL : DUAL + 1]], Meter())
        return watches[number]

    def _run_by_stages(self, recording: Recording, block: bytes, inputs: Sequence[Any], watch_at: _WatchAt) -> None:
        stages, forward, adjoint = recording.footprint.stages, recording.bound.executable, recording.adjoint
        for number, stage in enumerate(stages):
            before_adjoint = self._save_for_stage(stage, inputs, watch_at)
            status = (forward.call if len(stages) == 1 else native.entry(forward.stage_address(number)))(block)
            if status or deferred:
                raise_failure(status, block)
            for buffer, box_of in stage.needs_after.items():
                if watch := watch_at(buffer):
                    before_adjoint.append(_need(watch, box_of(*inputs)))
            if adjoint:
                self._reel.functions.append(adjoint.stage_address(len(stages) - 1 - number))
                self._reel.blocks.append(block)
            self._restore_here(before_adjoint)

    def _save_for_stage(self, stage: StageFootprint, inputs: Sequence[Any], watch_at: _WatchAt) -> list[Saved | None]:
        """Returns the copies to restore before the stage's adjoint; those to restore after it go on the reel."""
        before_adjoint = []
        for buffer, box_of in stage.writes.items():
            watch, written = watch_at(buffer), box_of(*inputs)
            if watch is None:
                continue
            if buffer not in stage.needs_before:
                self._restore_here([watch.before_write(written)])
                continue
            before_adjoint.append(_need(watch, stage.needs_before[buffer](*inputs)))
            if buffer in stage.replayed:
                before_adjoint.append(watch.save(written))
                self._restore_here(before_adjoint[-1:])  # undoes the replay too
            else:
                before_adjoint.append(watch.before_write(written))
        return before_adjoint

    def _restore_here(self, copies: Iterable[Saved | None]) -> None:
        for saved in filter(None, copies):
            self._reel.add_callback(saved.restore)


def _need(watch: Watch, box: Box) -> Saved | None:
    """The host may change foreign memory unseen, so that is saved at once."""
    if watch.foreign:
        return watch.save(box)
    watch.need(box)
    return None
