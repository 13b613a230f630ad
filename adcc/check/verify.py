"""The checks on one recorded tape, in order. A cause stops the checks that would only show its symptoms."""

from __future__ import annotations

import contextlib
import functools
import io
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from adcc.check.faults.nonfinite import check_finite
from adcc.check.faults.ordering import Ordering, using_threads
from adcc.check.faults.races import RaceDetector
from adcc.check.faults.reentrancy import Reentrancy, run_backward
from adcc.check.flow import trace_flow
from adcc.check.gradients.compare import Comparison, limit_loops
from adcc.check.gradients.objective import reverse_mode
from adcc.check.options import CheckOptions, Progress
from adcc.check.replay.history import History
from adcc.check.replay.inputs import Input, find_inputs
from adcc.check.replay.instrument import Instrument, KernelEdit
from adcc.check.replay.replayer import Replayer
from adcc.check.replay.replica import Replica
from adcc.check.report import Check, Finding, from_diagnostic
from adcc.compiler.options import Options
from adcc.ir.diagnostics import AdccError, KernelError, Span, display_path
from adcc.ir.nodes import GRAD, Block, Buffer, Kernel
from adcc.lang.dtypes import ArgumentError
from adcc.runtime import native
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.tape.steps import Custom

FINDINGS_THAT_STOP = ("out-of-bounds", "cut-gradient")  # a run raises these


def verify(
    history: History,
    loss: Storage | None,
    wrt: Sequence[Storage] | None,
    options: CheckOptions,
    *,
    target: str,
    place: Span | None,
    progress: Progress = lambda label, done, total: None,
) -> Check:
    """Afterwards, values and gradients are what the tape's one backward pass would have left."""
    check, began = Check(display_path(place.file) if place else "", target), time.perf_counter()
    history.finish(loss)
    declared = Replica(history, wide=False)
    try:
        with using_threads(native.threads() if _is_deterministic(history) else 1):
            reentrancy = Reentrancy(Replayer(declared))
            try:
                with _silenced():
                    verifier = _Verifier(declared, reentrancy, options, check, place, progress)
                    verifier.run(loss, wrt)
                    if options.plots and verifier.inputs is not None:
                        check._flow = trace_flow(declared, verifier.inputs)
            finally:
                _leave_one_gradient(history, reentrancy.first)
    except AdccError as failure:
        if failure.diagnostic.code not in FINDINGS_THAT_STOP:
            raise
        check.findings.append(stopping_finding(failure, history))
    check.findings.sort(key=lambda found: found.level != "error")
    if any(found.level == "error" for found in check.findings):
        check.status = "fail"
    check.seconds = time.perf_counter() - began
    return check


def stopping_finding(failure: AdccError, history: History | None) -> Finding:
    if failure.diagnostic.code == "cut-gradient":
        return from_diagnostic(failure.diagnostic, None)
    program = history.last_program if history and isinstance(failure, KernelError) else None
    diagnostic = replace(failure.diagnostic, help="guard or clamp the index, or shorten the loop")
    return from_diagnostic(diagnostic, program.kernel.name if program else None)


