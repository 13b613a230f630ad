"""The tape. It saves memory only where a write would destroy something that the backward pass will read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from adcc.emit.abi import SLOT
from adcc.ir.nodes import DUAL, GRAD, Buffer, Role
from adcc.runtime import native
from adcc.runtime.boxes import Box
from adcc.runtime.context import Context
from adcc.runtime.footprint import StageFootprint
from adcc.runtime.program import Program
from adcc.runtime.reports import deferred, raise_failure
from adcc.runtime.storage import Storage
from adcc.runtime.tape.cuts import CutFinder
from adcc.runtime.tape.reel import Reel
from adcc.runtime.tape.taped_float import TapedFloat
from adcc.runtime.tape.usage import Launch, Usage
from adcc.runtime.tape.watch import Saved, Watch


class _Recording:
    """What one tape needs in order to record launches of one program."""

    def __init__(self, tape: Tape, program: Program) -> None:
        self.program = program = program.detached if tape.is_detached and not tape.in_custom else program
        self.bound = tape.binding(program, "forward")
        has_adjoint = tape.reverses and not tape.in_custom
        self.adjoint = program.executable(tape.variant(program, "adjoint")) if has_adjoint else None
        self.footprint = program.footprint if has_adjoint else program.footprint_without_adjoint
        self.buffers = program.build.interface.buffers
        self.watches = [tape.watch(program.fields[b]) if b.role is Role.FIELD else None for b in self.buffers]
        self.needed = [watch and watch.needed for watch in self.watches]
        self.array_numbers = [number for number, buffer in enumerate(self.buffers) if buffer.role is Role.ARRAY]
        self.takes_floats = not tape.is_detached and any(param.dtype.is_float for param in program.kernel.params)
        self.cuts_version = -1


class Tape(Context):
    """Open it to record. `backward` may then run any number of times, and leaves all values as it found them.

    Forward mode uses a tape with `duals` that never `reverses`.
    """

    def __init__(
        self, *, duals: bool = False, reverses: bool = True, on_first_use: Callable[[Storage], None] | None = None
    ) -> None:
        super().__init__(duals=duals, on_first_use=on_first_use)
        self.reverses = reverses
        self.launches: list[Launch] = []
        self.seeded: set[Storage] = set()
        self.in_custom = False
        self.undoes_custom_writes = True
        self.cut_finder = CutFinder()
        self._reel = Reel()
        self._recordings: dict[tuple[Program, bool, bool], _Recording] = {}
        self._watches: dict[object, Watch] = {}
        self._usages: dict[Storage, Usage] = {}
        self._needs_everything = False
        self._token = object()

    def backward(self) -> None:
        """Adds to the gradients, starting from those that are set."""
        final = [watch.present_state() for watch in self._watches.values()]
        try:
            self._reel.rewind()
        finally:
            for saved in filter(None, final):
                saved.restore()

    def watch(self, storage: Storage) -> Watch:
        if storage not in self._watches:
            has_dual = self.duals and (storage.channels[GRAD] is not None or storage.channels[DUAL] is not None)
            arrays = [storage.values, *([storage.channel(DUAL)] if has_dual else ())]
            watch = self._watches[storage] = Watch(arrays, foreign=storage.foreign)
            if self._needs_everything:
                watch.need(watch.whole)
        return self._watches[storage]

    # Launches

    def launch(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> Sequence[Any]:
        recording = self._recordings.get((program, self.in_custom, self.is_detached))
        if recording is None:
            recording = self._recordings[program, self.in_custom, self.is_detached] = _Recording(self, program)
        bound, program, watches, scratch = recording.bound, recording.program, recording.watches, None
        if bound.is_plain:
            inputs, block = scalars, bound.pack(bound.header, *scalars)
            admitted = recording.footprint.admit(recording.needed, *inputs)
        else:
            inputs, arrays = program.inputs(scalars), [self.use(array) for array in arrays]
            block, scratch = bound.block(inputs, arrays)
            watches, admitted = self._admit_arrays(recording, inputs, arrays)
        self.launches.append((program, inputs, arrays, scratch))
        if recording.takes_floats or arrays or recording.cuts_version != self.cut_finder.version:
            self._look_for_cuts(recording, scalars, arrays)
        if admitted:
            status = bound.call(block)
            if status or deferred:
                raise_failure(status, block)
            if recording.adjoint:
                self._reel.functions.append(recording.adjoint.address)
                self._reel.blocks.append(block)
        else:
            self._run_stage_by_stage(recording, block, inputs, partial(self._watch_at, recording, watches, scratch))
        return () if scratch is None else self._results(program, scratch)

    def _admit_arrays(
        self, recording: _Recording, inputs: Sequence[Any], arrays: Sequence[Storage]
    ) -> tuple[list[Watch | None], bool]:
        watches, needed = recording.watches.copy(), recording.needed.copy()
        needs_foreign = False
        for number, array in zip(recording.array_numbers, arrays, strict=True):
            watch = watches[number] = self.watch(array)
            needed[number] = watch.needed
            needs_foreign |= array.foreign and number in recording.footprint.needs
        return watches, not needs_foreign and recording.footprint.admit(needed, *inputs)

    def _watch_at(self, recording: _Recording, watches: list[Watch | None], scratch: Any, number: int) -> Watch | None:
        """A scratch cell is watched only from a stage that overwrites what it needs of it."""
        if watches[number] is None and any(number in stage.needs_before for stage in recording.footprint.stages):
            program = recording.program
            slots = program.backend.scratch_array(scratch)[program.layout.offset(recording.buffers[number]) // SLOT :]
            watches[number] = self._watches[len(self.launches), number] = Watch([slots[:1], slots[DUAL : DUAL + 1]])
        return watches[number]

    def _run_stage_by_stage(
        self, recording: _Recording, block: bytes, inputs: Sequence[Any], watch_at: Callable[[int], Watch | None]
    ) -> None:
        stages, adjoint = recording.footprint.stages, recording.adjoint
        for number, stage in enumerate(stages):
            before_adjoint = self._save_for_stage(stage, inputs, watch_at)
            forward = recording.bound.executable
            status = (forward.call if len(stages) == 1 else native.entry(forward.stage_address(number)))(block)
            if status or deferred:
                raise_failure(status, block)
            for buffer, box_of in stage.needs_after.items():
                if watch := watch_at(buffer):
                    before_adjoint.append(self._need(watch, box_of(*inputs)))
            if adjoint:
                self._reel.functions.append(adjoint.stage_address(len(stages) - 1 - number))
                self._reel.blocks.append(block)
            self._restore_here(before_adjoint)

    def _save_for_stage(
        self, stage: StageFootprint, inputs: Sequence[Any], watch_at: Callable[[int], Watch | None]
    ) -> list[Saved | None]:
        """Returns the copies to restore before the stage's adjoint; those to restore after it go on the reel."""
        before_adjoint = []
        for buffer, box_of in stage.writes.items():
            watch, written = watch_at(buffer), box_of(*inputs)
            if watch is None:
                continue
            if buffer in stage.needs_before:
                needed = stage.needs_before[buffer](*inputs)
                before_adjoint.append(self._need(watch, needed))
            if buffer in stage.replayed:
                saved = watch.save(written)
                self._restore_here([saved])  # undoes the replay too
            else:
                saved = watch.before_write(written)
            if buffer in stage.needs_before:
                before_adjoint.append(saved)
            else:
                self._restore_here([saved])
        return before_adjoint

    def _need(self, watch: Watch, box: Box) -> Saved | None:
        """The host may change foreign memory unseen, so that is saved at once."""
        if watch.foreign:
            return watch.save(box)
        watch.need(box)
        return None

    def _restore_here(self, copies: Iterable[Saved | None]) -> None:
        for saved in filter(None, copies):
            self._reel.add_callback(saved.restore)

    def _results(self, program: Program, scratch: Any) -> Sequence[Any]:
        results = program.results(scratch)
        if self.in_custom:
            return results
        pairs = zip(results, program.cuts.results, strict=True)
        return [TapedFloat(result, self._token) if is_varied else result for result, is_varied in pairs]

    def _look_for_cuts(self, recording: _Recording, scalars: Sequence[Any], arrays: Sequence[Storage]) -> None:
        program, finder = recording.program, self.cut_finder
        if self.in_custom:
            recording.cuts_version = finder.version
            return
        if recording.takes_floats and any(map(self._has_derivative, scalars)):
            finder.note_round_trip(f"`{program.kernel.name}`")
        if arrays or recording.cuts_version != finder.version:
            storages: dict[Buffer, Storage] = program.fields | dict(zip(program.layout.arrays, arrays, strict=True))
            finder.note_launch(program.cuts if self.reverses else program.forward_mode_cuts, storages)
            recording.cuts_version = finder.version

    def _has_derivative(self, value: Any) -> bool:
        return type(value) is TapedFloat and value.owner is self._token

    # Custom gradients

    @property
    def needs_backward(self) -> bool:
        return self.reverses and not (self.in_custom or self.is_detached)

    def call_custom(self, forward: Callable[[], Any], backward: Callable[[], object]) -> Any:
        if not self.needs_backward:
            return forward()
        self.in_custom, first = True, len(self.launches)
        try:
            result = forward()
        finally:
            self.in_custom = False
        self._reel.add_callback(partial(self.run_custom_backward, backward))
        foreign = dict.fromkeys(self.watch(a) for _, _, arrays, _ in self.launches[first:] for a in arrays if a.foreign)
        self._restore_here(watch.save(watch.whole) for watch in foreign)
        self.need_everything()
        return result

    def need_everything(self) -> None:
        """From here on, rewinding restores all memory to its present state: Python code may read any of it."""
        self._needs_everything = True
        for watch in self._watches.values():
            watch.need(watch.whole)

    def run_custom_backward(self, backward: Callable[[], object]) -> None:
        undo = Tape(duals=self.duals)
        undo.storages, undo.on_first_use, undo._bindings = self.storages, self.on_first_use, self._bindings
        undo.in_custom = True
        undo.need_everything()
        try:
            with undo.opened():
                backward()
        finally:
            if self.undoes_custom_writes:
                undo._reel.rewind()

    # The host

    def host_read(self, storage: Storage, channel: int, index: tuple[int, ...] | None) -> Any:
        value = super().host_read(storage, channel, index)
        if channel or index is None or storage.channels[GRAD] is None or self.in_custom or self.is_detached:
            return value
        return TapedFloat(value, self._token, (storage, index, len(self.launches), value))

    def host_write(self, storage: Storage, channel: int, index: tuple[int, ...] | None, value: Any) -> None:
        storage = self.use(storage)
        if channel:
            self.seeded.update([storage] if channel == GRAD else ())
            return super().host_write(storage, channel, index, value)
        watch = self.watch(storage)
        self._restore_here([watch.before_write([i for i in index for _ in "lh"] if index else watch.whole)])
        slope = self.slope_of_update(storage, index, value)
        if (
            not (self.in_custom or self.is_detached)
            and self._has_derivative(value)
            and (slope is None or value.is_partial)
        ):
            self.cut_finder.note_round_trip(f"`{storage.name}`" if storage.name else "a field")
        super().host_write(storage, channel, index, value)
        if index is None:
            self.cut_finder.note_overwritten(storage)
        if storage.channels[GRAD] is not None and not self.in_custom and slope != 1:
            self._scale_derivatives(storage, index, slope)
        return None

    def slope_of_update(self, storage: Storage, index: tuple[int, ...] | None, value: Any) -> float | None:
        """For `x[i] += c` and its like, the derivative of the new value by the old. None for a plain write."""
        if index is None or not self._has_derivative(value) or not value.is_update:
            return None
        return value.slope if value.origin == (storage, index, len(self.launches), storage.values.item(index)) else None

    def _scale_derivatives(self, storage: Storage, index: tuple[int, ...] | None, slope: float | None) -> None:
        """A plain write is a new input. It hides the old value only from launches that came before it."""
        where: Any = index
        if slope is None:
            if not self.launches:
                return
            if storage not in self._usages:
                self._usages[storage] = Usage(storage)
            used = self._usages[storage].mask(self.launches)
            if not (used.any() if index is None else used[index]):
                return
            where = index if index is not None else ... if used.all() else used.copy()

        def scale(channel: int) -> None:
            array = storage.channel(channel)
            array[where] = array[where] * slope if slope else 0

        self._reel.add_callback(partial(scale, GRAD))
        if self.duals:
            scale(DUAL)
            self._reel.add_callback(partial(scale, GRAD | DUAL))
