"""Holds values at what they were for the unmoved inputs, so that differences see what a derivative sees.

One pass logs the values, and later passes read the log in their place. Holding a cut leaves out the path that it
cuts. Holding every decision gives the smooth piece of the program that the inputs lie on, whatever the step.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from adcc.adjoint.activity import ActivityGraph
from adcc.check.replay.instrument import Instrument, KernelEdit, Scope
from adcc.ir.nodes import Block, Buffer, Kernel, Role, Stmt, Value, const
from adcc.ir.ops import COMPARISONS
from adcc.ir.rewrite import Rewriter
from adcc.ir.types import BOOL, F64, I64
from adcc.runtime.storage import Storage

# Pages that are never touched cost nothing.
_MOST_VALUES = 1 << 26
_MOST_SITES = 1 << 20
_STEPPED = COMPARISONS | {"floor", "ceil", "round"}
_BENT = frozenset({"min", "max", "abs", "rem", "atan2"})


class Site(NamedTuple):
    """`lost` is the buffer, if this is a load from one that has no gradient."""

    stmt: Stmt
    kernel: str
    is_decision: bool
    lost: Buffer | None


class Log:
    """Always holds the cuts that the program asks for; also the loads from `lost` and, if asked, the decisions.

    `changes` counts how often each site would have differed from the log, and a `thawed` site is not held.
    """

    def __init__(self, lost: Collection[Buffer], *, decisions: bool) -> None:
        self.lost, self.decisions = lost, decisions
        self.sites: list[Site] = []
        self.numbers: dict[Stmt, int] = {}
        self.values = Storage.allocate(F64, (_MOST_VALUES,))
        self.cursor = Storage.allocate(I64, ())
        self.changes = Storage.allocate(I64, (_MOST_SITES,))
        self.thawed = Storage.allocate(BOOL, (_MOST_SITES,))

    @property
    def overflowed(self) -> bool:
        return bool(self.cursor.values >= _MOST_VALUES)

    def changed_decisions(self) -> list[int]:
        return [int(n) for n in np.flatnonzero(self.changes.values[: len(self.sites)]) if self.sites[n].is_decision]

    def choose(self, edit: KernelEdit) -> set[Stmt]:
        kernel = edit.kernel
        decided = decisions(kernel) if self.decisions and edit.scope in (Scope.PLAIN, Scope.CUSTOM) else []
        sites = [Site(stmt, kernel.name, True, None) for stmt in decided]
        if edit.scope is Scope.PLAIN:
            sites += [Site(stmt, kernel.name, False, None) for stmt in requested_cuts(kernel)]
            pairs = zip(edit.origin.kernel.buffers, kernel.buffers, strict=False)
            lost = {new: old for old, new in pairs if old in self.lost}
            loads = [stmt for stmt in kernel.walk() if stmt.op == "load" and stmt.target in lost]
            sites += [Site(stmt, kernel.name, False, lost[stmt.target]) for stmt in loads]
        for site in sites:
            if site.stmt not in self.numbers:
                self.numbers[site.stmt] = len(self.sites)
                self.sites.append(site)
        return {site.stmt for site in sites}


def requested_cuts(kernel: Kernel) -> list[Stmt]:
    """What `no_grad` and `stop_grad` detach."""
    primitives = {stmt.span for stmt in kernel.walk() if stmt.op == "custom"}
    return [
        stmt
        for stmt in kernel.walk()
        if stmt.op == "detach"
        and (source := stmt.args[0].stmt)
        and source.buffer is not None
        and (stmt.span not in primitives or stmt.span == source.span)
    ]


def decisions(kernel: Kernel) -> list[Stmt]:
    """The statements that are not smooth in a float from memory. The insides of `svd` and its like do not count."""
    moving = ActivityGraph(kernel.stages[0]).varied(lambda buffer: True)
    primitives = {stmt.span for stmt in kernel.walk() if stmt.op == "custom"}

    def decides(stmt: Stmt) -> bool:
        if stmt.op == "accumulate":
            return stmt.operator in ("min", "max") and stmt.target.dtype.is_float
        is_abrupt = stmt.op in _STEPPED or stmt.op in _BENT or (stmt.op == "cast" and not stmt.result.dtype.is_float)
        return is_abrupt and any(arg in moving for arg in stmt.args)

    return [stmt for stmt in kernel.walk() if decides(stmt) and stmt.span not in primitives]


def is_lossy(buffer: Buffer) -> bool:
    return buffer.dtype.is_float and not buffer.needs_grad and buffer.role is not Role.SCRATCH


class Freezer(Instrument):
    def __init__(self, log: Log, *, logs: bool) -> None:
        super().__init__()
        self.log, self.logs = log, logs

    def start(self) -> None:
        self.log.cursor.values.fill(0)
        self.log.changes.values[: len(self.log.sites)] = 0

    def rewrite(self, edit: KernelEdit) -> Block | None:
        chosen = self.log.choose(edit)
        return Holder(self, edit, chosen).run(edit.body) if chosen else None


class Holder(Rewriter):
    def __init__(self, freezer: Freezer, edit: KernelEdit, chosen: set[Stmt]) -> None:
        super().__init__()
        self.freezer, self.log, self.table, self.chosen = freezer, freezer.log, edit.table, chosen

    def custom(self, stmt: Stmt) -> None:
        Rewriter(self.b, self.copies).custom(stmt)

    def stmt(self, stmt: Stmt) -> None:
        if stmt not in self.chosen:
            super().stmt(stmt)
            return
        self.site = [const(self.log.numbers[stmt])]
        if stmt.op == "accumulate":
            indices = self.all(stmt.indices)
            old = self.b.load(stmt.target, indices)
            self.b.store(stmt.target, indices, self.bent(stmt.operator, old, self[stmt.args[-1]]))
            self.bind(stmt.results, [old] * len(stmt.results))
        elif stmt.op in _BENT:
            self.bind(stmt.results, [self.bent(stmt.op, *self.all(stmt.args))])
        else:
            super().stmt(stmt)
            self.bind(stmt.results, [self.held(self[stmt.result])])

    def bent(self, op: str, x: Value, y: Value | None = None) -> Value:
        """The piece of the operation that was taken. Ties go as the derivative rules have them."""
        b = self.b
        if y is None:
            above, below = (b.cast(b.op(test, x, 0), x.dtype) for test in ("gt", "lt"))
            return b.op("mul", x, self.held(b.op("sub", above, below)))
        if op in ("min", "max"):
            first_wins = b.op("or", b.op("lt" if op == "min" else "gt", x, y), b.op("ne", y, y))
            return b.op("select", self.held(first_wins), x, y)
        result = b.op(op, x, y)
        if op == "rem":
            quotient = b.op("round", b.op("div", b.op("sub", x, result), y))
            return b.op("add", result, b.op("scale", b.op("sub", quotient, self.held(quotient)), y))
        # atan2 jumps by a whole turn across the negative x axis.
        side = b.cast(b.op("lt", result, 0), x.dtype)
        turns = b.op("select", b.op("lt", y, 0), b.op("sub", side, self.held(side)), 0)
        return b.op("add", result, b.op("mul", turns, math.tau))

    def held(self, value: Value) -> Value:
        b, log = self.b, self.log
        position = [b.op("min", b.exchange(self.table(log.cursor), (), const(1, I64), "add"), _MOST_VALUES - 1)]
        if self.freezer.logs:
            b.store(self.table(log.values), position, b.cast(value, F64))
            return value
        logged = b.cast(b.load(self.table(log.values), position), value.dtype)
        b.accumulate(self.table(log.changes), self.site, b.cast(b.op("ne", logged, value), I64))
        return b.op("select", b.load(self.table(log.thawed), self.site), value, logged)
