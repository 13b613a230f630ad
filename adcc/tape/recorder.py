"""Turns a thread's launches and host accesses into steps, and hands each to a runner that can undo it."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from adcc.ir.nodes import DUAL, GRAD
from adcc.parse.trace import caller_span
from adcc.runtime import memory, reports
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage, refuse_moved
from adcc.tape.budget import PLAIN_SHARE, Budget
from adcc.tape.checkpoints import Checkpoints
from adcc.tape.context import Context, Tangents, write
from adcc.tape.cost import CheckpointCost
from adcc.tape.cuts import CutFinder
from adcc.tape.observer import Observer
from adcc.tape.reverse import CallBackward, Runner, UndoLog
from adcc.tape.snapshot import RandomState, Saved
from adcc.tape.steps import Custom, HostWrite, Launch, Prepared, Step, launches
from adcc.tape.taped_float import TapedFloat
from adcc.tape.usage import Usage

_blank = object.__new__


class Recorder(Context):
    """Open it to record. `backward` may then run any number of times, and leaves all values as it found them.

    Forward mode has `tangents` and never `reverses`. With an `observer`, the journal is fit to be replayed after the
    program has gone on. Without `new_inputs`, every plain write by the host is an overwrite.
    """

    def __init__(
        self,
        *,
        tangents: Tangents | None = None,
        reverses: bool = True,
        memory_limit: int | None = None,
        on_first_use: Callable[[Storage], None] | None = None,
        observer: Observer | None = None,
        new_inputs: bool = True,
        warns: bool = True,
    ) -> None:
        super().__init__(tangents=tangents, on_first_use=on_first_use)
        self.journal: list[Step] = []
        self.seeded: set[Storage] = set()
        self.cut_finder = CutFinder(warns=warns)
        self.reverses, self.observer, self.outlives_block = reverses, observer, observer is not None
        self._new_inputs = new_inputs
        self._prepared: dict[object, Prepared] = {}
        self._usages: dict[Storage, Usage] = {}
        self._other_steps = 0  # those that are not launches
        self._custom_depth = 0  # in either mode, and also in a backward function
        self._custom_has_read = False
        self._cost, self._steps_costed = CheckpointCost(self.duals), 0
        self._budget = Budget(memory_limit)
        self._meter = self._budget.meter
        self._undo = UndoLog(self.duals, self._meter)
        self._runner: Runner = self._undo if reverses else Runner(self.duals)

    def backward(self, call: CallBackward = lambda custom: custom.backward()) -> None:
        """Adds to the gradients, starting from those that are set. `call` runs each custom backward function."""
        refuse_moved(self.storages)
        budget = self._budget
        if budget.is_strict and self._runner is not self._undo and self._cost.least_limit > budget.limit:
            raise budget.too_small(self._cost.least_limit)
        if budget.is_strict and self._runner is self._undo and self._undo.peak_bytes > budget.limit:
            # Under a limit that merely holds the saved copies, checkpointing might start and then run out of room.
            without_checkpoints = max(self._undo.peak_bytes, PLAIN_SHARE * (self._meter.bytes + 1))
            raise budget.too_small(min(without_checkpoints, self._cost_so_far().least_limit))
        self._runner.rewind(lambda custom: self._run_backward(custom, call))

    def add(self, step: Step) -> None:
        """Takes the step, and records it. A launch must come from `bind`."""
        if self._meter.is_high and not isinstance(step, Custom):
            self._consider_checkpoints()
        self.journal.append(step)
        if isinstance(step, Launch):
            self._look_for_cuts(step)
            # Counted now as checkpointing would count it, so that an error can name a limit that will do.
            if step.arrays and self._budget.is_strict and self._runner is self._undo:
                with self._cost_so_far().lending(step.arrays):
                    return self._runner.launch(step)
            return self._runner.launch(step)
        self._other_steps += 1
        if isinstance(step, HostWrite):
            self._cost.add_write(step)
            if self.use(step.storage).values.size == 1 or step.index is None:
                self.cut_finder.note_overwritten(step.storage)
        else:
            self.cut_finder.forget_edits()
        return self._runner.add(step)

    def _consider_checkpoints(self) -> None:
        budget = self._budget
        if budget.calls_for_checkpoints():
            if self._cost_so_far().least_limit <= budget.limit:
                self._runner = Checkpoints(self._undo, self.journal, budget, self._cost)
            self._meter.set_mark(math.inf)

    def _cost_so_far(self) -> CheckpointCost:
        for step in launches(self.journal[self._steps_costed :]):
            self._cost.weight(step)
        self._steps_costed = len(self.journal)
        return self._cost

    # Launches

    def launch(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> Sequence[Any]:
        key = (program, self.in_custom) if self.in_custom or self.is_detached else program
        prepared = self._prepared.get(key) or self._prepared.setdefault(key, self._prepare_here(program))
        bound = prepared.bound
        if bound.is_plain and not (self._meter.is_high or self.observer):
            # The usual launch: `add`, less what it cannot need. Calling `__init__` would add a tenth to its time.
            step = _blank(Launch)
            step.prepared, step.inputs, step.block = prepared, scalars, bound.pack_plain(*scalars)
            step.arrays = step.given = ()
            step.scratch = step.caller = None
            self.journal.append(step)
            if prepared.cuts_version != self.cut_finder.version or (
                prepared.takes_floats and TapedFloat in map(type, scalars)
            ):
                self._look_for_cuts(step)
            self._runner.launch(step)
            return ()
        step = self._bind(prepared, prepared.program.inputs(scalars), arrays)
        if self.observer is None:
            self.add(step)
            return () if step.scratch is None else self._results(step)
        self.observer.before_launch(step)
        with reports.silenced(step.block) if self.observer.is_quiet else nullcontext():
            self.add(step)
        results = self._results(step)
        self.observer.after_launch(step, results)
        return results

    def bind(self, step: Launch, program: Program, arrays: Sequence[Storage]) -> Launch:
        """Another recorder's launch, with its seed, as one of this program on these arrays. Pass it to `add`."""
        key = (program, step.in_custom, "bound")
        if key not in self._prepared:
            self._prepared[key] = self._prepare(program, step.in_custom, is_curved=not step.in_custom)
        return self._bind(self._prepared[key], step.inputs, arrays)

    def launch_adjoint(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> None:
        if self.observer:
            self.observer.before_adjoint(program.kernel.name)
        if not (self.in_custom or self.is_detached):
            self.cut_finder.note_gradient_as_data(f"`{program.kernel.name}.grad` is launched", caller_span())
        super().launch_adjoint(program.curved if self.duals else program, scalars, arrays)

    def _prepare_here(self, program: Program) -> Prepared:
        launched = program.detached if self.is_detached and not self.in_custom else program
        return self._prepare(launched, self.in_custom, is_curved=self.needs_backward)

    def _prepare(self, program: Program, in_custom: bool, *, is_curved: bool) -> Prepared:
        program = program.curved if is_curved and self.duals and self.reverses else program
        bound = self.binding(program, "forward")
        adjoint = program.executable(self.variant(program, "adjoint")) if self.reverses and not in_custom else None
        return Prepared(bound, adjoint, in_custom=in_custom)

    def _bind(self, prepared: Prepared, inputs: Sequence[Any], arrays: Sequence[Storage]) -> Launch:
        for array in arrays:
            self.use(array)
        return Launch(prepared, inputs, arrays, *prepared.bound.block(inputs, arrays))

    def _results(self, step: Launch) -> Sequence[Any]:
        results = step.program.results(step.scratch)
        if self.in_custom or not results:
            return results
        pairs = zip(results, step.program.cuts.results, strict=True)
        return [TapedFloat(result, self.cut_finder.token) if is_varied else result for result, is_varied in pairs]

    def _look_for_cuts(self, step: Launch) -> None:
        self.cut_finder.note_launch(step, is_detached=self.is_detached, reverses=self.reverses)

    def note_constant(self, value: float, name: str) -> None:
        if self.cut_finder.has_derivative(value) and not (self.in_custom or self.is_detached):
            self.cut_finder.note_round_trip(f"`{name}`")

    # Custom gradients

    @property
    def needs_backward(self) -> bool:
        return (self.reverses or self.observer is not None) and not (self.in_custom or self.is_detached)

    def call_custom(self, forward: Callable[[], Any], backward: Callable[[], object]) -> Any:
        if not self.needs_backward:
            return self._run_custom(forward)
        step, first = Custom(forward, backward, RandomState()), len(self.journal)
        if self.observer:
            self.observer.before_custom(step)
        self.in_custom = True
        try:
            return self._run_custom(forward)
        except BaseException:
            step.backward = lambda: None  # it is not the derivative of the part that ran
            raise
        finally:
            self.in_custom, step.steps = False, self.journal[first:]
            step.arrays = list(dict.fromkeys(a for launch in launches(step.steps) for a in launch.arrays if a.foreign))
            self.add(step)
            if self.observer:
                self.observer.after_custom(step)

    def _run_custom(self, function: Callable[[], Any]) -> Any:
        self._custom_depth += 1
        try:
            return function()
        finally:
            self._custom_depth -= 1
            self._custom_has_read &= self._custom_depth > 0

    def _run_backward(self, step: Custom, call: CallBackward) -> None:
        """On a recorder of its own, which then undoes all that the function wrote but gradients."""
        inner = Recorder(tangents=Program.buffers_with_duals if self.duals else None, on_first_use=self.on_first_use)
        inner.storages, inner._bindings, inner.in_custom = self.storages, self._bindings, True
        inner.cut_finder = self.cut_finder
        inner._meter.set_mark(math.inf)
        inner._undo.need_everything()
        try:
            with inner.opened(), step.random.resumed() if _recall_seeds(step) else nullcontext():
                inner._run_custom(lambda: call(step))
        finally:
            self.adopt_gradients()
            gradients = inner._gradients_passed_as_arrays()
            if gradients and self.duals:
                self.cut_finder.note_tangent_lost()
            kept = Saved(gradients)
            inner._undo.rewind_only(call)
            kept.restore()

    def _gradients_passed_as_arrays(self) -> list[memory.Array]:
        """To a kernel, the `.grad` of an ndarray or a tensor is an array like any other."""
        passed = {array for step in launches(self.journal) for array in step.arrays if array.foreign}
        known = [grad for storage in self.storages if (grad := storage.channels[GRAD]) is not None] if passed else []
        return [array.values for array in passed if any(memory.overlap(array.values, grad) for grad in known)]

    # The host

    def host_read(self, storage: Storage, channel: int, index: tuple[int, ...] | None) -> Any:
        if self.observer:
            self.observer.before_read(storage, channel)
        value = super().host_read(storage, channel, index)
        is_varied = self._carries_derivative(storage) or self.cut_finder.holds_derivative(storage)
        self._custom_has_read |= is_varied and self._custom_depth > 0 and not self.is_detached
        if channel or index is None or not is_varied or self.in_custom:
            return value
        return TapedFloat(
            value, None if self.is_detached else self.cut_finder.token, self._origin(storage, index, value)
        )

    def host_write(self, storage: Storage, channel: int, index: tuple[int, ...] | None, value: Any) -> None:
        has_derivative = self._carries_derivative(self.use(storage))
        if self.duals and self._custom_has_read and has_derivative and type(value) is not TapedFloat and np.any(value):
            self.cut_finder.note_tangent_lost()
        if channel:
            self.seeded.update([storage] if channel == GRAD else ())
            if channel == GRAD and self.duals and not np.any(value):
                write(storage, GRAD | DUAL, index, 0)
            write(storage, channel, index, value)
            return
        step = self._classify(storage, index, value)
        self.add(step)
        if not (self.in_custom or self.is_detached):
            self.cut_finder.note_host_write(step, has_derivative)
        if isinstance(value, np.ndarray):  # the host may reuse its array
            is_replayed = self.observer or (isinstance(self._runner, Checkpoints) and not self._runner.is_over_limit)
            step.value = value.copy() if is_replayed else None
        if self.observer:
            self.observer.after_write(step, value)

    def _classify(self, storage: Storage, index: tuple[int, ...] | None, value: Any) -> HostWrite:
        """A plain write is a new input, except where it hides an old value that an earlier step used."""
        step = HostWrite(storage, index, value, ... if index is None else index, in_custom=self.in_custom)
        if index is not None and type(value) is TapedFloat and value.is_update:
            # Under `no_grad`, as in a kernel, only adding leaves the old value's gradient alone.
            follows = self.cut_finder.has_derivative(value) or (self.is_detached and value.slope == 1)
            if follows and value.origin == self._origin(storage, index, old := storage.values.item(index)):
                step.slope, step.old = value.slope, old
        if not (self._new_inputs and self._carries_derivative(storage)) or self.in_custom or step.slope == 1:
            return step
        if step.slope is None and len(self.journal) == self._other_steps and storage not in self._usages:
            step.hides = None
            return step
        usage = self._usages.get(storage) or self._usages.setdefault(storage, Usage(storage))
        if step.slope is None:
            step.hides = usage.hidden_by_write(self.journal, index)
        else:
            usage.add(step.hides)
        return step

    def _origin(self, storage: Storage, index: tuple[int, ...], value: Any) -> object:
        """Equal for as long as no launch has come between, and the element is the same."""
        return storage, index, len(self.journal) - self._other_steps, value

    def _carries_derivative(self, storage: Storage) -> bool:
        return storage.channels[GRAD] is not None or (self.duals and storage.channels[DUAL] is not None)


def _recall_seeds(step: Custom) -> bool:
    """Lets a backward function's calls of `grad` meet its forward function's random numbers. Returns whether any."""
    counts: Counter[object] = Counter()
    for launch in launches(step.steps):
        if launch.program.kernel.seed is not None:
            *scalars, seed = launch.inputs
            counts[key := (launch.program, *scalars)] += 1
            launch.program.seeds.recall(scalars, seed, counts[key])
    return bool(counts)
