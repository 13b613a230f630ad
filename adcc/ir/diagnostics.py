"""Errors and warnings as data, with a plain-text rendering that shows the user's line."""

import linecache
import os
import warnings
from dataclasses import dataclass
from typing import NamedTuple


class Span(NamedTuple):
    """A stretch of one source line. Columns count characters from 0; `end_column == 0` means the whole line."""

    file: str
    line: int
    column: int = 0
    end_column: int = 0

    def __str__(self) -> str:
        return f"{display_path(self.file)}:{self.line}"

    def excerpt(self) -> list[str]:
        """The numbered source line and a row of carets, or nothing when the source is gone."""
        text = linecache.getline(self.file, self.line).rstrip()
        if not text:
            return []
        indent = len(text) - len(text.lstrip())
        start, end = (self.column, min(self.end_column, len(text))) if self.end_column else (indent, len(text))
        gutter = " " * len(str(self.line))
        carets = " " * max(start - indent, 0) + "^" * max(end - start, 1)
        return [f" {self.line} | {text.lstrip()}", f" {gutter} | {carets}"]


def display_path(file: str) -> str:
    """The path as a user would type it: relative when it lies under the working directory."""
    try:
        relative = os.path.relpath(file)
    except (ValueError, OSError):
        return file
    return file if relative.startswith("..") or not os.path.isabs(file) else relative


@dataclass(frozen=True)
class Diagnostic:
    """`message` states the problem and `help` the remedy; `notes` label other places that take part."""

    code: str
    message: str
    span: Span | None = None
    help: str = ""
    level: str = "error"
    notes: tuple[tuple[str, Span], ...] = ()

    def __str__(self) -> str:
        place = f"{self.span}: " if self.span else ""
        lines = [f"{place}{self.level}[{self.code}]: {self.message}", *(self.span.excerpt() if self.span else ())]
        for label, span in self.notes:
            lines += [f"{span}: note: {label}", *span.excerpt()]
        if self.help:
            lines.append(f"help: {self.help}")
        return "\n".join(lines)


class AdccError(Exception):
    """A mistake in the user's program or input, as opposed to a bug in adcc."""

    def __init__(self, diagnostic: Diagnostic) -> None:
        super().__init__(diagnostic)
        self.diagnostic = diagnostic

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of adcc's own frames."""
        return [str(self.diagnostic)]


class CompileError(AdccError):
    """A kernel that cannot be compiled."""


class KernelError(AdccError, RuntimeError):
    """A kernel that failed while it ran."""


class KernelAssertionError(KernelError, AssertionError):
    """An `assert` in a kernel that did not hold."""


class AdccWarning(UserWarning):
    """Something legal that probably does not do what its author meant."""

    def __init__(self, diagnostic: Diagnostic) -> None:
        super().__init__(diagnostic)
        self.diagnostic = diagnostic


def warn(diagnostic: Diagnostic) -> None:
    """Issues the warning through Python's `warnings`, attributed to the user's line."""
    span = diagnostic.span or Span("adcc", 0)
    warnings.warn_explicit(AdccWarning(diagnostic), AdccWarning, span.file, span.line)
