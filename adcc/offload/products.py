"""Gives each sum of products a loop nest of its own, in which the sum is the innermost loop.

The adjoint of a matrix product keeps the forward order, so it would update memory on every trip:

    parallel for i, j:                        parallel for i, j: held[i, j] = f(i, j)
      g = f(i, j)                             parallel for k, j: w.grad[k, j] += sum over i of held[i, j] * a[i, k]
      for k:                         ==>      parallel for i, k: a.grad[i, k] += sum over j of held[i, j] * w[k, j]
        w.grad[k, j] += g * a[i, k]
        a.grad[i, k] += g * w[k, j]
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from adcc.ir.builder import Builder
from adcc.ir.nodes import TRUE, Block, Buffer, Stmt, Value, const
from adcc.ir.ops import OPS
from adcc.ir.prune import prune
from adcc.ir.rewrite import Recomputer, Rewriter, nest_loops
from adcc.ir.simplify import simplify
from adcc.ir.survey import Site
from adcc.offload.bounds import in_bounds
from adcc.offload.cost import statement_cost, trip_count
from adcc.offload.hoist import hoist_invariants
from adcc.offload.privatise import is_touched
from adcc.offload.spaces import Ends, Space, allocate_temporary, rebuild_loop
from adcc.offload.tuning import Tuning

NOTE = "a sum of products, in a loop nest of its own"
_MOST_NESTS = 8
_MOST_SUMS_IN_A_NEST = 12
_COSTLIEST_TERM = 16
_FEWEST_TERMS = 8


@dataclass
class _Sum:
    """The new nest repeats the `steps`, and finds the `held` values in memory. `free` counters name its element."""

    site: Site
    free: list[Value]
    summed: list[Value]
    steps: set[Stmt]
    held: list[Value]


def separate_products(b: Builder, space: Space, tuning: Tuning) -> list[Block]:
    """The stage without such sums, and then each of them. Their memory is allocated in `b`."""
    if any(stmt.op == "check" for stmt in space.loop.body.walk()):
        return [space.stage]
    finder = _Finder(space)
    sums = [found for sites in space.survey.accesses.values() for site in sites if (found := finder.sum_at(site))]
    alike: dict[object, list[_Sum]] = defaultdict(list)
    for one in sums:
        alike[one.site.loops, tuple(one.free)].append(one)
    step = _MOST_SUMS_IN_A_NEST
    large = [
        group
        for group in alike.values()
        if len(group) * space.volume(group[0].free) * _FEWEST_TERMS >= tuning.large_loop
    ]
    nests = [group[k : k + step] for group in large for k in range(0, len(group), step)]
    if not 0 < len(nests) <= _MOST_NESTS:
        return [space.stage]
    sums = [one for group in nests for one in group]
    wanted = dict.fromkeys(value for one in sums for value in one.held)
    held = {value: _Held(b, space, value, space.around[value]) for value in wanted}
    rest = prune(_Remainder({one.site.stmt for one in sums}, held).run(space.stage))
    return [rest, *(hoist_invariants(simplify(_nest(b, space, group, held))) for group in nests)]


class _Finder:
    def __init__(self, space: Space) -> None:
        self.space = space

    def sum_at(self, site: Site) -> _Sum | None:
        space, update = self.space, site.stmt
        if update.op != "accumulate" or update.operator != "add" or update.results or not update.target.dtype.is_float:
            return None
        counters = space.counters(site)
        if len(counters) < 3 or any(loop.op == "while" for loop in site.loops):
            return None
        leaves = {leaf for index in update.indices for leaf in space.leaves(index)}
        free, summed = ([k for k in counters if (k in leaves) is wanted] for wanted in (True, False))
        if len(free) < max(len(leaves), 2) or not all(map(space.is_rectangular, counters)):
            return None
        if space.volume(summed) < _FEWEST_TERMS:
            return None
        found = _Sum(site, free, summed, set(), [])
        return found if self._slice(found, counters) and space.is_isolated(site) else None

    def _slice(self, found: _Sum, counters: Sequence[Value]) -> bool:
        """Finds how to get the term and its conditions. Each operand must serve many terms, or nothing is gained."""
        space, cost = self.space, 0
        pending = [found.site.stmt.args[-1], *(branch.args[0] for branch in _branches(space, found.site))]
        while pending:
            value = pending.pop()
            stmt = value.stmt
            if stmt is None or value not in space.around:
                if value in counters or space.survey.is_fixed(value):
                    continue
                return False
            if stmt in found.steps or value in found.held:
                continue
            is_inside = len(space.around[value]) == len(counters)
            if stmt.op == "load" and space.is_unwritten(space.survey.sites[stmt]):
                moving = {leaf for index in stmt.indices for leaf in space.leaves(index)}
                is_repeatable = space.volume(k for k in counters if k not in moving) >= _FEWEST_TERMS
            else:
                is_repeatable = stmt.op in OPS and (
                    is_inside or not value.dtype.is_float or space.survey.is_fixed(value)
                )
            if is_repeatable:
                found.steps.add(stmt)
                pending += stmt.args
                cost += statement_cost(stmt)
            elif not is_inside and space.can_hold(value):
                found.held.append(value)
            else:
                return False
        return cost <= _COSTLIEST_TERM


def _branches(space: Space, site: Site) -> list[Stmt]:
    return [stmt for stmt, _ in _path(space.loop.body, site.stmt) if stmt.op == "if"]


def _path(block: Block, goal: Stmt) -> Iterator[tuple[Stmt, Block]]:
    """The statements around one, outermost first, each with the block of it that leads there."""
    for stmt in block.stmts:
        for inner in stmt.blocks:
            if any(other is goal for other in inner.walk()):
                yield stmt, inner
                yield from _path(inner, goal)


def _ends(b: Builder, space: Space, counters: Sequence[Value]) -> tuple[list[Ends], Value]:
    """Each counter's start and stop, and whether none of the ranges is empty."""
    before = Recomputer(b)
    bounds = [(before[start], before[stop]) for start, stop in (space.survey.counters[k] for k in counters)]
    return bounds, b.reduce("and", [b.op("lt", *ends) for ends in bounds], TRUE)


