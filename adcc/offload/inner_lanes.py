"""Vectorises a parallel loop's inner loops instead of the loop itself, where memory is contiguous along those.

for j in 0..n: total = total + f(j)    ==>    per-lane cell = 0
                                              lanes for j in 0..n: cell += f(j)
                                              total = total + cell
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator
from functools import cache, partial

from adcc.ir.builder import Builder
from adcc.ir.dependence import Dependence, is_rival
from adcc.ir.effects import LOOPS, STACK_ACCESSES
from adcc.ir.nodes import Block, Buffer, Lanes, Operator, Role, Stmt, Value, const
from adcc.ir.prune import prune
from adcc.ir.rewrite import Rewriter, loop_initials, loop_updates
from adcc.offload.batches import Split, worthwhile_split
from adcc.offload.spaces import Space
from adcc.offload.uniformity import Uniformity
from adcc.offload.vectorise import choose_width, register_lanes, static_trips

SPLIT = "the statements that depend on no other trip run in lanes"
_FEWEST_TRIPS = 16
_BATCH = 128


def vectorisable_loops(space: Space, vector_bits: int) -> dict[Stmt, int]:
    """The innermost loops whose trips could run in lanes, with their widths. Serial loops must start at constants."""
    widths, decisive = {}, cache(partial(decisive_values, space.loop.body))
    for loop in filter(_is_simple_and_long, space.loop.body.walk()):
        width, _ = choose_width(loop, Uniformity(loop.body, loop.body.params[0]), vector_bits)
        if width > 1 and _has_independent_trips(loop, space.dependence) and only_sums(loop, decisive()):
            widths[loop] = width
    return widths


def splittable_loops(space: Space, whole: Collection[Stmt]) -> dict[Stmt, Split]:
    """The other innermost loops, such as scans, of which some statements could run in lanes."""
    loops = (loop for loop in space.loop.body.walk() if loop not in whole and _is_simple_and_long(loop))
    candidates = (loop for loop in loops if choose_width(loop, Uniformity(loop.body, loop.body.params[0]), 512)[0] > 1)
    return {loop: split for loop in candidates if (split := worthwhile_split(loop, lambda: space.dependence))}


def vectorise_loops(stage: Block, widths: dict[Stmt, int], splits: dict[Stmt, Split], vector_bits: int) -> Block:
    return prune(_Vectoriser(widths, splits, vector_bits).run(stage))


def _is_simple_and_long(stmt: Stmt) -> bool:
    return (
        stmt.op == "for"
        and (static_trips(*stmt.args[:2]) or _FEWEST_TRIPS) >= _FEWEST_TRIPS
        and not any(inner.op in LOOPS or inner.op in STACK_ACCESSES for inner in stmt.body.walk())
    )


def _has_independent_trips(loop: Stmt, dependence: Dependence) -> bool:
    depth = len(dependence.survey.sites[loop].loops) + 1
    sites = itertools.chain(*dependence.survey.within(loop).values())
    return not any(any(dependence.crossing(site, depth, partial(is_rival, site.stmt))) for site in sites)


def only_sums(loop: Stmt, decisive: set[Value]) -> bool:
    """Whether all that the loop carries are sums that can be reordered."""
    # An adjoint may add in another order than its forward launch did, so no decision may rest on a reordered sum.
    is_decisive = any(result.dtype.is_float and result in decisive for result in loop.results)
    return not is_decisive and _are_sums(loop)


def decisive_values(block: Block) -> set[Value]:
    """The values that a decision may rest on."""
    found: set[Value] = set()
    for stmt in reversed(list(_inside_out(block))):
        # The adjoint of an extreme looks for the very value.
        is_extreme = stmt.op == "accumulate" and stmt.operator in ("min", "max")
        decides = is_extreme or stmt.op in ("floor", "ceil", "round", "rem", "save", "for", "while")
        if stmt.op != "exceeds" and (decides or any(x in found or not x.dtype.is_float for x in stmt.results)):
            found.update(stmt.args, *(inner.yields for inner in stmt.blocks))
    return found


def _inside_out(block: Block) -> Iterator[Stmt]:
    """Each statement after those inside it."""
    for stmt in block.stmts:
        for inner in stmt.blocks:
            yield from _inside_out(inner)
        yield stmt


def _are_sums(loop: Stmt) -> bool:
    """Whether each carried value gains only terms that depend on none, and nothing else looks at a running total."""
    totals = {param: param for param in loop.body.params[1:]}  # with the carried value that each continues
    for stmt in _inside_out(loop.body):
        uses = [arg in totals for arg in stmt.args]
        if (stmt.op == "add" and sum(uses) == 1) or (stmt.op == "sub" and uses == [True, False]):
            totals[stmt.result] = totals[stmt.args[uses.index(True)]]
        elif any(uses) or (stmt.op in LOOPS and any(value in totals for value in stmt.body.yields)):
            return False
        if stmt.op != "if":
            continue
        for result, *sides in zip(stmt.results, *(block.yields for block in stmt.blocks), strict=True):
            if any(side in totals for side in sides):
                if len({totals.get(side) for side in sides}) > 1:
                    return False
                totals[result] = totals[sides[0]]
    return tuple(map(totals.get, loop_updates(loop))) == loop.body.params[1:]


class _Vectoriser(Rewriter):
    def __init__(self, widths: dict[Stmt, int], splits: dict[Stmt, Split], vector_bits: int) -> None:
        super().__init__()
        self.widths, self.splits, self.vector_bits = widths, splits, vector_bits

    def in_lanes(self, loop: Stmt, first: Value, last: Value, body: Callable[[Builder, Value], None]) -> None:
        index, lanes = (
            Value(first.dtype, loop.body.params[0].name),
            Lanes(register_lanes(loop, self.vector_bits), False),
        )
        self.b.region("lanes", (first, last), [index], partial(body, self.b), lanes)

    def loop(self, stmt: Stmt) -> None:
        if split := self.splits.get(stmt):
            return split.build(self, _BATCH, partial(self.in_lanes, stmt), SPLIT)
        if stmt not in self.widths:
            return super().loop(stmt)
        b, width, (index, *params) = self.b, self.widths[stmt], stmt.body.params
        cells = [Buffer(f"{param.name or 'total'}.lanes", param.dtype, (), Role.PER_LANE) for param in params]
        for cell in cells:
            b.emit("allocate", (), buffer=cell, attr=Operator.ADD)

        def trip(position: Value) -> None:
            terms = self.inline(stmt.body, position, *(const(0, cell.dtype) for cell in cells))
            for cell, term in zip(cells, terms, strict=True):
                b.accumulate(cell, (), term)

        trips = static_trips(*stmt.args[:2])
        lanes = Lanes(width, trips is not None and trips % width == 0)
        b.region("lanes", self.all(stmt.args[:2]), [Value(index.dtype, index.name)], trip, lanes)
        starts = self.all(loop_initials(stmt))
        return self.bind(
            stmt.results, [b.op("add", x, b.load(cell, ())) for x, cell in zip(starts, cells, strict=True)]
        )