class _Verifier:
    def __init__(
        self,
        declared: Replica,
        reentrancy: Reentrancy,
        options: CheckOptions,
        check: Check,
        place: Span | None,
        progress: Progress,
    ) -> None:
        self.history, self.declared, self.reentrancy = declared.history, declared, reentrancy
        self.options, self.check, self.place, self.progress = options, check, place, progress
        self.wide = Replica(self.history, wide=True)
        self.inputs: list[Input] | None = None

    def run(self, loss: Storage | None, wrt: Sequence[Storage] | None) -> None:
        history, check, gradients = self.history, self.check, self.reentrancy.first
        check.findings += history.round_trips.findings(history.steps, set(history.seeds), history.name)
        find = functools.cache(lambda: find_inputs(self.declared, loss, wrt))
        self.progress("running backward again", 0, 1)
        leak = self.reentrancy.check(find, self.options)
        if not self._python_repeats():
            self._reports(leak)
            return
        self.progress("finding the inputs", 0, 1)
        inputs = self.inputs = find()
        self.progress("looking for races", 0, 1)
        self._find_ignored_bounds()
        detector = self._find_races(runs_backward=leak is None or leak.details["state"] != "Python")
        if detector.spoils_gradients or self._reports(leak):
            return
        if self._reports(check_finite(self.declared, inputs, gradients, self.place)):
            return
        if not (inputs and history.seeds):
            lack = "reads no input that has a gradient" if history.seeds else "has no result with a gradient"
            self.check.give_up(f"there is no gradient to check: the work {lack}")
        elif self._prepare_wide_replica(inputs):
            self.progress("trying other orders", 0, 1)
            if not detector.races:
                self._try_other_orders(inputs)
            comparison = Comparison(self.wide, inputs, self.options, check, self.progress)
            comparison.first_order(gradients)
            if self.options.order == 2:
                comparison.second_order()
            if self.options.on_gpu and not detector.races:
                from adcc.check.faults.device import DeviceComparison  # loads the CUDA compiler

                self.progress("comparing with the GPU", 0, 1)
                DeviceComparison(self.declared, self.wide, inputs, self.options).add_to(check, self.place)

    def _reports(self, found: Finding | None) -> bool:
        self.check.findings += [found] if found else []
        return found is not None

    def _python_repeats(self) -> bool:
        """Whether the forward functions that a replay has to call again do what they did before."""
        history, replayer = self.history, Replayer(self.declared)
        if not history.calls_python:
            return True
        replayer.reset()
        try:
            replayer.forward()
        except Exception:
            is_same = False
        else:
            pairs = [(was, self.declared.values(s)) for s, was in history.final.values.items() if s in history.seeds]
            slack = 0 if _is_deterministic(history) else 1e-3
            is_same = all(np.allclose(now, was, rtol=slack, atol=0, equal_nan=True) for was, now in pairs)
        if not is_same:
            names = ", ".join(dict.fromkeys(f"`{custom.name}`" for custom in history.customs if custom.is_live))
            self.check.give_up(
                f"differences cannot be taken, because {names} gives another result when it is called again"
            )
        return is_same

    def _find_ignored_bounds(self) -> None:
        """Under `--bounds warn` the program goes on, but the index is wrong all the same."""
        if any(program.pipeline.options.bounds == "warn" for program in self.history.programs):
            replayer = Replayer(self.declared, _StrictBounds())
            replayer.reset()
            try:
                replayer.forward()
            except KernelError as failure:
                span = failure.diagnostic.span
                owners = (p for p in self.history.programs if any(stmt.span == span for stmt in p.kernel.walk()))
                self.history.last_program = next(owners, None)
                self.check.findings.append(stopping_finding(failure, self.history))

    def _find_races(self, *, runs_backward: bool) -> RaceDetector:
        detector = RaceDetector()
        replayer = Replayer(self.declared, detector)
        if replayer.is_instrumented:
            replayer.reset()
            replayer.forward()
            detector.collect()

        def call_backward(custom: Custom) -> None:
            replayer.call_backward(custom)
            detector.collect()

        if runs_backward and self.reentrancy.programs:
            run_backward(self.declared, call_backward)
        self.check.findings += detector.races.values()
        return detector

    def _prepare_wide_replica(self, inputs: Sequence[Input]) -> bool:
        """Python code in a custom gradient is given f64 arrays, unless it then passes them where only f32 will do."""
        try:
            if any(self.history.customs):
                try:
                    reverse_mode(self.wide, inputs)
                except ArgumentError:
                    self.wide.python_sees_wide = False
            limit_loops(self.wide)
            replayer = Replayer(self.wide)
            replayer.reset()
            replayer.forward()
        except KernelError as failure:
            where = f" at {failure.diagnostic.span}" if failure.diagnostic.span else ""
            self.check.give_up(f"the program fails in f64{where}: {failure.diagnostic.message}")
        return self.check.status != "inconclusive"

    def _try_other_orders(self, inputs: Sequence[Input]) -> None:
        ordering = Ordering(self.declared, self.wide, inputs, self.options)
        self.check.findings += ordering.findings(list(self.reentrancy.programs), self.place)
        if places := list(dict.fromkeys(f"{atomic.stmt.span}" for atomic in ordering.atomics)):
            self.check.notes.append(f"float atomics are used at {', '.join(places)}")


class _StrictBounds(Instrument):
    def rewrite(self, edit: KernelEdit) -> Block:
        return edit.body

    def program(self, kernel: Kernel, fields: dict[Buffer, Storage], options: Options) -> Program:
        return Program(kernel, fields, replace(options, bounds="error"))


def _is_deterministic(history: History) -> bool:
    """If not, replays use one thread, so that atomics cannot blur the other checks."""
    return all(program.pipeline.options.deterministic for program in history.programs)


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """The program has said all that it has to say once already."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"), contextlib.redirect_stdout(_Sink()):
        yield


class _Sink(io.StringIO):
    def write(self, text: str) -> int:
        return len(text)


def _leave_one_gradient(history: History, gradients: dict[Storage, np.ndarray]) -> None:
    history.final.restore()
    for storage, gradient in gradients.items():
        leftover = history.leftovers.get(storage)
        storage.channel(GRAD)[...] = gradient if leftover is None else gradient + leftover
