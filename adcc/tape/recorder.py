"""Turns a thread's launches and custom gradients into steps."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from adcc.adjoint.flows import through_arrays
from adcc.ir.types import F64
from adcc.parse.trace import error
from adcc.runtime import memory, reports
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.tape.activity import Activity
from adcc.tape.context import Tangents
from adcc.tape.gradients import Gradients
from adcc.tape.host import HostJournal
from adcc.tape.lending import Lending
from adcc.tape.observer import Observer
from adcc.tape.routes import Call, Gate
from adcc.tape.snapshot import RandomState, Saved
from adcc.tape.steps import Custom, HostWrite, Launch, Prepared, launches
from adcc.tape.taped_numbers import TapedArray, TapedFloat, stacked

CallBackward = Callable[[Custom], object]

_blank, _serials = object.__new__, itertools.count(1)
_through_arrays: WeakKeyDictionary[Program, dict[tuple[int, ...], Program]] = WeakKeyDictionary()


class Recorder(HostJournal):
    """Open it to record. `backward` may then run any number of times, and leaves all values as it found them."""

    def __init__(
        self,
        *,
        tangents: Tangents | None = None,
        reverses: bool = True,
        memory_limit: int | None = None,
        on_first_use: Callable[[Storage], None] | None = None,
        observer: Observer | None = None,
        new_inputs: bool = True,
        activity: Activity | None = None,
    ) -> None:
        super().__init__(observer, new_inputs, tangents, reverses, memory_limit, on_first_use, activity)
        self.serial = next(_serials)
        self._usual: dict[object, Prepared] = {}  # by program, or by program, mode and arrays
        self._prepared: dict[object, Prepared] = {}
        self.activity.on_growth += self._usual.clear, self._routes.close
        self.on_first_custom: Callable[[], None] | None = None  # with this, forward mode also reverses from there on
        self._lending = Lending()
        self._numbers: dict[Program, list[Storage]] = {}  # the arrays that stand in for scalars and results
        self._before_custom: dict[Storage, np.ndarray | None] | None = None

    def backward(self, call: CallBackward = lambda custom: custom.backward()) -> None:
        """Adds to the gradients, starting from those that are set. `call` runs each custom backward function."""
        lead = self.torch.lead if "torch" in vars(self) else None
        gradients = Gradients(self.journal, self.storages, self.tensors)
        self._go_back(lambda custom: self._run_backward(custom, call, gradients), lead)

    # Launches

    def launch(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> Sequence[Any]:
        prepared = None if self.in_custom or self.is_detached else self._usual.get(program)
        if prepared is None or self._meter.is_high or (prepared.takes_floats and TapedFloat in map(type, scalars)):
            return self._launch(program, scalars, arrays)
        # The usual launch: `add`, less what it cannot need. Calling `__init__` would add a tenth to its time.
        step, pack = _blank(Launch), prepared.pack
        step.prepared, step.inputs, step.block = prepared, scalars, pack(*scalars)
        step.arrays = step.given = ()
        step.scratch = step.caller = None
        self.journal.append(step)
        self._runner.launch(step)
        return ()

    def open_route(self, gate: Gate, key: object, program: Program, describe: Callable[[], Call | None]) -> None:
        """Just after a launch of the program, on no foreign array: lets native code take others like it."""
        is_plain = self.follows_host and self._runner is self._undo and not (self.observer or self.duals)
        if not (is_plain and self._routes.has_room(gate, key) and isinstance(step := self.journal[-1], Launch)):
            return
        is_current = self._usual.get((program, False, True, *step.arrays)) is step.prepared
        if is_current and not step.prepared.footprint.overwritten_cells and (call := describe()):
            self._routes.open(gate, key, call, self.journal, self._undo, program.taped_source(step.arrays))

    def _launch(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> Sequence[Any]:
        inputs, origin, given = program.inputs(scalars), program, arrays
        lends = not self.in_custom and any([array.foreign for array in arrays])  # noqa: C419
        if lends:
            self._lending.before(self, arrays)
        if self.is_detached and not self.in_custom:
            program = program.detached
        elif not self.in_custom and (program.kernel.results or TapedFloat in map(type, scalars)):
            program, arrays = self._with_numbers(program, scalars, arrays)
        prepared = self._prepare(program, arrays, self.in_custom, is_curved=self.needs_backward)
        if self.in_custom and self.stand_ins:
            self._keep_undeclared(program, arrays)
        if program.sets_gradients:
            program.note_seeds(arrays)
        step = Launch(prepared, inputs, arrays, *prepared.bound.block(inputs, arrays))
        is_watched = self.observer or (self.directions and self.directions.concerns(step))
        if prepared.bound.is_plain and program is origin and self.follows_host and not is_watched:
            self._usual[program] = prepared
        if self.observer:
            self.observer.before_launch(step)
        with reports.silenced(step.block) if self.observer and self.observer.is_quiet else nullcontext():
            self.add(step)
        results = () if step.scratch is None else step.program.results(step.scratch)
        if self.observer:
            self.observer.after_launch(step, results)
        if lends:
            self._lending.after(self, origin, given)
        if results and arrays is not given and self.activity.is_varied(arrays[-1]):
            return [self._taped(arrays[-1], (k,), x) if type(x) is float else x for k, x in enumerate(results)]
        return results

    def _with_numbers(
        self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]
    ) -> tuple[Program, Sequence[Storage]]:
        """Arguments and results that may have derivatives go through arrays, where the tape can follow them."""
        taped = tuple([k for k, scalar in enumerate(scalars) if type(scalar) is TapedFloat and self._source(scalar)])
        if not (taped or any(cell.dtype.is_float for cell in program.kernel.results)):
            return program, arrays
        if taped:
            program.note_taped_scalars()
        known = _through_arrays.get(program) or _through_arrays.setdefault(program, {})
        if taped not in known:
            known[taped] = Program(through_arrays(program.kernel, taped), program.fields, program.pipeline.options)
        program = known[taped]
        if program not in self._numbers:
            self._numbers[program] = [
                Storage.allocate(F64, (b.static_size or 0,)) for b in program.arrays[len(arrays) :]
            ]
        if taped:
            numbers = [scalars[k] for k in taped]
            self.host_write(self._numbers[program][0], 0, None, stacked(numbers, np.array(numbers, np.float64)))
        return program, [*arrays, *self._numbers[program]]

    def lend(self, storage: Storage, values: Any) -> None:
        if source := self._source(values):
            self.record_write(HostWrite(storage, None, None, None, source))
            self._lending.remember(self, storage)
        if type(values) is TapedArray and values.origin and values.owner is self._owner:
            self._lending.taped[storage] = values

    def read_lent(self, storage: Storage) -> Any:
        self._lending.notice_changes(self, self.use(storage))
        return self.host_read(storage, 0, None)

    def write_lent(self, storage: Storage, values: Any) -> None:
        self.host_write(storage, 0, None, values)
        self._lending.remember(self, storage)

    def bind(self, step: Launch, program: Program, arrays: Sequence[Storage], *, derives: bool = False) -> Launch:
        """Another recorder's launch, with its seed, as one of this program on these arrays. Pass it to `add`.

        If it `derives`, the launch gets its adjoint even if a custom gradient made it.
        """
        in_custom = step.prepared.in_custom and not derives
        prepared = self._prepare(program, arrays, in_custom, is_curved=not in_custom)
        return Launch(prepared, step.inputs, arrays, *prepared.bound.block(step.inputs, arrays))

    def launch_adjoint(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> None:
        if self.observer:
            self.observer.before_adjoint(program.kernel.name)
        if self.follows_host:
            message = f"`{program.kernel.name}.grad` is launched on a tape, which cannot differentiate it"
            remedy = "use `ti.ad.hvp` for second derivatives; for a constant, launch it under `ti.ad.no_grad`"
            raise error("cut-gradient", message, remedy)
        program, arrays = program.curved if self.duals else program, [self.use(array) for array in arrays]
        followed = frozenset(b for b, s in program.storages(arrays).items() if s in self.stand_ins and self.duals)
        program.run_adjoint(self.binding(program, "standalone", followed), scalars, arrays)

    def _prepare(self, program: Program, arrays: Sequence[Storage], in_custom: bool, *, is_curved: bool) -> Prepared:
        key = (program, in_custom, is_curved, *arrays)
        if prepared := self._usual.get(key):
            return prepared
        storages = program.storages(arrays)
        for buffer, storage in storages.items():
            self.use(storage)
            if buffer in program.writes:
                self.written[storage] = None
            if buffer in program.sets_gradients:
                self.seeded.add(storage)
        # A custom gradient replaces adjoints, but not tangents.
        followed = self.activity.follow_launch(program, arrays) if self.duals or not in_custom else frozenset()
        shared = (program, in_custom, is_curved, followed)
        if shared not in self._prepared:
            reverses = self.reverses and not in_custom
            if self.duals:
                bound = self.binding(program.curved if is_curved and self.reverses else program, "forward", followed)
                self._prepared[shared] = Prepared(bound, followed, reverses=reverses, in_custom=in_custom)
            else:
                self._prepared[shared] = Prepared.of(program, followed, reverses=reverses, in_custom=in_custom)
        return self._usual.setdefault(key, self._prepared[shared])

    # Custom gradients

    @property
    def needs_backward(self) -> bool:
        return (self.reverses or self.observer is not None or self.on_first_custom is not None) and self.follows_host

    def call_custom(self, forward: Callable[[], Any], backward: Callable[[], object]) -> Any:
        if not self.needs_backward:
            return forward()
        if self.on_first_custom and not self.reverses:
            self.on_first_custom()
            self.reverses, self._runner = True, self._undo
            self._usual.clear()
            self._prepared.clear()
        step, first = Custom(forward, backward, RandomState()), len(self.journal)
        if self.observer:
            self.observer.before_custom(step)
        self.in_custom, self._before_custom = True, (kept := dict[Storage, np.ndarray | None]())
        try:
            with self.suspended():
                return forward()
        except BaseException:
            step.backward = lambda: None  # it is not the derivative of the part that ran
            raise
        finally:
            self.in_custom, step.steps = False, self.journal[first:]
            step.arrays = list(dict.fromkeys(a for launch in launches(step.steps) for a in launch.arrays if a.foreign))
            self._before_custom = None
            step.cuts = [(s, memory.to_host(s.values) != before) for s, before in kept.items() if before is not None]
            self._lending.forget_tensors()
            self.add(step)
            if self.observer:
                self.observer.after_custom(step)

    def record_write(self, step: HostWrite) -> None:
        if self.in_custom:
            self._keep(step.storage)
        super().record_write(step)

    def _keep_undeclared(self, program: Program, arrays: Sequence[Storage]) -> None:
        storages = program.storages(arrays)
        for buffer in program.writes:
            self._keep(storages[buffer])

    def _keep(self, storage: Storage) -> None:
        """The backward function cannot reach an undeclared gradient, so that ends wherever the value changes."""
        if self._before_custom is not None and storage not in self._before_custom:
            self._before_custom[storage] = memory.to_host(storage.values) if storage in self.stand_ins else None

    def _run_backward(self, step: Custom, call: CallBackward, gradients: Gradients) -> None:
        """On a recorder of its own, which then undoes all that the function wrote but gradients."""
        inner = Recorder(
            tangents=self._tangents, on_first_use=self.on_first_use, new_inputs=False, activity=self.activity
        )
        inner.storages, inner.tensors, inner._bindings = self.storages, self.tensors, self._bindings
        inner.in_custom = True
        draws = any(launch.program.kernel.seed for launch in launches(step.steps))
        inner._budget.close()
        inner._undo.need_everything()
        try:
            with inner.intercepting(), step.random.resumed() if draws else nullcontext():
                call(step)
        finally:
            del self.activity.on_growth[-2:]
            gradients.adopt_after(step)
            # To a kernel, the `.grad` of a tensor is an array like any other.
            passed = {a for launch in launches(inner.journal) for a in launch.arrays if a.foreign and not a.is_gradient}
            kept = Saved([array.values for array in passed if gradients.overlap(array.values)])
            inner._undo.commands.reversed().run()
            kept.restore()
