"""A top-level loop's iterations as such, whether it runs in parallel or in order."""

from __future__ import annotations

import math
from collections.abc import Sequence

from adcc.ir.builder import Builder
from adcc.ir.effects import STACK_ACCESSES, WRITES
from adcc.ir.nodes import Block, Const, Stmt, Value, const
from adcc.ir.types import I32, I64, U32, U64, DType

Bounds = Sequence[tuple[Value, Value]]


def in_parallel(stage: Block) -> Block | None:
    """The stage with the parallel loop that its ordered nest stands for. The two share their other statements."""
    outermost = next(reversed(stage.stmts), None)
    if outermost is None or not outermost.order.conflicts:
        return None
    nest = [outermost]
    while len(nest) < outermost.order.axes and [stmt.op for stmt in nest[-1].body.stmts] == ["for"]:
        nest += nest[-1].body.stmts
    indices, ends = [loop.body.params[0] for loop in nest], tuple(end for loop in nest for end in loop.args)
    before = Block(stmts=stage.stmts[:-1]).walk()
    if any(stmt.op in WRITES or stmt.op in STACK_ACCESSES for stmt in before):
        return None
    if any(loop.results or loop.order.reverse != outermost.order.reverse for loop in nest) or set(indices) & set(ends):
        return None
    loop = Stmt("parallel", ends, (), (Block(indices, nest[-1].body.stmts),), span=outermost.span)
    return Block(stmts=[*stage.stmts[:-1], loop])


def rank_type(bounds: Bounds) -> DType:
    """The narrowest that tells the iterations apart."""
    trips = [b.value - a.value if isinstance(a, Const) and isinstance(b, Const) else math.inf for a, b in bounds]
    return U32 if math.prod(trips) < 2**32 or [start.dtype for start, _ in bounds] == [I32] else U64


def rank(b: Builder, bounds: Bounds, indices: Sequence[Value]) -> Value:
    """An iteration's place in index order. It counts from 1, which leaves 0 to mean no iteration."""
    dtype = rank_type(bounds)
    signed = I32 if dtype is U32 else I64
    total: Value = const(0, signed)
    for (start, stop), index in zip(bounds, indices, strict=True):
        first, last, here = (b.cast(value, signed) for value in (start, stop, index))
        total = b.op("add", b.op("mul", total, b.op("sub", last, first)), b.op("sub", here, first))
    return b.bitcast(b.op("add", total, 1), dtype)
