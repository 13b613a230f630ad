"""Runs a script to the end of its first tape under the tracer, and refuses what depends on Python."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from adcc.driver.export.tape.tracer import Tracer
from adcc.driver.failures import bad_input
from adcc.driver.inventory import Inventory
from adcc.driver.script import Script, StopScript
from adcc.driver.session import Session
from adcc.ir.diagnostics import AdccError, Span
from adcc.lang.ad.handlers import TapeHandler, handling_tapes
from adcc.lang.layout import allocate_sparse_fields
from adcc.parse.trace import caller_span
from adcc.runtime.arch import replace_cpu
from adcc.runtime.storage import Storage
from adcc.tape.recorder import Recorder
from adcc.tape.steps import Custom, HostWrite

_IN_A_KERNEL = "do this in a kernel, or before or after the tape"


class Recording(NamedTuple):
    """The tracer's first `forward` operations are those of the tape's block."""

    tracer: Tracer
    forward: int
    loss: Storage
    recorder: Recorder
    inventory: Inventory
    span: Span | None


def record(path: Path, session: Session) -> Recording:
    """This changes the whole process: do it in an isolated job."""
    tracer, script = Tracer(), Script(path, replace(session, arch="cpu"))
    replace_cpu(tracer)
    with handling_tapes(handler := _Handler(tracer)):
        script.run(as_main=True).refuse_failed_exit()
    if tracer.refusal:
        raise tracer.refusal
    if handler.ended is None:
        remedy = "run the simulation under `with ti.ad.Tape(loss):`, or leave out `--tape` to export its kernels"
        raise bad_input("no-tape", f"{path} ran to its end without finishing a tape", remedy)
    return Recording(tracer, *handler.ended, Inventory(script), handler.span)


class _Handler(TapeHandler):
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self.span: Span | None = None
        self.ended: tuple[int, Storage, Recorder] | None = None

    def begin(self, loss: Storage, memory_limit: int | None) -> Recorder:
        if self.span:  # an exception ended the first
            raise self._tracer.refuse("this tape starts before the first has finished", "export a script with one")
        self.span = caller_span()
        allocate_sparse_fields()  # or each call would start with new, empty ones
        self._tracer.start()
        return _Recorder(self._tracer, memory_limit)

    def end(self, loss: Storage, recorder: Recorder) -> None:
        assert isinstance(recorder, _Recorder)
        forward = len(self._tracer.operations)
        with recorder.refusing_reads(recorder.refuse_late_input):
            recorder.backward(recorder.call_backward)
        self._tracer.stop()
        self.ended = forward, loss, recorder
        raise StopScript


class _Recorder(Recorder):
    def __init__(self, tracer: Tracer, memory_limit: int | None) -> None:
        super().__init__(memory_limit=memory_limit)
        self._tracer = tracer

    @contextmanager
    def refusing_reads(self, refuse: Callable[[], None]) -> Iterator[None]:
        outer, self._tracer.on_read = self._tracer.on_read, refuse
        try:
            yield
        finally:
            self._tracer.on_read = outer

    @contextmanager
    def opened(self) -> Iterator[None]:
        with self.refusing_reads(self._refuse_read), super().opened():
            yield

    def call_backward(self, custom: Custom) -> None:
        with self.refusing_reads(self._refuse_read):
            custom.backward()

    def record_write(self, step: HostWrite) -> None:
        if step.source is not None:
            message = "a gradient passes through Python here, and exported code has no Python"
            raise self._tracer.refuse(message, "compute this value in a kernel")
        step.caller = caller_span()
        super().record_write(step)

    def _keep(self, storage: Storage) -> None:
        if self._before_custom is not None and storage in self.stand_ins:
            message = f"`{storage.name}` declares no gradient, so Python compares its values to see where that ends"
            raise self._tracer.refuse(message, "make it with `needs_grad=True`")
        super()._keep(storage)

    def _refuse_read(self) -> None:
        message = "Python reads a field or a kernel's result here, so what the tape does may depend on the values"
        raise self._tracer.refuse(message, _IN_A_KERNEL)

    def refuse_late_input(self) -> None:
        writes = [step for step in self.journal if isinstance(step, HostWrite) and step.may_be_input]
        if not writes:
            self._refuse_read()
        step = max(reversed(writes), key=lambda step: step.set_aside is not None)
        message = f"Python writes `{step.storage.name}` here, and must work out which of its elements are new inputs"
        refusal = self._tracer.refuse(message, _IN_A_KERNEL)
        self._tracer.refusal = AdccError(replace(refusal.diagnostic, span=step.caller))
        raise self._tracer.refusal
