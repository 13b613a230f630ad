"""Repeats a backward pass that the program made by hand, and finds what one run leaves behind for the next."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from adcc.check.faults.reentrancy import PYTHON_STATE, Gradients, Survey, Uses, change_since, described
from adcc.check.options import CheckOptions
from adcc.check.replay.copies import sparse_copy
from adcc.check.replay.inputs import Input
from adcc.check.replay.instrument import Scope
from adcc.check.replay.off_tape import OffTape
from adcc.check.replay.replayer import Replayer
from adcc.check.replay.variables import Changes, apply
from adcc.check.report import Finding, finding
from adcc.ir.diagnostics import Span
from adcc.ir.nodes import GRAD
from adcc.runtime.storage import Storage
from adcc.tape.access import host_write

Memory = tuple[Storage, int]  # with a channel


class CannotRepeat(Exception):
    """Its text says why."""


class Repetition:
    """Stands in for `Reentrancy`."""

    def __init__(self, replayer: Replayer) -> None:
        assert replayer.history.by_hand is not None
        self._replayer, self._history, self._by_hand = replayer, replayer.history, replayer.history.by_hand
        self.uses = Uses(holds_data=self._by_hand.holds_data)
        self.first: Gradients = {}
        self.variables: Changes = []
        self._writers: dict[Storage, tuple[str | None, Span | None]] = {}

    def run_first(self) -> None:
        """What only the backward pass writes has to be reset for each replay too."""
        history = self._history
        self._forward()
        try:
            self._replayer.backward_by_hand(survey := Survey(self._replayer, OffTape(), Scope.LIVE, self.uses))
        except Exception as failure:
            raise CannotRepeat(f"it cannot be checked: run again, its backward pass {described(failure)}") from None
        gradients = ((storage, storage.channels[GRAD]) for storage in history.storages)
        self.first = {storage: sparse_copy(gradient) for storage, gradient in gradients if gradient is not None}
        self._writers = {storage: writer for storage, writer in survey.writers.items() if not storage.foreign}
        for storage in self._writers.keys() - history.written.keys():
            history.written[history.recorder.use(storage)] = None
            for part, before in reversed(survey.before.values()):
                if part.storage is storage:
                    part.view(Storage(history.initial[storage]))[...] = before

    def check(self, inputs: Callable[[], Sequence[Input]], options: CheckOptions) -> Finding | None:
        self._first = {item: item.pick(self.first[item.storage]) for item in inputs()}
        self._options = options
        if not self._first or options.repeats == 1:
            return None
        if self._by_hand.scratch is None:
            return self._twice_in_a_row()
        scratch = [storage for storage in self._writers if storage in self._by_hand.scratch]
        if symptom := scratch and self._whole_again(scratch):
            culprit = next((storage for storage in scratch if self._whole_again([storage])), scratch[0])
            return self._leak((culprit, 0), symptom)
        return next(filter(None, map(self._left_for_the_next_pass, self._by_hand.stale)), None)

    def _forward(self, kept: Iterable[Storage] = ()) -> None:
        values = {storage: storage.values.copy() for storage in kept}
        self._replayer.reset()
        for storage, copy in values.items():
            storage.values[...] = copy
        self._replayer.forward_by_hand()

    def _backward(self, run: int) -> str | None:
        try:
            self._replayer.backward_by_hand()
        except Exception as failure:
            return f"backward run {run} {described(failure)}"
        return change_since(self._history, self._first, self._options.nondet_tol, run)

    def _whole_again(self, kept: Sequence[Storage]) -> str | None:
        for run in (1, 2):
            self._forward(kept if run > 1 else ())
            symptom = self._backward(run)
        return symptom

    def _left_for_the_next_pass(self, storage: Storage) -> Finding | None:
        """The inputs' own gradients may be left to add up on purpose."""
        stale = self._by_hand.stale[storage].copy()
        for item in (item for item in self._first if item.storage is storage):
            item.put(stale, np.zeros(item.size))
        stale[self._history.seeds.get(storage, np.zeros(())) != 0] = 0
        if not stale.any():
            return None
        self._forward()
        seeds = self._history.seeds | {storage: stale + self._history.seeds.get(storage, 0)}
        self._replayer.backward_by_hand(seeds=seeds)
        symptom = change_since(self._history, self._first, self._options.nondet_tol, 2)
        return self._leak((storage, GRAD), symptom) if symptom else None

    def _twice_in_a_row(self) -> Finding | None:
        if not (symptom := self._repeat([], self._options.repeats)):
            return None
        gradients = [(s, GRAD) for s in self.uses.gradients if s.channels[GRAD] is not None and not s.foreign]
        suspects = sorted(gradients, key=lambda pair: self._history.name(pair[0])) + [(s, 0) for s in self._writers]
        if self._repeat(suspects):
            message = f"{self._by_hand.name} depends on Python state that a backward run changes: {symptom}"
            return finding("not-reentrant", self._by_hand.span, message, PYTHON_STATE, state="Python")
        needed = (one for one in suspects if self._repeat([other for other in suspects if other != one]))
        return self._leak(next(needed, suspects[0]), symptom)

    def _repeat(self, restored: Sequence[Memory], runs: int = 2) -> str | None:
        """Between the runs, this memory is put back as the forward pass left it."""
        self._forward()
        kept = [(storage, channel, storage.channel(channel).copy()) for storage, channel in restored]
        variables = self._history.variables.now()
        for run in range(1, runs + 1):
            if symptom := self._backward(run):
                return symptom
            apply(variables)
            for storage, channel, copy in kept:
                host_write(storage, channel, None, copy)
        return None

    def _leak(self, memory: Memory, symptom: str) -> Finding:
        (storage, channel), by_hand = memory, self._by_hand
        name = self._history.name(storage) + ".grad" * channel
        kernel, span = (None, None) if channel else self._writers[storage]
        if channel and by_hand.is_a_step:
            message = f"{by_hand.name} keeps gradients in fields from step to step, so a graph cannot go backward twice"
            remedy = "nothing is wrong if each backward pass follows a forward pass that starts by clearing them"
            return finding("not-reentrant", by_hand.span, f"{message}: {symptom}", remedy, level="warning", state=name)
        if channel:
            message = f"{by_hand.name} leaves a gradient in `{name}`, which the next backward run adds to: {symptom}"
            remedy = f"start the backward pass with `{name}.fill(0)`, or with `ti.ad.clear_all_gradients()`"
        else:
            message = f"{by_hand.name} changes `{name}`, which the next backward run reads: {symptom}"
            remedy = f"reset `{name}` before the backward pass uses it, or put it back afterwards"
        related = [(f"`{name}` is changed here", span)]
        return finding("not-reentrant", by_hand.span, message, remedy, kernel=kernel, related=related, state=name)
