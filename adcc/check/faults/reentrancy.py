"""Runs the user's own tape backward again and again, keeping whatever its custom backward functions write."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from adcc.check.options import CheckOptions
from adcc.check.replay.inputs import Input
from adcc.check.replay.instrument import Scope
from adcc.check.replay.replayer import Redirect, Replayer
from adcc.check.replay.replica import Replica
from adcc.check.report import Finding, finding
from adcc.ir.diagnostics import Span
from adcc.ir.nodes import GRAD
from adcc.parse.trace import caller_span
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.tape.context import current
from adcc.tape.steps import Custom

Gradients = dict[Storage, np.ndarray]


def run_backward(replica: Replica, call: Callable[[Custom], object], leaks: Iterable[_Leak] = ()) -> Gradients:
    """The recorded tape's own backward pass, from the state that the forward pass left."""
    history = replica.history
    replica.load(history.final.values)
    replica.set_gradients(history.seeds)
    history.final.random.restore()
    before = [(leak, leak.storage.values.copy()) for leak in leaks]
    try:
        for leak, _ in before:
            np.copyto(leak.storage.values, leak.values, where=leak.changed)
        history.recorder.backward(call)
    finally:
        for leak, values in before:
            np.copyto(leak.storage.values, values)
    return replica.gradients(storage for storage in history.storages if storage.channels[GRAD] is not None)


def largest_change(inputs: Sequence[Input], first: Gradients, second: Gradients) -> tuple[float, Input, int]:
    """The largest difference between the inputs' gradients, and its entry. A NaN on one side is infinitely far."""
    changes = []
    for item in inputs:
        a, b = item.pick(first[item.storage]), item.pick(second[item.storage])
        change = np.where(
            (a == b) | (np.isnan(a) & np.isnan(b)), 0, np.nan_to_num(abs(a - b), nan=np.inf, posinf=np.inf)
        )
        changes.append((float(change.max()), item, int(change.argmax())))
    return max(changes, key=lambda change: change[0])


@dataclass
class _Leak:
    """What backward functions left in a storage, and the last one to change it."""

    storage: Storage
    changed: np.ndarray
    values: np.ndarray
    custom: Custom
    kernel: str | None
    span: Span | None


