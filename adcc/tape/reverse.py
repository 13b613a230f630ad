"""Turns steps into the commands of the backward pass, saving what a write would destroy if that pass will read it.

    primal      forward sweep                  return sweep
    launch k    save = needed & writes(k)      adjoint of k
                launch k                       restore(save)
                needed |= reads(adjoint of k)

`compiler/stage_order.py` has the order within a launch. A save must come before its write, so each step is turned as
it is taken.
"""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from adcc.ir.nodes import DUAL, GRAD, Role
from adcc.runtime import commands
from adcc.runtime.commands import Command, Commands
from adcc.runtime.monitors import monitors
from adcc.runtime.reports import deferred, raise_failure
from adcc.runtime.storage import Storage
from adcc.tape.activity import Activity
from adcc.tape.by_stages import ByStages, restoring
from adcc.tape.context import write
from adcc.tape.elements import ElementLogs
from adcc.tape.host_graph import Reads
from adcc.tape.late import LateAdjoint, LateAdjoints
from adcc.tape.routines import Routine
from adcc.tape.snapshot import Saved
from adcc.tape.spares import Loan
from adcc.tape.steps import Custom, HostWrite, Launch, Prepared, Step
from adcc.tape.watch import Meter, Watch, state_of

Work = Custom | Reads | Callable[[], object]  # what the backward pass needs Python for


class Runner:
    """Takes steps, and keeps nothing. Subclasses make the way back possible."""

    def __init__(self, activity: Activity) -> None:
        self.activity, self.duals = activity, activity.duals

    def add(self, step: Step) -> None:
        if isinstance(step, Launch):
            self.launch(step)
        elif isinstance(step, HostWrite):
            self.write(step)
        elif isinstance(step, Reads):
            self.reads(step)
        else:
            self.custom(step)

    def launch(self, step: Launch) -> None:
        status = step.prepared.bound.call(step.block)
        if status or deferred:
            raise_failure(status, step.block)

    def write(self, step: HostWrite) -> None:
        if step.value is not None:
            write(step.storage, 0, step.index, step.value)
        if self.duals and len(state_of(carrier := self.activity.carrier(step.storage), duals=True)) > 1:
            if step.hides is not None:
                _hide(carrier, DUAL, step.hides)
            if step.source is not None and step.mask is None:
                write(carrier, DUAL, step.index, self.activity.graph.evaluate(step.source).dot)
            elif step.source is not None:
                dot = self.activity.graph.evaluate(step.source).dot
                carrier.channel(DUAL)[step.mask] = np.broadcast_to(dot, carrier.values.shape)[step.mask]
            elif step.tangent is not None:
                carrier.channel(DUAL)[step.tangent[0]] = step.tangent[1]

    def reads(self, step: Reads) -> None:
        self.activity.graph.take(step.used)

    def custom(self, step: Custom) -> None:
        """Its backward function may read any field, and the step's arrays, as they are now."""

    def rewind(self) -> Generator[Work, None, None]:
        """Runs the way back, and leaves all values as it found them. The activity must be settled."""
        yield from ()

    def revisit(self, journal: Sequence[Step], visit: Callable[[Step], None]) -> None:
        """Shows it the steps in any order, with what steers each as that found it. Leaves all values as they were."""


