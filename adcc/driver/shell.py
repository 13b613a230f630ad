"""Runs a notebook's cells, and stands in for IPython while they do. It never runs a shell command."""

import __future__

import ast
import contextlib
import importlib.util
import inspect
import os
import runpy
import shlex
import sys
import warnings
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, SimpleNamespace
from typing import Any

from adcc.driver.failures import bad_input, scripts
from adcc.driver.magics import as_python
from adcc.driver.notebook import Cell, is_notebook, read_notebook
from adcc.ir.diagnostics import Diagnostic, Span, display_path, warn

CompiledCells = list[tuple[CodeType, list[Diagnostic]]]


def compile_notebook(file: str) -> CompiledCells:
    """All cells before any runs: kernels are read from the whole source, which must therefore parse."""
    scripts.add(file)
    compiled, flags = CompiledCells(), ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    for cell in read_notebook(file):
        code = compile(_parse(file, cell), file, "exec", flags, dont_inherit=True)
        flags |= code.co_flags & __future__.annotations.compiler_flag
        compiled.append((code, cell.warnings))
    return compiled


def _parse(file: str, cell: Cell) -> ast.Module:
    """By itself, so that the lines which Python's messages name are the cell's."""
    try:
        tree = ast.parse(cell.code, f"{display_path(file)}:cell {cell.number}")
    except SyntaxError as failure:
        failure.filename = file
        failure.lineno = cell.first_line + min((failure.lineno or 1) - 1, cell.code.count("\n"))
        failure.end_lineno = cell.first_line + (failure.end_lineno or 1) - 1
        raise
    except ValueError:
        message = "this cell has a character that Python cannot read"
        raise bad_input("syntax", message, "type it again", Span(file, cell.first_line)) from None
    for node in ast.walk(tree):
        if isinstance(node, ast.alias) and node.name == "get_ipython" and not node.asname:
            node.asname = "_get_ipython"  # IPython's own finds no shell, and must not replace the one that does
    return ast.increment_lineno(tree, cell.first_line - 1)


def run_notebook(file: str, cells: CompiledCells, namespace: dict[str, Any]) -> None:
    """In the notebook's folder, as Jupyter does, and with plots that wait for nobody."""
    shell = Shell(namespace)
    namespace.update(get_ipython=lambda: shell, display=_display)
    os.environ["MPLBACKEND"] = "agg"
    warnings.filterwarnings("ignore", ".* is non-interactive, and thus cannot be shown")
    if not importlib.util.find_spec("IPython"):
        _stand_in_for_ipython()
    with contextlib.chdir(os.path.dirname(file)):
        shell.run_cells(cells)


class Shell:
    """What `get_ipython()` gives."""

    captured = SimpleNamespace(stdout="", stderr="", outputs=(), show=lambda: None)  # `%%capture` hides nothing

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.user_ns = namespace

    def run_cells(self, cells: CompiledCells) -> None:
        for code, skipped in cells:
            for warning in skipped:
                warn(warning)
            result = eval(code, self.user_ns)
            if code.co_flags & inspect.CO_COROUTINE:
                import asyncio  # slow to import, and seldom needed

                asyncio.run(result)

    def run_line_magic(self, name: str, line: str) -> None:
        if name == "cd":
            try:
                os.chdir(os.path.expanduser(" ".join(_words(line)) or "~"))
            except OSError as failure:
                print(failure, file=sys.stderr)  # and go on, as IPython does
        elif name in ("env", "set_env"):
            key, separator, value = line.partition("=" if "=" in line else " ")
            os.environ.update({key.strip(): value.strip()} if separator else {})
        elif name == "run":
            self._run_file("".join(_words(line)[:1]))
        else:
            self._run_text(f"%{name} {line}")

    def run_cell_magic(self, name: str, line: str, cell: str) -> None:
        if name == "writefile":
            mode = "a" if {"-a", "--append"} & set(line.split()) else "w"
            with open(os.path.expanduser("".join(_words(line)[:1])), mode, encoding="utf-8") as file:
                file.write(cell)
        else:
            self._run_text(f"%%{name} {line}\n{cell}")

    def magic(self, line: str) -> None:
        self._run_text(f"%{line.removeprefix('%')}")

    def system(self, command: str) -> list[str]:
        return []

    getoutput = system

    def _run_text(self, text: str) -> None:
        exec("\n".join(as_python(text.split("\n"))[0]), self.user_ns)

    def _run_file(self, name: str) -> None:
        file = os.path.abspath(name if Path(name).suffix else f"{name}.py")
        if is_notebook(file):
            self.run_cells(compile_notebook(file))
        else:
            names = runpy.run_path(file, self.user_ns, "__main__")
            self.user_ns.update({key: value for key, value in names.items() if not key.startswith("__")})


def _words(line: str) -> list[str]:
    """Without the options."""
    return [word for word in shlex.split(line, comments=True) if not word.startswith("-")]


def _display(*things: object, **options: object) -> None:
    for thing in things:
        if not isinstance(thing, _Unseen):
            print(thing)


class _Unseen:
    """An image, a video or anything else from `IPython.display`, which only a browser could show."""

    def __init__(self, *args: object, **options: object) -> None:
        pass


def _stand_in_for_ipython() -> None:
    """As the real one is outside its shell, where libraries such as matplotlib find no shell to hook into."""

    def anything(name: str) -> type[_Unseen]:
        if name.startswith("_"):
            raise AttributeError(name)
        return _Unseen

    for name in ("IPython", "IPython.display", "IPython.core", "IPython.core.display"):
        module = sys.modules[name] = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
        parent, _, last = name.rpartition(".")
        if last == "display":
            vars(module).update(display=_display, __getattr__=anything)
        else:
            vars(module).update(get_ipython=lambda: None, version_info=(9, 0, 0))
        if parent:
            setattr(sys.modules[parent], last, module)
