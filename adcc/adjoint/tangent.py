"""Forward mode: each statement is followed by its tangent. Applied to an adjoint, it gives second order."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from adcc.adjoint.activity import ActivityGraph, Node
from adcc.adjoint.atomics import expand_atomics
from adcc.adjoint.rules import RULES, Chain
from adcc.adjoint.spectral.turns import add_turns
from adcc.ir.builder import Builder, Variable
from adcc.ir.effects import READS_ONLY, WRITES
from adcc.ir.nodes import Block, Buffer, Stmt, Value, const
from adcc.ir.prune import prune
from adcc.ir.rewrite import Rewriter, loop_initials, loop_updates
from adcc.ir.spectrum import Limit


def tangent(stage: Block, has_dual: Callable[[Buffer], bool]) -> Block:
    """The stage that also updates `buffer.dual` for each buffer whose root `has_dual`."""

    def carries(buffer: Buffer) -> bool:
        return has_dual(buffer.root)

    stage = add_turns(expand_atomics(stage, carries), forward=True)
    return prune(Tangent(ActivityGraph(stage).varied(carries), carries).run(stage))


class Tangent(Rewriter):
    def __init__(
        self,
        active: set[Node],
        carries: Callable[[Buffer], bool],
        builder: Builder | None = None,
        copies: dict[Value, Value] | None = None,
    ) -> None:
        super().__init__(builder, copies)
        self.active, self.carries = active, carries
        self.dots: dict[Value, Value] = {}

    def dot(self, value: Value) -> Value:
        return self.dots.get(value) or const(0, value.dtype)

    def set_dot(self, value: Value, dot: Value) -> None:
        self.dots[value] = dot
        if value.name and not dot.name and dot.stmt is not None:
            dot.name = f"{value.name}.dual"

    def stmt(self, stmt: Stmt) -> None:
        super().stmt(stmt)
        if stmt.op in RULES and stmt.result in self.active:
            self.operation(stmt)
        elif stmt.op in READS_ONLY and stmt.result in self.active:
            dot = self.b.emit(stmt.op, self.all(stmt.args), [stmt.result.dtype], buffer=stmt.target.dual)
            self.set_dot(stmt.result, dot.result)
        elif self.writes_tangent(stmt):
            args = (*self.all(stmt.indices), self.dot(stmt.args[-1]))
            self.b.emit(stmt.op, args, buffer=stmt.target.dual, attr=stmt.attr)

    def writes_tangent(self, stmt: Stmt) -> bool:
        if stmt.op == "save":
            return stmt.target in self.active
        return stmt.op in WRITES and self.carries(stmt.target) and (stmt.op == "store" or stmt.args[-1] in self.active)

    def operation(self, stmt: Stmt) -> None:
        b, args, out = self.b, self.all(stmt.args), self[stmt.result]
        parts = [
            b.cast(rule(Chain(b, args, out, self.dot(arg), forward=True)), out.dtype)
            for arg, rule in zip(stmt.args, RULES[stmt.op], strict=True)
            if rule and arg in self.active
        ]
        self.set_dot(stmt.result, b.reduce("add", parts, parts[0]))

    def branch(self, stmt: Stmt) -> None:
        dots = self.dot_variables(stmt, [const(0, result.dtype) for result in stmt.results])
        self.copy_branch(stmt, self[stmt.args[0]], lambda side: self.assign_dots(dots, side.yields))
        self.read_dots(dots, stmt.results)

    def loop(self, stmt: Stmt) -> None:
        dots = self.dot_variables(stmt, [self.dot(value) for value in loop_initials(stmt)])
        self.copy_loop(
            stmt,
            before_trip=lambda index, carried: self.read_dots(dots, stmt.body.params[1:]),
            after_trip=lambda: self.assign_dots(dots, loop_updates(stmt)),
        )
        self.read_dots(dots, stmt.results)

    def custom(self, stmt: Stmt) -> None:
        super().custom(stmt)
        if stmt.result in self.active:
            dots = map(self.dot, stmt.args[len(stmt.results) :])
            rule = Rewriter(self.b, self.copies)
            given = zip(stmt.results, rule.inline(stmt.body, *self.all(stmt.results), *dots), strict=True)
            (self.copies if isinstance(stmt.attr, Limit) else self.dots).update(given)

    def dot_variables(self, stmt: Stmt, initial: Sequence[Value]) -> dict[int, Variable]:
        return {
            k: self.b.variable(initial[k], result.name and f"{result.name}.dual")
            for k, result in enumerate(stmt.results)
            if result in self.active
        }

    def assign_dots(self, dots: dict[int, Variable], values: Sequence[Value]) -> None:
        for k, variable in dots.items():
            self.b.write(variable, self.dot(values[k]))

    def read_dots(self, dots: dict[int, Variable], values: Sequence[Value]) -> None:
        for k, variable in dots.items():
            self.dots[values[k]] = self.b.read(variable)
