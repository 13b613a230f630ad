"""Runs the user's own tape backward again and again, keeping whatever its custom backward functions write."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from adcc.check.options import CheckOptions
from adcc.check.replay.copies import are_equal, sparse_copy
from adcc.check.replay.history import History
from adcc.check.replay.inputs import Entries, Input
from adcc.check.replay.instrument import Scope
from adcc.check.replay.replayer import Redirect, Replayer
from adcc.check.replay.replica import Replica
from adcc.check.replay.touched import Part, written_parts
from adcc.check.replay.variables import Changes, apply
from adcc.check.report import Finding, finding
from adcc.compiler.boxes import box_of, view_of
from adcc.ir.diagnostics import AdccError, Span
from adcc.ir.nodes import GRAD
from adcc.parse.trace import caller_span
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.tape.context import Context, current
from adcc.tape.steps import Custom

Gradients = dict[Storage, np.ndarray]
PYTHON_STATE = "let it change only what the forward function sets again: do not count its calls or fill caches"


def run_backward(replica: Replica, call: Callable[[Custom], object], leaks: Iterable[_Leak] = ()) -> None:
    """The recorded tape's own backward pass. If the history kept no final values, memory must hold them."""
    history = replica.history
    if history.final.values:
        replica.load(history.final.values, {})
    replica.set_gradients(history.seeds)
    history.final.random.restore()
    apply(history.final_variables)
    before = [(leak, leak.storage.values[leak.changed]) for leak in leaks]
    try:
        for leak, _ in before:
            np.copyto(leak.storage.values, leak.values, where=leak.changed)
        history.recorder.backward(call)
    finally:
        for leak, values in before:
            leak.storage.values[leak.changed] = values


def change_since(history: History, first: Entries, tolerance: float, run: int) -> str | None:
    """Says how the inputs' gradients differ from the first, if they do. A NaN on one side is infinitely far."""
    changes = []
    for item, a in first.items():
        b = item.pick(item.storage.channel(GRAD))
        is_same = (a == b) | (np.isnan(a) & np.isnan(b))
        change = np.where(is_same, 0, np.nan_to_num(abs(a - b), nan=np.inf, posinf=np.inf))
        changes.append((float(change.max()), item, entry := int(change.argmax()), a[entry], b[entry]))
    size, item, entry, was, now = max(changes, key=lambda change: change[0])
    if size <= tolerance:
        return None
    element = history.element(item.storage, item.index(entry), ".grad")
    return f"`{element}` is {was:.9g} after one backward run and {now:.9g} after run {run}"


def described(failure: Exception) -> str:
    if isinstance(failure, AdccError):
        return f"fails: {failure.diagnostic.message}"
    return f"raises {type(failure).__name__}: {str(failure).partition('. ')[0]}".removesuffix(": ")


@dataclass
class _Leak:
    """What backward functions left in a storage, and the last one to change it."""

    storage: Storage
    changed: np.ndarray
    values: np.ndarray
    custom: Custom
    kernel: str | None
    span: Span | None


@dataclass
class Uses:
    """What a hand-written backward pass launches, whose `grad` it calls, and whose gradients it uses."""

    launched: dict[Program, None] = field(default_factory=dict)
    reversed: dict[Program, None] = field(default_factory=dict)
    gradients: set[Storage] = field(default_factory=set)
    steps: int = 0  # in one pass: calls of `grad`, and launches that read memory and are no part of the forward pass
    has_arithmetic: bool = False  # whether it does more than recompute, clear, and call `grad`
    holds_data: bool = False  # whether it takes values from the first run, so that it fits no other inputs or precision
    has_python: bool = False  # whether Python reads any memory


