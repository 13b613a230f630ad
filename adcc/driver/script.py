"""Runs a file, module or notebook, with `taichi` as adcc. This changes the whole process: do it in an isolated job."""

from __future__ import annotations

import codecs
import importlib.util
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import adcc
import adcc.lang.session
from adcc.driver.alias import stand_in_for_taichi
from adcc.driver.failures import bad_input, scripts
from adcc.driver.notebook import is_notebook
from adcc.driver.session import Session
from adcc.driver.shell import compile_notebook, run_notebook
from adcc.ir.diagnostics import Span
from adcc.lang import registry
from adcc.lang.kernel import Kernel
from adcc.runtime.arch import backend_for
from adcc.runtime.config import settings
from adcc.runtime.program import Program


class StopScript(BaseException):
    """Raised from a handler to end the script there. `except Exception` in the script does not catch it."""


class Compilation(NamedTuple):
    """A kernel, the arguments of its first launch of one kind, and what it was compiled to for them."""

    kernel: Kernel
    args: Sequence[Any]
    program: Program


@dataclass
class Script:
    """Make it, then `run` it. Handlers may look at it while it runs."""

    path: Path
    session: Session

    def __post_init__(self) -> None:
        self.file = os.path.abspath(self.path)
        self.namespace: dict[str, Any] = {}
        self.compilations: list[Compilation] = []
        self.exit_status: int | None = None  # set if the script called `sys.exit`
        self.stopped_by: StopScript | None = None  # its traceback keeps the script's locals alive

    def run(self, *, as_main: bool, keep_compilations: bool = True) -> Script:
        """Raises whatever the script does, except SystemExit and StopScript."""
        scripts.add(self.file)
        code = compile_notebook(self.file) if is_notebook(self.file) else self._compile()
        stand_in_for_taichi(self.session.overrides)
        backend_for(settings.options.arch)  # refuses `--arch cuda` where it cannot run
        sys.argv = [self.file if self.session.module else str(self.path), *self.session.script_args]
        self.namespace = vars(self._make_module(as_main))
        registry.compile_observers.extend([self._note] * keep_compilations)
        try:
            if self.session.module and (package := self.namespace["__package__"]):
                importlib.import_module(package)
            if isinstance(code, CodeType):
                exec(code, self.namespace)
            else:
                run_notebook(self.file, code, self.namespace)
            adcc.lang.session.sync()
        except StopScript as stop:
            self.stopped_by = stop
        except SystemExit as request:
            self.exit_status = _status_of(request)
            adcc.lang.session.sync()
        finally:
            if keep_compilations:
                registry.compile_observers.remove(self._note)
        return self

    def refuse_failed_exit(self) -> Script:
        if self.exit_status:
            remedy = 'pass its arguments after `--`, and keep its own work under `if __name__ == "__main__":`'
            raise bad_input("exited", f"{self.path} exited with status {self.exit_status} while loading", remedy)
        return self

    def _note(self, kernel: Kernel, args: Sequence[Any], program: Program) -> None:
        self.compilations.append(Compilation(kernel, tuple(args), program))

    def _compile(self) -> CodeType:
        try:
            source = Path(self.file).read_bytes()
        except OSError as failure:
            raise bad_input("no-file", f"cannot read {self.path}: {failure.strerror}", "check the file") from None
        if b"\0" in source:
            is_utf16 = source.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            message = f"{self.path} is UTF-16, which Python cannot run" if is_utf16 else f"{self.path} has NUL bytes"
            raise bad_input("syntax", message, "give a Python file, saved as UTF-8")
        code = compile(source, self.file, "exec", dont_inherit=True)
        try:
            importlib.util.decode_source(source)  # `compile` overlooks bad bytes in comments; reading kernels does not
        except (UnicodeDecodeError, SyntaxError) as failure:
            span = Span(self.file, source.count(b"\n", 0, getattr(failure, "start", 0)) + 1)
            raise bad_input("syntax", "this line is not valid UTF-8", "save the file as UTF-8", span) from None
        return code

    def _make_module(self, as_main: bool) -> ModuleType:
        name = "__main__" if as_main else Path(self.file).stem
        if not as_main and (name in sys.modules or name in sys.stdlib_module_names or not name.isidentifier()):
            name = "__kernel_file__"
        module = sys.modules[name] = ModuleType(name)
        module.__file__, module.__loader__ = self.file, SourceFileLoader(name, self.file)
        if self.session.module:
            self._place_by_name(module, self.session.module)
        else:
            self._place_by_path(module)
        if is_notebook(self.file):
            module.__spec__ = ModuleSpec("__main__", None)  # or `multiprocessing` would run the JSON in its workers
        return module

    def _place_by_name(self, module: ModuleType, name: str) -> None:
        """As under `python -m`."""
        if Path(self.file).stem == "__main__":
            name = name.removesuffix(".__main__") + ".__main__"
        sys.path.insert(0, os.getcwd())
        module.__spec__ = importlib.util.spec_from_file_location(name, self.file)
        module.__package__ = name.rpartition(".")[0]

    def _place_by_path(self, module: ModuleType) -> None:
        """The file can import its neighbours, as under `python FILE`, and relatively if it lies in a package."""
        file = Path(self.file)
        root, packages = file.parent, list[str]()
        while (root / "__init__.py").is_file() and root.name.isidentifier():
            root, packages = root.parent, [root.name, *packages]
        sys.path.insert(0, str(file.resolve().parent))
        sys.path.extend([str(root)] if packages else [])
        module.__package__ = ".".join(packages) or None


def _status_of(request: SystemExit) -> int:
    if request.code is None or isinstance(request.code, int):
        return (request.code or 0) % 256
    print(request.code, file=sys.stderr)
    return 1
