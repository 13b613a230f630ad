"""Turns steps into the commands of the backward pass, saving what a write would destroy if that pass will read it.

    primal      forward sweep                  return sweep
    launch k    save = needed & writes(k)      adjoint of k
                launch k                       restore(save)
                needed |= reads(adjoint of k)

`compiler/stage_order.py` has the order within a launch. A save must come before its write, so each step is turned as
it is taken. `sweep.py` does that for a launch, and leaves the hard stages to `by_stages.py`.
"""

import ctypes
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from adcc.ir.nodes import DUAL, GRAD, Role
from adcc.runtime import commands
from adcc.runtime.commands import Command, Commands
from adcc.runtime.memory import in_use
from adcc.runtime.monitors import monitors
from adcc.runtime.reports import deferred, raise_failure
from adcc.runtime.storage import Storage
from adcc.tape.activity import Activity
from adcc.tape.by_stages import ByStages, restoring
from adcc.tape.context import write
from adcc.tape.elements import ElementLogs
from adcc.tape.host_graph import Reads
from adcc.tape.late import LateAdjoint, LateAdjoints
from adcc.tape.plans import BoundPlan
from adcc.tape.snapshot import Saved
from adcc.tape.spares import Loan
from adcc.tape.steps import Custom, HostWrite, Launch, Prepared, Step
from adcc.tape.sweep import Ledger
from adcc.tape.watch import Account, Meter, Watch, natives, state_of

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
        self.plans: dict[Prepared, BoundPlan] = {}
        self._clearing: dict[Storage, list[Command]] = {}  # what hides all of its gradient
        self._loan = Loan()
        self._sweep, added = natives().sweep, self.commands
        self._ledger = Ledger(
            added.functions, added.blocks, added.subjects, added.for_python, natives().restore_address, deferred, []
        )
        self._ledger.gauge, self._ledger.borrow = ctypes.addressof(self.meter), self._loan.room
        self._ledger.stretch = self._loan.stretch.buffer_info()[0]
        self._account = Account(self._ledger, self.meter, self._loan)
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

    def note_commands(self, step: Launch, start: int, stop: int) -> None:
        """They matter only if there is more among them than the adjoints."""
        if stop - start > len(step.prepared.stage_addresses) * step.prepared.reverses:
            self._spans[step] = start, stop

    def _settled(self, adjoints: LateAdjoints, work: Any, block: bytes) -> list[Command]:
        """In the order in which they run."""
        activity = self.activity
        if type(work) is LateAdjoint:
            return adjoints.commands(work, block)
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
        if where is ...:
            if storage not in self._clearing:
                self._clearing[storage] = [commands.zero(storage.channel(channel)) for channel in channels]
            return self._clearing[storage]
        element = tuple([slice(i, i + 1) for i in where]) if where else ...
        return [commands.zero(storage.channel(channel)[element]) for channel in channels]

    @property
    def has_failed(self) -> bool:
        """Whether any launch did."""
        return self._ledger.unfinished > 0

    @property
    def peak_bytes(self) -> int:
        """Those saved, and those that `rewind` will hold besides."""
        views = (view for watch in self.watches.values() for view in watch.disturbed())
        return self.meter.bytes + sum(in_use(view).nbytes for view in views)

    def write(self, step: HostWrite) -> None:
        watch, start = self._watch(step.storage), len(self.commands.functions)
        box = [i for i in step.index or () for _ in "lh"] or watch.whole
        if monitors or not watch.saves_natively(box):
            self.commands.extend(restoring(watch.before_write(box)))
        if (stop := len(self.commands.functions)) > start or step.tangent:  # `forget` starts from a write with one
            self._spans[step] = start, stop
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
            start, watches = len(self.commands.functions), map(self._watch, step.arrays)
            self.commands.extend(command for watch in watches for command in restoring(watch.save(watch.whole)))
            self._spans[step] = start, len(self.commands.functions)
        self.need_everything()

    def need_everything(self) -> None:
        ledger = self._ledger
        for state, *_ in ledger.shortened if ledger.keeps_whole else [watch.subject for watch in self.watches.values()]:
            natives().need_whole(ctypes.addressof(state))
        ledger.keeps_whole = True
        ledger.shortened.clear()

    def launch(self, step: Launch) -> None:
        plan = self.plans.get(step.prepared)
        if plan is None:
            plan = self.plans[step.prepared] = self.own_plan(step)
        elif step.arrays:
            plan.take_arrays(step, [self._watch(array) for array in step.arrays])
        start = len(self.commands.functions)
        status = self._sweep(plan.address, step.block, plan.code, plan.needs_python or bool(monitors))
        if status:
            self.finish(step, plan, status, start)
        elif (stop := len(self.commands.functions)) > start + 1 or not step.prepared.reverses:
            self.note_commands(step, start, stop)

    def own_plan(self, step: Launch) -> BoundPlan:
        storages = step.storages
        watches = [None if b.role is Role.SCRATCH else self._watch(storages[b]) for b in step.prepared.buffers]
        plan = _taken(step.prepared.spare_plans)
        if plan is None or plan.watched != watches:
            plan = BoundPlan(step, watches, self.logs.sites(step.program).tallies)
        plan.ledger = ctypes.addressof(self._ledger)
        return plan

    def __del__(self) -> None:
        """Leaves its watches and plans for the next undo log, since making them takes time."""
        for storage, watch in self.watches.items():
            if watch.state.can_copy and not storage.is_gradient:
                watch.reset()
                storage.spare_watches[:] = [watch]
        for prepared, plan in self.plans.items():
            is_reusable = all([watch.state.can_copy for watch in plan.watched if watch])  # noqa: C419
            if is_reusable and not (prepared.array_numbers or plan.is_late):
                prepared.spare_plans[:] = [plan]

    def finish(self, step: Launch, plan: BoundPlan, status: int, start: int) -> None:
        """A launch whose sweep gave this status, and whose commands `start` here. One that fails has no adjoint."""
        try:
            stages = ByStages(step, plan.watched, self._watch_cell, self.logs) if status < 0 else None
            while stages and status < 0:
                self.commands.extend(stages.take(-1 - status))
                status = self._sweep(plan.address, step.block, plan.resume, plan.needs_python or bool(monitors))
            if status:
                raise_failure(status, step.block)
        except BaseException:
            self.commands.drop_launches(start)
            raise
        finally:
            self._spans[step] = start, len(self.commands.functions)

    def _watch_cell(self, arrays: Sequence[Any]) -> Watch:
        watch = Watch(arrays)
        watch.account = self._account._replace(meter=Meter())
        return watch

    def _watch(self, storage: Storage) -> Watch:
        watch = self.watches.get(storage)
        if watch is None:
            watch = _taken(storage.spare_watches)
            if watch is None or self.duals or watch.state.base != storage.addresses[0]:
                watch = Watch(state_of(self.activity.carrier(storage), self.duals), foreign=storage.foreign)
            self.watches[storage], watch.account = watch, self._account
            watch.start_marks(storage)
            if storage.is_gradient:
                watch.save_nothing()
            elif self._ledger.keeps_whole:
                natives().need_whole(watch.address)
        elif self.duals and len(watch.arrays) == 1 and storage in self.activity.stand_ins:
            watch.add(self.activity.carrier(storage).channel(DUAL))
        return watch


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


def _taken(spares: list[Any]) -> Any:
    try:
        return spares.pop()
    except IndexError:  # another thread may have come first
        return None


def _hide(storage: Storage, channel: int, where: Any) -> None:
    storage.channel(channel)[where] = 0
