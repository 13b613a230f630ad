"""Turns `x[i] += v` inside a serial loop that does not move `i` into a running total and one update after it."""

from collections.abc import Callable
from functools import cache, partial

from adcc.ir.builder import Variable
from adcc.ir.dependence import Dependence, is_rival
from adcc.ir.nodes import Block, Buffer, Operator, Stmt, Value, const
from adcc.ir.ops import identity
from adcc.ir.prune import prune
from adcc.ir.ranges import Ranges
from adcc.ir.rewrite import Recomputer, Rewriter, pure_ancestors
from adcc.ir.survey import Site, Survey
from adcc.ir.wrapping import equals_its_form
from adcc.offload.bounds import in_bounds
from adcc.offload.privatise import is_touched

_Element = tuple[Buffer, tuple[Value, ...], Operator]


def sink_accumulations(stage: Block) -> Block:
    survey = Survey(stage)
    dependence = Dependence(survey)
    inside = cache(lambda loop: {result for stmt in loop.body.walk() for result in stmt.results})
    moves: dict[Stmt, list[Stmt]] = {}
    for sites in survey.accesses.values():
        for site in sites:
            if (
                site.stmt.op == "accumulate"
                and not site.stmt.results
                and (loop := _destination(site, dependence, inside))
            ):
                moves.setdefault(loop, []).append(site.stmt)
    return prune(_Sinker(moves, dependence.ranges).run(stage)) if moves else stage


def _destination(site: Site, dependence: Dependence, inside: Callable[[Stmt], set[Value]]) -> Stmt | None:
    """The outermost serial loop that the update can be moved out of."""
    survey = dependence.survey
    for depth, loop in enumerate(site.loops, 1):
        if loop.op == "parallel" or any(survey.level(index) >= depth for index in site.stmt.indices):
            continue
        if not all(_can_recompute(index, inside(loop)) for index in site.stmt.indices):
            continue
        # A guarded update becomes unconditional, which could create a conflict between parallel iterations.
        reach = depth if site.guards == survey.sites[loop].guards else 1
        if not any(dependence.meeting(site._replace(guards=()), reach, partial(is_rival, site.stmt))):
            return loop
    return None


def _can_recompute(value: Value, inside: set[Value]) -> bool:
    steps = pure_ancestors(value, lambda other: other not in inside)
    operands = {value, *(arg for stmt in steps for arg in stmt.args)}
    return inside.isdisjoint(operands - {stmt.result for stmt in steps})


class _Sinker(Rewriter):
    def __init__(self, moves: dict[Stmt, list[Stmt]], ranges: Ranges) -> None:
        super().__init__()
        self.moves, self.ranges = moves, ranges
        self.totals: dict[Stmt, Variable] = {}

    def stmt(self, stmt: Stmt) -> None:
        if total := self.totals.get(stmt):
            self.b.write(total, self.b.op(stmt.operator, self.b.read(total), self[stmt.args[-1]]))
        else:
            super().stmt(stmt)

    def loop(self, stmt: Stmt) -> None:
        b, before = self.b, Recomputer(self.b, self.copies)
        elements: dict[_Element, Variable] = {}
        may_wrap: set[_Element] = set()
        for update in self.moves.get(stmt, ()):
            buffer = update.target
            element = (buffer, tuple(before[index] for index in update.indices), update.operator)
            start = const(identity(update.operator, buffer.dtype), buffer.dtype)
            self.totals[update] = elements.setdefault(element, b.variable(start, f"{buffer.name}.total"))
            if not all(map(partial(equals_its_form, self.ranges), update.indices, buffer.shape)):
                may_wrap.add(element)
        super().loop(stmt)
        for element, total in elements.items():
            self.update(element, b.read(total), element in may_wrap)

    def update(self, element: _Element, total: Value, may_wrap: bool) -> None:
        # The loop may have made no update at all, and so no check of the index.
        b, (buffer, indices, operator) = self.b, element
        is_safe = in_bounds(b, buffer, indices)
        if may_wrap:  # round to an element that is another iteration's
            is_safe = b.op("and", is_safe, is_touched(b, total, operator))
        b.branch(is_safe, lambda: b.accumulate(buffer, indices, total, operator))
