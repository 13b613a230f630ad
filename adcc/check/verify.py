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

from adcc.check.faults.by_hand import check_by_hand, races_by_hand
from adcc.check.faults.nonfinite import check_finite
from adcc.check.faults.ordering import Ordering, using_threads
from adcc.check.faults.races import RaceDetector, may_race
from adcc.check.faults.reentrancy import Reentrancy, run_backward
from adcc.check.faults.repetition import CannotRepeat, Repetition
from adcc.check.faults.sanitizer import BAD_INDEX
from adcc.check.flow import trace_flow
from adcc.check.gradients.by_input import affordable_entries
from adcc.check.gradients.compare import Comparison, failure_in_f64, limit_loops
from adcc.check.gradients.empty import all_zero
from adcc.check.gradients.objective import reverse_mode
from adcc.check.ignoring import is_ignored, settle
from adcc.check.options import CheckOptions, Progress
from adcc.check.replay.branches import Branches
from adcc.check.replay.history import History
from adcc.check.replay.inputs import Entries, Input, find_inputs
from adcc.check.replay.instrument import Instrument, KernelEdit
from adcc.check.replay.replayer import Replayer
from adcc.check.replay.replica import Replica
from adcc.check.replay.variables import apply
from adcc.check.report import Check, Finding, from_diagnostic
from adcc.compiler.options import Options
from adcc.ir.diagnostics import AdccError, KernelError, Span, display_path
from adcc.ir.nodes import GRAD, Block, Buffer, Kernel
from adcc.runtime import native
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.runtime.watchers import unwatched
from adcc.tape.steps import Custom

FINDINGS_THAT_STOP = ("out-of-bounds", "cut-gradient")  # a run raises these


def verify(
    history: History,
    loss: Storage | None,
    wrt: Sequence[Storage] | None,
    options: CheckOptions,
    check: Check,
    place: Span | None,
    progress: Progress = lambda label, done, total: None,
    *,
    goes_on: bool = False,
) -> Check:
    """Fills in the check. If the program `goes_on`, all is then as the tape's one backward pass would have left it."""
    began = time.perf_counter()
    with history.narrowed():
        history.finish(loss)
        verifier = _Verifier(Replica(history, wide=False), options, check, place, progress)
        verifier.goes_on = goes_on
        _verify(verifier, loss, wrt)
    check.seconds += time.perf_counter() - began
    return settle(check, options.ignore)


def _verify(verifier: _Verifier, loss: Storage | None, wrt: Sequence[Storage] | None) -> None:
    history, check, options = verifier.history, verifier.check, verifier.options
    try:
        with unwatched(), using_threads(native.threads() if _is_deterministic(history) else 1):
            verifier.reentrancy.run_first()
            try:
                with silenced():
                    verifier.run(loss, wrt)
                    if options.plots and verifier.inputs is not None:
                        check._flow = trace_flow(verifier.declared, verifier.inputs)
            finally:
                history.final.restore()
                if verifier.goes_on:
                    verifier.leave_one_gradient()
                apply(verifier.reentrancy.variables)
    except CannotRepeat as reason:
        check.give_up(str(reason))
    except AdccError as failure:
        if failure.diagnostic.code == "memory-limit" and verifier.inputs is not None:
            check.give_up(f"a replay does not fit the limit: {failure.diagnostic.help}")
        elif failure.diagnostic.code in FINDINGS_THAT_STOP:
            check.findings.append(stopping_finding(failure, history))
            check.status = "inconclusive"  # if the finding is ignored
        else:
            raise


def check_at(what: str, place: Span | None) -> Check:
    return Check(display_path(place.file), f"{what} at {place.position}") if place else Check("", what)


def stopping_finding(failure: AdccError, history: History | None) -> Finding:
    if failure.diagnostic.code == "cut-gradient":
        return from_diagnostic(failure.diagnostic, None)
    program = history.last_program if history and isinstance(failure, KernelError) else None
    diagnostic = replace(failure.diagnostic, help=BAD_INDEX)
    return from_diagnostic(diagnostic, program.kernel.name if program else None)