class _Held:
    """A value's memory, with an element for each trip of the loops around it."""

    def __init__(self, b: Builder, space: Space, value: Value, counters: Sequence[Value]) -> None:
        bounds, runs = _ends(b, space, counters)
        self.starts = {counter: start for counter, (start, _) in zip(counters, bounds, strict=True)}
        shape = [b.op("select", runs, trip_count(b, *ends), 0) for ends in bounds]
        self.buffer: Buffer = allocate_temporary(b, f"{value.name or 'value'}.held", value, shape)

    def at(self, copier: Rewriter) -> list[Value]:
        return [copier.b.op("sub", copier[counter], start) for counter, start in self.starts.items()]


class _Remainder(Rewriter):
    def __init__(self, moved: set[Stmt], held: dict[Value, _Held]) -> None:
        super().__init__()
        self.moved, self.held = moved, held

    def stmt(self, stmt: Stmt) -> None:
        if stmt not in self.moved:
            super().stmt(stmt)
        for value in filter(self.held.__contains__, stmt.results):
            self.b.store(self.held[value].buffer, self.held[value].at(self), self[value])


def _nest(outer: Builder, space: Space, sums: list[_Sum], held: dict[Value, _Held]) -> Block:
    """For sums that lie in the same loops, and whose elements the same counters name."""
    free, summed = sums[0].free, sorted(sums[0].summed, key=space.trips)
    bounds, runs = _ends(outer, space, free + summed)
    bounds[0] = bounds[0][0], outer.op("select", runs, bounds[0][1], bounds[0][0])  # only then were indices checked

    def element(b: Builder, *indices: Value) -> None:
        totals, known = [_Total(b, space, one, held) for one in sums], dict(zip(free, indices, strict=True))

        def add_terms(*rest: Value) -> None:
            for total in totals:
                total.add_term(Recomputer(b, known | dict(zip(summed, rest, strict=True))), space.loop.body)

        nest_loops(b, bounds[len(free) :], [k.name for k in summed], add_terms)
        for total in totals:
            total.apply(Recomputer(b, known))

    stage = rebuild_loop(space.loop, bounds[: len(free)], [k.name for k in free], element)
    stage.stmts[-1].note = f"{', '.join(dict.fromkeys(one.site.stmt.target.name for one in sums))}: {NOTE}"
    return stage


class _Total:
    def __init__(self, b: Builder, space: Space, found: _Sum, held: dict[Value, _Held]) -> None:
        self.found, self.held = found, held
        self.path = dict(_path(space.loop.body, found.site.stmt))
        self.total = b.variable(const(0, found.site.stmt.target.dtype), "total")

    def apply(self, copier: Rewriter) -> None:
        b, update = copier.b, self.found.site.stmt
        b.span, at, total = update.span, [copier[index] for index in update.indices], b.read(self.total)
        is_safe = (
            b.op("and", in_bounds(b, update.target, at), is_touched(b, total, "add"))
            if self.found.site.guards
            else TRUE
        )
        b.branch(is_safe, lambda: b.accumulate(update.target, at, total))

    def add_term(self, copier: Rewriter, block: Block) -> None:
        b, found = copier.b, self.found
        for stmt in block.stmts:
            b.span = stmt.span
            if stmt is found.site.stmt:
                b.write(self.total, b.op("add", b.read(self.total), copier[stmt.args[-1]]))
            elif stmt in self.path:
                inner = partial(self.add_term, copier, self.path[stmt])
                if stmt.op == "if":
                    sides = [inner if side is self.path[stmt] else lambda: None for side in stmt.blocks]
                    b.branch(copier[stmt.args[0]], *sides)
                else:
                    inner()
                return
            elif stmt in found.steps:
                Rewriter(b, copier.copies).stmt(stmt)
            for value in (value for value in stmt.results if value in found.held):
                copier.bind([value], [b.load(self.held[value].buffer, self.held[value].at(copier))])
