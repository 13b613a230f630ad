"""Watches a run, and has each gradient in it checked: tapes, hand-made chains, PyTorch's functions and the bridges."""

import sys
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from adcc.check.faults.sanitizer import Sanitizer
from adcc.check.gradients.objective import signed
from adcc.check.replay.copies import sparse_copy
from adcc.check.replay.history import History
from adcc.check.verify import check_at
from adcc.check.watch import torch_hooks
from adcc.check.watch.chains import Chain
from adcc.check.watch.checker import Checker, restoring
from adcc.check.watch.events import Link
from adcc.check.watch.function_findings import is_narrow
from adcc.check.watch.functions import Functions
from adcc.check.watch.passes import Cutter, Pass
from adcc.check.watch.recording import Recording
from adcc.ir.diagnostics import Span
from adcc.ir.nodes import GRAD
from adcc.lang.ad.handlers import TapeHandler, handling_tapes
from adcc.parse.trace import caller_span
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.runtime.watchers import Rerun, Watcher, watched_by
from adcc.tape.context import current
from adcc.tape.recorder import Recorder

_TAPE, _CHAIN = "tape", "chain"
_SPARE_TAPES = 1000  # that functions may open before they go backward
_SHORTEST_TAIL = 5000  # events after a chain, before it is taken to be over


