"""Instruments rewrite the front end's IR of each kernel, and keep what they learn in memory of their own."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from adcc.compiler.options import Options
from adcc.ir.nodes import Block, Buffer, Kernel, Role
from adcc.ir.types import FROM_NUMPY, DType
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage


class Scope(enum.Enum):
    PLAIN = "a recorded launch"
    CUSTOM = "a recorded launch inside a custom gradient's forward function"
    LIVE = "launched by a forward function that is running again"
    BACKWARD = "launched by a custom backward function"


class Instrument:
    """This one changes nothing."""

    def __init__(self) -> None:
        self.shadows: dict[tuple[Storage, Hashable], Storage] = {}

    def rewrite(self, edit: KernelEdit) -> Block | None:
        """The kernel's new body, or None to leave it alone."""
        return None

    def start(self) -> None:
        """Called before each forward pass."""

    def host_access(self, storage: Storage, where: Any, op: str) -> None:
        """Hears of the host's loads, stores and accumulations."""

    def program(self, kernel: Kernel, fields: dict[Buffer, Storage], options: Options) -> Program:
        return Program(kernel, fields, options)

    def shadow(self, key: Hashable, dtype: DType, storage: Storage) -> Storage:
        """Zeroed memory with an element for each of the storage's."""
        if (storage, key) not in self.shadows:
            self.shadows[storage, key] = self.allocate(dtype, storage)
        return self.shadows[storage, key]

    def allocate(self, dtype: DType, storage: Storage) -> Storage:
        return Storage.allocate(dtype, storage.values.shape)


class KernelEdit:
    """One kernel as an instrument works on it. `origin` is the user's program, of which `kernel` is a copy."""

    def __init__(self, instrument: Instrument, origin: Program, kernel: Kernel, scope: Scope) -> None:
        self.origin, self.kernel, self.scope = origin, kernel, scope
        self.body = kernel.stages[0]
        self.tables: dict[Buffer, Storage] = {}
        self.companions: dict[Buffer, Callable[[Sequence[Storage]], Storage]] = {}
        self._instrument = instrument
        self._buffers: dict[Hashable, Buffer] = {}

    def original(self, buffer: Buffer) -> Buffer:
        return self.origin.kernel.buffers[self.kernel.buffers.index(buffer.root)]

    def table(self, storage: Storage) -> Buffer:
        """Lets the kernel reach memory that belongs to the instrument."""
        if storage not in self._buffers:
            dtype = FROM_NUMPY[storage.values.dtype]
            buffer = self._buffers[storage] = storage.field_buffer(storage.name or "table", dtype, needs_grad=False)
            self.tables[buffer] = storage
        return self._buffers[storage]

    def shadow(self, buffer: Buffer, key: Hashable, dtype: DType) -> Buffer:
        """The instrument's shadow of whatever memory the buffer is bound to."""
        if (buffer, key) not in self._buffers:
            self._buffers[buffer, key] = self._new_shadow(
                buffer.root, partial(self._instrument.shadow, key, dtype), dtype
            )
        return self._buffers[buffer, key]

    def finish(self, body: Block) -> Kernel:
        return replace(self.kernel, buffers=(*self.kernel.buffers, *self.tables, *self.companions), stages=(body,))

    def _new_shadow(self, buffer: Buffer, shadow_of: Callable[[Storage], Storage], dtype: DType) -> Buffer:
        if buffer.role is Role.SCRATCH:
            return self.table(Storage.allocate(dtype, ()))
        if buffer.role is Role.FIELD:
            return self.table(shadow_of(self.origin.fields[self.original(buffer)]))
        position = [other for other in self.kernel.buffers if other.role is Role.ARRAY].index(buffer)
        shadow = Buffer(buffer.name, dtype, buffer.shape, Role.ARRAY, element_rank=buffer.element_rank)
        self.companions[shadow] = lambda arrays: shadow_of(arrays[position])
        return shadow
