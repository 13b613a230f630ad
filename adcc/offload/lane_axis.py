"""Chooses what runs in vector lanes by what the innermost loops then cost: one of the loop's axes, or those loops."""

from __future__ import annotations

import math
from collections.abc import Sequence

from adcc.ir.builder import Builder
from adcc.ir.effects import ACCESSES, LOOPS
from adcc.ir.nodes import Block, Stmt, Value
from adcc.ir.rewrite import Rewriter, loop_bounds
from adcc.offload.batches import Split
from adcc.offload.cost import GUESSED_TRIPS, statement_cost
from adcc.offload.inner_lanes import splittable_loops, vectorisable_loops, vectorise_loops
from adcc.offload.packing import uses_if_packed
from adcc.offload.privatise import has_lane_copies
from adcc.offload.spaces import Space, rebuild_loop
from adcc.offload.tiles import shared_loads
from adcc.offload.tuning import Tuning
from adcc.offload.uniformity import Uniformity
from adcc.offload.vectorise import memory_stride, register_lanes

# In vector operations.
_GATHER_PER_LANE, _SCATTER_PER_LANE, _SUM_OF_LANES = 2, 3, 10
_WORTH_A_CHANGE = 0.9


def choose_lanes(space: Space, tuning: Tuning) -> Block:
    """The stage with the lanes' axis last and the best for tiles before it, or with `lanes` loops inside."""
    axes = space.axes if space.loop.attr is None else space.axes[-1:]
    costs = {axis: _Cost(space, axis, tuning).of_all() for axis in axes}
    best = min(costs, key=lambda axis: costs[axis] * (0.99 if axis is space.axes[-1] else 1))
    inner = vectorisable_loops(space, tuning.vector_bits)
    splits = splittable_loops(space, inner) if _is_scattered(space, best) else {}
    if (inner or splits) and _cost_inside(space, space.loop.body, inner, splits, tuning) < _WORTH_A_CHANGE * costs[
        best
    ]:
        return vectorise_loops(space.stage, inner, splits, tuning.vector_bits)
    order = [axis for axis in space.axes if axis is not best]
    if len(order) > 1 and space.loop.attr is None:
        row = max(reversed(order), key=lambda axis: shared_loads(space, axis, best) * (space.trips(axis) >= 4))
        order.sort(key=lambda axis: axis is row)
    return _permuted(space, [*order, best])


def _is_scattered(space: Space, axis: Value) -> bool:
    """Whether lanes along the axis would gather or scatter."""
    uniformity, accesses = Uniformity(space.loop.body, axis), (s for s in space.loop.body.walk() if s.op in ACCESSES)
    return any(memory_stride(access, uniformity, usual=True) is None for access in accesses)


def _permuted(space: Space, order: Sequence[Value]) -> Block:
    if tuple(order) == space.axes:
        return space.stage

    def body(b: Builder, *indices: Value) -> None:
        copier = Rewriter(b)
        copier.bind(order, indices)
        copier.block(space.loop.body)

    bounds = {index: (start, stop) for index, start, stop in loop_bounds(space.loop)}
    return rebuild_loop(space.loop, [bounds[axis] for axis in order], [axis.name for axis in order], body)


def _runs(space: Space, stmt: Stmt) -> float:
    return space.trips(stmt.body.params[0]) if stmt.op == "for" else GUESSED_TRIPS if stmt.op in LOOPS else 1


def _cost_inside(
    space: Space, block: Block, inner: dict[Stmt, int], splits: dict[Stmt, Split], tuning: Tuning
) -> float:
    """Of one run of the block, if only the `inner` loops and parts of the `splits` are in lanes."""
    total = 0.0
    for stmt in block.stmts:
        if stmt in inner:
            cost = _Cost(space, stmt.body.params[0], tuning, stmt)
            total += cost.of_all() * _runs(space, stmt) + _SUM_OF_LANES * len(stmt.results)
        elif split := splits.get(stmt):
            cost, (before, ordered, after) = _Cost(space, stmt.body.params[0], tuning, stmt), split.parts
            in_order = _cost_inside(space, Block(stmts=ordered), {}, {}, tuning) + len(split.held)
            total += (cost.block(Block(stmts=before + after)) / cost.lanes + in_order) * _runs(space, stmt)
        else:
            total += 1 if stmt.op in ACCESSES else statement_cost(stmt)
            total += sum(_cost_inside(space, part, inner, splits, tuning) for part in stmt.blocks) * _runs(space, stmt)
    return total


class _Cost:
    """Of one iteration of a loop whose `index` runs in lanes."""

    def __init__(self, space: Space, index: Value, tuning: Tuning, loop: Stmt | None = None) -> None:
        self.space, self.index, self.tuning, self.loop = space, index, tuning, loop or space.loop
        self.lanes = register_lanes(self.loop, tuning.vector_bits)
        self.uniformity = Uniformity(self.loop.body, index)

    def of_all(self) -> float:
        trips = max(self.space.trips(self.index), 1)
        return self.block(self.loop.body) * math.ceil(trips / self.lanes) / trips

    def block(self, block: Block) -> float:
        total = 0.0
        for stmt in block.stmts:
            total += self.access(stmt) if stmt.op in ACCESSES else statement_cost(stmt)
            is_ragged = stmt.op in LOOPS and self.uniformity.diverges(stmt)
            total += sum(map(self.block, stmt.blocks)) * _runs(self.space, stmt) * (2 if is_ragged else 1)
        return total

    def access(self, stmt: Stmt) -> float:
        space, stride = self.space, memory_stride(stmt, self.uniformity, usual=True)
        site, is_outer = space.survey.sites[stmt], self.loop is space.loop and space.loop.attr is None
        if stride == 0 and stmt.op == "accumulate":
            return 2 if self.loop is space.loop and has_lane_copies(space, site, self.index) else _SUM_OF_LANES
        if stride in (0, 1):
            return 1 + (stmt.op == "accumulate")
        one_by_one = self.lanes * (_GATHER_PER_LANE if stmt.op == "load" else _SCATTER_PER_LANE)
        if is_outer and (uses := uses_if_packed(space, site, self.tuning)):
            return 1 + (stmt.op == "accumulate") + one_by_one / uses
        return 2 * stride if stmt.op == "load" and stride in (2, 3, 4) else one_by_one
