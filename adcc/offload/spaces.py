"""The iteration space of a parallel loop and the loops in it: which counters move what, and for how many trips."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial

from adcc.ir.builder import Builder
from adcc.ir.dependence import Dependence, is_rival, is_write
from adcc.ir.nodes import Block, Buffer, Const, Role, Stmt, Value, const
from adcc.ir.ranges import Ranges
from adcc.ir.rewrite import loop_bounds, pure_ancestors
from adcc.ir.survey import Site, Survey
from adcc.ir.types import I64

Ends = tuple[Value, Value]
_GUESSED_TRIPS = 64
_MOST_BOUNDED_TRIPS = 1 << 16
_MOST_HELD = 1 << 22
_CACHE_LINE = 64


class Space:
    """Of a stage that is one parallel loop. What the loop uses from before it stands in an enclosing block."""

    def __init__(self, stage: Block) -> None:
        self.stage, self.loop = stage, stage.stmts[-1]
        self.axes = self.loop.body.params

    @cached_property
    def survey(self) -> Survey:
        return Survey(self.stage)

    @cached_property
    def dependence(self) -> Dependence:
        return Dependence(self.survey)

    @property
    def ranges(self) -> Ranges:
        return self.dependence.ranges

    def counters(self, site: Site) -> list[Value]:
        """Of the loops around it, outermost first."""
        return [index for loop in site.loops if loop.op != "while" for index, _, _ in loop_bounds(loop)]

    def is_rectangular(self, counter: Value) -> bool:
        return all(map(self.survey.is_fixed, self.survey.counters[counter]))

    def static_ends(self, counter: Value) -> tuple[int, int] | None:
        """A start and a stop that every run of its loop stays within, if there are such numbers and they are near."""
        start, stop = self.survey.counters[counter]
        if isinstance(start, Const) and isinstance(stop, Const):
            return start.value, max(start.value, stop.value)
        low, high = self.ranges.interval(self.survey.form(counter))
        return (int(low), int(max(low, high + 1))) if high - low < _MOST_BOUNDED_TRIPS else None

    def trips(self, counter: Value) -> float:
        """In a usual run of its loop."""
        if (ends := self.static_ends(counter)) is None:
            return _GUESSED_TRIPS
        return (ends[1] - ends[0]) / (1 if self.is_rectangular(counter) else 2)

    def volume(self, counters: Iterable[Value]) -> float:
        return math.prod(map(self.trips, counters))

    def moved_by(self, access: Stmt) -> set[Value] | None:
        """The counters in its indices, if these are affine in counters and in values from before the loop."""
        survey = self.survey
        moving = {atom for index in access.indices for atom in survey.form(index).terms if not survey.is_fixed(atom)}
        return moving if moving <= survey.counters.keys() else None

    def spans(self, site: Site, counters: Iterable[Value]) -> bool:
        """Whether the access always runs and gives each counter an axis of its own, which limits their trips."""
        forms = [self.survey.form(index) for index in site.stmt.indices]
        alone = [form.only(lambda atom: not self.survey.is_fixed(atom)).terms.keys() for form in forms]
        always = not site.guards and all(loop.op != "while" for loop in site.loops)
        return always and all(map(self.is_rectangular, self.counters(site))) and all({k} in alone for k in counters)

    def leaves(self, value: Value) -> set[Value]:
        """What a value is purely computed from, but for what is known before the loop."""
        is_fixed = self.survey.is_fixed
        steps = pure_ancestors(value, is_fixed)
        used = {value, *(arg for step in steps for arg in step.args)}
        return {leaf for leaf in used - {step.result for step in steps} if not is_fixed(leaf)}

    @cached_property
    def around(self) -> dict[Value, tuple[Value, ...]]:
        """The counters around each value that the loop computes. A `while` counts its trips."""
        found: dict[Value, tuple[Value, ...]] = {}
        pending = [(self.loop.body, self.axes)]
        for block, counters in pending:
            for stmt in block.stmts:
                found.update(dict.fromkeys(stmt.results, counters))
                pending += [(inner, counters + inner.params[:1]) for inner in stmt.blocks]
        return found

    def can_hold(self, value: Value) -> bool:
        """Whether memory with an element for each trip of the loops around it is small, or no larger than a buffer."""
        counters = self.around[value]
        ends = list(map(self.static_ends, counters))
        if math.prod(end[1] - end[0] if end else math.inf for end in ends) <= _MOST_HELD:
            return True
        sites = (site for sites in self.survey.accesses.values() for site in sites)
        return any(tuple(self.counters(site)) == counters and self.spans(site, counters) for site in sites)

    def is_unwritten(self, load: Site) -> bool:
        """Whether nothing in the loop can write what it reads."""
        return not any(self.dependence.meeting(load, 1, is_write))

    def is_isolated(self, update: Site) -> bool:
        """Whether only accumulations of its own kind touch its elements, so that it may be put off."""
        return not any(self.dependence.meeting(update, 1, partial(is_rival, update.stmt)))


def rebuild_loop(like: Stmt, bounds: Sequence[Ends], names: Sequence[str], body: Callable[..., object]) -> Block:
    """A stage of one parallel loop around `body(builder, *indices)`, at the place of another."""
    b = Builder()
    b.span = like.span
    b.parallel(bounds, lambda *indices: body(b, *indices), names).note = like.note
    return b.finish()


def allocate_temporary(b: Builder, name: str, like: Buffer | Value, shape: Sequence[Value]) -> Buffer:
    """A row is an odd number of cache lines, since rows that are a multiple of 4 KiB apart evict each other."""
    shape, line = list(shape), _CACHE_LINE // like.dtype.numpy.itemsize
    if len(shape) > 1 and not (isinstance(shape[-1], Const) and shape[-1].value < line):
        shape[-1] = b.op("or", b.op("and", b.op("add", shape[-1], line - 1), const(-line, I64)), line)
    buffer = Buffer(name, like.dtype, shape, Role.TEMPORARY)
    b.emit("allocate", buffer.shape, buffer=buffer)
    return buffer
