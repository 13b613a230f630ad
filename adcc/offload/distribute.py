"""Gives threads and vector lanes to the independent work in a serial loop.

for i in 0..n:                 for each batch of trips:
    y[p[i]] = f(x[i])    ==>       parallel for i in batch: held[i] = f(x[i])
                                   for i in batch: y[p[i]] = held[i]
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from adcc.ir.builder import Builder
from adcc.ir.dependence import Dependence
from adcc.ir.effects import REPORTS, SPECULATABLE, WRITES
from adcc.ir.messages import DIVISION_BY_ZERO
from adcc.ir.nodes import Block, Buffer, Order, Role, Stmt, Value, const
from adcc.ir.prune import prune
from adcc.ir.rewrite import Rewriter, loop_initials, pure_ancestors
from adcc.ir.stages import parallel_loop
from adcc.ir.survey import Survey
from adcc.ir.types import I64
from adcc.offload.cost import size, trip_count
from adcc.offload.fission import Parts, split_body, uses
from adcc.offload.partition import partition
from adcc.offload.tuning import Tuning
from adcc.offload.vectorise import static_trips

_FEWEST_TRIPS = 16
_LEAST_WORK = 16  # in a trip of a part that is worth a loop of its own
_WORK_PER_HELD_VALUE = 4
_MOST_HELD_BYTES = 512 << 10


def map_to_threads(tasks: Sequence[Block], tuning: Tuning) -> Block:
    """One stage that runs the tasks in turn. Their serial loops must start at constants."""
    b = Builder()
    temporaries = _unallocated(tasks)
    for temporary in temporaries:
        b.emit("allocate", temporary.shape, buffer=temporary)
    for task in tasks:
        if parallel_loop(task):
            _partition_if_it_runs(b, task, tuning)
        else:
            _Distributor(b, task, tuning).block(task)
    # Their extents were computed outside any task, and the buffers name those very values.
    extents = (extent for temporary in temporaries for extent in temporary.shape)
    sizing = dict.fromkeys(stmt for extent in extents for stmt in pure_ancestors(extent, lambda _: False))
    return prune(Block(stmts=[*sizing, *b.finish().stmts]))


def _partition_if_it_runs(b: Builder, task: Block, tuning: Tuning) -> None:
    """A version of a loop that this launch does not take costs nothing."""
    *prelude, loop = task.stmts
    guard = loop.body.stmts[0] if len(loop.body.stmts) == 1 else loop
    if guard.op != "if" or guard.blocks[1].stmts or guard.args[0].stmt not in prelude:
        return partition(b, task, tuning)
    inner = Stmt(
        "parallel", loop.args, (), (Block(loop.body.params, guard.body.stmts),), attr=loop.attr, span=loop.span
    )
    inner.note = loop.note
    copier = Rewriter(b)
    copier.prelude(task)
    quiet = [
        stmt for stmt in prelude if not any(part.op in REPORTS for part in Block(stmts=[stmt]).walk()) or stmt.results
    ]
    return b.branch(copier[guard.args[0]], lambda: _partition_if_it_runs(b, Block(stmts=[*quiet, inner]), tuning))


def _unallocated(tasks: Sequence[Block]) -> list[Buffer]:
    stmts = [stmt for task in tasks for stmt in task.walk() if stmt.buffer and stmt.buffer.role is Role.TEMPORARY]
    allocated = {stmt.target for stmt in stmts if stmt.op == "allocate"}
    return list(dict.fromkeys(stmt.target for stmt in stmts if stmt.target not in allocated))


class _Distributor(Rewriter):
    def __init__(self, b: Builder, stage: Block, tuning: Tuning) -> None:
        super().__init__(b)
        self.stage, self.tuning = stage, tuning

    @cached_property
    def dependence(self) -> Dependence:
        return Dependence(Survey(self.stage))

    def loop(self, stmt: Stmt) -> None:
        split = _Split(stmt, split_body(stmt, self.dependence)) if self.is_candidate(stmt) else None
        if split and split.is_worthwhile:
            split.build(self, self.tuning)
        else:
            super().loop(stmt)

    def is_candidate(self, loop: Stmt) -> bool:
        if loop.op != "for" or size(loop.body) < _LEAST_WORK or any(map(_shows_order, loop.body.walk())):
            return False
        trips = static_trips(*loop.args[:2])
        return self.dependence.survey.is_fixed(loop.args[1]) if trips is None else trips >= _FEWEST_TRIPS


class _Split:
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

    def build(self, outer: Rewriter, tuning: Tuning) -> None:
        b, loop, (index, *params) = outer.b, self.loop, self.loop.body.params
        start, stop = outer.all(loop.args[:2])
        length = self._batch_length(tuning)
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

            def independent(part: Sequence[Stmt]) -> None:
                trip = _Trip(self, buffers, first, Builder(), outer.copies)
                trip.b.span = loop.span
                trip.b.parallel([(first, last)], lambda position: trip.copy(part, position), [index.name])
                partition(b, trip.b.finish(), tuning, shares_nothing=True)

            def in_order(position: Value) -> None:
                trip = _Trip(self, buffers, first, b, outer.copies)
                trip.bind(params, map(b.read, carried))
                trip.copy(self.parts.ordered, position)
                trip.assign(carried, [trip.obtain(value) for value in loop.body.yields])

            if self.parts.before:
                independent(self.parts.before)
            b.span = loop.span
            b.loop(first, last, in_order, index.name, loop.order)
            if self.parts.after:
                independent(self.parts.after)

        batches = b.op("floordiv", b.op("add", trip_count(b, start, stop), length - 1), length)
        note = "only the statements that depend on other trips run in order"
        b.loop(const(0, I64), batches, batch, "batch", Order(loop.order.reverse)).note = note
        outer.bind(loop.results, map(b.read, carried))

    def _batch_length(self, tuning: Tuning) -> int:
        """Long enough to share among threads, and short enough that what is held stays in the cache."""
        if not self.held:
            return 1 << 30
        most = min(tuning.chunk_work, _MOST_HELD_BYTES // sum(value.dtype.numpy.itemsize for value in self.held))
        return min(1 << max(most, 1).bit_length() - 1, static_trips(*self.loop.args[:2]) or most + 1)


class _Trip(Rewriter):
    """Copies one part of one trip."""

    def __init__(
        self, split: _Split, buffers: dict[Value, Buffer], first: Value, b: Builder, copies: dict[Value, Value]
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
