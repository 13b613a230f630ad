"""Traces a NaN or an infinity to the operation that made it, forward or backward.

It is forward mode with other rules: a value's "tangent" is the number of the statement at which it stopped being
finite, or 0. So a NaN that never reaches a result is never blamed, and the tape restores the numbers with the values.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from adcc.adjoint.atomics import expand_atomics
from adcc.adjoint.tangent import Tangent
from adcc.check.replay.instrument import Instrument, KernelEdit
from adcc.compiler.options import Options
from adcc.compiler.passes import Context, Unit
from adcc.compiler.pipeline import Pipeline
from adcc.ir.effects import READS_ONLY
from adcc.ir.nodes import Block, Buffer, Kernel, Operator, Stmt, Value, const
from adcc.ir.ops import OPS
from adcc.ir.prune import prune
from adcc.ir.rewrite import Rewriter
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage


class Origin(NamedTuple):
    stmt: Stmt
    kernel: str
    in_adjoint: bool


class Origins(Instrument):
    def __init__(self) -> None:
        super().__init__()
        self.origins: list[Origin] = []

    def rewrite(self, edit: KernelEdit) -> Block:
        return edit.body

    def program(self, kernel: Kernel, fields: dict[Buffer, Storage], options: Options) -> Program:
        program = Program(kernel, fields, options)
        # The cache's key knows nothing of these rules.
        program.pipeline = Pipeline(
            kernel, replace(options, offline_cache=False), {"tangent": partial(self._trace, kernel.name)}
        )
        program.curved = program  # its tangents are no derivatives
        return program

    def _trace(self, name: str, unit: Unit, context: Context) -> Unit:
        def number(stmt: Stmt) -> int:
            self.origins.append(Origin(stmt, name, context.variant.direction != "forward"))
            return len(self.origins)

        expanded = unit.map(lambda stage: expand_atomics(stage, _is_float))
        return expanded.map(lambda stage: prune(_Tracer(stage, number).run(stage)))

    def numbered(self, number: float) -> Origin | None:
        return self.origins[int(number) - 1] if 0 < number <= len(self.origins) else None


def _is_float(item: Buffer | Value) -> bool:
    return item.dtype.is_float


class _Tracer(Tangent):
    def __init__(self, stage: Block, number: Callable[[Stmt], int]) -> None:
        super().__init__({result for stmt in stage.walk() for result in stmt.results if _is_float(result)}, _is_float)
        self.number = number
        self.active |= {stmt.buffer for stmt in stage.walk() if stmt.buffer and _is_float(stmt.buffer)}

    def stmt(self, stmt: Stmt) -> None:
        Rewriter.stmt(self, stmt)
        b = self.b
        if stmt.op in OPS and stmt.result in self.active:
            dtype = stmt.result.dtype
            inherited = [b.cast(self.dot(arg), dtype) for arg in stmt.args if _is_float(arg)]
            if stmt.op == "select":
                inherited = [b.op("select", self[stmt.args[0]], *inherited)]
            self.set_dot(stmt.result, self.origin(stmt, stmt.result, inherited))
        elif stmt.op in READS_ONLY and stmt.result in self.active:
            stored = b.emit(stmt.op, self.all(stmt.args), [stmt.result.dtype], buffer=stmt.target.dual).result
            self.set_dot(stmt.result, self.origin(stmt, stmt.result, [stored]))
        elif stmt.op in ("store", "accumulate", "save") and stmt.target in self.active:
            args = (*self.all(stmt.indices), self.origin(stmt, stmt.args[-1], [self.dot(stmt.args[-1])]))
            b.emit(stmt.op, args, buffer=stmt.target.dual, attr=Operator.MAX if stmt.op == "accumulate" else stmt.attr)

    def custom(self, stmt: Stmt) -> None:
        count = len(stmt.results)
        self.bind(stmt.results, self.all(stmt.args[:count]))
        self.dots.update(zip(stmt.results, map(self.dot, stmt.args[:count]), strict=True))

    def origin(self, stmt: Stmt, value: Value, inherited: list[Value]) -> Value:
        b = self.b
        origin: Value = const(self.number(stmt), value.dtype)
        for earlier in reversed(inherited):
            origin = b.op("select", b.op("gt", earlier, 0), earlier, origin)
        return b.op("select", b.op("lt", b.op("abs", self[value]), math.inf), const(0, value.dtype), origin)
