"""`adcc run --sanitize`: watches a whole run for races, bad indices and the first NaN."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from adcc.check.faults.nonfinite import trace
from adcc.check.faults.sanitizer import Sanitizer
from adcc.check.replay.history import History
from adcc.check.replay.replica import Replica
from adcc.check.report import Finding
from adcc.check.verify import silenced, stopping_finding
from adcc.check.watch.checker import restoring
from adcc.driver.execute import Executed, execute_file
from adcc.driver.session import Session
from adcc.ir.diagnostics import AdccError, Span
from adcc.ir.nodes import GRAD
from adcc.lang.ad.handlers import TapeHandler, handling_tapes
from adcc.parse.trace import caller_span
from adcc.runtime.storage import Storage
from adcc.runtime.watchers import unwatched, watched_by
from adcc.tape.recorder import Recorder


class _Tapes(TapeHandler):
    """A tape's adjoints run in native code, so a NaN is looked for in the gradients, and traced by a replay."""

    def __init__(self, sanitizer: Sanitizer) -> None:
        self._sanitizer = sanitizer
        self._open: dict[Recorder, tuple[History, Span | None]] = {}

    def begin(self, loss: Storage, memory_limit: int | None) -> Recorder:
        if self._sanitizer.is_bad is None:
            return super().begin(loss, memory_limit)
        history = History(memory_limit=memory_limit)
        self._open = {history.recorder: (history, caller_span())} | dict(list(self._open.items())[:8])
        return history.recorder

    def end(self, loss: Storage, recorder: Recorder) -> None:
        history, place = self._open.pop(recorder, (None, None))
        if history is None:
            return recorder.backward()
        with history.narrowed():
            history.finish(loss)
            recorder.backward()
            return self._find_nan(history, place)

    def _find_nan(self, history: History, place: Span | None) -> None:
        for storage in history.storages if self._sanitizer.is_bad else ():
            if (gradient := storage.channels[GRAD]) is not None and np.isnan(gradient).any():
                index = tuple(map(int, np.argwhere(np.isnan(gradient))[0]))
                with unwatched(), restoring(history.storages), silenced():
                    self._sanitizer.add(trace(Replica(history, wide=False), storage, GRAD, index, np.nan, place))
                return


def sanitize_file(path: Path, session: Session, report: Callable[[Finding], None], *, profile: bool) -> Executed | None:
    """Call it in an isolated job. A bad index is reported like the rest, though it ends the script."""
    sanitizer = Sanitizer(on_finding=report)
    try:
        with watched_by(sanitizer), handling_tapes(_Tapes(sanitizer)):
            return execute_file(path, replace(session, arch="cpu"), profile=profile)
    except AdccError as failure:
        if failure.diagnostic.code != "out-of-bounds":
            raise
        sanitizer.add(stopping_finding(failure, None))
    return None
