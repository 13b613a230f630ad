"""What running kernels say, the same on every target."""

import sys
from collections.abc import Sequence
from typing import Any

from adcc.ir.diagnostics import Diagnostic, KernelAssertionError, KernelError, Span, warn_once
from adcc.ir.nodes import Buffer, Const, Message, Value

DIVISION_BY_ZERO = Message("error", "division-by-zero", "integer division by zero", "test the divisor first")

# For vectors that leave their decomposition's loop iteration, by its number of orthogonal factors.
LOOSE_AT_A_TIE = {
    1: Message(
        "error",
        "tied-values",
        "two eigenvalues tie here, and the derivative needs that of single eigenvectors, which have none",
        "form `Q @ f(D) @ Q.transpose()` in the loop iteration that calls `ti.sym_eig` and store only that; "
        "for second derivatives, use the eigenvalues there too",
    ),
    2: Message(
        "error",
        "tied-values",
        "two singular values tie here, and the derivative needs those of U and V alone, which have none",
        "form `U @ f(S) @ V.transpose()` or `U @ V.transpose()` in the loop iteration that calls `ti.svd` and store "
        "only that; for second derivatives, use the values there too",
    ),
}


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
        warn_once(diagnostic)
    else:
        raise (KernelAssertionError if message.code == "assertion" else KernelError)(diagnostic)
