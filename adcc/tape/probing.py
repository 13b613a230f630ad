"""Runs the kernels of `compiler/probes.py` beside the launches that they are about."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from adcc.compiler.boxes import is_empty, slices
from adcc.compiler.lattices import Lattices
from adcc.compiler.passes import Variant
from adcc.compiler.probes import read_probe, reads_of
from adcc.compiler.steering import Steering
from adcc.ir.diagnostics import AdccError
from adcc.ir.nodes import Buffer, Kernel, Role
from adcc.ir.survey import Survey
from adcc.runtime import memory, reports
from adcc.runtime.binding import Binding
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.tape.snapshot import Saved
from adcc.tape.steps import Launch


class Probe:
    """It skips bad indices in silence, since reporting them is for the launch itself."""

    def __init__(self, kernel: Kernel, program: Program) -> None:
        self._program = Program(kernel, program.fields, replace(program.pipeline.options, bounds="warn"))
        # It touches no derivative, and must not make any.
        self._program.channels = {
            buffer: channels if buffer in program.touches_gradients else {0}
            for buffer, channels in self._program.channels.items()
        }

    def run(self, inputs: Sequence[Any], arrays: Sequence[Storage]) -> bool:
        """Returns whether it came to its end."""
        bound = Binding(self._program, Variant())
        block, _scratch = bound.block(inputs, arrays)
        with reports.silenced(block), suppress(AdccError):
            if (status := bound.call(block)) or reports.deferred:
                reports.raise_failure(status, block)
            return True
        return False


class BufferReads:
    """How a kernel, as it was written, reads one of its buffers."""

    def __init__(self, kernel: Kernel, survey: Survey, buffer: Buffer) -> None:
        self._kernel, self._survey, self._buffer = kernel, survey, buffer
        self._probe: Probe | None = None

    @cached_property
    def lattices(self) -> Lattices:
        return Lattices(self._kernel, self._survey, reads_of(self._buffer, self._survey))

    @cached_property
    def steering(self) -> Steering:
        return Steering(self._kernel.stages[0], self._survey, reads_of(self._buffer, self._survey))

    def mark(self, step: Launch, marks: Storage, time: int) -> None:
        """Lowers the marks to `time` where the launch reads. What steers it must be as the launch found it."""
        if self._probe is None:
            self._probe = Probe(read_probe(self._kernel, self._buffer, self.steering), step.program)
        stages = range(len(step.prepared.footprint.stages))
        changed = Saved(written_views(step, stages, self.steering.written))
        try:
            self._probe.run((*step.inputs, time), [*step.arrays, marks])
        finally:
            changed.restore()


def written_views(step: Launch, stages: Sequence[int], buffers: set[Buffer]) -> list[memory.Array]:
    """What these stages may change of those fields and arrays."""
    views, storages = [], step.storages if buffers else {}
    for stage in stages if buffers else ():
        for number, box_of in step.prepared.footprint.stages[stage].writes.items():
            if (buffer := step.prepared.buffers[number]) in buffers and buffer in storages:
                values, box = storages[buffer].values, box_of(*step.inputs)
                if not is_empty(box):
                    views.append(values[slices(box)] if values.ndim else values)
    return views


_reads: WeakKeyDictionary[Program, dict[Buffer, BufferReads]] = WeakKeyDictionary()


def reads_by(program: Program) -> dict[Buffer, BufferReads]:
    """For each buffer that it reads and that a derivative may be asked by."""
    if program not in _reads:
        kernel, survey = program.kernel, Survey(program.kernel.stages[0])
        _reads[program] = {
            buffer: BufferReads(kernel, survey, buffer)
            for buffer in kernel.buffers
            if (buffer.needs_grad or buffer.role is Role.FIELD)
            and buffer.role is not Role.SCRATCH
            and buffer.dtype.is_float
            and reads_of(buffer, survey)
        }
    return _reads[program]
