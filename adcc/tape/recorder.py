"""The tape: turns a thread's launches and host accesses into steps, for a track that can run them backward."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from adcc.ir.nodes import DUAL, GRAD, Buffer
from adcc.parse.trace import caller_span
from adcc.runtime import memory
from adcc.runtime.config import settings
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage, refuse_moved
from adcc.tape.budget import PLAIN_SHARE, Budget
from adcc.tape.checkpoints import Checkpoints
from adcc.tape.context import Context, write
from adcc.tape.cuts import CutFinder
from adcc.tape.demand import Demand
from adcc.tape.draws import with_same_draws
from adcc.tape.host_writes import HostWrites
from adcc.tape.recording import Recording
from adcc.tape.taped_float import TapedFloat
from adcc.tape.undo import Forward, UndoLog
from adcc.tape.usage import Launch
from adcc.tape.watch import Saved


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
        self.undoes_custom_writes = True
        self.cut_finder = CutFinder()
        self._recordings: dict[object, Recording] = {}
        self._host_writes = HostWrites(self.launches, duals)
        self._token = object()
        self._custom_depth = 0  # in either mode, and also in a backward function
        self._custom_has_read = False
        self._demand = Demand(duals)
        self._launches_in_demand = 0
        self.set_memory_limit(None)

    def set_memory_limit(self, limit: int | None) -> None:
        """In bytes. Call it before anything is recorded."""
        self._budget = Budget(limit)
        self._meter = self._budget.meter
        self._undo = UndoLog(self.duals, self._meter)
        self.track: Forward = self._undo if self.reverses else Forward()

    def backward(self) -> None:
        """Adds to the gradients, starting from those that are set."""
        refuse_moved(self.storages)
        budget = self._budget
        if budget.is_strict and self.track is not self._undo and self._demand.least_limit > budget.limit:
            raise budget.too_small(self._demand.least_limit)
        if budget.is_strict and self.track is self._undo and self._undo.peak_bytes > budget.limit:
            # Under a limit that merely holds the saved copies, checkpointing might start and then run out of room.
            without_checkpoints = max(self._undo.peak_bytes, PLAIN_SHARE * (self._meter.bytes + 1))
            raise budget.too_small(min(without_checkpoints, self._demand_so_far().least_limit))
        self.track.rewind()

    def _consider_checkpoints(self) -> None:
        budget = self._budget
        if budget.calls_for_checkpoints():
            if self._demand_so_far().least_limit <= budget.limit:
                self.track = Checkpoints(self._undo, self.duals, budget, self._demand)
            self._meter.set_mark(math.inf)

    def _demand_so_far(self) -> Demand:
        for recording, _, arrays, _ in self.launches[self._launches_in_demand :]:
            self._demand.add_launch(recording, arrays)
        self._launches_in_demand = len(self.launches)
        return self._demand

    # Launches

    def launch(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> Sequence[Any]:
        key = (program, self.in_custom) if self.in_custom or self.is_detached else program
        recording = self._recordings.get(key) or self._recordings.setdefault(key, self._prepare(program))
        bound, scratch = recording.bound, None
        if bound.is_plain:
            inputs, block = scalars, bound.pack_plain(*scalars)
        else:
            inputs = recording.program.inputs(scalars)
            for array in arrays:
                self.use(array)
            block, scratch = bound.block(inputs, arrays)
        if self._meter.is_high:
            self._consider_checkpoints()
        self.launches.append((recording, inputs, arrays, scratch))
        if recording.takes_floats or arrays or recording.cuts_version != self.cut_finder.version:
            self._look_for_cuts(recording, inputs, arrays)
        if arrays and self._budget.is_strict and self.track is self._undo:
            # Counted now as checkpointing would count it, so that an error can name a limit that will do.
            with self._demand_so_far().lending(arrays):
                self.track.launch(recording, block, inputs, arrays, scratch)
        else:
            self.track.launch(recording, block, inputs, arrays, scratch)
        return () if scratch is None else self._results(recording.program, scratch)

    def launch_adjoint(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> None:
        if not (self.in_custom or self.is_detached):
            self.cut_finder.note_gradient_as_data(f"`{program.kernel.name}.grad` is launched", caller_span())
        super().launch_adjoint(program.curved if self.duals else program, scalars, arrays)

    def _prepare(self, program: Program) -> Recording:
        launched = program.detached if self.is_detached and not self.in_custom else program
        launched = launched.curved if self.duals and self.needs_backward else launched
        bound = self.binding(launched, "forward")
        adjoint = (
            launched.executable(self.variant(launched, "adjoint")) if self.reverses and not self.in_custom else None
        )
        return Recording(bound, adjoint)

    def _results(self, program: Program, scratch: Any) -> Sequence[Any]:
        results = program.results(scratch)
        if self.in_custom:
            return results
        pairs = zip(results, program.cuts.results, strict=True)
        return [TapedFloat(result, self._token) if is_varied else result for result, is_varied in pairs]

    def _look_for_cuts(self, recording: Recording, inputs: Sequence[Any], arrays: Sequence[Storage]) -> None:
        program, finder = recording.program, self.cut_finder
        if self.in_custom:
            recording.cuts_version = finder.version
            return
        if recording.takes_floats and not self.is_detached and any(map(self._has_derivative, inputs)):
            finder.note_round_trip(f"`{program.kernel.name}`")
        for position, array in enumerate(arrays):
            if array.foreign and array.channels[GRAD] is not None:
                finder.note_tensor(array, is_written=recording.writes_array[position])
        if arrays or recording.cuts_version != finder.version:
            storages: dict[Buffer, Storage] = program.fields | dict(zip(program.layout.arrays, arrays, strict=True))
            cuts = program.cuts if self.reverses else program.forward_mode_cuts
            if finder.note_launch(cuts, storages, lambda access: program.may_run(access, inputs)):
                recording.cuts_version = finder.version

    def note_constant(self, value: float, name: str) -> None:
        if self._has_derivative(value) and not (self.in_custom or self.is_detached):
            self.cut_finder.note_round_trip(f"`{name}`")

    def _has_derivative(self, value: Any) -> bool:
        return type(value) is TapedFloat and value.owner is self._token

    def _carries_derivative(self, storage: Storage) -> bool:
        return storage.channels[GRAD] is not None or (self.duals and storage.channels[DUAL] is not None)

    # Custom gradients

    @property
    def needs_backward(self) -> bool:
        return self.reverses and not (self.in_custom or self.is_detached)

    def call_custom(self, forward: Callable[[], Any], backward: Callable[[], object]) -> Any:
        if not self.needs_backward:
            return self._run_custom(forward)
        self.in_custom, first, draws = True, len(self.launches), settings.launches_with_random
        try:
            result = self._run_custom(forward)
        finally:
            self.in_custom = False
        foreign = dict.fromkeys(array for _, _, arrays, _ in self.launches[first:] for array in arrays if array.foreign)
        self.cut_finder.forget_edits()
        if draws != settings.launches_with_random:
            backward = partial(with_same_draws, backward, draws, self.launches[first:])
        self.track.custom_backward(partial(self.run_custom_backward, backward), list(foreign))
        return result

    def _run_custom(self, function: Callable[[], Any]) -> Any:
        self._custom_depth += 1
        try:
            return function()
        finally:
            self._custom_depth -= 1
            self._custom_has_read &= self._custom_depth > 0

    def run_custom_backward(self, backward: Callable[[], object]) -> None:
        inner = Tape(duals=self.duals, on_first_use=self.on_first_use)
        inner.storages, inner._bindings, inner.in_custom = self.storages, self._bindings, True
        inner.cut_finder = self.cut_finder
        inner._meter.set_mark(math.inf)
        inner._undo.need_everything()
        try:
            with inner.opened():
                inner._run_custom(backward)
        finally:
            self.adopt_gradients()
            gradients = inner._gradients_passed_as_arrays()
            if gradients and self.duals:
                self.cut_finder.note_tangent_lost()
            if self.undoes_custom_writes:
                kept = Saved(gradients)
                inner._undo.rewind_only()
                kept.restore()

    def _gradients_passed_as_arrays(self) -> list[memory.Array]:
        """To a kernel, the `.grad` of an ndarray or a tensor is an array like any other."""
        passed = {array for _, _, arrays, _ in self.launches for array in arrays if array.foreign}
        known = [grad for storage in self.storages if (grad := storage.channels[GRAD]) is not None] if passed else []
        found = [array.values for array in passed if any(memory.overlap(array.values, grad) for grad in known)]
        return [values if values.ndim else values[None] for values in found]

    # The host

    def host_read(self, storage: Storage, channel: int, index: tuple[int, ...] | None) -> Any:
        value = super().host_read(storage, channel, index)
        is_varied = self._carries_derivative(storage) or self.cut_finder.holds_derivative(storage)
        self._custom_has_read |= is_varied and self._custom_depth > 0 and not self.is_detached
        if channel or index is None or not is_varied or self.in_custom:
            return value
        owner = None if self.is_detached else self._token
        return TapedFloat(value, owner, (storage, index, len(self.launches), value))

    def host_write(self, storage: Storage, channel: int, index: tuple[int, ...] | None, value: Any) -> None:
        storage = self.use(storage)
        has_derivative = self._carries_derivative(storage)
        if self.duals and self._custom_has_read and has_derivative and type(value) is not TapedFloat and np.any(value):
            self.cut_finder.note_tangent_lost()
        if channel:
            self.seeded.update([storage] if channel == GRAD else ())
            if channel == GRAD and self.duals and not np.any(value):
                write(storage, GRAD | DUAL, index, 0)
            return super().host_write(storage, channel, index, value)
        slope = self.slope_of_update(storage, index, value)
        self._look_for_host_cuts(storage, index, value, slope)
        if self._meter.is_high:
            self._consider_checkpoints()
        self._demand.add_write(storage, index, value)
        if self.track is not self._undo and isinstance(value, np.ndarray):
            value = value.copy()  # the write may be repeated after the host has reused its array
        self.track.write(storage, index, partial(write, storage, 0, index, value))
        if has_derivative and not self.in_custom and slope != 1:
            self._host_writes.scale_derivatives(self.track, storage, index, slope)
        elif has_derivative and self.duals and not slope:  # a custom gradient replaces adjoints, but not tangents
            self.track.write(storage, index, partial(write, storage, DUAL, index, 0))
        return None

    def _look_for_host_cuts(
        self, storage: Storage, index: tuple[int, ...] | None, value: Any, slope: float | None
    ) -> None:
        if index is None or storage.values.size == 1:
            self.cut_finder.note_overwritten(storage)
        if not self._has_derivative(value) or self.in_custom or self.is_detached:
            return
        if not self._carries_derivative(storage):
            self.cut_finder.note_host_store(storage)
        elif slope is None or value.is_partial:
            self.cut_finder.note_round_trip(f"`{storage.name}`" if storage.name else "a field")

    def slope_of_update(self, storage: Storage, index: tuple[int, ...] | None, value: Any) -> float | None:
        """For `x[i] += c` and its like, the derivative of the new value by the old. None for a plain write."""
        if index is None or type(value) is not TapedFloat or not value.is_update:
            return None
        if not (self._has_derivative(value) or (self.is_detached and value.slope == 1)):
            return None  # under `no_grad`, as in a kernel, only adding leaves the old value's gradient alone
        return value.slope if value.origin == (storage, index, len(self.launches), storage.values.item(index)) else None
