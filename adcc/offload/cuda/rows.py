"""Combines rows of partial results in a fixed order, with a warp for each element if the rows are many."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from adcc.ir.builder import Builder
from adcc.ir.nodes import Buffer, Const, Operator, Role, Stmt, Value, const
from adcc.ir.ops import identity
from adcc.ir.types import I64
from adcc.offload.cost import trip_count
from adcc.offload.cuda.tasks import WARP
from adcc.offload.spaces import Ends


def volume(b: Builder, bounds: Sequence[Ends]) -> Value:
    return b.reduce("mul", [trip_count(b, *ends) for ends in bounds], const(1, I64))


def position(b: Builder, bounds: Sequence[Ends], indices: Sequence[Value]) -> Value:
    """In a flat array with an element for each combination of indices."""
    total: Value = const(0, I64)
    for index, (start, stop) in zip(indices, bounds, strict=True):
        offset = b.op("sub", b.cast(index, I64), b.cast(start, I64))
        total = b.op("add", b.op("mul", total, trip_count(b, start, stop)), offset)
    return total


def combine(b: Builder, partials: Buffer, rows: Value, first: Value, step: Value, operator: str) -> Value:
    """Of `rows` elements, which lie `step` apart."""
    total = b.variable(const(identity(operator, partials.dtype), partials.dtype), "total")

    def add(row: Value) -> None:
        b.write(total, b.op(operator, b.read(total), b.load(partials, [b.op("add", first, b.op("mul", row, step))])))

    if rows is const(1, I64):
        return b.load(partials, [first])
    b.loop(const(0, I64), rows, add, "row")
    return b.read(total)


def merge(
    b: Builder, uses: Mapping[Buffer, Callable[..., object]], rows: Value, bounds: Sequence[Ends], operator: str
) -> Stmt:
    """A parallel loop around each buffer's `use(total, *indices)`. A row has an element for each iteration."""
    size = volume(b, bounds)

    def by_thread(*indices: Value) -> None:
        at = indices[: len(bounds)]
        for partials, use in uses.items():
            use(combine(b, partials, rows, position(b, bounds, at), size, operator), *at)

    def by_warp(*indices: Value) -> None:
        *at, lane = indices
        first, step = b.op("add", position(b, bounds, at), b.op("mul", lane, size)), b.op("mul", size, WARP)
        own_rows = b.op("truncdiv", b.op("sub", b.op("add", rows, WARP - 1), lane), WARP)
        for partials, use in uses.items():
            cell = Buffer(f"{partials.name}.lanes", partials.dtype, [const(1)], Role.PER_LANE)
            b.emit("allocate", (), buffer=cell, attr=Operator(operator))
            b.accumulate(cell, [const(0)], combine(b, partials, own_rows, first, step, operator), operator)
            b.branch(b.op("eq", lane, 0), partial(use, b.load(cell, [const(0)]), *at))

    if isinstance(rows, Const) and rows.value <= WARP // 2:
        return b.parallel(bounds or [(const(0), const(1))], by_thread, ["k"] * max(len(bounds), 1))
    return b.parallel([*bounds, (const(0, I64), const(WARP, I64))], by_warp, [*"k" * len(bounds), "lane"])
