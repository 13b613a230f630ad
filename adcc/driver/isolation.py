"""Runs a job in a child process, so that one file's state, exit or crash cannot affect the next."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import io
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from typing import Any, Generic, NoReturn, TypeVar

from adcc.driver.failures import BAD_INPUT, BUG, INTERRUPTED, Failure, describe, without_foreign_span
from adcc.ir.diagnostics import AdccWarning, Diagnostic

T = TypeVar("T")

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 2.0  # for a script to tidy up after Ctrl-C
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Outcome(Generic[T]):
    """What the job returned, or why it did not."""

    value: T | None = None
    failure: Failure | None = None


class _Link:
    """The child's end of the pipe. Processes that the script forks inherit it, and must not use it."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._pid, self._lock = connection, os.getpid(), threading.RLock()

    def send(self, kind: str, content: object) -> bool:
        if os.getpid() != self._pid:
            return False
        with self._lock:
            self._connection.send((kind, content))
            if kind == "warning":
                self._connection.recv_bytes()  # once it is shown, so that it precedes the script's next print
        return True


_link: _Link | None = None


def send_progress(message: object) -> None:
    """From a job: passes anything that can be pickled to `on_progress`. Outside a job it does nothing."""
    if _link:
        _link.send("progress", message)


def end_job(failure: Exception | None) -> NoReturn:
    """From a job, on any thread: ends it at once, with no result."""
    assert _link is not None
    _flush_standard_streams()
    _link.send("outcome", Outcome(failure=describe(failure) if failure else None))
    os._exit(0)


def run_isolated(
    job: Callable[[], T],
    *,
    label: str,
    on_warning: Callable[[Diagnostic], None],
    on_progress: Callable[[Any], None] | None = None,
    stdout_to_stderr: bool = True,
    timeout: float | None = None,
) -> Outcome[T]:
    """The job's result must pickle. The callbacks run in this process. Raises only KeyboardInterrupt."""
    _flush_standard_streams()
    parents_end, childs_end = Pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about NumPy's idle threads, which are safe to fork
        pid = os.fork()
    if pid == 0:
        parents_end.close()
        _be_child(job, childs_end, stdout_to_stderr)
    childs_end.close()
    child = _Child(pid, parents_end, {"warning": on_warning, "progress": on_progress})
    try:
        has_ended = child.wait(timeout)
    except KeyboardInterrupt:
        child.interrupt()
        raise
    finally:
        child.close()
    outcome = child.outcome or Outcome(failure=_death(label, child.status) if has_ended else _timed_out(label, timeout))
    if outcome.failure and outcome.failure.status == INTERRUPTED:
        raise KeyboardInterrupt
    return outcome


class _Child:
    def __init__(self, pid: int, pipe: Connection, handlers: dict[str, Callable[[Any], None] | None]) -> None:
        self._pid, self._pipe, self._handlers = pid, pipe, handlers
        self.outcome: Outcome[Any] | None = None
        self.status: int | None = None

    def wait(self, seconds: float | None) -> bool:
        """Whether the child ended in time. The pipe cannot tell, since the script's own children may hold it open."""
        deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
        while self.status is None and time.monotonic() < deadline:
            self._receive(_POLL_SECONDS if self.outcome is None else 0.001)
            pid, status = os.waitpid(self._pid, os.WNOHANG)
            self.status = os.waitstatus_to_exitcode(status) if pid else None
        while self.status is not None and self._receive(0):
            pass
        return self.status is not None

    def _receive(self, seconds: float) -> bool:
        try:
            if not self._pipe.poll(seconds):
                return False
            kind, content = self._pipe.recv()
        except (EOFError, OSError):
            time.sleep(min(seconds, 0.001))
            return False
        if kind == "outcome":
            self.outcome = content
        elif handler := self._handlers[kind]:
            handler(content)
        if kind == "warning":
            with contextlib.suppress(OSError):
                self._pipe.send_bytes(b"shown")
        return True

    def interrupt(self) -> None:
        if self.status is None:
            if not _is_in_foreground():  # a terminal signals the child itself
                os.kill(self._pid, signal.SIGINT)
            self.wait(_GRACE_SECONDS)

    def close(self) -> None:
        self._pipe.close()
        if self.status is None:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)


def _is_in_foreground() -> bool:
    return any(os.isatty(fd) and _terminal_group(fd) == os.getpgrp() for fd in (0, 1, 2))


def _terminal_group(fd: int) -> int | None:
    try:
        return os.tcgetpgrp(fd)
    except OSError:
        return None


def _timed_out(label: str, seconds: float | None) -> Failure:
    return Failure(Diagnostic("timeout", f"{label} did not finish in {seconds:g} seconds", help="raise `--timeout`"))


def _death(label: str, status: int | None) -> Failure:
    if status is None or status >= 0:
        return _exited(label, status or 0)
    number, remedy, blame = -status, "", BAD_INPUT
    if number == signal.SIGINT:
        blame = INTERRUPTED
    elif number == signal.SIGKILL:
        remedy = "the system may have run out of memory"
    elif number in (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT):
        remedy, blame = "unless the file calls other native code, this is a bug in adcc: please report it", BUG
    message = f"{label} was ended by signal {number} ({signal.strsignal(number)})"
    return Failure(Diagnostic("crash", message, help=remedy), blame, script_status=None if remedy else 128 + number)


def _exited(label: str, status: int) -> Failure:
    message = f"{label} exited with status {status} before adcc was done with it"
    remedy = 'keep the exit under `if __name__ == "__main__":`, after the first tape'
    return Failure(Diagnostic("exited", message, help=remedy), script_status=status)


def _be_child(job: Callable[[], object], childs_end: Connection, stdout_to_stderr: bool) -> NoReturn:
    global _link
    try:
        _link = link = _Link(childs_end)
        _prepare_child(link, stdout_to_stderr)
        try:
            outcome = Outcome(job())
        except BaseException as error:
            outcome = Outcome(failure=describe(error))
        try:
            _shut_down(wait_for_threads=not stdout_to_stderr and outcome.failure is None)
            link.send("outcome", outcome)
        except BaseException as error:
            link.send("outcome", Outcome(failure=describe(error)))
    finally:
        os._exit(0)


def _prepare_child(link: _Link, stdout_to_stderr: bool) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    gc.freeze()
    if stdout_to_stderr:
        os.dup2(2, 1)
        sys.stdout = sys.stderr
    show_others = warnings.showwarning
    sent: set[Diagnostic] = set()

    def show(warning: Warning | str, *details: Any, **named: Any) -> None:
        if not isinstance(warning, AdccWarning):
            show_others(warning, *details, **named)
        elif warning.diagnostic not in sent:
            sent.add(warning.diagnostic)
            if not link.send("warning", without_foreign_span(warning.diagnostic)):
                print(warning.diagnostic, file=sys.stderr)

    warnings.showwarning = show  # type: ignore[assignment]


def _shut_down(*, wait_for_threads: bool) -> None:
    """What Python does for a script at exit. The child cannot exit that way: it would return into the command."""
    if wait_for_threads:
        threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    for thing in gc.get_objects():  # only those made since `gc.freeze`
        if type(thing) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                thing.flush()
    _flush_standard_streams()
    ctypes.CDLL(None).fflush(None)


def _flush_standard_streams() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(OSError, ValueError):
            if stream is not None:
                stream.flush()
