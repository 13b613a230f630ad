"""Keeps steps in order, hands each to a runner that can undo it, and runs the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import cached_property
from itertools import chain

from adcc.parse.trace import error
from adcc.runtime.arch import backend_for
from adcc.runtime.config import settings
from adcc.runtime.storage import Storage, refuse_moved
from adcc.tape.activity import Activity
from adcc.tape.budget import PLAIN_SHARE, Budget
from adcc.tape.checkpoints import Checkpoints
from adcc.tape.context import Context, Tangents
from adcc.tape.cost import CheckpointCost
from adcc.tape.directions import Directions
from adcc.tape.host_graph import Reads
from adcc.tape.inputs import NewInputs
from adcc.tape.reverse import Runner, UndoLog, Work
from adcc.tape.routes import Routes
from adcc.tape.speculation import saved_in_hope
from adcc.tape.steps import Custom, HostWrite, Launch, Step, Steps, launches
from adcc.tape.zeros import noting_zeros

_FIRST_REVIEW = 256 << 10  # of what is saved for undeclared memory


def _holding() -> AbstractContextManager[None]:
    return backend_for(settings.options.arch).holding(is_firm=False)


class BackwardPass:
    """Lets PyTorch's engine, which has to run its part in one go, take the tape back bit by bit."""

    def __init__(self, works: Iterator[Work], activity: Activity, call: Callable[[Custom], object]) -> None:
        self._works, self.graph, self.call = works, activity.graph, call
        self._waiting: Reads | None = None

    def go_back_to(self, serial: int) -> None:
        """Until the node of the host's graph with this serial has all of its gradient."""
        graph, work = self.graph, self._waiting or next(self._works, None)
        while work is not None:
            if type(work) is Reads:
                if work.serial < serial:
                    break
                graph.push(work)
            elif callable(work):
                work()
            elif isinstance(work, Custom):
                self.call(work)
            work = next(self._works, None)
        self._waiting = work
        graph.go_back_to(serial)


