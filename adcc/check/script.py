"""Checks one file: its gradients as it computes them, or else its kernels one by one. Call it in an isolated job."""

from __future__ import annotations

import random
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from adcc.check.kernels import KernelChecker
from adcc.check.options import CheckOptions
from adcc.check.report import Check, Finding
from adcc.check.verify import FINDINGS_THAT_STOP, check_at, stopping_finding
from adcc.check.watch.checker import Checker
from adcc.check.watch.run import RunWatcher
from adcc.check.watch.torch_hooks import once_torch_is_loaded
from adcc.driver.failures import bad_input
from adcc.driver.given import Given
from adcc.driver.inventory import Inventory
from adcc.driver.isolation import end_job
from adcc.driver.script import Script, StopScript
from adcc.driver.session import Session
from adcc.ir.diagnostics import AdccError, Diagnostic, Span
from adcc.lang import registry
from adcc.lang.ad.handlers import handling_tapes
from adcc.runtime.arch import backend_for
from adcc.runtime.storage import Storage
from adcc.tape.recorder import Recorder

# The optional packages, each with what to install. A file that lacks one is skipped, not failed.
_OPTIONAL = {"torch": "torch", "jax": "jax", "matplotlib": "matplotlib", "cupy": "cupy-cuda13x"}


@dataclass(frozen=True)
class Request:
    """`tapes` is how many gradients of each kind to check, or None for all."""

    options: CheckOptions
    given: Given
    kernels: Sequence[str] = ()
    wrt: Sequence[str] = ()
    tapes: int | None = 1
    stops_at_failure: bool = False  # of a tape


class FileChecker(RunWatcher):
    """Hands over each check as soon as it is done, so that a later crash or timeout cannot lose it."""

    def __init__(
        self,
        path: Path,
        session: Session,
        request: Request,
        deliver: Callable[[Check], None],
        progress: Callable[[Check, str, int, int], None],
    ) -> None:
        self._script, self._request = Script(path, replace(session, arch="cpu")), request
        self._has_failed = False
        self._on_error: Callable[[Diagnostic], None] = lambda diagnostic: None

        def on_check(check: Check) -> None:
            self._has_failed |= check.status == "fail"
            for found in check.findings:
                if found.level == "error":
                    self._on_error(found._diagnostic)
            deliver(replace(check, file=str(path)))

        checker = Checker(
            request.options,
            lambda: Inventory(self._script).name_of,
            on_check,
            lambda check, *state: progress(replace(check, file=str(path)), *state),
            request.wrt,
            request.tapes,
        )
        super().__init__(checker, self._stop)
        self._kernels = KernelChecker(self._script, checker, request.kernels, request.given)
        self._in_whole_script: Callable[[], list[Finding]] = list

    def run(self) -> None:
        if self._request.options.target != "taichi":
            return self._run()
        from adcc.check.portability.watch import ScriptWatch

        watch = ScriptWatch(self._script.file)
        self._in_whole_script, self._on_error = watch.findings, watch.note_error
        try:
            with watch.watching():
                return self._run()
        except Exception as failure:
            if isinstance(failure, AdccError):
                watch.note_error(failure.diagnostic)
            self._deliver_the_rest()
            raise

    def _run(self) -> None:
        checker = self._checker
        backend_for("cuda" if checker.options.on_gpu else "cpu")  # refuses a GPU that is not there
        try:
            is_complete = self._run_script()
        finally:
            if not (checker.failure or isinstance(sys.exception(), KeyboardInterrupt)):
                self.finish(restores=False)
        if checker.failure:
            raise checker.failure
        if is_complete:
            self._script.refuse_failed_exit()
            if not checker.counts:
                self._kernels.check_all()
        self._deliver_the_rest()

    def _deliver_the_rest(self) -> None:
        self._checker.elsewhere += self._in_whole_script()
        self._checker.deliver_the_rest()

    def _run_script(self) -> bool:
        seed, checker = self._checker.options.seed, self._checker
        _seed_generators(seed)
        registry.compile_observers.append(self._kernels.note_first_call)
        seeding = once_torch_is_loaded(lambda undo: sys.modules["torch"].manual_seed(seed % 2**64))
        try:
            with seeding, self._watching_what_is_asked():
                self._script.run(as_main=True)
        except ModuleNotFoundError as failure:
            if failure.name not in _OPTIONAL:
                raise
            reason = f"skipped: it needs `{failure.name}`; pip install {_OPTIONAL[failure.name]}"
            checker.on_check(Check("", "script", "inconclusive", notes=[reason]))
        except AdccError as failure:
            if failure.diagnostic.code not in FINDINGS_THAT_STOP or failure is checker.failure:
                raise
            history, place = self.tapes.popitem()[1] if self.tapes else (None, None)
            found = stopping_finding(failure, history)
            found = replace(found, kernel=found.kernel or self._kernel_at(failure.diagnostic.span))
            check = check_at("tape", place) if history else Check("", "script")
            self.abandon_pass()
            checker.deliver(None, replace(check, status="inconclusive", findings=[found]))
        except RuntimeError as failure:
            if failure is not self.functions.explained:
                raise
        else:
            return True
        finally:
            registry.compile_observers.remove(self._kernels.note_first_call)
        return False

    def _watching_what_is_asked(self) -> AbstractContextManager[None]:
        """Given values are for single kernels, so then it only has to refuse a tape."""
        if self._request.kernels:
            return nullcontext()
        return handling_tapes(self) if self._request.given.values else self.watching()

    def begin(self, loss: Storage, memory_limit: int | None) -> Recorder:
        if self._request.given.values:
            message = "`--arg` and `--inputs` are for single kernels, but this file opens a Tape"
            self._checker.failure = bad_input("bad-usage", message, "choose kernels with `--kernel`")
        self._kernels.first_calls.clear()
        return super().begin(loss, memory_limit)

    def end(self, loss: Storage, recorder: Recorder) -> None:
        super().end(loss, recorder)
        if self._has_failed and self._request.stops_at_failure:
            self.stop()

    def finish(self, *, restores: bool) -> None:
        if self.has_chains:
            self._kernels.first_calls.clear()
        super().finish(restores=restores)

    def _stop(self) -> None:
        if threading.current_thread() is threading.main_thread() and not _is_called_back():
            raise StopScript
        # No exception can cross JAX's callbacks.
        self.finish(restores=False)
        self._deliver_the_rest()
        end_job(self._checker.failure)

    def _kernel_at(self, span: Span | None) -> str | None:
        kernels = [compilation.program.kernel for compilation in self._script.compilations]
        return next((kernel.name for kernel in kernels if any(stmt.span == span for stmt in kernel.walk())), None)


def _is_called_back() -> bool:
    return any(frame.f_globals.get("__name__", "").startswith("jax.") for frame, _ in traceback.walk_stack(None))


def _seed_generators(seed: int) -> None:
    """A generator that NumPy would seed from the system gets the next of a fixed series."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    make, series = np.random.default_rng, np.random.SeedSequence(seed)
    np.random.default_rng = lambda seed=None: make(series.spawn(1)[0] if seed is None else seed)
