"""Watches a program's own launches for races, bad indices and the first NaN, and changes nothing that they compute.

A doubtful launch is first tried with its accesses watched, and what the trial wrote is put back.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from adcc.check.faults.nonfinite import explain
from adcc.check.faults.origins import Origins
from adcc.check.faults.races import RaceDetector
from adcc.check.replay.history import element_name
from adcc.check.replay.instrument import KernelEdit, Scope
from adcc.check.replay.touched import Part, read_parts, written_parts
from adcc.check.report import Finding, finding, from_diagnostic
from adcc.compiler.boxes import slices
from adcc.compiler.passes import Variant
from adcc.ir.diagnostics import AdccError, KernelError
from adcc.ir.nodes import DUAL, GRAD
from adcc.parse.trace import caller_span
from adcc.runtime import memory, reports
from adcc.runtime.binding import Binding
from adcc.runtime.config import settings
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.runtime.watchers import Watcher

BAD_INDEX = "guard or clamp the index, or shorten the loop"
_ALWAYS_TRIED, _LAUNCH_BYTES = 64 << 20, 64 << 10  # the bytes that a kernel's first trials write, and the least for one


class _Trial:
    def __init__(self, program: Program, detector: RaceDetector) -> None:
        edit, options = KernelEdit(detector, program, program.kernel, Scope.PLAIN), program.pipeline.options
        body = detector.rewrite(edit)
        self.companions = list(edit.companions.values())
        self.bound = None
        if body or options.bounds == "warn":
            watched = Program(
                edit.finish(body or edit.body), program.fields | edit.tables, replace(options, bounds="error")
            )
            self.bound = Binding(watched, Variant())


class Sanitizer(Watcher):
    """It stops at the first number that `is_bad`. If it `samples`, it tries fewer of a kernel's later launches."""

    def __init__(
        self,
        *,
        finds_races: bool = True,
        samples: bool = False,
        is_bad: Callable[[np.ndarray], np.ndarray] | None = np.isnan,
        on_finding: Callable[[Finding], None] = lambda found: None,
    ) -> None:
        self.findings: list[Finding] = []
        self.is_bad, self._finds_races, self._samples, self._on_finding = is_bad, finds_races, samples, on_finding
        self._detector, self._lock = RaceDetector(), threading.RLock()
        self._trials: WeakKeyDictionary[Program, _Trial] = WeakKeyDictionary()
        self._counts, self._written = Counter[object](), Counter[object]()

    def add(self, found: Finding) -> None:
        if all(found._key != old._key for old in self.findings):
            self.findings.append(found)
            self._on_finding(found)
        if found.kind == "non-finite":
            self.is_bad = None

    @contextmanager
    def launching(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> Iterator[None]:
        inputs = _with_next_seed(program, scalars)
        if self._finds_races and self._is_due(program):
            with self._lock:
                self._try(program, inputs, arrays)
        with self._watching_numbers(program, inputs, arrays, is_adjoint=False):
            yield

    def reversing(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> Any:
        return self._watching_numbers(program, _with_next_seed(program, scalars), arrays, is_adjoint=True)

    def _is_due(self, program: Program) -> bool:
        count = self._counts[program.kernel.span] = self._counts[program.kernel.span] + 1
        return not self._samples or self._written[program.kernel.span] < _ALWAYS_TRIED or count.bit_count() == 1

    def _try(self, program: Program, inputs: Sequence[Any], arrays: Sequence[Storage]) -> None:
        detector = self._detector
        trial = self._trials.get(program) or self._trials.setdefault(program, _Trial(program, detector))
        if trial.bound is None:
            return
        saved = [(view := part.view(), memory.copy(view)) for part in written_parts(program, inputs, arrays)]
        self._written[program.kernel.span] += max(sum(memory.in_use(copy).nbytes for _, copy in saved), _LAUNCH_BYTES)
        block, _scratch = trial.bound.block(inputs, [*arrays, *(companion(arrays) for companion in trial.companions)])
        try:
            with reports.silenced(block):
                if status := trial.bound.call(block):
                    reports.raise_failure(status, block)
        except KernelError as failure:  # the launch itself raises any other
            if failure.diagnostic.code == "out-of-bounds" and program.pipeline.options.bounds == "warn":
                self.add(from_diagnostic(replace(failure.diagnostic, help=BAD_INDEX), program.kernel.name))
        finally:
            for view, copy in reversed(saved):
                memory.put_back(view, copy)
        detector.collect()
        while detector.races:
            self.add(detector.races.popitem()[1])
        for key in [key for key in detector.shadows if key[0].foreign]:
            del detector.shadows[key]

    @contextmanager
    def _watching_numbers(
        self, program: Program, inputs: Sequence[Any], arrays: Sequence[Storage], *, is_adjoint: bool
    ) -> Iterator[None]:
        is_bad, parts = self.is_bad, list[Part]()
        if is_bad and is_adjoint:
            used = (*read_parts(program, inputs, arrays), *written_parts(program, inputs, arrays))
            parts = [part._replace(channel=GRAD) for part in used if part.buffer.needs_grad]
        elif is_bad:
            parts = [part for part in written_parts(program, inputs, arrays) if part.buffer.dtype.is_float]
        saved = [(part, memory.copy(part.view())) for part in parts]
        yield
        for part, before in saved:
            now = memory.in_use(part.view())
            if is_bad and (bad := is_bad(now)).any() and (new := bad & ~is_bad(before[: len(now)])).any():
                corner = [at.start for at in slices(part.box)]
                index = tuple(map(int, np.argwhere(new)[0] + corner))[: part.storage.values.ndim]
                self.add(_traced(program, inputs, arrays, saved, part, index, is_adjoint=is_adjoint))
                return


def _with_next_seed(program: Program, scalars: Sequence[Any]) -> Sequence[Any]:
    drawn, inputs = settings.launches_with_random, program.inputs(scalars)
    settings.launches_with_random = drawn
    return inputs


def _copy_of(storage: Storage) -> Storage:
    copy = Storage(memory.zeros_like(storage.values))
    for channel in (0, GRAD):
        if (array := storage.channels[channel]) is not None:
            memory.put_back(copy.channel(channel), array)
    return copy


def _traced(
    program: Program,
    inputs: Sequence[Any],
    arrays: Sequence[Storage],
    saved: Sequence[tuple[Part, np.ndarray]],
    part: Part,
    index: tuple[int, ...],
    *,
    is_adjoint: bool,
) -> Finding:
    """Takes the launch again on copies, with each number carrying the place where it stopped being finite."""
    kernel, origins, origin = program.kernel, Origins(), None
    copies = {storage: _copy_of(storage) for storage in program.storages(arrays).values()}
    for written, before in reversed(saved):
        memory.put_back(written.view(copies[written.storage]), before)
    variant = Variant(
        "standalone" if is_adjoint else "forward", frozenset(b for b in kernel.buffers if b.dtype.is_float)
    )
    with suppress(AdccError):
        bound = Binding(origins.program(kernel, program.fields, program.pipeline.options), variant, copies)
        block, _scratch = bound.block(inputs, arrays)
        with reports.silenced(block):
            if status := bound.call(block):
                reports.raise_failure(status, block)
        origin = origins.numbered(copies[part.storage].channel(part.channel | DUAL)[index])
    element = element_name(part.buffer.name + ".grad" * part.channel, part.buffer, index, part.storage)
    symptom = f"`{element}` is {'NaN' if np.isnan(part.storage.channel(part.channel)[index]) else 'infinite'}"
    cause, remedy = explain(origin) if origin else (f"`{kernel.name}{'.grad' * is_adjoint}` makes it so", "rescale")
    span, related = origin.stmt.span if origin else kernel.span, [("it is launched here", caller_span())]
    return finding(
        "non-finite", span, f"{symptom}: {cause}", remedy, kernel=kernel.name, related=related, element=element
    )
