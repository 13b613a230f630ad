"""Register tiling: several rows of a parallel loop go through its inner loops together, and share their loads.

    parallel for i, j:                        parallel for tile, j:
      for k: total += a[i, k] * w[k, j]  ==>    for k: v = w[k, j]
                                                       total0 += a[2 * tile, k] * v
                                                       total1 += a[2 * tile + 1, k] * v

Each sum keeps its order, and so its bits.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial

from adcc.ir.builder import Builder
from adcc.ir.effects import OBSERVABLE, STACK_ACCESSES
from adcc.ir.nodes import Block, Stmt, Value, const
from adcc.ir.rewrite import Rewriter, loop_bounds, loop_initials
from adcc.ir.types import I64
from adcc.offload.cost import trip_count
from adcc.offload.spaces import Space, rebuild_loop
from adcc.offload.tuning import Tuning
from adcc.offload.uniformity import Uniformity
from adcc.offload.vectorise import static_trips

NOTE = "tiled in registers"
_MOST_ROWS = 4
_MOST_STATEMENTS = 200  # in a tile, to keep compile time down
_FEWEST_TRIPS = 8


def shared_loads(space: Space, row: Value, lane: Value) -> float:
    """How many vector loads of one iteration's inner loops are the same in the next row."""
    body, count = space.loop.body, 0.0
    across_rows, across_lanes = Uniformity(body, row), Uniformity(body, lane)
    for site in (site for sites in space.survey.accesses.values() for site in sites):
        if site.stmt.op != "load" or across_rows.varies(site.stmt.result) or not across_lanes.varies(site.stmt.result):
            continue
        if not any(loop.op == "while" or across_rows.diverges(loop) for loop in site.loops[1:]):
            count += space.volume(space.counters(site)[len(space.axes) :]) * (len(site.loops) > 1)
    return count


def tile_rows(b: Builder, space: Space, tuning: Tuning) -> list[Block]:
    """The stage itself, or its whole tiles and the rows that are left. Rows lie along the last axis but one."""
    rows = _rows_in_a_tile(space, tuning)
    if rows == 1:
        return [space.stage]
    loop = space.loop
    *outer, (start, stop), lanes = [(start, stop) for _, start, stop in loop_bounds(loop)]
    tiles = b.op("floordiv", trip_count(b, start, stop), rows)
    names = [index.name for index in space.axes]

    def tile(inner: Builder, *indices: Value) -> None:
        first = inner.op("add", inner.op("mul", inner.cast(indices[-2], start.dtype), rows), start)
        copies = [Rewriter(inner) for _ in range(rows)]
        for row, copier in enumerate(copies):
            copier.bind(space.axes, [*indices[:-2], inner.op("add", first, row), indices[-1]])
        _Jam(copies).block(loop.body)

    bounds = [*outer, (const(0, start.dtype), b.cast(tiles, start.dtype)), lanes]
    whole = rebuild_loop(loop, bounds, [*names[:-2], "tile", names[-1]], tile)
    whole.stmts[-1].note = "\n".join([*loop.note.splitlines(), f"{NOTE}, {rows} rows at a time"])
    rest = b.cast(b.op("add", b.op("mul", tiles, rows), b.cast(start, I64)), start.dtype)
    if static_trips(rest, stop) == 0:
        return [whole]
    return [
        whole,
        rebuild_loop(loop, [*outer, (rest, stop), lanes], names, lambda b, *at: Rewriter(b).inline(loop.body, *at)),
    ]


def _rows_in_a_tile(space: Space, tuning: Tuning) -> int:
    stmts = list(space.loop.body.walk())
    inner = [stmt for loop in stmts if loop.op == "for" for stmt in loop.body.walk()]
    if len(space.axes) < 2 or any(stmt.op in STACK_ACCESSES or stmt.op in ("print", "while") for stmt in stmts):
        return 1
    if not inner or any(stmt.op in OBSERVABLE for stmt in inner):
        return 1
    shared = shared_loads(space, *space.axes[-2:])
    if shared < _FEWEST_TRIPS or shared * space.volume(space.axes) < tuning.large_loop:
        return 1
    rows, carried = _MOST_ROWS, max(len(stmt.results) for stmt in stmts if stmt.op == "for")
    while rows > 1 and (
        rows * len(stmts) > _MOST_STATEMENTS or rows * carried > 8 or rows > space.trips(space.axes[-2])
    ):
        rows //= 2
    return rows


class _Jam:
    """Copies a block for several rows in step. Rows share a loop or a branch wherever they agree on it."""

    def __init__(self, rows: Sequence[Rewriter]) -> None:
        self.rows, self.b = rows, rows[0].b

    def block(self, block: Block) -> None:
        for is_plain, group in itertools.groupby(block.stmts, lambda stmt: not stmt.blocks):
            if is_plain:
                self.plain(list(group))
                continue
            for stmt in group:
                self.b.span = stmt.span
                if self.agree(stmt.args[: 2 if stmt.op == "for" else 1]):
                    (self.loop if stmt.op == "for" else self.branch)(stmt)
                else:
                    for row in self.rows:
                        row.stmt(stmt)

    def plain(self, stmts: Sequence[Stmt]) -> None:
        """One row after another, which needs the fewest registers. What two rows load, neither writes."""
        loaded: dict[object, tuple[Value, ...]] = {}
        for row, stmt in itertools.product(self.rows, stmts):
            self.b.span, key = stmt.span, (stmt, row.all(stmt.args))
            if stmt.op == "load" and key in loaded:
                row.bind(stmt.results, loaded[key])
            else:
                row.stmt(stmt)
                loaded[key] = row.all(stmt.results)

    def agree(self, values: Sequence[Value]) -> bool:
        return len({row.all(values) for row in self.rows}) == 1

    def loop(self, stmt: Stmt) -> None:
        b, (counter, *params) = self.b, stmt.body.params
        carried = [
            [b.variable(row[value], param.name) for value, param in zip(loop_initials(stmt), params, strict=True)]
            for row in self.rows
        ]

        def trip(index: Value) -> None:
            for row, own in zip(self.rows, carried, strict=True):
                row.bind(stmt.body.params, [index, *map(b.read, own)])
            self.block(stmt.body)
            for row, own in zip(self.rows, carried, strict=True):
                row.assign(own, row.all(stmt.body.yields))

        b.loop(self.rows[0][stmt.args[0]], self.rows[0][stmt.args[1]], trip, counter.name, stmt.order)
        for row, own in zip(self.rows, carried, strict=True):
            row.bind(stmt.results, map(b.read, own))

    def branch(self, stmt: Stmt) -> None:
        b = self.b
        merged = [[b.variable(const(0, result.dtype), result.name) for result in stmt.results] for _ in self.rows]

        def side(block: Block) -> None:
            self.block(block)
            for row, own in zip(self.rows, merged, strict=True):
                row.assign(own, row.all(block.yields))

        b.branch(self.rows[0][stmt.args[0]], *(partial(side, block) for block in stmt.blocks))
        for row, own in zip(self.rows, merged, strict=True):
            row.bind(stmt.results, map(b.read, own))
