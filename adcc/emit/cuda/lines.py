"""Indented C++ whose every statement is attributed to the user's line."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from adcc.emit.cuda.names import comment, string
from adcc.ir.diagnostics import Span, display_path


class Lines:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.span: Span | None = None
        self._depth = 0
        self._file, self._number = "", 0  # where the compiler takes the next line to be

    def put(self, text: str) -> None:
        """A statement that comes from `span`."""
        span = self.span
        if span and span.line > 0 and (span.file, span.line) != (self._file, self._number):
            self.lines.append(f"#line {span.line}" + f" {string(display_path(span.file))}" * (span.file != self._file))
            self._file, self._number = span.file, span.line
        self.plain(text)

    def plain(self, text: str) -> None:
        """A line that stands for nothing of the user's."""
        self.lines.append("  " * self._depth + text if text else "")
        self._number += 1

    def remark(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.plain(comment(line))

    @contextmanager
    def braces(self, head: str, tail: str = "}") -> Iterator[None]:
        """An empty `head` continues a block that the last `tail` opened."""
        span = self.span
        if head:
            self.put(head + " {")
        self._depth += 1
        yield
        self._depth -= 1
        self.span = span
        self.plain(tail)