class _Verifier:
    goes_on = False
    _wide_gradients: Entries | None = None

    def __init__(
        self, declared: Replica, options: CheckOptions, check: Check, place: Span | None, progress: Progress
    ) -> None:
        self.history, self.declared = declared.history, declared
        self.options, self.check, self.place, self.progress = options, check, place, progress
        self.wide = Replica(self.history, wide=True)
        self.inputs: list[Input] | None = None
        self.reentrancy = (Repetition if self.history.by_hand else Reentrancy)(Replayer(declared))

    def run(self, loss: Storage | None, wrt: Sequence[Storage] | None) -> None:
        history, check, options, branches = self.history, self.check, self.options, Branches()
        check.findings += history.round_trips.findings(history.steps, set(history.seeds), history.name)
        find = functools.cache(lambda: find_inputs(self.declared, loss, wrt, branches))
        self.progress("running backward again", 0, 1)
        leak = self.reentrancy.check(find, options) if history.is_hand_written or not history.is_large else None
        if not self._python_repeats():
            self._stops_at(leak)
            return
        self.progress("finding the inputs", 0, 1)
        inputs = self.inputs = find()
        gradients = {item: np.array(item.pick(self.reentrancy.first[item.storage])) for item in inputs}
        if not history.final.values:
            self.reentrancy.first = {}
        if options.target == "taichi" and (leak is None or leak.details["state"] != "Python"):
            from adcc.check.portability.report import findings

            self.progress("comparing with Taichi", 0, 1)
            reversed_ = list(self.reentrancy.uses.reversed)
            check.findings += findings(self.declared, inputs, loss, self.place, reversed_programs=reversed_)
        self.progress("looking for races", 0, 1)
        self._find_ignored_bounds()
        races = self._find_races(runs_backward=leak is None or leak.details["state"] != "Python")
        if any(is_spoilt and not is_ignored(race, options.ignore) for race, is_spoilt in races) or self._stops_at(leak):
            return
        if found := (check_by_hand if history.by_hand else check_finite)(self.declared, gradients, self.place):
            check.findings.append(found)
            check.status = "inconclusive"  # if the finding is ignored
        elif not (inputs and history.seeds):
            lack = "reads no input that has a gradient" if history.seeds else "has no result with a gradient"
            check.give_up(f"there is no gradient to check: the work {lack}")
            check.findings += [all_zero(self.place)] if loss else []
        else:
            check.notes += branches.notes()
            self._check_gradients(gradients, is_racy=bool(races))

    def _check_gradients(self, gradients: Entries, *, is_racy: bool) -> None:
        check, options, inputs = self.check, self.options, list(gradients)
        is_costly = affordable_entries(self.declared, inputs, options) is None
        if self.reentrancy.first or not self.goes_on:
            self.history.recorder.discard()
        if not self._prepare_wide_replica(inputs):
            return
        self.progress("trying other orders", 0, 1)
        if not is_racy:
            self._try_other_orders(gradients, is_costly=is_costly)
        self._make_room_for_wide()
        comparison = Comparison(self.wide, inputs, options, check, self.progress, self.reentrancy.uses)
        comparison.first_order(self.declared, gradients, self._wide_gradients, self.place)
        if self.history.is_hand_written and not options.is_brief:
            comparison.try_variations()
        if options.order == 2:
            comparison.second_order()
        self.wide.release([GRAD])
        if options.on_gpu and not is_racy:
            from adcc.check.faults.device import DeviceComparison  # loads the CUDA compiler

            self.progress("comparing with the GPU", 0, 1)
            DeviceComparison(self.declared, self.wide, inputs, options).add_to(check, self.place)

    def _make_room_for_wide(self) -> None:
        self.declared.release([GRAD])
        self.wide.release_originals()

    def leave_one_gradient(self) -> None:
        history, reentrancy = self.history, self.reentrancy
        if not history.final.values:
            (replayer := Replayer(self.declared)).reset()
            replayer.forward()
        if not reentrancy.first:
            with silenced():
                run_backward(self.declared, lambda custom: custom.backward())
        for storage, gradient in reentrancy.first.items():
            storage.channel(GRAD)[...] = gradient
        for storage, leftover in history.leftovers.items():
            storage.channel(GRAD)[...] += leftover

    def _stops_at(self, found: Finding | None) -> bool:
        self.check.findings += [found] if found else []
        return found is not None and found.level == "error" and not is_ignored(found, self.options.ignore)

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
            pairs = [(was, self.declared.values(s)[history.seeds[s] != 0]) for s, was in history.results.items()]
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

    def _find_races(self, *, runs_backward: bool) -> list[tuple[Finding, bool]]:
        """Each with whether it spoils a hand-written gradient."""
        detector, history = RaceDetector(), self.history
        replayer = Replayer(self.declared, detector)
        if any(map(may_race, history.programs)) if history.calls_python else replayer.is_instrumented:
            replayer.reset()
            replayer.forward()
            detector.collect()

        def call_backward(custom: Custom) -> None:
            replayer.call_backward(custom)
            detector.collect()

        in_backward: list[Finding] = []
        if runs_backward and any(map(may_race, self.reentrancy.uses.launched)):
            if history.by_hand is None:
                run_backward(self.declared, call_backward)
            else:
                in_backward = races_by_hand(self.declared)
        races = [(race, key in detector.spoiling) for key, race in detector.races.items()]
        races += [(race, True) for race in in_backward]
        self.check.findings += [race for race, _ in races]
        return races

    def _prepare_wide_replica(self, inputs: Sequence[Input]) -> bool:
        """Python code in a custom gradient is given f64 arrays, unless it then fails, as an f32 network does."""
        try:
            if self.history.calls_python or (any(self.history.customs) and self.reentrancy.uses.has_python):
                self._make_room_for_wide()
                try:
                    self._wide_gradients = reverse_mode(self.wide, inputs)
                except Exception:
                    self.wide.python_sees_wide = False
                self.wide.release([GRAD])
            limit_loops(self.wide)
        except KernelError as failure:
            self.check.give_up(failure_in_f64(failure))
        return self.check.status != "inconclusive"

    def _try_other_orders(self, gradients: Entries, *, is_costly: bool) -> None:
        history, first = self.history, None
        if is_costly and _is_deterministic(history):
            first = [(history.name(storage), values) for storage, values in history.results.items()]
            first += [(f"{item.name}.grad", gradient) for item, gradient in gradients.items()]
        ordering = Ordering(self.declared, self.wide, list(gradients), self.options)
        self.check.findings += ordering.findings(list(self.reentrancy.uses.launched), self.place, first)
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
def silenced() -> Iterator[None]:
    """The program has said all that it has to say once already."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"), contextlib.redirect_stdout(_Sink()):
        yield


class _Sink(io.StringIO):
    def write(self, text: str) -> int:
        return len(text)