class Survey(Redirect):
    """Notes what a backward pass launches, which gradients it reads, and what it is about to overwrite."""

    def __init__(self, replayer: Replayer, inner: Context, scope: Scope, uses: Uses) -> None:
        super().__init__(replayer, inner, scope)
        self.history, self.uses = replayer.history, uses
        self.before: dict[object, tuple[Part, np.ndarray]] = {}
        self.writers: dict[Storage, tuple[str | None, Span | None]] = {}

    def launch(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> Sequence[Any]:
        history, storages = self.history, program.storages(arrays)
        history.last_program, self.uses.launched[program] = program, None
        is_own = bool(program.reads) and program not in history.programs
        self.uses.steps, self.uses.has_arithmetic = self.uses.steps + is_own, self.uses.has_arithmetic or is_own
        for buffer, storage in storages.items():
            if buffer in program.touches_gradients:
                self.uses.gradients.add(storage)
            elif storage.foreign and (behind := history.gradient_behind(storage)):
                self.uses.gradients.add(behind[0])
        for part in written_parts(program, scalars, arrays) if program.writes else ():
            if not part.channel:
                history.buffers.setdefault(part.storage, part.buffer)
                self._expect(part, program.kernel.name, program.writes[part.buffer])
        return super().launch(program, scalars, arrays)

    def launch_adjoint(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> None:
        self.history.last_program, self.uses.reversed[program] = program, None
        self.uses.steps += 1
        self.uses.gradients.update(program.storages(arrays).values())
        super().launch_adjoint(program, scalars, arrays)

    def host_read(self, storage: Storage, channel: int, index: tuple[int, ...] | None) -> Any:
        self.uses.gradients.update([storage] * (channel == GRAD))
        self.uses.has_python = True
        self.uses.has_arithmetic |= channel == GRAD
        return super().host_read(storage, channel, index)

    def host_write(self, storage: Storage, channel: int, index: tuple[int, ...] | None, value: Any) -> None:
        if not channel:
            self._expect(Part(None, storage, 0, box_of(index, storage.values.shape)), None, caller_span())
        super().host_write(storage, channel, index, value)

    def _expect(self, part: Part, kernel: str | None, span: Span | None) -> None:
        if not self.history.gradient_behind(part.storage):
            self.writers[part.storage] = kernel, span
            if (key := (part.storage, *part.box)) not in self.before:
                self.before[key] = part, part.view().copy()


class Reentrancy:
    """The tape undoes a backward function's writes, so they are noted and put back before the next run."""

    def __init__(self, replayer: Replayer) -> None:
        self._replayer, self._history = replayer, replayer.history
        self._leaks: dict[Storage, _Leak] = {}
        self._running: Custom | None = None
        self.uses = Uses()
        self.first: Gradients = {}
        self.variables: Changes = []  # as the first run left them

    def run_first(self) -> None:
        self._run([], is_spied_on=True)
        gradients = ((storage, storage.channels[GRAD]) for storage in self._history.storages)
        self.first = {storage: sparse_copy(gradient) for storage, gradient in gradients if gradient is not None}
        self.variables = self._history.variables.now()

    def _run(self, leaks: Sequence[_Leak], *, is_spied_on: bool = False) -> None:
        self.uses.steps *= not is_spied_on
        run_backward(self._replayer.replica, self._spy_on if is_spied_on else self._replayer.call_backward, leaks)

    def check(self, inputs: Callable[[], Sequence[Input]], options: CheckOptions) -> Finding | None:
        """Finding the `inputs` replays the forward pass, which must not come between runs that may be sound."""
        self._inputs, self._tolerance = inputs, options.nondet_tol
        for run in range(2, options.repeats + 1):
            leaks = [*self._leaks.values()]
            try:
                self._run(leaks, is_spied_on=True)
            except Exception as failure:
                if self._running is None:
                    raise
                return self._report(f"backward run {run} {described(failure)}", leaks, self._running)
            if symptom := self._change(run):
                return self._report(symptom, leaks)
        return None

    def _change(self, run: int) -> str | None:
        changed = {
            s: sparse_copy(s.channel(GRAD)) for s, was in self.first.items() if not are_equal(was, s.channel(GRAD))
        }
        first = {item: item.pick(self.first[item.storage]) for item in (self._inputs() if changed else ())}
        for storage, gradient in changed.items():  # finding the inputs may have cleared them
            storage.channel(GRAD)[...] = gradient
        first = {item: gradient for item, gradient in first.items() if item.storage in changed}
        return change_since(self._history, first, self._tolerance, run) if first else None

    def _spy_on(self, custom: Custom) -> None:
        inner = current()
        assert inner is not None
        self._running, spy = custom, Survey(self._replayer, inner, Scope.BACKWARD, self.uses)
        spy.call(custom.backward)
        self._running = None
        self.uses.holds_data |= spy.has_recovered
        for part, before in spy.before.values():
            storage, now = part.storage, part.view()
            if (changed := now != before).any():
                if (leak := self._leaks.get(storage)) is None:
                    blanks = np.zeros(storage.values.shape, bool), np.zeros(storage.values.shape, now.dtype)
                    leak = self._leaks[storage] = _Leak(storage, *blanks, custom, None, None)
                leak.custom, (leak.kernel, leak.span) = custom, spy.writers[storage]
                view_of(leak.changed, part.box)[...] |= changed
                np.copyto(view_of(leak.values, part.box), now, where=changed)

    def _differs(self, leaks: Sequence[_Leak]) -> bool:
        try:
            self._run(leaks)
        except Exception:
            return True
        return self._change(2) is not None

    def _report(self, symptom: str, leaks: list[_Leak], raised_in: Custom | None = None) -> Finding:
        if not leaks or self._differs([]):
            return self._python_state(symptom, raised_in)
        leak = next((leak for leak in leaks if self._differs([leak])), leaks[0])
        name, custom = self._history.name(leak.storage), leak.custom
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
            PYTHON_STATE,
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
