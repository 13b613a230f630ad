"""Reshapes a parallel loop that has loops inside, for the sake of the innermost ones."""

from __future__ import annotations

from collections.abc import Iterator

from adcc.ir.builder import Builder
from adcc.ir.effects import LOOPS, SPECULATABLE
from adcc.ir.nodes import Block, Stmt, Value
from adcc.ir.rewrite import Recomputer, Rewriter, loop_bounds
from adcc.ir.stages import parallel_loop
from adcc.offload.cost import size
from adcc.offload.lane_axis import choose_lanes
from adcc.offload.packing import pack_operands
from adcc.offload.products import separate_products
from adcc.offload.spaces import Space, rebuild_loop
from adcc.offload.tiles import tile_rows
from adcc.offload.tuning import Tuning
from adcc.offload.zeros import skip_zero_gradients

COLLAPSED = "an inner loop's trips are independent, so it became an axis"
_COSTLIEST_PREFIX = 16


def reshape_nests(b: Builder, stage: Block, tuning: Tuning) -> Iterator[Block]:
    """Stages to run in turn for one with a parallel loop. What they share is built in `b`."""
    loop = stage.stmts[-1]
    if not _has_loops(loop) and len(loop.body.params) < 3:
        yield stage
    elif loop.attr is not None:
        yield skip_zero_gradients(choose_lanes(Space(alone(b, stage)), tuning)) if _has_loops(loop) else stage
    else:
        for part in filter(parallel_loop, separate_products(b, Space(alone(b, stage)), tuning)):
            yield from _reshape(b, part, tuning) if _has_loops(part.stmts[-1]) else [part]


def _reshape(b: Builder, stage: Block, tuning: Tuning) -> Iterator[Block]:
    stage = choose_lanes(_collapsed(b, Space(alone(b, stage))), tuning)
    if any(stmt.op == "lanes" for stmt in stage.walk()):
        yield skip_zero_gradients(stage)
        return
    before, stage, after = pack_operands(b, Space(stage), tuning)
    yield from (*before, *map(skip_zero_gradients, tile_rows(b, Space(stage), tuning)), *after)


def _has_loops(loop: Stmt) -> bool:
    return any(stmt.op in LOOPS for stmt in loop.body.walk())


def alone(b: Builder, stage: Block) -> Block:
    """The stage's parallel loop, with what comes before it moved to `b`."""
    if len(stage.stmts) == 1:
        return stage
    before = Rewriter(b)
    return Rewriter(copies=before.copies).run(Block(stmts=[before.prelude(stage)]))


def _collapsed(b: Builder, space: Space) -> Space:
    """The innermost loops stay, to become lanes."""
    inner = space.loop.body.stmts[-1]
    wider = collapse(b, space) if inner.op == "for" and _has_loops(inner) else None
    return space if wider is None else _collapsed(b, wider)


def collapse(b: Builder, space: Space) -> Space | None:
    """A loop that ends in a `for`, with that as one more axis, if it is then as parallel."""
    loop = space.loop
    *prefix, inner = loop.body.stmts
    if inner.results or not space.is_rectangular(inner.body.params[0]):
        return None
    if size(Block(stmts=prefix)) > _COSTLIEST_PREFIX or not all(s.op in SPECULATABLE | {"load"} for s in prefix):
        return None
    if any(stmt.op == "print" or (stmt.op == "check" and stmt.message.level != "error") for stmt in inner.body.walk()):
        return None

    def body(builder: Builder, *indices: Value) -> None:
        copier = Rewriter(builder)
        copier.inline(Block(space.axes, prefix), *indices[:-1])
        copier.inline(inner.body, indices[-1])

    axes = [*loop_bounds(loop), *loop_bounds(inner)]
    bounds = [(Recomputer(b)[start], Recomputer(b)[stop]) for _, start, stop in axes]
    wider = Space(rebuild_loop(loop, bounds, [index.name for index, _, _ in axes], body))
    unproved = (buffer for buffer in wider.survey.accesses if not loop.apart.covers(buffer))
    if any(next(wider.dependence.conflicts(wider.loop, buffer), None) for buffer in unproved):
        return None
    wider.loop.note, wider.loop.attr = "\n".join(dict.fromkeys([*loop.note.splitlines(), COLLAPSED])), loop.attr
    return wider
