"""A kernel's adjoint as Taichi makes it, mistakes included. It differs from adcc's in these ways:

- Loads find whatever memory holds now. Writes to memory that has no gradient are made again.
- A kernel that returns a value does so before it starts on the way back.
- Every atomic is a sum, and a zero adjoint is multiplied like any other.
- The outermost loops take their trips in the forward order, and so do the inner loops of one body among themselves.
- Inner loops lose some values, and some parts of gradients; `loops.py` says which.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from adcc.adjoint.activity import ActivityGraph
from adcc.adjoint.replay import Logged
from adcc.adjoint.reverse import _Sweeper
from adcc.adjoint.rules import Chain
from adcc.adjoint.spectral.turns import add_turns
from adcc.check.portability.ledger import Ledger
from adcc.check.portability.loops import Loops, loops_in
from adcc.check.portability.rules import Problem
from adcc.check.portability.slopes import SINGULAR, SLOPES
from adcc.check.portability.written import original
from adcc.ir.effects import ACCESSES, REPORTS, WRITES
from adcc.ir.nodes import Block, Buffer, Const, Order, Role, Stmt, Value, const
from adcc.ir.prune import prune
from adcc.ir.rewrite import Rewriter
from adcc.ir.spectrum import Spectrum
from adcc.ir.types import F64
from adcc.runtime.program import Program

_SLOTS_FOR_A_STATEMENT = 8
_DIAGONAL = 1e-5  # Taichi's 2x2 `svd` takes a smaller entry for zero


class TaichiAdjoint:
    """`program` runs it as an ordinary launch, on one thread."""

    def __init__(self, forward: Program) -> None:
        kernel, self.loops = original(forward), Loops(forward)
        self.name, self.returns = kernel.name, bool(kernel.results)
        self.ledger = Ledger(_SLOTS_FOR_A_STATEMENT * (1 + sum(1 for _ in self.loops.body.walk())))
        buffers = (*kernel.buffers, self.ledger.buffer)
        adjoint = replace(kernel, buffers=buffers, stages=(prune(_Outer(self).reverse()),), results=())
        fields = forward.fields | {self.ledger.buffer: self.ledger.storage}
        self.program = Program(adjoint, fields, forward.pipeline.options)


def _has_gradient(buffer: Buffer) -> bool:
    return buffer.needs_grad and buffer.role is not Role.SCRATCH


class _Outer(Rewriter):
    """Copies the code around the units, which Taichi runs as it stands."""

    def __init__(self, adjoint: TaichiAdjoint) -> None:
        super().__init__()
        self.adjoint, self.loops = adjoint, adjoint.loops
        self.outermost: Stmt | None = None

    def reverse(self) -> Block:
        body = self.loops.body
        if self.loops.has_outermost_loops:
            self.block(Block(stmts=[stmt for stmt in body.stmts if stmt.op != "for"]))
            for self.outermost in reversed(list(loops_in(body))):
                self.block(Block(stmts=[self.outermost]))
        else:
            self.unit(body)
        return self.b.finish()

    def stmt(self, stmt: Stmt) -> None:
        if stmt.op != "for":
            return None if stmt.op in REPORTS else super().stmt(stmt)
        enter = self.unit if self.loops.is_unit(stmt.body) else self.inline
        order = Order(reverse=self.outermost is not None and stmt.span != self.outermost.span)
        start, stop = self.all(stmt.args[:2])
        self.b.loop(start, stop, lambda index: enter(stmt.body, index), order=order)
        return None

    def unit(self, body: Block, *indices: Value) -> None:
        _Unit(self, body).run_both_ways(indices)


class _Unit(_Sweeper):
    def __init__(self, outer: _Outer, body: Block) -> None:
        turned = add_turns(Block(stmts=body.stmts))
        self.body = Block(body.params[:1], turned.stmts)
        self.written, self.loops, self.ledger = body, outer.loops, outer.adjoint.ledger
        flow = ActivityGraph(self.body)
        super().__init__(outer.b, outer.copies, flow.varied(_has_gradient) & flow.useful(_has_gradient), Logged(), ())
        self.has_gradient, self.kernel, self.returns = _has_gradient, outer.adjoint.name, outer.adjoint.returns
        in_loops = (stmt for loop in loops_in(self.body) for stmt in loop.body.walk())
        self.stale = {stmt: found for stmt in in_loops if (found := self.loops.from_last_trip(stmt))[0]}
        self.is_first_sweep = True  # inner blocks are recomputed once more on the way back
        self.trip_depth = -1  # of the body of the innermost loop that is being reversed

    def problem(self, rule: str, stmt: Stmt, name: str = "") -> Problem:
        return Problem(rule, stmt.span, self.kernel, {"name": name})

    def run_both_ways(self, indices: Sequence[Value]) -> None:
        for stmt in self.body.walk():
            if stmt.op == "for":
                self.ledger.set(self.b, stmt, const(0, F64))
        self.sweep(self.body, indices)

    # The forward sweep

    def stmt(self, stmt: Stmt) -> None:
        if stmt.op not in WRITES:
            super().stmt(stmt)
        elif self.is_first_sweep and not stmt.target.needs_grad and stmt.target.role is not Role.SCRATCH:
            Rewriter.stmt(self, stmt)
        else:
            self.bind(stmt.results, [self.b.load(stmt.target, self.all(stmt.indices)) for _ in stmt.results])
        for value in self.stale[stmt][0] if stmt in self.stale and self.is_first_sweep else ():
            self.ledger.set(self.b, (stmt, value), self[value])

    def loop(self, stmt: Stmt) -> None:
        self.count_pushes(stmt)
        super().loop(stmt)

    def loop_with_history(self, stmt: Stmt) -> None:
        self.count_pushes(stmt)
        super().loop_with_history(stmt)

    def count_pushes(self, loop: Stmt) -> None:
        """A stack has an entry for each trip, and two more for each time that a carried variable is made."""
        if self.is_first_sweep and loop.op == "for":
            b, (start, stop) = self.b, self.all(loop.args[:2])
            trips = b.op("max", b.cast(b.op("sub", stop, start), F64), 0)
            self.ledger.set(b, loop, total := b.op("add", self.ledger.get(b, loop), trips))
            self.ledger.note(b, self.problem("stack", loop), b.op("add", total, 2 if loop.results else 1))

    # The return sweep

    def back(self, stmt: Stmt) -> None:
        self.is_first_sweep = False
        if stmt in self.stale and (bar := self.bar_of(stmt)) is not None:
            self.back_from_last_trip(stmt, bar)
        elif not self.returns:
            super().back(stmt)

    def back_from_last_trip(self, stmt: Stmt, bar: Value) -> None:
        b, (values, name) = self.b, self.stale[stmt]
        own = self.all(values)
        last = [b.cast(self.ledger.get(b, (stmt, value)), value.dtype) for value in values]
        for was, now in zip(own, last, strict=True):
            matters = b.op("and", b.op("ne", was, now), b.op("ne", bar, 0))
            self.ledger.note(b, self.problem("last-trip", stmt, name), matters)
        self.copies.update(zip(values, last, strict=True))
        super().back(stmt)
        self.copies.update(zip(values, own, strict=True))

    def bar_of(self, stmt: Stmt) -> Value | None:
        if stmt.op in ACCESSES and stmt.op != "load":
            return const(1, F64) if _has_gradient(stmt.target) else None
        return self.bar(stmt.result)

    def back_operation(self, stmt: Stmt) -> None:
        b, bar = self.b, self.bar(stmt.result)
        if bar is None:
            return
        chain = Chain(b, self.all(stmt.args), self[stmt.result], bar, forward=False)
        for arg, rule in zip(stmt.args, SLOPES[stmt.op], strict=True):
            if rule and arg in self.active:
                self.contribute(arg, amount := rule(chain))
                if stmt.op in SINGULAR and not (stmt.op == "div" and isinstance(stmt.args[1], Const)):
                    was_finite, is_finite = (b.op("lt", b.op("abs", value), math.inf) for value in (bar, amount))
                    self.ledger.note(b, self.problem("singular", stmt), b.op("and", was_finite, b.op("not", is_finite)))

    def back_loop(self, stmt: Stmt) -> None:
        outer, self.trip_depth = self.trip_depth, self.b.depth + 1
        super().back_loop(stmt)
        self.trip_depth = outer

    def contribute(self, value: Value, amount: Value | None) -> None:
        """An adjoint starts from zero in the block of its first term, so once on each trip if that is in a loop."""
        is_first = amount is not None and value in self.active and value not in self.bars
        restarts = is_first and self.depths[value] < self.trip_depth <= self.b.depth
        if restarts and value.stmt and not self.loops.sums_over_trips(value, self.written, self.b.span):
            bar = self.bars[value] = self.b.variable(const(0, value.dtype), depth=self.depths[value])
            self.ledger.note(self.b, self.problem("outer-value", value.stmt), self.b.op("ne", self.b.read(bar), 0))
            self.b.write(bar, const(0, value.dtype))
        super().contribute(value, amount)

    def back_custom(self, stmt: Stmt) -> None:
        """A 2x2 decomposition has a branch for diagonal matrices, in which its vectors are constants."""
        if isinstance(stmt.attr, Spectrum) and stmt.attr.size == 2:
            b, (values, (shear,), rows) = self.b, stmt.attr.split(stmt.results)
            entry = b.op("mul", b.op("sub", *self.all(values)), b.op("mul", *self.all(rows[-1])))
            is_svd = stmt.attr.factors == 2
            is_diagonal = b.op("le", b.op("abs", entry), _DIAGONAL if is_svd else 0)
            if (bar := self.bar(shear)) is not None:
                b.write(self.bars[shear], b.op("select", is_diagonal, const(0 if is_svd else math.nan, bar.dtype), bar))
                self.ledger.note(b, self.problem("diagonal", stmt, "`svd`" if is_svd else "`sym_eig`"), is_diagonal)
        super().back_custom(stmt)
