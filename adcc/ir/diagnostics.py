"""Errors and warnings as data, with a plain-text rendering that shows the user's line."""

import linecache
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple


class CellLine(NamedTuple):
    """Where a line of a notebook's code is: in which cell, on which of its lines, and on which line of the file."""

    cell: int
    line: int
    file_line: int


# A span in a notebook counts the lines of all its code as `linecache` has it. By file and line, this says where it is.
cell_lines: dict[str, dict[int, CellLine]] = {}


class Span(NamedTuple):
    """A stretch of one source line. Columns count characters from 0; `end_column == 0` means the whole line."""

    file: str
    line: int
    column: int = 0
    end_column: int = 0

    @property
    def in_cell(self) -> CellLine | None:
        return cell_lines.get(self.file, {}).get(self.line)

    @property
    def file_line(self) -> int:
        """For programs that open the file as text."""
        return self.in_cell.file_line if self.in_cell else self.line

    @property
    def position(self) -> str:
        """In words, for a reader who knows the file."""
        return f"cell {at.cell}, line {at.line}" if (at := self.in_cell) else f"line {self.line}"

    def __str__(self) -> str:
        place = f"cell {at.cell}:{at.line}" if (at := self.in_cell) else self.line
        return f"{display_path(self.file)}:{place}"

    def excerpt(self) -> list[str]:
        """The numbered source line and a row of carets, or nothing when the source is gone."""
        text = linecache.getline(self.file, self.line).rstrip()
        if not text:
            return []
        indent = len(text) - len(text.lstrip())
        start, end = (self.column, min(self.end_column, len(text))) if self.end_column else (indent, len(text))
        number = str((self.in_cell or self).line)
        carets = " " * max(start - indent, 0) + "^" * max(end - start, 1)
        return [f" {number} | {text.lstrip()}", f" {' ' * len(number)} | {carets}"]


def display_path(file: str) -> str:
    """The path as a user would type it: relative when it lies under the working directory."""
    try:
        relative = os.path.relpath(file)
    except (ValueError, OSError):
        return file
    return file if relative.startswith("..") or not os.path.isabs(file) else relative


def shown(value: object) -> str:
    """A user's value for a message: as they would write it, or else what kind of thing it is."""
    if isinstance(value, str):
        return repr(str(value))
    if isinstance(value, (list, tuple)):
        items = ", ".join(map(shown, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{shown(key)}: {shown(item)}" for key, item in value.items()) + "}"
    if isinstance(value, type):
        return value.__name__
    text = str(value)  # for NumPy's numbers, unlike `repr`, this is the number alone
    if not text.startswith("<") and "\n" not in text:
        return text
    noun = getattr(type(value), "_noun", None) or type(value).__name__
    return f"{'an' if noun[0] in 'aeiouAEIOU' else 'a'} {noun}"


@dataclass(frozen=True, repr=False)
class Diagnostic:
    """`message` states the problem and `help` the remedy; `notes` label other places that take part."""

    code: str
    message: str
    span: Span | None = None
    help: str = ""
    level: str = "error"
    notes: tuple[tuple[str, Span], ...] = ()

    @property
    def headline(self) -> str:
        place = f"{self.span}: " if self.span else ""
        return f"{place}{self.level}[{self.code}]: {self.message}"

    def render(self, wrap: Callable[[str], str]) -> str:
        """`wrap` gets the prose, and never an excerpt."""
        lines = [wrap(self.headline), *(self.span.excerpt() if self.span else ())]
        for label, span in self.notes:
            lines += [wrap(f"{span}: note: {label}"), *span.excerpt()]
        if self.help:
            lines.append(wrap(f"help: {self.help}"))
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.render(str)

    def __repr__(self) -> str:
        """What the `repr` of an error or a warning shows as its argument."""
        return repr(self.headline)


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


warned: set[tuple[str, object]] = set()  # since the last `ti.init`


def warn_once(diagnostic: Diagnostic) -> None:
    """One of each kind for a line, however many places, kernels or compilations it has."""
    if (key := (diagnostic.code, diagnostic.span and diagnostic.span[:2])) not in warned:
        warn(diagnostic)
        warned.add(key)
