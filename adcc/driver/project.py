"""The `[tool.adcc]` table, and the files that a command works on."""

import codecs
import os
import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from adcc.driver.failures import bad_input, nearest
from adcc.ir.diagnostics import AdccError, Span, display_path

_DEFAULT_FOLDER = "kernels"
_IMPORTS_ADCC = re.compile(rb"(from|import) +([\w. ]+, *)*?(adcc|taichi)\b")  # in Python, or in a notebook's JSON


@dataclass(frozen=True)
class Project:
    """The table of the nearest pyproject.toml that has one, with dashes in all its keys."""

    file: Path | None = None
    table: dict[str, Any] = field(default_factory=dict)
    text: str = ""

    def locate(self, path: str) -> str:
        """A path from the table, which is relative to the file, as seen from the working directory."""
        return display_path(os.path.normpath(self.file.parent / os.path.expanduser(path))) if self.file else path

    def error(self, key: str, message: str, help: str) -> AdccError:
        """An error at the line that sets `key`."""
        start = max(self.text.find("tool.adcc"), 0)
        spelling = re.escape(key).replace(r"\-", "[-_]")
        found = re.compile(rf"(?m)^[^#\n]*?\b{spelling}['\"]?\s*[=\]]").search(self.text, self._line_start(start))
        line = self.text.count("\n", 0, found.end() if found else start) + 1
        return bad_input("bad-config", message, help, Span(str(self.file), line))

    def _line_start(self, position: int) -> int:
        return self.text.rfind("\n", 0, position) + 1


def load_project() -> Project:
    here = Path.cwd()
    for folder in (here, *here.parents):
        file = folder / "pyproject.toml"
        if os.path.isfile(file):
            text = _read(file)
            tools = _parse(file, text).get("tool")
            if isinstance(tools, dict) and "adcc" in tools:
                if not isinstance(tools["adcc"], dict):
                    raise Project(file, {}, text).error("adcc", "`tool.adcc` must be a table", "write `[tool.adcc]`")
                return Project(file, _with_dashes(tools["adcc"]), text)
        if os.path.exists(folder / ".git"):
            break
    return Project()


def _with_dashes(table: dict[str, Any]) -> dict[str, Any]:
    return {key.replace("_", "-"): _with_dashes(v) if isinstance(v, dict) else v for key, v in table.items()}


def _read(file: Path) -> str:
    try:
        data = file.read_bytes()
        return data.decode("utf-8-sig")
    except OSError as failure:
        message = f"cannot read {display_path(str(file))}: {failure.strerror}"
        raise bad_input("bad-config", message, "check its permissions") from None
    except UnicodeDecodeError as failure:
        kind = "is UTF-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "is not UTF-8"
        span = Span(str(file), data.count(b"\n", 0, failure.start) + 1)
        raise bad_input("bad-config", f"this file {kind}", "save it as UTF-8, as TOML requires", span) from None


def _parse(file: Path, text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as failure:
        reason, _, place = str(failure).rpartition(" (at ")
        found = re.match(r"line (\d+), column (\d+)", place)
        line, column = map(int, found.groups()) if found else (max(len(text.splitlines()), 1), 0)
        span = Span(str(file), line, max(column - 1, 0), column)
        raise bad_input("bad-config", f"this is not valid TOML: {reason}", _toml_remedy(text, span), span) from None


def _toml_remedy(text: str, span: Span) -> str:
    """Names a character that the excerpt cannot show."""
    if re.search(r"\r(?!\n)", text):
        return "end lines with LF or CRLF, not with CR alone"
    culprit = "".join(text.split("\n")[span.line - 1 : span.line])[span.column : span.end_column]
    if culprit.isprintable() or culprit in "\t\r":
        return "correct the line"
    return f"replace the invisible character U+{ord(culprit):04X} there"


def find_files(paths: Sequence[str], project: Project) -> list[Path]:
    """Each file once, in a fixed order. With no `paths`, those of the project, or else `./kernels`."""
    paths = paths or _default_paths(project)
    files: dict[str, Path] = {}
    for path in map(Path, paths):
        if not os.path.exists(path):
            beside = [str(other) for other in path.parent.glob("*")] if os.path.isdir(path.parent) else []
            remedy = nearest(str(path), beside, "give a kernel file or a folder of them")
            raise bad_input("no-file", f"{path} does not exist", remedy)
        for file in _python_files(path) if path.is_dir() else [path]:
            files.setdefault(os.path.realpath(file), file)
    if not files:
        raise bad_input("nothing-to-do", f"there are no .py files in {', '.join(paths)}", "give a kernel file")
    return list(files.values())


def imports_adcc(file: Path) -> bool:
    """Or Taichi, as far as its text tells. A file that cannot be read counts, so that loading it reports that."""
    try:
        return bool(_IMPORTS_ADCC.search(file.read_bytes()))
    except OSError:
        return True


def _default_paths(project: Project) -> list[str]:
    if "paths" not in project.table:
        if not os.path.isdir(_DEFAULT_FOLDER):
            remedy = "give a file or a folder, or set `paths` under `[tool.adcc]` in pyproject.toml"
            raise bad_input("nothing-to-do", f"no path was given, and there is no ./{_DEFAULT_FOLDER}", remedy)
        return [_DEFAULT_FOLDER]
    listed = project.table["paths"]
    listed = [listed] if isinstance(listed, str) else listed
    if not (isinstance(listed, list) and listed and all(isinstance(path, str) for path in listed)):
        raise project.error("paths", "`paths` must list files or folders", 'write, say, `paths = ["kernels"]`')
    for path in listed:
        if not os.path.exists(project.locate(path)):
            raise project.error("paths", f"{project.locate(path)} does not exist", "paths are relative to this file")
    return [project.locate(path) for path in listed]


def _python_files(top: Path) -> Iterator[Path]:
    """Leaves out hidden files and folders, and virtual environments."""
    for folder, inner, names in os.walk(top):
        inner[:] = sorted(n for n in inner if n[0] != "." and not os.path.exists(Path(folder, n, "pyvenv.cfg")))
        yield from (Path(folder, name) for name in sorted(names) if name.endswith(".py") and name[0] != ".")
