"""Carries out a schedule: replaces a parallel loop with chunks for threads, serial loops, and a loop over lanes."""

from __future__ import annotations

from functools import partial

from adcc.ir.builder import Builder
from adcc.ir.nodes import Block, Const
from adcc.ir.rewrite import Recomputer, Rewriter
from adcc.ir.stages import parallel_loop
from adcc.offload.chunk_loops import ChunkLoops
from adcc.offload.chunks import Chunks
from adcc.offload.nests import reshape_nests
from adcc.offload.schedule import Schedule
from adcc.offload.tuning import Tuning


def partition(b: Builder, stage: Block, tuning: Tuning, *, shares_nothing: bool = False) -> None:
    """Appends the stage, with its parallel loop mapped to threads and lanes, to the builder's current block.

    With `shares_nothing`, the caller has proved that no two iterations update one element.
    """
    if shares_nothing or not parallel_loop(stage):
        return _partition(b, stage, tuning, shares_nothing)
    for nest in reshape_nests(b, stage, tuning):
        _partition(b, nest, tuning, False)
    return None


def _partition(b: Builder, stage: Block, tuning: Tuning, shares_nothing: bool) -> None:
    loop = parallel_loop(stage)
    copier = Rewriter(b)
    copier.block(Block(stmts=stage.stmts[: -1 if loop else None]))
    if loop is None:
        return
    b.span = loop.span
    schedule = Schedule(stage, loop, Recomputer(b, copier.copies), tuning, shares_nothing)
    chunks = Chunks(schedule, copier.copies)

    def threaded() -> None:
        for merge in chunks.run():
            _partition(b, merge, tuning, False)

    least = schedule.chunks
    if least.value > 1 if isinstance(least, Const) else schedule.partials_are_cheap:
        threaded()
    else:
        b.branch(
            b.op("gt", chunks.count, 1),
            threaded,
            partial(ChunkLoops(schedule, copier.copies, {}).build, schedule.bounds),
        )
