"""Runs a long program backward in bounded memory, by recomputing it from snapshots.

Going forward, the journal is only cut into runs that an undo log could cover within the limit. Going back,
each run is recomputed from the nearest checkpoint, recorded by a new undo log, and rewound. The same launches meet the
same values in the same order, so the gradient has the same bits as without a limit.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import islice

from adcc.runtime.storage import refuse_moved
from adcc.tape.budget import Budget
from adcc.tape.cost import CheckpointCost
from adcc.tape.replay import replay
from adcc.tape.reverse import Runner, UndoLog, Weigher, Work
from adcc.tape.schedule import Schedule
from adcc.tape.snapshot import Saved
from adcc.tape.speculation import Narrowing
from adcc.tape.steps import Custom, HostWrite, Launch, Step
from adcc.tape.sweep import LEAST_BOX

_State = dict[int, Saved]


class Checkpoints(Runner):
    """Takes over from `earlier`, which has recorded the journal so far. Each step it is given is the journal's last.

    If it `narrows`, it recomputes only what the gradient turns out to depend on.
    """

    def __init__(
        self, earlier: UndoLog, journal: Sequence[Step], budget: Budget, cost: CheckpointCost, *, narrows: bool
    ) -> None:
        super().__init__(earlier.activity)
        self._narrows = narrows
        self._narrowing: Narrowing | None = None
        self._earlier, self._journal, self._budget, self._cost = earlier, journal, budget, cost
        self._starts = [len(journal)]  # of the runs
        self._run_weight = self._heaviest_run = 0
        self._weigher = Weigher(self.activity, earlier.logs)
        self._is_lighter = False  # whether a launch has weighed much less than its bound
        earlier.logs.is_replayed = True
        self._schedule: Schedule[_State] = Schedule({})
        self._first: _State = self._schedule.checkpoints[0].state

    @property
    def is_over_limit(self) -> bool:
        """If so the tape will fail at its end, when it knows how much it needs, and nothing more is worth keeping."""
        return self._budget.is_strict and self._cost.least_limit > self._budget.limit

    # Forward

    def launch(self, step: Launch) -> None:
        weight = self._cost.weight(step)
        with self._cost.lending(step.arrays) if step.arrays else nullcontext(()) as given:
            self._place(step, weight, given)
            if weight < LEAST_BOX or self.is_over_limit:
                super().launch(step)
            else:
                real = self._weigher.weigh(step, weight)
                self._is_lighter |= 8 * real < weight
                self._run_weight -= weight - max(real, 1)

    def write(self, step: HostWrite) -> None:
        self._place(step, self._cost.weight(step))
        super().write(step)

    def custom(self, step: Custom) -> None:
        with self._cost.lending(step.arrays) as given:
            self._place(step, self._cost.weight(step), given)

    def _place(self, step: Step, weight: int, given: Sequence[Saved] = ()) -> None:
        if len(self._first) < len(self._cost.state):
            self._keep_originals()
        if self.is_over_limit:
            return
        # Under the least limits a step's bound alone fills a run, but light steps must not each get their own.
        longest = max(self._longest_run(), self._cost.largest_step * 5 // 4 * self._is_lighter)
        if self._run_weight + weight > longest and self._run_weight:
            self._schedule.reach(len(self._starts), self._slots(), lambda: self._capture(self._cost.foreign.computed()))
            self._starts.append(len(self._journal) - 1)
            self._run_weight = 0
        self._run_weight += weight
        self._heaviest_run = max(self._heaviest_run, self._run_weight)
        if step.given or given:
            step.given = given

    def _keep_originals(self) -> None:
        """An array that is about to change for the first time is as it was at every checkpoint."""
        state = self._cost.state
        refuse_moved(() if self._first else self._cost.foreign.changing)
        new = list(islice(reversed(state), len(state) - len(self._first)))[::-1]
        computed = {key: saved for key in new if (saved := self._cost.foreign.as_computed(state[key]))}
        for key, original in (computed | {key: Saved([state[key]]) for key in new if key not in computed}).items():
            for checkpoint in self._schedule.checkpoints:
                checkpoint.state[key] = original

    def _capture(self, computed: _State | None = None) -> _State:
        """What is `computed` stands for the array itself, in which the host may have put something else for a while."""
        refuse_moved(self._cost.foreign.changing)
        kept = computed or {}
        return kept | {key: Saved([array]) for key, array in self._cost.state.items() if key not in kept}

    def _room(self) -> int:
        return self._budget.limit - self._earlier.meter.bytes - self._cost.given_bytes

    def _longest_run(self) -> int:
        return min(self._room() // 3, self._room() - 8 * self._cost.state_bytes)

    def _slots(self) -> int:
        """One state's worth is set aside for the final values."""
        run = max(self._longest_run(), self._heaviest_run, self._cost.largest_step)
        return (self._room() - run) // max(self._cost.state_bytes, 1) - 1

    # Backward

    @contextmanager
    def _keeping_final_values(self) -> Iterator[None]:
        cost, lent = self._cost, self._cost.foreign.latest
        final = [array for key, array in cost.state.items() if key not in cost.gradients]
        others = [array for array, latest in lent.items() if array in cost.foreign.passing or not latest.is_current()]
        kept = Saved([*final, *(array.values for array in others)])
        try:
            yield
        finally:
            kept.restore()

    def revisit(self, journal: Sequence[Step], visit: Callable[[Step], None]) -> None:
        runner = Runner(self.activity)

        def take(step: Step) -> None:
            visit(step)
            runner.add(step)

        with self._keeping_final_values(), self._recomputing():
            _restore(self._first)
            self._earlier.revisit(journal[: self._starts[0]], visit)
            replay(journal[self._starts[0] :], take)

    def rewind(self) -> Generator[Work, None, None]:
        self._narrowing = Narrowing(self._journal, self.activity) if self._narrows else None
        with self._keeping_final_values():
            for number in reversed(range(len(self._starts))):
                undo = UndoLog(self.activity, logs=self._earlier.logs)
                with self._recomputing():
                    self._advance_to(number)
                    replay(self._run(number), undo.add)
                yield from undo.way_back().running()
            with self._recomputing():
                self._advance_to(0)
            yield from self._earlier.rewind()

    @contextmanager
    def _recomputing(self) -> Iterator[None]:
        """A kernel that uses `x.grad` as data must not meet, or spoil, the gradients of the way back."""
        gradients = Saved(list(self._cost.gradients.values()))
        yield
        gradients.restore()

    def _advance_to(self, number: int) -> None:
        start, _, snapshot = self._schedule.return_to(number)
        _restore(snapshot)
        for passed in range(start, number):
            replay(self._run(passed), Runner(self.activity).add)
            if passed + 1 < number:
                self._schedule.reach(passed + 1, self._slots(), self._capture)

    def _run(self, number: int) -> Iterable[Step]:
        is_last = number + 1 == len(self._starts)
        steps = self._journal[self._starts[number] : None if is_last else self._starts[number + 1]]
        return self._narrowing.of(steps) if self._narrowing else steps


def _restore(snapshot: _State) -> None:
    # Last first: an array that joined the snapshot afterwards may be a view of one that was in it.
    for saved in reversed(snapshot.values()):
        saved.restore()