class UndoLog(Runner):
    """`commands` run last first. A step among them stands for commands that depend on what turns out to be useful."""

    def __init__(self, activity: Activity, meter: Meter | None = None, logs: ElementLogs | None = None) -> None:
        super().__init__(activity)
        self.meter = meter or Meter()
        self.logs = logs or ElementLogs()
        self.commands = Commands()
        self.watches: dict[Storage, Watch] = {}
        self._loan = Loan()
        self._of_fields: dict[Prepared, tuple[list[Watch | None], list[Any]]] = {}
        self._routines: dict[object, Routine] = {}  # by a launch's `prepared`, or the watch of what the host writes
        self._latest_keys: dict[object, object] = {}
        self._needs_everything = False
        self._short: set[Watch] = set()  # those that may have come to need less since then
        self._spans: dict[Step, tuple[int, int]] = {}  # of the commands, for each step that may have saved something

    @contextmanager
    def _keeping_final_values(self) -> Iterator[None]:
        final = Saved([view for watch in self.watches.values() for view in watch.disturbed()])
        try:
            yield
        finally:
            final.restore()

    def rewind(self) -> Generator[Work, None, None]:
        with self._keeping_final_values():
            yield from self.way_back().running()

    def way_back(self) -> Commands:
        """They leave whatever was written in no particular state."""
        return self.commands.reversed().expanded(partial(self._settled, LateAdjoints(self.activity)))

    def revisit(self, journal: Sequence[Step], visit: Callable[[Step], None]) -> None:
        with self._keeping_final_values():
            for step in reversed(journal):
                if span := self._spans.get(step):
                    self.commands.restore_only(*span)
                visit(step)

    def forget(self, steps: Sequence[Step]) -> None:
        """The last ones, from a write on. They will be taken again."""
        if steps[0] in self._spans:
            self.commands.truncate(self._spans[steps[0]][0])
            for step in steps:
                self._spans.pop(step, None)
            self.need_everything()

    def _add(self, step: Step, added: Iterable[Command]) -> None:
        start = len(self.commands.functions)
        self.commands.extend(added)
        self._spans[step] = start, len(self.commands.functions)

    def _settled(self, adjoints: LateAdjoints, work: Any) -> list[Command]:
        """In the order in which they run."""
        activity = self.activity
        if type(work) is LateAdjoint:
            return adjoints.commands(work)
        if type(work) is Reads:
            return [commands.python(work)] if work.used else []
        if type(work) is Custom:
            cuts = [(activity.carrier(storage), mask) for storage, mask in work.cuts if activity.is_useful(storage)]
            return [*(command for cut in cuts for command in self._hiding(*cut)), commands.python(work)]
        if type(work) is not HostWrite:
            return [commands.python(work)]
        if (work.hides is None and work.source is None) or not activity.is_useful(work.storage):
            return []
        carrier = activity.carrier(work.storage)
        if work.source and work.hides is ... and not work.set_aside:
            return [commands.python(partial(activity.graph.pull, work.source, carrier, None, clears=True))]
        pulls = [commands.python(partial(activity.graph.pull, work.source, carrier, work.index))] if work.source else []
        return pulls + [commands.python(work.set_aside)] * bool(work.set_aside) + self._hiding(carrier, work.hides)

    def _hiding(self, storage: Storage, where: Any) -> list[Command]:
        channels = () if where is None else self.activity.graph.channels
        if isinstance(where, np.ndarray):
            return [commands.python(partial(_hide, storage, channel, where)) for channel in channels]
        element = tuple([slice(i, i + 1) for i in where]) if where and where is not ... else ...
        return [commands.zero(storage.channel(channel)[element]) for channel in channels]

    @property
    def peak_bytes(self) -> int:
        """Those saved, and those that `rewind` will hold besides."""
        return self.meter.bytes + sum(view.nbytes for watch in self.watches.values() for view in watch.disturbed())

    def write(self, step: HostWrite) -> None:
        self._short.add(watch := self._watch(step.storage))
        if (
            step.index is None
            and (routine := self._routines.get(watch))
            and routine.fits((), self.meter)
            and not monitors
        ):
            self._repeat(step, routine)
        else:
            routine = self._new_routine(watch, (), [watch]) if step.index is None and not self.duals else None
            saved = watch.before_write([i for i in step.index or () for _ in "lh"] or watch.whole)
            if saved or step.tangent:  # `forget` starts from a write with a tangent
                self._add(step, added := restoring(saved))
                self._keep_routine(watch, routine, added)
        super().write(step)
        # A custom gradient replaces adjoints, but not tangents.
        if step.in_custom or (step.source is None and step.hides is None):
            return
        if step.source is None and step.storage.channels[GRAD] is not None and not step.may_be_input:
            self.commands.extend(self._hiding(step.storage, step.hides))
        elif self.activity.is_varied(step.storage):
            self.commands.add_work(step)

    def reads(self, step: Reads) -> None:
        if step.used:
            super().reads(step)
        self.commands.add_work(step)

    def custom(self, step: Custom) -> None:
        self.commands.add_work(step)
        if step.arrays:
            watches = map(self._watch, step.arrays)
            self._add(step, [command for watch in watches for command in restoring(watch.save(watch.whole))])
        self.need_everything()

    def need_everything(self) -> None:
        for watch in self._short if self._needs_everything else self.watches.values():
            watch.need(watch.whole)
        self._needs_everything = True
        self._short.clear()

    def launch(self, step: Launch) -> None:
        prepared, block = step.prepared, step.block
        watches, needed = self._of_fields.get(prepared) or self._watch_fields(prepared)
        needs_foreign = False
        if step.arrays:
            watches, needed = watches.copy(), needed.copy()
            for number, array in zip(prepared.array_numbers, step.arrays, strict=True):
                watch = watches[number] = self._watch(array)
                needed[number] = watch.needed
                needs_foreign |= array.foreign and number in prepared.footprint.all_needs
        admit = prepared.admit
        if needs_foreign or not admit(needed, step.inputs):
            if self._needs_everything:
                self._short.update(filter(None, watches))
            return self._launch_saving(step, watches)
        call = prepared.call
        status = call(block)
        if status or deferred:
            raise_failure(status, block)
        if prepared.adjoint:
            added = self.commands
            added.functions.append(prepared.adjoint.address)
            added.blocks.append(block)
            added.subjects.append(prepared.program)
        elif prepared.reverses:
            self.commands.add_work(LateAdjoint(step, None))
        return None

    def _launch_saving(self, step: Launch, watches: list[Watch | None]) -> None:
        prepared, key = step.prepared, (step.inputs, step.arrays)
        if (routine := self._routines.get(prepared)) and routine.fits(key, self.meter) and not monitors:
            adjoint = prepared.adjoint
            own = (
                Command(adjoint.address, step.block, prepared.program)
                if adjoint
                else commands.python(LateAdjoint(step, None))
            )
            self._repeat(step, routine, [own] * prepared.reverses)
            return super().launch(step)
        is_simple = len(prepared.footprint.stages) == 1 and not (prepared.footprint.overwritten_cells or self.duals)
        routine = self._new_routine(prepared, key, [watch for watch in watches if watch]) if is_simple else None
        self._add(step, added := ByStages(step, watches, self._loan, self.logs).run())
        return self._keep_routine(prepared, routine, added)

    def _new_routine(self, owner: object, key: object, watches: list[Watch]) -> Routine | None:
        """Only for a step like the last of its owner's, since learning takes time."""
        is_repeat, self._latest_keys[owner] = self._latest_keys.get(owner) == key, key
        return Routine(key, watches) if is_repeat and Routine.suits(watches) else None

    def _keep_routine(self, owner: object, routine: Routine | None, added: list[Command]) -> None:
        if routine and routine.learn(added) and not self.meter.is_over_limit:
            self._routines[owner] = routine

    def _repeat(self, step: Step, routine: Routine, own: Sequence[Command] = ()) -> None:
        start = len(self.commands.functions)
        routine.repeat(self.commands, self.meter, own)
        self._spans[step] = start, len(self.commands.functions)

    def _watch(self, storage: Storage) -> Watch:
        watch = self.watches.get(storage)
        if watch is None:
            arrays = state_of(self.activity.carrier(storage), self.duals)
            watch = self.watches[storage] = Watch(arrays, self.meter, self._loan, foreign=storage.foreign)
            if storage.is_gradient:
                watch.save_nothing()
            elif self._needs_everything:
                watch.need(watch.whole)
        elif self.duals and len(watch.arrays) == 1 and storage in self.activity.stand_ins:
            watch.add(self.activity.carrier(storage).channel(DUAL))
        return watch

    def _watch_fields(self, prepared: Prepared) -> tuple[list[Watch | None], list[Any]]:
        fields = prepared.program.fields
        watches = [self._watch(fields[buffer]) if buffer.role is Role.FIELD else None for buffer in prepared.buffers]
        self._of_fields[prepared] = watches, [watch and watch.needed for watch in watches]
        return self._of_fields[prepared]


class Weigher(UndoLog):
    """Takes launches and keeps nothing, but tells the most that an undo log would save for each."""

    def __init__(self, activity: Activity, logs: ElementLogs) -> None:
        super().__init__(activity, Meter(limit=-1), logs)
        self._heavy: Counter[Prepared] = Counter()  # launches in a row that came near their bound

    def weigh(self, step: Launch, bound: int) -> int:
        """For a program that has long been heavy, it mostly just gives the bound."""
        heavy = self._heavy[step.prepared] = self._heavy[step.prepared] + 1
        if heavy > 32 and heavy % 32:
            Runner.launch(self, step)
            return bound
        self.need_everything()
        self.meter.bytes = 0
        self.launch(step)
        self.commands.truncate(0)
        self._spans.clear()
        if 2 * self.meter.bytes < bound:
            del self._heavy[step.prepared]
        return min(self.meter.bytes, bound)


def _hide(storage: Storage, channel: int, where: Any) -> None:
    storage.channel(channel)[where] = 0
