"""How Taichi divides a kernel for reverse mode, and what it keeps from the trips of inner loops.

It goes down through loops that hold little but other loops, and differentiates the first body that does more, as a
*unit*. It runs the unit forward and then backward. The loops inside a unit push values on stacks of a fixed size, but
not all the values that the derivatives need.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from adcc.check.portability.written import constructs, original
from adcc.ir.diagnostics import Span
from adcc.ir.effects import ACCESSES, SPECULATABLE
from adcc.ir.nodes import Block, Const, Operator, Stmt, Value
from adcc.ir.prune import prune
from adcc.ir.rewrite import Rewriter, free_values, nest_loops
from adcc.runtime.program import Program

# A value is pushed if one of these uses it directly.
_PUSHING = {"mul", "div", "pow", "atan2", "select", "abs", "sin", "cos", "tanh", "asin", "acos", "exp", "log", "sqrt"}
# These take vectors and matrices apart, or need their own result.
_PIECEWISE = ("matmul", "cross", "outer_product", "determinant", "inverse", "normalized", "rsqrt")


class _Serialiser(Rewriter):
    def stmt(self, stmt: Stmt) -> None:
        b = self.b
        if stmt.op == "parallel":
            nest_loops(b, self.bounds(stmt), [""] * len(stmt.args), partial(self.inline, stmt.body))
        elif stmt.op == "accumulate" and stmt.operator is Operator.MUL:  # in Taichi `*=` is no atomic
            old = b.load(stmt.target, indices := self.all(stmt.indices))
            b.store(stmt.target, indices, b.op("mul", old, self[stmt.args[-1]]))
            self.bind(stmt.results, [old] * len(stmt.results))
        else:
            super().stmt(stmt)


class Loops:
    """`body` is the kernel with `for` in place of `parallel`, and with invariants moved out as Taichi moves them."""

    def __init__(self, program: Program) -> None:
        copier, written = _Serialiser(), original(program).stages[0]
        self.body = prune(copier.run(written))
        self.parallel = {stmt.span for stmt in written.stmts if stmt.op == "parallel"}
        self._noted: dict[str, set[tuple[int, Value]]] = defaultdict(set)
        self._places: dict[str, set[Span | None]] = defaultdict(set)
        for met in constructs(program):
            self._places[met.kind].add(met.span)
            if met.value and met.span and not isinstance(getattr(met.node, "ctx", None), ast.Store):
                self._noted[met.kind].add((met.span.line, copier[met.value]))
        # A loop's statement has the span of its first line, and a construct that of what it loops over.
        self._lines = {
            kind: {span.line for span in self._places[kind] if span} for kind in ("field-loop", "grouped-loop")
        }
        self._variables = {value for stmt in self.body.walk() for value in _variables(stmt)}
        for loop in self.body.stmts:
            for block in _innermost_axis(loop).blocks:
                self._hoist(block)
        self._pushed = {_merged(arg) for stmt in self.body.walk() if stmt.op in _PUSHING for arg in stmt.args}
        self._entries = {value for _, value in self._noted["entry"]}
        self._between_axes = {axis.body for stmt in self.body.walk() for axis in [*_axes(stmt)][:-1]}
        self._vectors = {
            index for stmt in self.body.walk() if self._is("grouped-loop", stmt) for index in stmt.body.params
        }

    def _is(self, kind: str, stmt: Stmt) -> bool:
        return stmt.op == "for" and stmt.span is not None and stmt.span.line in self._lines[kind]

    def _hoist(self, block: Block) -> None:
        for stmt in block.stmts[:]:
            for inner in stmt.blocks if stmt.op != "custom" else ():
                self._hoist(inner)
            if stmt.op == "for":
                varying, moved = {*stmt.body.params, *self._variables}, []
                for part in stmt.body.stmts:
                    if part.op in SPECULATABLE and varying.isdisjoint(part.args):
                        moved.append(part)
                    else:
                        varying.update(part.results)
                stmt.body.stmts = [part for part in stmt.body.stmts if part not in moved]
                position = block.stmts.index(stmt)
                block.stmts[position:position] = moved

    # Units

    def is_unit(self, body: Block) -> bool:
        if body in self._between_axes:
            return False
        inner = list(loops_in(body))
        if any(stmt.op in ("load", "accumulate") and stmt.target.needs_grad for stmt in outside_loops(body)):
            return True
        held = self._variables | self._vectors
        axes = map(_innermost_axis, inner)
        own = {param for loop in inner for stmt in _axes(loop) for param in stmt.body.params}
        return not inner or any(loop.results or held.intersection(free_values(loop.body)) - own for loop in axes)

    def units(self, block: Block | None = None) -> Iterator[Block]:
        if block is None and not self.has_outermost_loops:
            yield self.body
            return
        for loop in loops_in(block or self.body):
            yield from [loop.body] if self.is_unit(loop.body) else self.units(loop.body)

    @property
    def has_outermost_loops(self) -> bool:
        return any(stmt.op == "for" for stmt in self.body.stmts)

    def with_unreachable_bounds(self) -> Iterator[Stmt]:
        """Loops whose bounds the way back cannot see, since only a unit's own top level is in scope there."""
        for unit in self.units():
            blocks = [block for stmt in unit.walk() for block in stmt.blocks]
            hidden = {
                value for block in blocks for value in (*block.params, *(r for s in block.stmts for r in s.results))
            }
            yield from (stmt for stmt in unit.walk() if stmt.op == "for" and not hidden.isdisjoint(stmt.args[:2]))

    # What the trips of a unit's loops keep

    def sums_over_trips(self, value: Value, unit: Block, use: Span | None) -> bool:
        """Whether the gradient of a value from before an inner loop adds up over the trips that `use` it."""
        stmt = value.stmt
        if stmt is None or value in self._variables:
            return True
        if stmt.op != "load" or (stmt.target.element_rank and use in self._places["component"]):
            return False
        if any(stmt in loop.body.walk() for loop in loops_in(unit)):
            return False
        return not (stmt in unit.stmts and any(self._is("field-loop", s) and s.body is unit for s in self.body.walk()))

    def from_last_trip(self, stmt: Stmt) -> tuple[list[Value], str]:
        """For a statement in a unit's loop: the values that its derivative takes from the last trip, and its name."""
        line = stmt.span.line if stmt.span else 0

        def noted(user: Stmt, *kinds: str) -> list[Value]:
            return [arg for arg in user.args if any((line, arg) in self._noted[kind] for kind in kinds)]

        if stmt.op in ACCESSES:
            components = stmt.indices[len(stmt.indices) - stmt.target.element_rank :]
            values, name = [*noted(stmt, "vector-index"), *components], "an index that is a vector or picks a component"
        elif stmt.op in ("exp", "tanh"):
            values, name = [stmt.result], f"`{stmt.op}`"
        elif stmt.op in ("max", "min"):
            values = [arg for arg in stmt.args if _merged(arg) not in self._pushed and arg not in self._variables]
            name = f"`{stmt.op}`"
        elif stmt.op == "select" and (test := stmt.args[0].stmt) and noted(test, "component-index"):
            values, name = [stmt.args[0]], "an index that picks a component"
        elif stmt.op not in ("mul", "div", "pow", "sqrt"):
            return [], ""
        elif call := next((name for name in _PIECEWISE if stmt.span in self._places[f"{name}()"]), None):
            values, name = [*stmt.args, stmt.result], "`@`" if call == "matmul" else f"`{call}`"
        else:
            values = [arg for arg in stmt.args if arg in self._entries or arg in noted(stmt, "factor", "component")]
            name = "a product that takes a vector apart or scales it"
        return [value for value in values if not isinstance(value, Const)], name


