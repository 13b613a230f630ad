"""Runs a slice, which has no checks, without a fault: an iteration that would fail only notes that, and soon ends."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from adcc.ir.nodes import TRUE, Apart, Block, Buffer, Const, Stmt, Value, const
from adcc.ir.ops import INTEGER_DIVISIONS
from adcc.ir.prune import prune
from adcc.ir.rewrite import Recomputer, Rewriter, loop_initials
from adcc.ir.types import I64
from adcc.offload.bounds import Prover
from adcc.offload.cost import trip_count

_MOST_WHILE_TRIPS = 1 << 16  # past a guard that the slice left out, a `while` may never end


class Cautious(Prover):
    """Copies a slice. Subclasses say what each iteration does around it, and can read `is_sound` at any point."""

    def __init__(self, sliced: Block) -> None:
        super().__init__(sliced)
        self.sliced, self.outer = sliced, sliced.stmts[-1]

    def task(self, runs: Callable[[Rewriter], Value], apart: Sequence[Buffer] = ()) -> Block:
        """The stage's first task must have checked what comes before the loop."""
        b = self.b
        Rewriter(b, self.copies).prelude(self.sliced)
        condition, names = runs(self), [index.name for index in self.outer.body.params]
        loop = b.parallel(self.bounds(self.outer), lambda *at: b.branch(condition, partial(self._start, at)), names)
        loop.attr = Apart(tuple(apart)) if apart else None
        return prune(b.finish())

    def _start(self, indices: Sequence[Value]) -> None:
        self._sound = self.b.variable(TRUE, "is_sound")
        self.bind(self.outer.body.params, indices)
        self.iteration(indices)

    def iteration(self, indices: Sequence[Value]) -> None:
        self.block(self.outer.body)

    @property
    def is_sound(self) -> Value:
        return self.b.read(self._sound)

    def require(self, condition: Value) -> Value:
        self.b.write(self._sound, self.b.op("and", self.is_sound, condition))
        return condition

    def can_reach(self, access: Stmt) -> Value:
        """Requires the access to be in bounds."""
        b, tests = self.b, []
        for axis in self.doubtful_axes(self.survey.sites[access]):
            index, extent = self[access.indices[axis]], Recomputer(b)[access.target.shape[axis]]
            tests += [b.op("ge", index, 0), b.op("lt", index, b.cast(extent, index.dtype))]
        return self.require(b.reduce("and", tests, TRUE))

    def stmt(self, stmt: Stmt) -> None:
        b = self.b
        if stmt.op == "load":
            load = partial(b.load, stmt.target, self.all(stmt.args))
            self.bind(stmt.results, [b.choose(self.can_reach(stmt), load, const(0, stmt.result.dtype))])
        elif stmt.op in INTEGER_DIVISIONS and not stmt.result.dtype.is_float:
            dividend, divisor = self.all(stmt.args)
            divisor = b.op("select", self.require(b.op("ne", divisor, 0)), divisor, 1)
            self.bind(stmt.results, [b.op(stmt.op, dividend, divisor)])
        elif stmt.op == "fetch" and not stmt.target.shape:  # a loop that ended early has not saved it
            fetch = partial(b.emit, "fetch", self.all(stmt.args), [stmt.result.dtype], buffer=stmt.buffer)
            self.bind(stmt.results, [b.choose(self.is_sound, lambda: fetch().result, const(0, stmt.result.dtype))])
        else:
            super().stmt(stmt)

    def loop(self, stmt: Stmt) -> None:
        if stmt.op == "for" and all(isinstance(end, Const) for end in stmt.args[:2]):
            return super().loop(stmt)
        b = self.b
        carried = [b.variable(self[value]) for value in loop_initials(stmt)]
        trips = trip_count(b, *self.all(stmt.args[:2])) if stmt.op == "for" else None

        def counted(count: Value) -> Value:
            assert trips is not None
            start, done = self[stmt.args[0]], b.op("add", count, 1)
            step = b.op("sub", trips, done) if stmt.order.reverse else count
            index = b.op("add", b.cast(step, start.dtype), start)
            self.assign(carried, self.inline(stmt.body, index, *map(b.read, carried)))
            return b.op("and", b.op("lt", done, trips), self.is_sound)

        def tested(count: Value) -> Value:
            go, *updates = self.inline(stmt.body, count, *map(b.read, carried))
            self.assign(carried, updates)
            self.require(b.op("lt", count, _MOST_WHILE_TRIPS))
            return b.op("and", go, self.is_sound)

        go = self[stmt.args[0]] if trips is None else b.op("gt", trips, const(0, I64))
        b.repeat(b.op("and", go, self.is_sound), tested if trips is None else counted)
        return self.bind(stmt.results, map(b.read, carried))
