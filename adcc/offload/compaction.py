"""Compaction: the iterations that take a long branch are listed first, and then run side by side.

    lanes for i:                     lanes for i:
      if wet[i]: search(i)    ==>      if wet[i]: append i to the list
      else: rest(i)                    else: rest(i)
                                     lanes for i in the list: search(i)

Otherwise a vector with one such lane costs as much as a full one.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from adcc.ir.effects import ACCESSES, LOOPS, OBSERVABLE, WRITES
from adcc.ir.nodes import FALSE, TRUE, Block, Buffer, Lanes, Role, Stmt, Value, const
from adcc.ir.rewrite import Rewriter
from adcc.ir.types import I32, I64
from adcc.offload.cost import statement_cost, trip_count
from adcc.offload.spaces import Ends
from adcc.offload.uniformity import Uniformity
from adcc.offload.vectorise import memory_stride, static_trips

NOTE = "only the iterations that take the long branch"
_LEAST_WORK = 200
_WORK_PER_ACCESS = 24  # that was contiguous, and is now made lane by lane
_GUESSED_TRIPS = 32
_BATCH = 2048


class Compaction(NamedTuple):
    """`before` ends with the `condition`, which is `taken` on the way to the long branch."""

    condition: Value
    taken: bool
    before: list[Stmt]
    after: list[Stmt]

    def build(self, copier: Rewriter, index: Value, ends: Ends, width: int) -> Stmt:
        """In place of a loop over lanes. Returns the loop over batches."""
        b, (start, stop) = copier.b, ends
        listed = Buffer(f"{index.name}.listed", index.dtype, [const(_BATCH)], Role.TEMPORARY)
        count = Buffer("listed", I32, (), Role.TEMPORARY)

        def rest(holds: bool) -> None:
            copier.copies[self.condition] = TRUE if holds else FALSE
            copier.block(Block(stmts=self.after))

        def sort(position: Value) -> None:
            copier.inline(Block([index], self.before), position)
            sides = [lambda: b.store(listed, [b.exchange(count, (), const(1), "add")], position)]
            sides.insert(self.taken, partial(rest, not self.taken))
            b.branch(copier[self.condition], *sides)

        def resume(slot: Value) -> None:
            quiet = [stmt for stmt in self.before if stmt.op not in OBSERVABLE]
            copier.inline(Block([index], quiet), b.load(listed, [slot]))
            rest(self.taken)

        def lanes(first: Value, last: Value, name: str, body: Callable[[Value], None]) -> Stmt:
            return b.region("lanes", [first, last], [Value(first.dtype, name)], body, Lanes(width, False))

        def batch(number: Value) -> None:
            first = b.op("add", b.op("mul", number, _BATCH), b.cast(start, I64))
            last = b.op("add", first, b.op("min", b.op("sub", b.cast(stop, I64), first), _BATCH))
            b.store(count, (), const(0))
            lanes(b.cast(first, index.dtype), b.cast(last, index.dtype), index.name, sort)
            lanes(const(0), b.load(count, ()), "slot", resume).note = NOTE

        for buffer in (listed, count):
            b.emit("allocate", buffer.shape, buffer=buffer)
        batches = b.op("floordiv", b.op("add", trip_count(b, start, stop), _BATCH - 1), _BATCH)
        return b.loop(const(0, I64), batches, batch, "batch")


def find_compaction(body: Block, uniformity: Uniformity) -> Compaction | None:
    sides = [(stmt, k == 0, side) for stmt in body.stmts if stmt.op == "if" for k, side in enumerate(stmt.blocks)]
    sides = [(stmt, taken, side) for stmt, taken, side in sides if any(inner.op in LOOPS for inner in side.walk())]
    if not sides:
        return None
    branch, taken, side = max(sides, key=lambda found: _work(found[2]))
    condition = branch.args[0]
    if condition.stmt not in body.stmts or condition.stmt is None or not uniformity.follows_data(condition):
        return None
    cut = body.stmts.index(condition.stmt) + 1
    before = body.stmts[:cut]
    contiguous = _total(body, lambda s: s.op in ACCESSES and memory_stride(s, uniformity, usual=True) == 1)
    if not _can_repeat(before) or _work(side) < max(_LEAST_WORK, _WORK_PER_ACCESS * contiguous):
        return None
    return Compaction(condition, taken, before, body.stmts[cut:])


def _can_repeat(stmts: list[Stmt]) -> bool:
    """Whether they give the same values a second time, with their own effects left out."""
    written = {stmt.buffer for stmt in stmts if stmt.op in WRITES}
    for stmt in Block(stmts=stmts).walk():
        is_effect = stmt.op in OBSERVABLE and (stmt.results or stmt not in stmts)
        if is_effect or stmt.op in LOOPS or stmt.op == "save" or (stmt.op == "load" and stmt.buffer in written):
            return False
    return True


def _work(block: Block) -> int:
    return _total(block, statement_cost)


def _total(block: Block, cost: Callable[[Stmt], int]) -> int:
    """Over one run of the block."""
    total = 0
    for stmt in block.stmts:
        trips = (stmt.op == "for" and static_trips(*stmt.args[:2])) or (_GUESSED_TRIPS if stmt.op in LOOPS else 1)
        total += cost(stmt) + trips * sum(_total(inner, cost) for inner in stmt.blocks)
    return total