class _WriteSpy(Redirect):
    def __init__(self, replayer: Replayer) -> None:
        inner = current()
        assert inner is not None
        super().__init__(replayer, inner, Scope.BACKWARD)
        self.history = replayer.history
        self.programs: list[Program] = []
        self.before: dict[Storage, tuple[np.ndarray, str | None, Span | None]] = {}

    def launch(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> Sequence[Any]:
        storages, self.history.last_program = program.storages(arrays), program
        self.programs.append(program)
        for buffer, span in program.writes.items():
            self.history.buffers.setdefault(storages[buffer], buffer)
            self._expect(storages[buffer], program.kernel.name, span)
        return super().launch(program, scalars, arrays)

    def host_write(self, storage: Storage, channel: int, index: tuple[int, ...] | None, value: Any) -> None:
        if not channel:
            self._expect(storage, None, caller_span())
        super().host_write(storage, channel, index, value)

    def _expect(self, storage: Storage, kernel: str | None, span: Span | None) -> None:
        if not self.history.gradient_behind(storage):
            before = self.before[storage][0] if storage in self.before else storage.values.copy()
            self.before[storage] = before, kernel, span


class Reentrancy:
    """The tape undoes a backward function's writes, so they are noted and put back before the next run."""

    def __init__(self, replayer: Replayer) -> None:
        self._replayer = replayer
        self._leaks: dict[Storage, _Leak] = {}
        self._running: Custom | None = None
        self.programs: dict[Program, None] = {}  # those that the backward functions launch
        self.first = run_backward(replayer.replica, self._spy_on)

    def check(self, inputs: Callable[[], Sequence[Input]], options: CheckOptions) -> Finding | None:
        """Finding the `inputs` replays the forward pass, which must not come between runs that may be sound."""
        self._inputs, self._tolerance = inputs, options.nondet_tol
        for run in range(2, options.repeats + 1):
            leaks = [*self._leaks.values()]
            try:
                again = run_backward(self._replayer.replica, self._spy_on, leaks)
            except Exception as failure:
                if self._running is None:
                    raise
                return self._report(f"backward run {run} raises {failure!r}", leaks, self._running)
            if self._is_same(again):
                continue
            size, item, entry = largest_change(inputs(), self.first, again)
            if size > self._tolerance:
                index = item.index(entry)
                element = self._replayer.history.element(item.storage, index, ".grad")
                was, now = self.first[item.storage][index], again[item.storage][index]
                return self._report(
                    f"`{element}` is {was:.9g} after one backward run and {now:.9g} after run {run}", leaks
                )
        return None

    def _spy_on(self, custom: Custom) -> None:
        self._running, spy = custom, _WriteSpy(self._replayer)
        spy.call(custom.backward)
        self._running = None
        self.programs.update(dict.fromkeys(spy.programs))
        for storage, (before, kernel, span) in spy.before.items():
            values = storage.values.copy()
            changed = values != before
            if earlier := self._leaks.get(storage):
                values, changed = np.where(changed, values, earlier.values), changed | earlier.changed
            if changed.any():
                self._leaks[storage] = _Leak(storage, changed, values, custom, kernel, span)

    def _differs(self, leaks: Sequence[_Leak]) -> bool:
        try:
            again = run_backward(self._replayer.replica, self._replayer.call_backward, leaks)
        except Exception:
            return True
        return not self._is_same(again) and largest_change(self._inputs(), self.first, again)[0] > self._tolerance

    def _is_same(self, again: Gradients) -> bool:
        is_equal = all(np.array_equal(first, again[s], equal_nan=True) for s, first in self.first.items())
        return is_equal or not self._inputs()

    def _report(self, symptom: str, leaks: list[_Leak], raised_in: Custom | None = None) -> Finding:
        if not leaks or self._differs([]):
            return self._python_state(symptom, raised_in)
        leak = next((leak for leak in leaks if self._differs([leak])), leaks[0])
        name, custom = self._replayer.history.name(leak.storage), leak.custom
        return finding(
            "not-reentrant",
            leak.span if leak.kernel is None else custom.span,
            f"`{custom.backward_name}` changes `{name}`, which the next backward run reads: {symptom}",
            f"have `{custom.backward_name}` reset `{name}` before it uses it, or put it back afterwards",
            kernel=leak.kernel or custom.name,
            related=[(f"`{name}` is changed here", leak.span)],
            state=name,
        )

    def _python_state(self, symptom: str, raised_in: Custom | None) -> Finding:
        customs = list(self._replayer.history.customs)
        custom = raised_in or self._first_to_vary() or (customs[-1] if customs else None)
        if custom is None:
            return finding("not-reentrant", None, symptom, "this is a bug in adcc; please report it", state="")
        return finding(
            "not-reentrant",
            custom.span,
            f"`{custom.backward_name}` depends on Python state that a backward run changes: {symptom}",
            "make it depend only on its arguments and on fields: do not count calls, pop lists or fill caches",
            kernel=custom.name,
            state="Python",
        )

    def _first_to_vary(self) -> Custom | None:
        replica = self._replayer.replica
        digests: list[list[tuple[Custom, int]]] = [[], []]

        def call(custom: Custom) -> None:
            self._replayer.call_backward(custom)
            gradients = [grad for s in replica.history.storages if (grad := s.channels[GRAD]) is not None]
            found.append((custom, zlib.crc32(b"".join(gradient.tobytes() for gradient in gradients))))

        for found in digests:  # noqa: B007
            try:
                run_backward(replica, call)
            except Exception:
                return None
        return next((a[0] for a, b in zip(*digests, strict=False) if a != b), None)
