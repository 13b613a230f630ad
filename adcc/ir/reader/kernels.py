"""Kernels, each with what `dump-ir` prints around it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from adcc.ir.diagnostics import Span
from adcc.ir.nodes import Block, Buffer, Kernel, Role, Stmt, Value
from adcc.ir.reader.lines import Line, error, read_lines, unquoted
from adcc.ir.reader.statements import ROLES, Statements, keyword
from adcc.ir.types import DTYPES, U64

HEADING = re.compile(r"\s*(?:#|;|//)\s===\s([\w-]+):\s(.+?)\s\((.*)\)\s===\s*")
_OPTIONS: dict[str, dict[str, Any]] = {
    "bounds": {"error": "error", "warn": "warn"},
    "deterministic": {"True": True, "False": False},
}


class Listing(NamedTuple):
    """`name` and `source` come from the heading, if there is one. `written_at` locates statements in the text."""

    kernel: Kernel
    name: str
    source: str
    options: dict[str, Any]
    duals: frozenset[Buffer]
    quotes: dict[tuple[str, int], str]
    written_at: dict[Stmt, Span]

    @property
    def names(self) -> set[str]:
        """By which `--kernel` picks it."""
        return {self.name, self.name.partition("#")[0], self.kernel.name}


def read_kernels(text: str, file: str = "<ir>") -> list[Listing]:
    """Of any stage. They pass `verify`."""
    pending, listings = read_lines(text, file)[::-1], []
    while pending:
        head = pending.pop()
        headings = list(filter(None, map(HEADING.fullmatch, head.comments)))
        options = _options(head) if head.peek().text == "options" else {}
        if options and not pending:
            raise error(head.span, "no kernel follows these options", "the file may be cut short; dump it again")
        head = pending.pop() if options else head
        statements = Statements()
        kernel = _kernel(head, statements)
        if not (pending and pending[-1].accept("end")):
            last = pending[-1].span if pending else Span(file, _last(head).span.line)
            remedy = "write `end` on a line after it; if the file was cut short, dump it again"
            raise error(last, f"the kernel `{kernel.name}` has no `end`", remedy)
        pending.pop().finish()
        name, source = headings[-1].group(2, 3) if headings else (kernel.name, file)
        duals = frozenset(buffer for buffer in kernel.buffers if buffer.needs_grad or buffer in statements.duals)
        listings.append(Listing(kernel, name, source, options, duals, statements.quotes, statements.written_at))
    return listings


def _last(line: Line) -> Line:
    return _last(line.body[-1]) if line.body else line


def _options(line: Line) -> dict[str, Any]:
    def option() -> tuple[str, Any]:
        name, choices = line.peek().text, line.choice(_OPTIONS, "an option")
        line.expect("=")
        return name, line.choice(choices, "a value")

    line.next()
    options = dict(line.several(option))
    line.finish()
    return options


def _kernel(head: Line, statements: Statements) -> Kernel:
    def parameter() -> tuple[Value, bool]:
        token = head.name()
        head.expect(":")
        value = Value(head.choice(DTYPES, "a type"))
        statements.define(token, value)
        is_seed = head.accept("random")
        if is_seed and (value.dtype is not U64 or head.peek().text == ","):
            raise error(token.span, "this cannot be the random seed", "make the seed the last parameter, and a u64")
        return value, is_seed

    head.expect("kernel")
    name, inputs = unquoted(head.name()), head.enclosed(parameter)
    head.expect(":")
    span, lines = statements.locate(head), list(head.body)
    buffers = []
    while lines and keyword(lines[0]) in ROLES:
        line = lines.pop(0)
        buffers.append(statements.declare(line))
        line.finish()
    results = _results(lines.pop(), statements) if lines and keyword(lines[-1]) == "return" else []
    stages = _stages(lines, statements)
    for stage in stages:
        for stmt in (inner for outer in stage.stmts for block in outer.blocks for inner in block.walk()):
            if stmt.op == "parallel":
                raise error(statements.written_at[stmt], "a parallel loop cannot be inside a block", "make it a `for`")
    declared = tuple(buffer for buffer in buffers if buffer.role in (Role.FIELD, Role.ARRAY, Role.SCRATCH))
    params, seed = ([value for value, is_seed in inputs if is_seed == wanted] for wanted in (False, True))
    return Kernel(name, tuple(params), declared, tuple(stages), span, tuple(results), seed[0] if seed else None)


def _results(line: Line, statements: Statements) -> list[Buffer]:
    line.next()
    cells = line.several(lambda: statements.buffer(line.name()))
    line.finish()
    if any(cell.role is not Role.SCRATCH or cell.channel for cell in cells):
        raise error(line.span, "a kernel returns only scratch cells", "store the value to one, and return that")
    return cells


def _stages(lines: Sequence[Line], statements: Statements) -> list[Block]:
    if not lines or keyword(lines[0]) != "stage":
        stages = {lines[-1]: statements.block(lines, Block())} if lines else {}
    else:
        stages = {}
        for line in lines:
            line.expect("stage")
            line.integer()
            line.expect(":")
            line.finish()
            stages[line] = statements.body(line, Block())
    for line, stage in stages.items():
        if stage.yields:
            raise error(
                _last(line).span, "a stage yields nothing", "remove the line, or indent it under its loop or `if`"
            )
    return list(stages.values())
