"""Reads a Jupyter notebook's code, and makes it known to `linecache` and to spans as one Python source."""

import bisect
import json
import json.scanner
import linecache
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from adcc.driver.failures import bad_input
from adcc.driver.magics import as_python
from adcc.ir.diagnostics import AdccError, CellLine, Diagnostic, Span, cell_lines, display_path

_SAVE_AGAIN = "open it in Jupyter, and save it again"


class Cell(NamedTuple):
    """`number` counts cells of all kinds, as Jupyter does. The code starts at `first_line` of the whole source."""

    number: int
    first_line: int
    code: str
    warnings: list[Diagnostic]


class _Text(str):
    """A string of the JSON, which knows its line there."""

    line: int


def is_notebook(path: Path | str) -> bool:
    return Path(path).suffix.lower() == ".ipynb"


def read_notebook(path: Path | str) -> list[Cell]:
    """Each cell's code starts on the line that it has in the file, unless the cells before it reach that far."""
    file = os.path.abspath(path)
    cells, source, places = list[Cell](), list[str](), dict[int, CellLine]()
    for number, pieces in _code_cells(file):
        lines, file_lines = _split(pieces)
        lines, skipped = as_python(lines)
        source += [""] * (file_lines[0] - 1 - len(source))
        first = len(source) + 1
        source += lines
        places |= {first + k: CellLine(number, k + 1, line) for k, line in enumerate(file_lines)}
        warnings = [_skipped(what, Span(file, first + k)) for k, what in sorted(skipped.items())]
        cells.append(Cell(number, first, "\n".join(lines), warnings))
    linecache.cache[file] = (0, None, [f"{line}\n" for line in source], file)  # with no time, it is never read again
    cell_lines[file] = places
    return cells


def _skipped(what: str, span: Span) -> Diagnostic:
    remedy = "if later cells need its effect, do that beforehand or in Python"
    return Diagnostic("skipped", f"{what} is not run", span, remedy, "warning")


def _split(pieces: list[_Text]) -> tuple[list[str], list[int]]:
    """The lines, and where in the file each starts. A piece is usually one line, but may be more or less."""
    lines, file_lines = [""], [pieces[0].line]
    for piece in pieces:
        start, *others = re.split(r"\r\n|\r|\n", piece)
        if not lines[-1]:
            file_lines[-1] = piece.line
        lines[-1] += start
        lines += others
        file_lines += [piece.line] * len(others)
    return lines, file_lines


def _code_cells(file: str) -> list[tuple[int, list[_Text]]]:
    notebook = _load(file)
    if _get(notebook, "worksheets") is not None:
        raise _refusal(file, "is in a format older than version 4", _SAVE_AGAIN)
    if not isinstance(cells := _get(notebook, "cells"), list):
        raise _refusal(file, "is not a notebook: it has no list of cells", "give a notebook that Jupyter saved")
    metadata = _get(notebook, "metadata")
    language = _get(metadata, "kernelspec", "language") or _get(metadata, "language_info", "name") or "python"
    if "python" not in str(language).lower():
        raise _refusal(file, f"is a notebook in {language}", "give one in Python")
    found = []
    for number, cell in enumerate(cells, 1):
        kind, source, tags = _get(cell, "cell_type"), _get(cell, "source"), _get(cell, "metadata", "tags")
        pieces = source if isinstance(source, list) else [source]
        if kind is None or (kind == "code" and not all(isinstance(piece, _Text) for piece in pieces)):
            raise _refusal(file, f"is damaged: cell {number} lacks its type or its source text", _SAVE_AGAIN)
        if kind == "code" and pieces and not (isinstance(tags, list) and "skip-execution" in tags):
            found.append((number, pieces))
    return found


def _get(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _load(file: str) -> Any:
    try:
        data = Path(file).read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as failure:
        raise bad_input("no-file", f"cannot read {display_path(file)}: {failure.strerror}", "check the file") from None
    except UnicodeDecodeError:
        raise _refusal(file, "is not valid UTF-8", "save it as UTF-8, as Jupyter does") from None
    breaks = [match.start() for match in re.finditer("\n", text)]

    def parse_string(text: str, start: int, strict: bool) -> tuple[_Text, int]:
        value, end = json.decoder.scanstring(text, start, strict)  # type: ignore[attr-defined]
        located = _Text(value)
        located.line = bisect.bisect(breaks, start) + 1
        return located, end

    decoder: Any = json.JSONDecoder()
    decoder.parse_string = parse_string
    decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]  # C's has no hook
    try:
        return decoder.decode(text)
    except json.JSONDecodeError as failure:
        # Minified JSON is one long line, which makes no excerpt.
        linecache.cache[file] = (0, None, [line if len(line) < 200 else "" for line in text.split("\n")], file)
        remedy = "resolve the merge conflict" if "\n<<<<<<< " in text else "give a whole notebook, as Jupyter saved it"
        message = f"this notebook is not valid JSON: {failure.msg.removesuffix(' at').removesuffix(' starting')}"
        span = Span(file, failure.lineno, failure.colno - 1, failure.colno)
        raise bad_input("bad-notebook", message, remedy, span) from None


def _refusal(file: str, problem: str, remedy: str) -> AdccError:
    return bad_input("bad-notebook", f"{display_path(file)} {problem}", remedy)
