"""Gradient checks from Python: `adcc.gradcheck`, and `Tape(grad_check=[...])`."""

import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from adcc.check.ignoring import settle
from adcc.check.options import CheckOptions
from adcc.check.replay.history import History
from adcc.check.report import Check, GradcheckError, Report
from adcc.check.verify import FINDINGS_THAT_STOP, check_at, stopping_finding, verify
from adcc.check.watch.checker import Checker
from adcc.check.watch.run import RunWatcher
from adcc.driver.failures import is_users_file
from adcc.driver.inventory import Inventory
from adcc.driver.script import Script
from adcc.driver.session import Session
from adcc.ir.diagnostics import AdccError
from adcc.lang.ad.handlers import TapeHandler
from adcc.lang.ad.operands import differentiable, refuse_nesting, scalar_loss
from adcc.lang.dtypes import ArgumentError
from adcc.lang.structs import StructField
from adcc.parse.trace import caller_span, error
from adcc.runtime import native
from adcc.runtime.config import settings
from adcc.runtime.storage import Storage
from adcc.runtime.watchers import unwatched
from adcc.tape.recorder import Recorder
from adcc.tape.seeds import seed_loss
from adcc.tape.snapshot import Snapshot


def gradcheck(
    run: Callable[[], object],
    loss: Any,
    wrt: Any = None,
    *,
    eps: float = 1e-6,
    atol: float | None = None,
    rtol: float | None = None,
    nondet_tol: float = 0.0,
    repeats: int = 3,
    seed: int = 0,
    order: int = 1,
    full: bool = False,
    target: str | None = None,
    ignore: Sequence[str] = (),
    strict: bool = False,
    raise_exception: bool = True,
) -> Report:
    """Checks the gradient of `loss` through the kernels that `run()` launches, as `adcc gradcheck` checks a tape.

    `wrt` is a field, an ndarray, a tensor or a sequence of them; by default, every input is checked. `run` is
    called once, and all values and gradients are left as they were found. A failed check raises `GradcheckError`,
    whose text is the report, unless `raise_exception` is false.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    options = CheckOptions(eps, atol, rtol, nondet_tol, repeats, seed, order, full, target=target, ignore=tuple(ignore))
    if not callable(run):
        raise error("bad-arguments", "`run` is not a function", "pass one that launches the kernels", ArgumentError)
    refuse_nesting("a gradient check")
    if settings.options.arch == "cuda":
        remedy = "call `ti.init(arch=ti.cpu)` for it; `adcc gradcheck --arch cuda` also compares with the GPU"
        raise error("unsupported", "`gradcheck` needs the fields on the CPU", remedy)
    total, inputs = scalar_loss(loss), None if wrt is None else list(_storages(wrt))
    with Snapshot() as snapshot, unwatched():
        check = _check_run(History(snapshot.add_and_clear), run, total, inputs, options)
    report = Report([check], strict)
    if raise_exception and not report.ok:
        raise GradcheckError(report)
    return report


def _check_run(
    history: History, run: Callable[[], object], loss: Storage, wrt: list[Storage] | None, options: CheckOptions
) -> Check:
    place = caller_span()
    check = check_at("gradcheck", place)
    for storage in (loss, *(wrt or ())):
        history.recorder.use(storage)
    loss.values.fill(0)
    history.initial[loss].fill(0)
    native.watch_interrupts()
    try:
        with history.recorder.opened():
            run()
    except AdccError as failure:
        if failure.diagnostic.code not in FINDINGS_THAT_STOP:
            raise
        check.status, check.findings = "inconclusive", [stopping_finding(failure, history)]
        return settle(check, options.ignore)
    seed_loss(history.recorder, loss)
    history.name_of, history.are_inputs_named = _namer(), wrt is not None
    return verify(history, loss, wrt, options, check, place)


@contextmanager
def checking_gradients(options: CheckOptions) -> Iterator[Report]:
    """Checks each gradient that the block computes, and leaves it as usual. The report is complete afterwards."""
    report = Report([])
    checker = Checker(options, _namer, report.checks.append)
    watcher = RunWatcher(checker, lambda: None)
    with watcher.watching():
        yield report
    watcher.finish(restores=True)
    checker.deliver_the_rest()


def _namer() -> Callable[[Storage], str]:
    """Names come from the variables of the functions that are running."""
    script = Script(Path(), Session())
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if is_users_file(frame.f_code.co_filename))
    script.namespace = next((frame.f_globals for frame in frames), {})
    return Inventory(script).name_of


def _storages(operands: Any) -> Iterator[Storage]:
    if isinstance(operands, StructField):
        operands = [member for member in operands.field_dict.values() if member.grad is not None]
    if isinstance(operands, tuple | list):
        yield from dict.fromkeys(storage for operand in operands for storage in _storages(operand))
    else:
        yield differentiable(operands, "input", in_any_order=True)


class TapeChecker(TapeHandler):
    """For one tape with `grad_check`."""

    def __init__(self, wrt: Sequence[Any]) -> None:
        self._wrt, self._place = list(_storages(wrt)), caller_span()

    def begin(self, loss: Storage, memory_limit: int | None) -> Recorder:
        self._history = History(memory_limit=memory_limit)
        for storage in (loss, *self._wrt):
            self._history.recorder.use(storage)
        return self._history.recorder

    def end(self, loss: Storage, recorder: Recorder) -> None:
        __tracebackhide__ = True
        self._history.name_of, self._history.are_inputs_named = _namer(), True
        check = check_at("tape", self._place)
        report = Report([verify(self._history, loss, self._wrt, CheckOptions(), check, self._place, goes_on=True)])
        if not report.ok:
            raise GradcheckError(report)
