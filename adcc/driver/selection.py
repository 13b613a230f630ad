"""Loads a file and compiles the kernels that `compile` and `dump-ir` were asked for, without launching them."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import CodeType
from typing import NamedTuple

from adcc.driver.failures import bad_input, nearest, without_foreign_span
from adcc.driver.given import Given
from adcc.driver.inputs import CannotGuess, known_names, specialise
from adcc.driver.inventory import Entry, Inventory
from adcc.driver.script import Script, StopScript
from adcc.driver.session import Session
from adcc.ir.diagnostics import AdccError, AdccWarning, Diagnostic, warn
from adcc.ir.printer import fingerprint
from adcc.lang.ad.handlers import TapeHandler, handling_tapes
from adcc.lang.kernel import Kernel
from adcc.parse.source import syntax_tree
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.tape.recorder import Recorder
from adcc.tape.steps import launches

_TRACE = "pass `--trace`, which runs the script to the end of its first tape"


@dataclass(frozen=True)
class Request:
    session: Session
    kernels: Sequence[str] = ()
    given: Given = field(default_factory=Given)
    trace: bool = False


@dataclass
class Census:
    """What a file turned out to hold. Those of several files add up."""

    kernels: list[str] = field(default_factory=list)
    matched: set[str] = field(default_factory=set)  # the values of `--kernel` that name one of them
    settable: list[str] = field(default_factory=list)  # what `--arg` may name
    errors: list[Diagnostic] = field(default_factory=list)
    usable: int = 0

    @classmethod
    def of(cls, inventory: Inventory, wanted: Sequence[str]) -> Census:
        entries = inventory.kernels()
        matched = {name for name in wanted if any(entry.is_called(name) for entry in entries)}
        return cls([entry.name for entry in entries], matched)

    def add(self, other: Census) -> None:
        self.kernels += other.kernels
        self.matched |= other.matched
        self.settable += other.settable
        self.usable += other.usable

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        try:
            yield
        except AdccError as error:
            self.errors.append(without_foreign_span(error.diagnostic))

    def refuse_unknown_kernels(self, wanted: Sequence[str], otherwise: str) -> None:
        for name in wanted:
            if name not in self.matched:
                listed = f"the kernels are {', '.join(dict.fromkeys(self.kernels))}" if self.kernels else otherwise
                raise bad_input("no-kernel", f"there is no kernel `{name}`", nearest(name, self.kernels, listed))

    def conclude(self, request: Request) -> list[Diagnostic]:
        """After all files have loaded: refuses a request that named what none has, and gives any warnings."""
        remedy = "decorate a function with `@ti.kernel`"
        remedy += "" if request.trace else f"; if they are made under `__main__`, {_TRACE}"
        self.refuse_unknown_kernels(request.kernels, remedy)
        if not self.kernels:
            raise bad_input("nothing-to-do", "no kernels were found", remedy)
        with warnings.catch_warnings(record=True) as caught:
            request.given.refuse_unknown(list(dict.fromkeys(self.settable)))
        if not self.usable:
            remedy = "give the missing values with `--arg`" + ("" if request.trace else f", or {_TRACE}")
            raise bad_input("nothing-to-do", "every kernel was skipped", remedy)
        return [one.message.diagnostic for one in caught if isinstance(one.message, AdccWarning)]


class Compiled(NamedTuple):
    """`name` has `#2` and so on for a kernel's further specialisations."""

    name: str
    kernel: Kernel
    program: Program


class _StopAfterFirstTape(TapeHandler):
    def __init__(self) -> None:
        self.in_custom: set[Program] = set()

    def end(self, loss: Storage, recorder: Recorder) -> None:
        self.in_custom.update(step.program for step in launches(recorder.journal) if step.in_custom)
        super().end(loss, recorder)  # a custom gradient launches its kernels only now
        raise StopScript


class Selection:
    """One kernel's error is noted in `census`, and does not hide the next one's."""

    def __init__(self, path: Path, request: Request) -> None:
        self._request, self._script = request, Script(path, replace(request.session, arch="cpu"))
        handler = _StopAfterFirstTape()
        self.in_custom = handler.in_custom  # what functions with custom gradients were seen to launch
        with handling_tapes(handler if request.trace else None):
            self._script.run(as_main=request.trace).refuse_failed_exit()
        self.inventory = Inventory(self._script)
        self.census = Census.of(self.inventory, request.kernels)
        self.compiled: list[Compiled] = []
        for entry in self.inventory.kernels(request.kernels):
            with self.census.noting_errors():
                self.census.settable += known_names([entry], self.inventory)
                for number, program in enumerate(self._programs(entry), 1):
                    self.compiled.append(Compiled(entry.name + f"#{number}" * (number > 1), entry.kernel, program))
        self.census.usable = len(self.compiled)

    def _programs(self, entry: Entry) -> list[Program]:
        given = self._request.given
        if entry.compilations and not given.values.keys() & entry.kernel._signature.parameters.keys():
            programs = [compilation.program for compilation in entry.compilations]
            return list({(fingerprint(p.kernel), *p.fields.values()): p for p in programs}.values())
        try:
            return [specialise(entry, self.inventory, given)]
        except CannotGuess as error:
            self._skip(entry, error.diagnostic.message, f", or {error.diagnostic.help}")
        except AdccError as error:
            reason = self._missing_set_up(entry, error.diagnostic)
            if not reason:
                raise
            self._skip(entry, reason, "")
        return []

    def _skip(self, entry: Entry, reason: str, alternative: str) -> None:
        remedy = ("launch it before the script's first tape ends" if self._request.trace else _TRACE) + alternative
        span = entry.kernel._source.definition
        warn(Diagnostic("skipped", f"`{entry.name}` is skipped: {reason}", span, remedy, "warning"))

    def _missing_set_up(self, entry: Entry, diagnostic: Diagnostic) -> str:
        """Why the kernel cannot compile before the file's `__main__` block has run, if that is the cause."""
        tree = syntax_tree(self._script.file)
        blocks = [node for node in tree.body if isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)]
        if self._request.trace or not blocks:
            return ""
        if diagnostic.code in ("unplaced-field", "no-gradient"):
            return diagnostic.message
        names = [node for block in blocks for node in ast.walk(block) if isinstance(node, ast.Name)]
        late = {name.id for name in names if isinstance(name.ctx, ast.Store)}
        late |= {name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names}
        used = {*global_names(entry.kernel._source.function.__code__), *diagnostic.message.split("`")[1::2]}
        unset = sorted(name for name in late & used if self._script.namespace.get(name) is None)
        return f"`{unset[0]}` is set only when the script runs" if unset else ""


def global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from global_names(constant)
