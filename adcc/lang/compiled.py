"""A kernel compiled for one kind of arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from adcc.ir.nodes import WRITES, Buffer, Role
from adcc.ir.types import BOOL
from adcc.lang.dtypes import ArgumentError
from adcc.lang.parameters import Arguments
from adcc.parse.functions import Translation
from adcc.parse.trace import error
from adcc.parse.values import map_leaves
from adcc.runtime.memory import overlap
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage


class Compiled:
    """Keeps its `templates` alive, since they are known by their ids."""

    def __init__(self, translation: Translation, templates: list[Any]) -> None:
        kernel = translation.kernel
        fields = {buffer: key for key, buffer in translation.buffers.items() if isinstance(key, Storage)}
        self.program = Program(kernel, fields)
        self.result = translation.result
        self.arrays = [buffer for buffer in kernel.buffers if buffer.role is Role.ARRAY]
        stored = {stmt.buffer for stmt in kernel.walk() if stmt.op in WRITES} if self.arrays else ()
        self.written = [position for position, buffer in enumerate(self.arrays) if buffer in stored]
        self._templates = templates

    def returned(self, numbers: Sequence[Any]) -> Any:
        if isinstance(self.result, Buffer):
            return bool(numbers[0]) if self.result.dtype is BOOL else numbers[0]
        remaining = iter(numbers)
        return map_leaves(lambda cell: bool(next(remaining)) if cell.dtype is BOOL else next(remaining), self.result)

    def check_writes(self, arguments: Arguments) -> None:
        """Refuses to write to a foreign array that is read-only, or that partly overlaps another."""
        memory = [arguments.copies.get(k, storage.values) for k, storage in enumerate(arguments.arrays)]
        for position in self.written:
            name = self.arrays[position].name
            if not memory[position].flags.writeable:
                message = f"the kernel writes to `{name}`, but that array is read-only"
                raise error("bad-array", message, "pass a copy", ArgumentError)
            for other, buffer in zip(memory, self.arrays, strict=True):
                if buffer is not self.arrays[position] and overlap(memory[position], other):
                    message = f"the kernel writes to `{name}`, which partly overlaps `{buffer.name}`"
                    raise error("bad-array", message, "pass the very same array for both, or a copy", ArgumentError)