class Journal(Context):
    """Forward mode has `tangents` and never `reverses`."""

    def __init__(
        self,
        tangents: Tangents | None,
        reverses: bool,
        memory_limit: int | None,
        on_first_use: Callable[[Storage], None] | None,
        activity: Activity | None,
    ) -> None:
        super().__init__(tangents=tangents, on_first_use=on_first_use)
        self._routes = Routes()
        self.journal = Steps(self._routes.step_of)
        self.written: dict[Storage, None] = {}
        self.reverses = reverses
        self.activity = activity or Activity(duals=self.duals, reverses=reverses)
        self.stand_ins, self.allocations = self.activity.stand_ins, self.activity.allocations
        self.directions: Directions | None = None
        self._other_steps = 0  # those that are not launches
        self._cost, self._steps_costed = CheckpointCost(self.activity), 0
        self._budget = Budget(memory_limit)
        self._budget.review_at(_FIRST_REVIEW)
        self._meter = self._budget.meter
        self._undo = UndoLog(self.activity, self._meter)
        self._runner: Runner = self._undo if reverses else Runner(self.activity)

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        try:
            with super().intercepting(), _holding():
                yield
        finally:
            self._routes.close()

    def suspended(self) -> AbstractContextManager[None]:
        return self._routes.shut()

    @cached_property
    def inputs(self) -> NewInputs:
        return NewInputs(self.journal, self.activity.graph.channels)

    def add(self, step: Step) -> None:
        """Takes the step, and records it. A launch must come from `bind`."""
        if self._meter.is_high and isinstance(step, (Launch, HostWrite)):
            self._consider_checkpoints()
        self.journal.append(step)
        if isinstance(step, Launch):
            if self.directions:
                self.directions.before_launch(step)
            # Counted now as checkpointing would count it, so that an error can name a limit that will do.
            if step.arrays and self._budget.is_strict and self._runner is self._undo:
                with self._cost_so_far().lending(step.arrays):
                    return self._runner.launch(step)
            return self._runner.launch(step)
        self._other_steps += 1
        if isinstance(step, HostWrite):
            self.written[self.use(step.storage)] = None
            if step.storage.foreign:
                self.activity.join_views(step.storage)
            if step.source is not None:
                self.activity.connect(step.source, step.storage)
            self._cost.add_write(step)
        return self._runner.add(step)

    @property
    def _is_replayed(self) -> bool:
        is_retaken = self.directions is not None and self.directions.retake is not None
        return is_retaken or (isinstance(self._runner, Checkpoints) and not self._runner.is_over_limit)

    def _consider_checkpoints(self) -> None:
        budget = self._budget
        is_full = budget.calls_for_checkpoints()
        in_hope = (
            saved_in_hope(self.journal, self._undo.watches, self.activity) if self.stand_ins and not is_full else 0
        )
        if not is_full and not (in_hope and in_hope > self._cost_so_far().state_bytes):
            budget.review_at(1.5 * self._meter.bytes)
            return
        if self._cost_so_far().least_limit <= budget.limit:
            self._routes.close()
            self._runner = Checkpoints(self._undo, self.journal, budget, self._cost, narrows=not is_full)
        budget.close()

    def _cost_so_far(self) -> CheckpointCost:
        for step in launches(self.journal[self._steps_costed :]):
            self._cost.weight(step)
        self._steps_costed = len(self.journal)
        return self._cost

    def settle(self) -> None:
        """Finds what is useful, and which writes are new inputs. For a journal that is complete."""
        self.activity.settle()
        has_failed = isinstance(self._runner, Checkpoints) and self._runner.is_over_limit
        if not (has_failed or self._meter.is_over_limit):  # or else it has not kept what it would take
            self.inputs.decide(self._runner)

    def discard(self) -> None:
        """Frees what it saved. It cannot go back afterwards."""
        self._undo = self._runner = UndoLog(self.activity)

    def _correct_tangents(self, directions: Directions) -> None:
        if (write := directions.first_wrong_guess()) is None or directions.retake is None:
            return
        steps = self.journal[directions.retake.start :]
        if isinstance(self._runner, Checkpoints) or any(isinstance(step, Custom) for step in steps):
            message = (
                f"Python read `{write.storage.name}`, overwrote it, and only then used what it had read; "
                "tangents cannot follow that past a custom gradient, or on a tape that recomputes"
            )
            raise error("cut-gradient", message, "use reverse mode, or use the value before overwriting its element")
        self._undo.forget(steps)
        directions.retake.run(steps, self._runner.add)

    def _go_back(self, call: Callable[[Custom], object], lead: Callable[[BackwardPass], None] | None) -> None:
        """`lead` may take the pass some of the way."""
        refuse_moved(self.storages)
        budget = self._budget
        if budget.is_strict and self._runner is not self._undo and self._cost.least_limit > budget.limit:
            raise budget.too_small(self._cost.least_limit)
        if budget.is_strict and self._runner is self._undo and self._undo.peak_bytes > budget.limit:
            # Under a limit that merely holds the saved copies, checkpointing might start and then run out of room.
            without_checkpoints = max(self._undo.peak_bytes, PLAIN_SHARE * (self._meter.bytes + 1))
            raise budget.too_small(min(without_checkpoints, self._cost_so_far().least_limit))
        self.settle()
        self.activity.clear_gradients()
        self.inputs.start_pass()
        is_plain = self.notes_zeros and self._runner is self._undo and not self._undo.has_failed
        watches = self._undo.watches if is_plain else {}
        with _holding(), noting_zeros(self.storages, watches), closing(self._runner.rewind()) as works:
            backward = BackwardPass(chain(works, [self.inputs.end_pass]), self.activity, call)
            if lead:
                lead(backward)
            backward.go_back_to(-1)
