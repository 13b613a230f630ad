"""What a tape needs in order to launch one program."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from adcc.ir.nodes import Role
from adcc.runtime.jit import Executable
from adcc.runtime.program import Binding
from adcc.runtime.storage import Storage


class Recording:
    """Launches inside a custom gradient's forward function, or in forward mode, have no `adjoint`."""

    def __init__(self, bound: Binding, adjoint: Executable | None) -> None:
        self.bound = bound
        self.adjoint = adjoint
        self.program = program = bound.program
        self.footprint = program.footprint if adjoint else program.footprint_without_adjoint
        self.buffers = program.build.interface.buffers
        self.array_numbers = [number for number, buffer in enumerate(self.buffers) if buffer.role is Role.ARRAY]
        self.takes_floats = any(param.dtype.is_float for param in program.kernel.params)
        self.cuts_version = -1

    @cached_property
    def writes_array(self) -> list[bool]:
        return [any(number in stage.writes for stage in self.footprint.stages) for number in self.array_numbers]

    def storages(self, arrays: Sequence[Storage]) -> list[Storage | None]:
        """One for each buffer; None for a scratch cell."""
        given = iter(arrays)
        return [
            next(given) if buffer.role is Role.ARRAY else self.program.fields.get(buffer) for buffer in self.buffers
        ]
