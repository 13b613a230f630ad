"""Splits a kernel into stages: each is one parallel loop, or serial code.

The tape can then save memory between any two stages, and nothing differentiable crosses into a parallel loop
except through memory.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from adcc.ir.builder import Builder
from adcc.ir.nodes import Block, Buffer, Kernel, Stmt, Value, scratch
from adcc.ir.prune import prune
from adcc.ir.rewrite import Recomputer, Rewriter, free_values
from adcc.ir.survey import Survey


def split_stages(kernel: Kernel) -> Kernel:
    (body,) = kernel.stages
    survey = Survey(body)
    segments = _segments(body)
    crossing = [value for segment in segments for value in free_values(segment) if not survey.from_launch(value)]
    cells = {value: scratch(value.name or "shared", value.dtype) for value in dict.fromkeys(crossing)}
    stages = [prune(_build(segment, cells)) for segment in segments]
    return replace(
        kernel, buffers=(*kernel.buffers, *cells.values()), stages=tuple(stage for stage in stages if stage.stmts)
    )


def parallel_loop(stage: Block) -> Stmt | None:
    return stage.stmts[-1] if stage.stmts and stage.stmts[-1].op == "parallel" else None


def _segments(body: Block) -> list[Block]:
    segments = [Block()]
    for stmt in body.stmts:
        if stmt.op == "parallel":
            segments += [Block(stmts=[stmt]), Block()]
        else:
            segments[-1].stmts.append(stmt)
    return segments


def _build(segment: Block, cells: dict[Value, Buffer]) -> Block:
    b = Builder()
    copier = Rewriter(b)

    def receive(values: list[Value]) -> None:
        copier.bind(values, [b.load(cells[value], ()) if value in cells else Recomputer(b)[value] for value in values])

    def iteration(loop: Stmt, *indices: Value) -> None:
        receive(free_values(loop.body))
        copier.inline(loop.body, *indices)

    b.span = segment.stmts[0].span if segment.stmts else None
    if loop := parallel_loop(segment):
        receive(list(loop.args))
        names = [index.name for index in loop.body.params]
        b.parallel(copier.bounds(loop), partial(iteration, loop), names).attr = loop.attr
    else:
        receive(free_values(segment))
        for stmt in segment.stmts:
            copier.block(Block(stmts=[stmt]))
            for result in stmt.results:
                if result in cells:
                    b.store(cells[result], (), copier[result])
    return b.finish()
