"""What is compiled from a kernel's IR, and what is known about it."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from adcc.compiler.build import Build
from adcc.compiler.footprint import Footprint
from adcc.compiler.hazards import Accesses, is_read
from adcc.compiler.options import Options
from adcc.compiler.passes import Variant
from adcc.compiler.pipeline import Pipeline
from adcc.emit.abi import SLOT, Layout, slot_format
from adcc.ir.diagnostics import Span
from adcc.ir.effects import ACCESSES, WRITES
from adcc.ir.nodes import DUAL, GRAD, Buffer, Kernel, Role
from adcc.runtime.arch import backend_for
from adcc.runtime.config import settings
from adcc.runtime.jit import Executable
from adcc.runtime.monitors import timing
from adcc.runtime.storage import Storage


class Code:
    """`fields` gives the storage of each field buffer; arrays come with each launch. Compiles on first use."""

    def __init__(self, kernel: Kernel, fields: Mapping[Buffer, Storage], options: Options | None = None) -> None:
        self.kernel = kernel
        self.fields = dict(fields)
        self.pipeline = Pipeline(kernel, options or settings.options)
        self.backend = backend_for(self.pipeline.options.arch)
        self._executables: dict[Variant, Executable] = {}
        self._footprints: dict[frozenset[Buffer] | None, Footprint] = {}

    def cell_state(self, scratch: Any, cell: Buffer) -> list[Any]:
        """Views of a scratch cell's value and tangent."""
        slots = self.backend.scratch_array(scratch)[self.layout.offset(cell) // SLOT :]
        return [slots[:1], slots[DUAL : DUAL + 1]]

    def overwrites(self, scalars: Sequence[Any]) -> bool:
        """Whether a launch may destroy values that its adjoint needs."""
        return bool(self.accesses.overwritten((*scalars, 0) if self.kernel.seed else scalars))

    def storages(self, arrays: Sequence[Storage]) -> dict[Buffer, Storage]:
        """The memory of each field and array in a launch."""
        return self.fields | dict(zip(self.arrays, arrays, strict=True))

    def note_seeds(self, arrays: Sequence[Storage]) -> None:
        """The gradients that a launch sets are no leftovers."""
        for buffer, storage in self.storages(arrays).items():
            if buffer in self.sets_gradients:
                storage.leftover, storage.dirty = False, None

    def footprint(self, followed: frozenset[Buffer] | None) -> Footprint:
        """For the adjoint that follows these buffers or, with None, for no adjoint."""
        if followed not in self._footprints:
            with timing("compile", self):
                self._footprints[followed] = self.build.footprint(followed, on_host=not self.backend.on_device)
        return self._footprints[followed]

    def results(self, scratch: Any) -> Sequence[Any]:
        slots = self.backend.scratch_bytes(scratch) if self._result_readers else b""
        return [unpack(slots, offset)[0] for unpack, offset in self._result_readers]

    def executable(self, variant: Variant) -> Executable:
        if variant not in self._executables:
            with timing("compile", self):
                self._executables[variant] = self.backend.executable(self.build, variant)
        return self._executables[variant]

    def buffers_with_duals(self) -> frozenset[Buffer]:
        """Under forward mode, all that can hold a derivative of either kind gets a tangent."""
        return frozenset(
            buffer
            for buffer in self.kernel.buffers
            if buffer.needs_grad or (buffer in self.fields and self.fields[buffer].channels[DUAL] is not None)
        )

    @property
    def cuda_pipeline(self) -> Pipeline:
        """Also for a kernel that was made on the CPU."""
        return self.pipeline.with_options(settings.on_cuda(self.pipeline.options))

    @cached_property
    def arrays(self) -> list[Buffer]:
        return [buffer for buffer in self.kernel.buffers if buffer.role is Role.ARRAY]

    @cached_property
    def build(self) -> Build:
        return Build(self.pipeline)

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.build.interface)

    @cached_property
    def channels(self) -> dict[Buffer, set[int]]:
        """The channels of each field and array that the kernel or its adjoint may touch."""
        used = {buffer: {0, GRAD} if buffer.needs_grad else {0} for buffer in self.kernel.buffers}
        for stmt in self.kernel.walk():
            if stmt.op in ACCESSES:
                used[stmt.target.root].add(stmt.target.channel)
        return used

    @cached_property
    def touches_gradients(self) -> set[Buffer]:
        """The fields and arrays whose gradients the kernel itself reads or writes."""
        return {stmt.target.root for stmt in self.kernel.walk() if stmt.op in ACCESSES and stmt.target.channel == GRAD}

    @cached_property
    def sets_gradients(self) -> set[Buffer]:
        return {stmt.target.root for stmt in self.kernel.walk() if stmt.op in WRITES and stmt.target.channel == GRAD}

    @cached_property
    def writes(self) -> dict[Buffer, Span | None]:
        """The fields and arrays whose values the kernel may change, each with the first place that does."""
        writes = [stmt for stmt in self.kernel.walk() if stmt.op in WRITES and not stmt.target.channel]
        return {stmt.target: stmt.span for stmt in reversed(writes) if stmt.target.role is not Role.SCRATCH}

    @cached_property
    def prints(self) -> bool:
        return any(stmt.op == "print" for stmt in self.kernel.walk())

    @cached_property
    def accesses(self) -> Accesses:
        return Accesses(self.pipeline)

    @cached_property
    def reads(self) -> set[Buffer]:
        """Those whose old contents can matter to more than the same element."""
        return {stmt.target for stmt in self.kernel.walk() if is_read(stmt)}

    @cached_property
    def reads_gradients(self) -> bool:
        return any(buffer.channel for buffer in self.reads)

    @cached_property
    def is_differentiable(self) -> bool:
        return any(buffer.needs_grad and buffer.role is not Role.SCRATCH for buffer in self.kernel.buffers)

    @cached_property
    def inputs_struct(self) -> struct.Struct:
        return struct.Struct("=" + "".join(slot_format(value.dtype) for value in self.kernel.inputs))

    @cached_property
    def _result_readers(self) -> list[tuple[Callable[[Any, int], tuple[Any, ...]], int]]:
        return [
            (struct.Struct(slot_format(cell.dtype)).unpack_from, self.layout.offset(cell))
            for cell in self.kernel.results
        ]
