"""What running kernels say, the same on every target."""

import sys
from collections.abc import Sequence
from typing import Any

from adcc.ir.diagnostics import Diagnostic, KernelAssertionError, KernelError, Span, warn
from adcc.ir.nodes import Buffer, Const, Message, Value

DIVISION_BY_ZERO = Message("error", "division-by-zero", "integer division by zero", "test the divisor first")


def literal(text: str) -> str:
    """The template that formats to exactly this text."""
    return text.replace("{", "{{").replace("}", "}}")


def bad_index(buffer: Buffer, axis: int, level: str) -> tuple[Message, list[Value]]:
    """The message for an index outside an axis. It formats that index and then the returned values."""
    rank = len(buffer.shape) - buffer.element_rank
    name = f"`{literal(buffer.root.name)}`"
    if axis < rank:
        extents, place = buffer.shape[:rank], f"axis {axis} of {name}, whose shape is"
    else:
        extents, place = buffer.shape[rank:], f"an element of {name}, whose shape is"
    shape = ", ".join(str(extent.value) if isinstance(extent, Const) else "{}" for extent in extents)
    offset = f" with offset {buffer.offset}" if any(buffer.offset) else ""
    template = f"index {{}} is out of bounds for {place} ({shape}{',' * (len(extents) == 1)}){offset}"
    remedy = (
        "guard or clamp the index; `--bounds warn` reads 0 and drops the write instead"
        if level == "error"
        else "a read there gives 0 and a write is dropped"
    )
    return Message(level, "out-of-bounds", template, remedy), [e for e in extents if not isinstance(e, Const)]


def deliver(message: Message, span: Span | None, values: Sequence[Any]) -> None:
    """Prints, warns or raises, as the message's level says."""
    text = message.template.format(*values)
    if message.level == "print":
        sys.stdout.write(text)
        return
    diagnostic = Diagnostic(message.code, text, span, message.help, message.level)
    if message.level == "warning":
        warn(diagnostic)
    else:
        raise (KernelAssertionError if message.code == "assertion" else KernelError)(diagnostic)
