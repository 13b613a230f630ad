"""Rough costs, in simple operations, for choosing between strategies."""

from collections.abc import Callable

from adcc.ir.builder import Builder
from adcc.ir.effects import SERIAL_LOOPS
from adcc.ir.nodes import Block, Stmt, Value, const
from adcc.ir.ops import ELEMENTARY, OPS
from adcc.ir.types import I64

GUESSED_TRIPS = 16
_INNER_LOOPS = SERIAL_LOOPS | {"lanes"}


def statement_cost(stmt: Stmt) -> int:
    if stmt.op in ELEMENTARY:
        return 20
    if stmt.op in ("div", "unscale", "ratio", "sqrt", "hash", "accumulate"):
        return 4
    if stmt.op in OPS:
        return int(stmt.result.dtype.is_float)
    return 2


def size(block: Block) -> int:
    """Counts the body of a loop a fixed number of times."""
    return sum(
        statement_cost(stmt) + sum(map(size, stmt.blocks)) * (GUESSED_TRIPS if stmt.op in _INNER_LOOPS else 1)
        for stmt in block.stmts
    )


def work(b: Builder, block: Block, known: Callable[[Value], Value | None]) -> Value:
    """The cost of one run of the block as an i64, using the trip counts whose ends are `known` here."""
    total: Value = const(sum(map(statement_cost, block.stmts)), I64)
    for stmt in block.stmts:
        trips: Value = const(GUESSED_TRIPS if stmt.op in _INNER_LOOPS else 1, I64)
        if stmt.op in ("for", "lanes") and (start := known(stmt.args[0])) and (stop := known(stmt.args[1])):
            trips = trip_count(b, start, stop)
        for inner in stmt.blocks:
            total = b.op("add", total, b.op("mul", work(b, inner, known), trips))
    return total


def trip_count(b: Builder, start: Value, stop: Value) -> Value:
    start, stop = b.cast(start, I64), b.cast(stop, I64)
    return b.op("sub", b.op("max", stop, start), start)
