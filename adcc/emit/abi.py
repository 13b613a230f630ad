"""How compiled code and the runtime talk: the block of arguments going in, and reports coming out."""

from __future__ import annotations

import json
import struct
from collections.abc import Sequence
from typing import NamedTuple

from adcc.ir.diagnostics import Span
from adcc.ir.nodes import Buffer, Kernel, Message, Role, Value
from adcc.ir.types import DType

SLOT = 8
CHANNELS = 4
FAILED, INTERRUPTED = 1, 2

_FORMATS = {
    "u1": "?", "i8": "b", "u8": "B", "i16": "h", "u16": "H", "i32": "i", "u32": "I", "i64": "q", "u64": "Q",
    "f16": "e", "f32": "f", "f64": "d",
}  # fmt: skip


class Layout:
    """One layout serves a kernel and all its derivatives, so a recorded block can be passed to any of them.

    In 8-byte slots: the four channel addresses of each field, then of each array; the address of the launch's
    scratch memory, if it has any; and the inputs. Scratch memory has four slots for each cell.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.fields, self.arrays, self.cells = (
            [buffer for buffer in kernel.buffers if buffer.role is role]
            for role in (Role.FIELD, Role.ARRAY, Role.SCRATCH)
        )
        self.inputs = kernel.inputs
        self.scratch_offset = len(self.fields + self.arrays) * CHANNELS * SLOT
        self.scratch_bytes = len(self.cells) * CHANNELS * SLOT
        self.header_bytes = self.scratch_offset + SLOT * bool(self.cells)
        self.format = f"={self.header_bytes}s" + "".join(slot_format(value.dtype) for value in self.inputs)

    def offset(self, buffer: Buffer) -> int:
        """Of a buffer's address within the block, or of a cell within scratch memory."""
        among = self.cells if buffer.role is Role.SCRATCH else self.fields + self.arrays
        return (among.index(buffer.root) * CHANNELS + buffer.channel) * SLOT

    def input_offset(self, value: Value) -> int:
        return self.header_bytes + self.inputs.index(value) * SLOT


def slot_format(dtype: DType) -> str:
    """The `struct` format of a number at the start of a slot."""
    return _FORMATS[dtype.name] + "x" * (SLOT - dtype.numpy.itemsize)


class ReportSite(NamedTuple):
    """A place that prints, warns or fails. Compiled code holds it as text, so cached code needs nothing else."""

    message: Message
    span: Span | None
    format: str

    @classmethod
    def of(cls, message: Message, span: Span | None, values: Sequence[Value]) -> ReportSite:
        return cls(message, span, "=" + "".join(slot_format(value.dtype) for value in values))

    @classmethod
    def decode(cls, text: bytes) -> ReportSite:
        message, span, slots = json.loads(text)
        return cls(Message(*message), span and Span(*span), slots)

    def encode(self) -> bytes:
        return json.dumps(self).encode()

    @property
    def size(self) -> int:
        return struct.calcsize(self.format)


def can_warn(code: bytes) -> bool:
    """Whether compiled code holds the site of a warning."""
    return b'[["warning", ' in code
