"""Runs a serial loop a batch of trips at a time, so that only the statements that depend on other trips keep order.

for i in 0..n:                 for each batch of trips:
    y[p[i]] = f(x[i])    ==>       in any order, for i in batch: held[i] = f(x[i])
                                   for i in batch: y[p[i]] = held[i]
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from adcc.ir.builder import Builder
from adcc.ir.dependence import Dependence
from adcc.ir.effects import SPECULATABLE, WRITES
from adcc.ir.messages import DIVISION_BY_ZERO
from adcc.ir.nodes import Block, Buffer, Order, Role, Stmt, Value, const
from adcc.ir.rewrite import Rewriter, loop_initials
from adcc.ir.types import I64
from adcc.offload.cost import size, trip_count
from adcc.offload.fission import Parts, split_body, uses

_LEAST_WORK = 16  # in a trip of a part that is worth a loop of its own
_WORK_PER_HELD_VALUE = 4

# Builds a loop in any order from the first index to the last. The body takes a builder and an index.
Unordered = Callable[[Value, Value, Callable[[Builder, Value], None]], None]


def worthwhile_split(loop: Stmt, dependence: Callable[[], Dependence]) -> Split | None:
    """Of a `for` loop that starts at a constant."""
    if size(loop.body) < _LEAST_WORK or any(map(_shows_order, loop.body.walk())):
        return None
    split = Split(loop, split_body(loop, dependence()))
    return split if split.is_worthwhile else None


class Split:
    """`held` has the values that one part leaves in memory for a later one."""

    def __init__(self, loop: Stmt, parts: Parts) -> None:
        self.loop = loop
        before, ordered, after = parts
        if ordered:
            before, after = (part if _work(part) >= _LEAST_WORK else [] for part in (before, after))
            elsewhere = {*before, *after}
            ordered = [stmt for stmt in loop.body.stmts if stmt not in elsewhere]
        self.parts = Parts(before, ordered, after)
        self.home = {stmt: part for part in self.parts for stmt in part}
        self.cheap = self._cheap_to_repeat()
        needs = [(value, self.home[stmt]) for stmt in loop.body.stmts for value in uses(stmt)]
        needs += [(value, ordered) for value in loop.body.yields]
        self.held = dict.fromkeys(
            value
            for value, part in needs
            if value.stmt in self.home and self.home[value.stmt] is not part and value.stmt not in self.cheap
        )
        self.is_worthwhile = _work(before + after) >= _LEAST_WORK + _WORK_PER_HELD_VALUE * len(self.held)

    def _cheap_to_repeat(self) -> set[Stmt]:
        """Arithmetic on the loop's index, and loads that it addresses."""
        written = {stmt.buffer for stmt in self.loop.body.walk() if stmt.op in WRITES}
        indexing: set[Stmt] = set()
        loads: set[Stmt] = set()
        for stmt in self.loop.body.stmts:
            inner = [arg for arg in stmt.args if arg.stmt in self.home or arg in self.loop.body.params[1:]]
            if all(arg.stmt in indexing for arg in inner):
                if stmt.op == "load" and stmt.buffer not in written:
                    loads.add(stmt)
                elif stmt.op in SPECULATABLE and not stmt.result.dtype.is_float:
                    indexing.add(stmt)
        return indexing | loads

    def build(self, outer: Rewriter, length: int, unordered: Unordered, note: str) -> None:
        b, loop, (index, *params) = outer.b, self.loop, self.loop.body.params
        start, stop = outer.all(loop.args[:2])
        buffers = {v: Buffer(f"{v.name or 'value'}.held", v.dtype, [const(length)], Role.TEMPORARY) for v in self.held}
        for buffer in buffers.values():
            b.emit("allocate", buffer.shape, buffer=buffer)
        initial = outer.all(loop_initials(loop))
        carried = [b.variable(value, param.name) for value, param in zip(initial, params, strict=True)]

        def batch(number: Value) -> None:
            offset = b.op("add", b.op("mul", number, length), b.cast(start, I64))
            first = b.cast(offset, index.dtype)
            left = b.op("sub", b.cast(stop, I64), offset)  # `offset + length` could wrap
            last = b.cast(b.op("add", offset, b.op("min", left, length)), index.dtype)

            def independent(part: Sequence[Stmt], builder: Builder, position: Value) -> None:
                _Trip(self, buffers, first, builder, outer.copies).copy(part, position)

            def in_order(position: Value) -> None:
                trip = _Trip(self, buffers, first, b, outer.copies)
                trip.bind(params, map(b.read, carried))
                trip.copy(self.parts.ordered, position)
                trip.assign(carried, [trip.obtain(value) for value in loop.body.yields])

            if self.parts.before:
                unordered(first, last, partial(independent, self.parts.before))
            b.span = loop.span
            b.loop(first, last, in_order, index.name, loop.order)
            if self.parts.after:
                unordered(first, last, partial(independent, self.parts.after))

        batches = b.op("floordiv", b.op("add", trip_count(b, start, stop), length - 1), length)
        b.loop(const(0, I64), batches, batch, "batch", Order(loop.order.reverse)).note = note
        outer.bind(loop.results, map(b.read, carried))


class _Trip(Rewriter):
    """Copies one part of one trip."""

    def __init__(
        self, split: Split, buffers: dict[Value, Buffer], first: Value, b: Builder, copies: dict[Value, Value]
    ) -> None:
        super().__init__(b, dict(copies))
        self.split, self.buffers, self.first = split, buffers, first

    def copy(self, part: Sequence[Stmt], position: Value) -> None:
        self.copies[self.split.loop.body.params[0]] = position
        self.slot = self.b.op("sub", position, self.first)
        for stmt in part:
            self.b.span = stmt.span
            self.copy_one(stmt)
            for value in filter(self.buffers.__contains__, stmt.results):
                self.b.store(self.buffers[value], (self.slot,), self[value])

    def copy_one(self, stmt: Stmt) -> None:
        for value in uses(stmt):
            self.obtain(value)
        self.stmt(stmt)

    def obtain(self, value: Value) -> Value:
        if value.stmt is not None and value.stmt in self.split.home and value not in self.copies:
            if value in self.buffers:
                self.bind([value], [self.b.load(self.buffers[value], (self.slot,))])
            else:
                self.copy_one(value.stmt)
        return self[value]


def _shows_order(stmt: Stmt) -> bool:
    """Prints, warnings and asserts must come in the order of the trips."""
    if stmt.op == "check":
        return stmt.message.level != "error" or stmt.message.code not in ("out-of-bounds", DIVISION_BY_ZERO.code)
    return stmt.op == "print"


def _work(stmts: Sequence[Stmt]) -> int:
    return size(Block(stmts=stmts))
