"""Results go to stdout and everything else to stderr, in colour only on a terminal."""

from __future__ import annotations

import contextlib
import os
import sys
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, TextIO

import click

from adcc.driver.failures import Failure
from adcc.ir.diagnostics import Diagnostic

if TYPE_CHECKING:
    from rich.console import Console

_COLOURS = {"error": "red", "warning": "yellow"}
_USUAL_WIDTH = 80


def is_fancy(stream: TextIO) -> bool:
    """Whether colour and progress bars belong on this stream."""
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def wrapped(text: str, stream: TextIO) -> str:
    """Broken between words to fit a terminal. Anywhere else a message stays on one line, for `grep`."""
    if not stream.isatty():
        return text
    width = _width(stream)
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    lines = []
    for line in text.split("\n"):
        wrapper.subsequent_indent = " " * (len(line) - len(line.lstrip()) + 2)
        lines.append(wrapper.fill(line))
    return "\n".join(lines)


def _width(stream: TextIO) -> int:
    """`shutil.get_terminal_size` asks only stdout, which may be a pipe while stderr is not."""
    asked = os.environ.get("COLUMNS", "")
    with contextlib.suppress(OSError, ValueError):
        return (int(asked) if asked.isdecimal() else 0) or os.get_terminal_size(stream.fileno()).columns or _USUAL_WIDTH
    return _USUAL_WIDTH


def console(stream: TextIO) -> Console:
    """Prints users' text as it is: no markup, and no wrapping."""
    from rich.console import Console  # slow to import, and a pipe never needs it

    fancy = is_fancy(stream)
    return Console(file=stream, force_terminal=fancy, markup=False, emoji=False, highlight=False, soft_wrap=True)


class Terminal:
    def __init__(self, *, quiet: bool = False, verbose: bool = False) -> None:
        self.quiet, self.verbose = quiet, verbose
        self._shown: set[Diagnostic] = set()

    def result(self, text: str) -> None:
        _write(text, sys.stdout)

    def note(self, text: str) -> None:
        if not self.quiet:
            _write(wrapped(text, sys.stderr), sys.stderr)

    def detail(self, text: str) -> None:
        if self.verbose:
            self.note(text)

    def diagnostic(self, diagnostic: Diagnostic) -> None:
        """Shows each once. `--quiet` keeps only errors."""
        if diagnostic not in self._shown and (diagnostic.level == "error" or not self.quiet):
            self._shown.add(diagnostic)
            show_diagnostic(diagnostic, sys.stderr)

    def failure(self, failure: Failure) -> None:
        if failure.traceback:
            _write(failure.traceback.rstrip(), sys.stderr)
        self.diagnostic(failure.diagnostic)


def show_diagnostic(diagnostic: Diagnostic, stream: TextIO) -> None:
    plain = diagnostic.render(lambda prose: wrapped(prose, stream))
    if not is_fancy(stream):
        _write(plain, stream)
        return
    from rich.text import Text

    text, colour = Text(plain), f"bold {_COLOURS.get(diagnostic.level, 'cyan')}"
    text.stylize("bold", 0, len(wrapped(diagnostic.headline, stream)))
    text.highlight_regex(r"\b(error|warning|note)\[[\w-]+\]|(?m:(?<= )\^+$)", colour)
    text.highlight_regex(r"(?m)^ +\d* \|", "blue")
    text.highlight_regex(r"(?m)^help:|(?<=: )note:", "bold cyan")
    console(stream).print(text)


def table(heading: Sequence[str], rows: Sequence[Sequence[str]], *, left: int = 1) -> str:
    """The first `left` columns hold text, and the rest numbers."""
    widths = [max(map(len, column)) for column in zip(heading, *rows, strict=True)]
    lines = [
        "  ".join(cell.ljust(widths[k]) if k < left else cell.rjust(widths[k]) for k, cell in enumerate(row)).rstrip()
        for row in (heading, *rows)
    ]
    return "\n".join(lines)


def _write(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding), stream)