def _merged(value: Value) -> object:
    """Taichi makes one value of equal loads."""
    return (value.stmt.buffer, value.stmt.args) if value.stmt and value.stmt.op == "load" else value


def _variables(stmt: Stmt) -> tuple[Value, ...]:
    """The values that Taichi reads from a variable, since a branch or a loop assigns it."""
    if stmt.op in ("for", "while"):
        return (*stmt.results, *stmt.body.params[1:])
    return stmt.results if stmt.op in ("if", "select") else ()


def outside_loops(block: Block) -> Iterator[Stmt]:
    """Statements in the block and its branches. A loop is among them, but not what it holds."""
    for stmt in block.stmts:
        yield stmt
        for side in stmt.blocks if stmt.op == "if" else ():
            yield from outside_loops(side)


def loops_in(block: Block) -> Iterator[Stmt]:
    return (stmt for stmt in outside_loops(block) if stmt.op == "for")


def _axes(loop: Stmt) -> Iterator[Stmt]:
    """The nested loops that one `for` over several axes became."""
    yield loop
    for stmt in loop.body.stmts if loop.op == "for" else ():
        if stmt.op == "for" and stmt.span == loop.span:
            yield from _axes(stmt)


def _innermost_axis(loop: Stmt) -> Stmt:
    return [*_axes(loop)][-1]
