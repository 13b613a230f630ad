"""Watches a whole script for what Taichi would refuse or do otherwise, inside the checked tapes or not."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from adcc.check.portability import forward_mode
from adcc.check.portability.language import extensions
from adcc.check.portability.names import names_in
from adcc.check.portability.rules import Problem, as_findings
from adcc.check.portability.written import constructs, span_of
from adcc.check.report import Finding
from adcc.ir.diagnostics import Diagnostic, Span
from adcc.lang import registry
from adcc.lang.fields import ScalarField
from adcc.parse.snapshots import snapshot
from adcc.parse.trace import caller_span
from adcc.parse.values import Tensor
from adcc.runtime.monitors import Activity, monitors
from adcc.runtime.program import Program
from adcc.tape.context import current
from adcc.tape.recorder import Recorder

_UNNOTICED = {"out-of-bounds": "unchecked-index", "cut-gradient": "lost-silently", "tied-values": "tied-factors"}


class ScriptWatch:
    """Run the script under `watching`, and then ask for the `findings`."""

    def __init__(self, file: str) -> None:
        self._files = {file: None}
        self._problems: list[Problem] = []
        self._arguments: list[tuple[Any, Any, Problem]] = []  # of the open tape, each with what it held
        self._first_values: dict[object, dict[int, Any]] = {}  # for each family of programs, by the site of the read
        self._forward_modes: dict[Recorder, Counter[Span | None]] = {}  # each kernel's launches

    @contextmanager
    def watching(self) -> Iterator[None]:
        lists: list[tuple[list[Any], Any]] = [
            (registry.compile_observers, self._compiled),
            (registry.fill_observers, self._filled),
            (registry.argument_observers, self._given),
            (monitors, self),
        ]
        for observers, observer in lists:
            observers.insert(0, observer)  # another may stop the script
        try:
            yield
        finally:
            for observers, observer in lists:
                observers.remove(observer)

    def findings(self) -> list[Finding]:
        problems = [problem for recorder in self._forward_modes for problem in forward_mode.launch_problems(recorder)]
        problems += [problem for file in self._files for problem in names_in(file)]
        return as_findings([*self._problems, *problems])

    def note_error(self, diagnostic: Diagnostic) -> None:
        """Where adcc stops, Taichi goes on with a wrong result."""
        if diagnostic.code in _UNNOTICED:
            self._problems.append(Problem(_UNNOTICED[diagnostic.code], diagnostic.span))

    def _compiled(self, kernel: Any, args: Sequence[Any], program: Program) -> None:
        if kernel._source.is_library or program.captures is None:
            return
        self._files[kernel._source.file] = None
        self._problems += extensions(program)
        # A second compilation for one kind of arguments means that a captured value has changed.
        reads = [read for read in program.captures.reads.values() if read.is_variable]
        first = self._first_values.setdefault((kernel._history, program.origin.family), {})  # `ti.init` starts anew
        for read in reads:
            if first.setdefault(read.site, now := snapshot(read.value)) != now:
                launch, words = ("the launch is here", caller_span()), {"name": read.name}
                self._problems.append(
                    Problem("changed-capture", _use_of(read.name, program), kernel.__name__, {**words}, launch)
                )

    def _given(self, kernel: Any, args: Sequence[Any]) -> None:
        """Taichi's tape keeps the arguments themselves, and reads them again going backward."""
        tape = current()
        if isinstance(tape, Recorder) and tape.reverses and tape.follows_host:
            for parameter, value in zip(kernel._parameters, args, strict=True):
                is_element = isinstance(value, Tensor) and not isinstance(value._entries, list)  # of a field
                if parameter.kind == "compound" and not is_element:
                    problem = Problem("changed-argument", caller_span(), kernel.__name__, {"name": parameter.name})
                    self._arguments.append((value, snapshot(value), problem))

    def _filled(self, container: Any) -> None:
        tape = current()
        if isinstance(tape, Recorder) and tape.reverses and tape.follows_host and isinstance(container, ScalarField):
            self._problems.append(Problem("fill", caller_span()))

    # As a monitor, it hears of every launch.

    def timing(self, activity: Activity, program: Any) -> AbstractContextManager[None]:
        context = current()
        if activity == "forward" and isinstance(context, Recorder):
            self._launching(context, program)
        elif activity == "backward":
            self._problems += [problem for value, was, problem in self._arguments if snapshot(value) != was]
            self._arguments.clear()
        return nullcontext()

    def _launching(self, context: Recorder, program: Program) -> None:
        kernel = program.kernel
        if context._tangents is Program.buffers_with_duals:
            if context not in self._forward_modes:
                self._problems += forward_mode.seed_problems(context, caller_span())
            self._forward_modes.setdefault(context, Counter())[kernel.span] += 1
        elif context.needs_backward and any(counts[kernel.span] > 1 for counts in self._forward_modes.values()):
            self._problems.append(Problem("forward-then-reverse", caller_span(), kernel.name))

    def holding(self, owner: object, size: int) -> None:
        """What tapes save is of no interest."""


def _use_of(name: str, program: Program) -> Span | None:
    """Where the kernel names a captured value. An attribute's name may lack that of its object."""
    for function in constructs(program):
        for node in ast.walk(function.node) if function.kind == "function" and function.node else ():
            if isinstance(node, ast.Name | ast.Attribute) and f".{ast.unparse(node)}".endswith(f".{name}"):
                return function.span and span_of(node, function.span.file)
    return program.kernel.span