class RunWatcher(Watcher, TapeHandler):
    """It calls `stop` when the program computes more gradients than are wanted. That may raise, or return.

    Chains are checked in `finish`: only what follows one shows where it ends, and which gradients the program uses.
    """

    def __init__(self, checker: Checker, stop: Callable[[], None]) -> None:
        self._checker, self.stop = checker, stop
        self._sanitizer = Sanitizer(samples=True, is_bad=None, on_finding=checker.elsewhere.append)
        self._thread = threading.current_thread()
        self.functions = Functions(self, checker)
        self.recording = Recording()
        self._cutter = Cutter(self.recording)
        self._passes: list[Pass] = []
        self.depth = self.launches = 0
        self.taped: dict[Storage, None] = {}
        self._spare_tapes = _SPARE_TAPES
        self.tapes: dict[Recorder, tuple[History, Span | None]] = {}  # those that are open, or that failed

    @contextmanager
    def watching(self) -> Iterator[None]:
        hooks = torch_hooks.once_torch_is_loaded(partial(torch_hooks.install, self.functions))
        with hooks, handling_tapes(self), watched_by(self):
            yield

    def restart(self) -> None:
        """Memory is about to change unseen."""
        if self._cutter.passes or self.functions.has_calls:
            self.recording.close()
        self._passes += self._cutter.passes
        self.recording = Recording()
        self._cutter = Cutter(self.recording)

    @property
    def has_chains(self) -> bool:
        return bool(self._passes or self._cutter.passes)

    def abandon_pass(self) -> None:
        """The program has failed. If it was going backward, that gradient was never complete."""
        if (passes := self._cutter.passes) and passes[-1].end >= len(self.recording.events):
            passes.pop()

    def finish(self, *, restores: bool) -> None:
        """Checks what is still due."""
        self.functions.check_all()
        self.restart()
        passes, self._passes = self._passes[: self._checker.most], []
        storages = {storage: None for done in passes for storage in done.recording.storages}
        with self._checker.working(), restoring(storages if restores else ()):
            for done, following in zip(passes, [*passes[1:], None], strict=False):
                self._check_chain(done, is_last=following is None or following.recording is not done.recording)

    # Tapes

    def begin(self, loss: Storage, memory_limit: int | None) -> Recorder:
        is_wanted = self._checker.wants(_TAPE)
        self._spare_tapes -= not is_wanted
        if self._checker.failure or not (is_wanted or (self.depth and self._spare_tapes > 0)):
            self.stop()  # the program caught the last one
        self.restart()
        if not is_wanted:
            return super().begin(loss, memory_limit)
        history = History(memory_limit=memory_limit)
        self.tapes[history.recorder] = history, caller_span()
        history.recorder.use(loss)
        return history.recorder

    def end(self, loss: Storage, recorder: Recorder) -> None:
        if self.depth:  # the `Function` around it is still to be checked
            self.launches += 1
            self.taped.update(recorder.storages)
        if recorder not in self.tapes:
            return super().end(loss, recorder)
        (history, place), checker = self.tapes.pop(recorder), self._checker
        goes_on = bool(self.depth) or checker.most is None or checker.counts[_TAPE] + 1 < checker.most
        with self._stopping_on_failure():
            checker.deliver(_TAPE, checker.verify(history, loss, None, check_at("tape", place), place, goes_on=goes_on))
        return None if goes_on else self.stop()

    @contextmanager
    def _stopping_on_failure(self) -> Iterator[None]:
        try:
            with self._checker.working():
                yield
        except Exception:
            self.stop()
            raise

    # Off a tape

    @property
    def _records(self) -> bool:
        return threading.current_thread() is self._thread and current() is None

    @contextmanager
    def launching(
        self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage], is_grad: bool = False
    ) -> Iterator[None]:
        if not self._records:
            if is_grad:
                self._checker.leave_unchecked(f"`{program.kernel.name}.grad`", caller_span(), "another thread calls it")
            yield
            return
        self._make_room()
        self.launches += 1
        recording = self.recording
        event = recording.before_launch(program, scalars, arrays, is_grad)
        if not self.depth and self._cutter.hear(event) and not self._has_room_for(len(self._cutter.passes)):
            self._cutter.passes.pop()
            self.stop()
        try:
            with nullcontext() if is_grad else self._sanitizer.launching(program, scalars, arrays):
                yield
        finally:
            recording.after_launch(event)

    def reversing(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> Any:
        return self.launching(program, scalars, arrays, is_grad=True)

    def _has_room_for(self, passes: int) -> bool:
        return self._checker.most is None or len(self._passes) + passes <= self._checker.most

    def _make_room(self) -> None:
        passes, position = self._cutter.passes, len(self.recording.events)
        if passes and not self._has_room_for(len(passes) + 1) and position > 2 * passes[-1].end + _SHORTEST_TAIL:
            self.stop()
        if self.recording.is_full and not self.depth and self.recording.link is None:
            if passes and position - passes[-1].end < _SHORTEST_TAIL:
                self._too_long(passes.pop())
            self.restart()
            self.recording.is_cut_short = True

    def _too_long(self, done: Pass) -> None:
        reason = "it has too many launches, or too much data from Python, to record; check a shorter run"
        self._checker.leave_unchecked("the chain", done.backward[0].caller, reason)

    def reading(self, storage: Storage, channel: int, index: tuple[int, ...] | None) -> None:
        if self._records:
            self.recording.reading(storage, channel, index)

    def writing(self, storage: Storage, channel: int, index: tuple[int, ...] | None, value: Any) -> None:
        if self._records:
            self._make_room()
            self.recording.writing(storage, channel, index, value)

    def cleared(self) -> None:
        if self._records:
            self.recording.cleared()

    @contextmanager
    def linking(self, again: Callable[[Callable[[], None]], object], *, is_detached: bool) -> Iterator[None]:
        recording = self.recording
        with ExitStack() as undo:
            if self._records and recording.link is None:
                recording.link = Link(again, is_detached)
                undo.callback(setattr, recording, "link", None)
                recording.mark()
            yield

    def _check_chain(self, done: Pass, *, is_last: bool) -> None:
        chain, checker = Chain(done), self._checker
        if done.recording.is_cut_short and chain.may_start_earlier:
            self._too_long(done)
        elif not chain:
            checker.leave_unchecked("the chain", chain.span, "no launch off a tape comes before it")
        else:
            history, check = chain.record(checker.memory_limit, is_last=is_last), check_at("chain", chain.span)
            check.findings += chain.findings()
            checker.deliver(_CHAIN, checker.verify(history, None, chain.inputs(history), check, chain.span))

    # Derivatives that adcc takes with no tape

    def differentiating(self, what: str, rerun: Rerun | None, *, is_step: bool) -> None:
        checker, place = self._checker, caller_span()
        source = what if is_step else (what, place)
        if rerun is None:
            self.restart()
            checker.leave_unchecked(what, place, "only gradients in reverse mode are; check its kernels under a `Tape`")
        elif checker.wants(source) and source not in self.functions.held:
            torch = sys.modules.get("torch")
            with self._stopping_on_failure(), restoring() as snapshot, torch.enable_grad() if torch else nullcontext():
                history = History(snapshot.add_and_clear, checker.memory_limit)
                inputs, outputs = rerun(history.recorder, partial(_start_here, history))
                generator = np.random.default_rng([checker.options.seed, zlib.crc32(what.encode(errors="replace"))])
                for storage in outputs:
                    storage.channel(GRAD)[...] = signed(generator, storage.values.shape)
                history.recorder.seeded.update(outputs)
                inputs, check = [s for s in inputs if s in history.storages], check_at(what.replace("`", ""), place)
                history.are_inputs_named = True
                checker.verify(history, None, inputs, check, place)
                if self.functions.in_gradcheck:
                    self.functions.held[source] = check, is_narrow(history)
                else:
                    checker.deliver(source, check)
        elif is_step and not self.functions.in_gradcheck:
            self.stop()


def _start_here(history: History) -> None:
    history.initial.update({storage: sparse_copy(storage.values) for storage in history.initial})
