"""Computes the terms of a parallel loop's sums in another task, for any one trip of the loops around them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

from adcc.ir.builder import Builder
from adcc.ir.effects import LOOPS, OBSERVABLE, STACK_ACCESSES
from adcc.ir.nodes import Apart, Block, Buffer, Role, Stmt, Value, const
from adcc.ir.ops import ELEMENTARY
from adcc.ir.prune import prune
from adcc.ir.ranges import Ranges
from adcc.ir.rewrite import Recomputer, Rewriter, Speculator, loop_bounds
from adcc.ir.types import I64
from adcc.offload.cuda.rows import position, volume
from adcc.offload.spaces import Ends, Space

_UNKNOWN = "unknown"  # names the buffers that stand for what another task cannot have


class Nest(Space):
    """A stage, and the values that its loop has to hold in memory for the tasks that follow it."""

    def __init__(self, stage: Block) -> None:
        super().__init__(stage)
        self.held: dict[Buffer, Value] = {}
        self._buffers: dict[Value, Buffer] = {}

    @cached_property
    def _for_host(self) -> Ranges:
        return Ranges(self.survey, self.survey.host_knows)

    def has_hull(self, counter: Value) -> bool:
        """Whether the host can tell a range that every run of its loop stays within, and that few fall far short of."""
        ends = self.survey.counters.get(counter)
        if ends is None or all(map(self.survey.host_knows, ends)):
            return ends is not None
        low, high = self._for_host.bounds(self.survey.form(counter))
        if low is None or high is None or not all(self.leaves(end) <= self.survey.counters.keys() for end in ends):
            return False
        is_plain = all(self._for_host.limit(end, sign) == self.survey.form(end) for end in ends for sign in (1, -1))
        return is_plain and all(self._for_host.fits(end, counter.dtype) for end in (low, high + 1))

    def hulls(self, b: Builder, counters: Sequence[Value]) -> list[Ends]:
        fixed, found = Speculator(b), []
        for counter in counters:
            start, stop = self.survey.counters[counter]
            if self.survey.host_knows(start) and self.survey.host_knows(stop):
                found.append((fixed[start], fixed[stop]))
                continue
            low, high = self._for_host.bounds(self.survey.form(counter))
            assert low is not None and high is not None
            start, stop = (b.cast(end.build(b, fixed.__getitem__), counter.dtype) for end in (low, high + 1))
            found.append((start, stop))
        return found

    def memory_for(self, value: Value) -> Buffer | None:
        """With an element for each trip of the loops around the value, unless that could be very many."""
        counters = self.around[value]
        if value not in self._buffers and all(map(self.has_hull, counters)) and self.can_hold(value):
            b = Builder()
            size = volume(b, self.hulls(b, counters))
            self._buffers[value] = Buffer(f"{value.name or 'value'}.held", value.dtype, [size], Role.TEMPORARY)
        return self._buffers.get(value)

    def place_of(self, value: Value, copier: Rewriter) -> list[Value]:
        counters = self.around[value]
        return [position(copier.b, self.hulls(copier.b, counters), copier.all(counters))]

    def task(self, build: Callable[[Recomputer], Stmt], note: str, *, checks: bool = False) -> Block | None:
        """What comes before the loop, and the parallel loop that is built. None if that needs what it cannot have."""
        before = Rewriter()
        quiet = [stmt for stmt in self.stage.stmts[:-1] if checks or OBSERVABLE.isdisjoint(_ops(stmt))]
        before.prelude(Block(stmts=[*quiet, self.loop]))
        loop = build(Recomputer(before.b, before.copies))
        stage = prune(before.b.finish())
        used = dict.fromkeys(stmt.target for stmt in stage.walk() if stmt.buffer)
        if any(buffer.role is Role.TEMPORARY and buffer.name == _UNKNOWN for buffer in used):
            return None
        loop.note, loop.attr = note, Apart(tuple(used))
        self.held |= {buffer: value for value, buffer in self._buffers.items() if buffer in used}
        return stage


class Trip(Rewriter):
    """Copies the loop's body without its effects, and takes one trip of the `loops`, whose counters must be bound.

    For a task that `follows` the loop, values may be held. One that comes first has to make the checks itself.
    """

    def __init__(self, nest: Nest, outer: Rewriter, loops: Sequence[Stmt], *, follows: bool) -> None:
        super().__init__(outer.b, dict(outer.copies))
        self.nest, self.loops, self.follows = nest, loops, follows
        self.counters = {index for loop in loops for index, _, _ in loop_bounds(loop)}
        self.instead: dict[Stmt, Callable[[Stmt], object]] = {}
        self.is_done = False

    def stmt(self, stmt: Stmt) -> None:
        nest = self.nest
        is_outside = bool(stmt.results) and not self.counters <= set(nest.around[stmt.result])
        if self.is_done:
            self.without(stmt.results)
        elif stmt in self.instead:
            self.instead[stmt](stmt)
        elif stmt in self.loops:
            self.one_trip(stmt)
        elif stmt.op == "check" and stmt.message.level == "error" and not self.follows:
            super().stmt(stmt)
        elif (
            stmt.op in OBSERVABLE | STACK_ACCESSES
            or (stmt.op == "load" and not nest.is_unwritten(nest.survey.sites[stmt]))
            or (stmt.op in LOOPS and is_outside)
            or (stmt.op in ELEMENTARY and is_outside and self.follows and nest.memory_for(stmt.result))
        ):
            self.from_memory(stmt.results)
        else:
            super().stmt(stmt)

    def one_trip(self, loop: Stmt) -> None:
        b, (counter, *carried), (start, stop) = self.b, loop.body.params, loop.args[:2]
        self.without([*carried, *loop.results])
        if self.nest.survey.host_knows(start) and self.nest.survey.host_knows(stop):
            return self.block(loop.body)
        is_within = b.op("and", b.op("le", self[start], self[counter]), b.op("lt", self[counter], self[stop]))
        return b.branch(is_within, lambda: self.block(loop.body))

    def from_memory(self, values: Sequence[Value]) -> None:
        for value in values:
            is_on_path = self.follows and set(self.nest.around[value]) <= self.counters
            buffer = self.nest.memory_for(value) if is_on_path else None
            if buffer is None:
                self.without([value])
            else:
                self.bind([value], [self.b.load(buffer, self.nest.place_of(value, self))])

    def without(self, values: Sequence[Value]) -> None:
        for value in values:
            self.copies[value] = self.b.load(Buffer(_UNKNOWN, value.dtype, [const(1, I64)], Role.TEMPORARY), [const(0)])


def _ops(stmt: Stmt) -> set[str]:
    return {inner.op for inner in Block(stmts=[stmt]).walk()}
