"""What can be computed of a parallel loop's iterations before any of them runs, and a copy that computes only that."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from adcc.ir.dependence import Dependence, is_write
from adcc.ir.effects import OBSERVABLE, REPORTS, WRITES
from adcc.ir.nodes import TRUE, Block, Buffer, Const, Stmt, Value, const
from adcc.ir.prune import prune
from adcc.ir.rewrite import Rewriter, loop_initials, loop_updates, pure_ancestors
from adcc.ir.survey import Site, implied

_LONGEST_FIXED_BOUND = 1024

# Builds what stands for a statement in a slice.
Note = Callable[[Rewriter], object]


def quiet_prelude(copier: Rewriter, stage: Block) -> Stmt:
    """Like `Rewriter.prelude`, without the checks, which an earlier task has made."""

    class Quiet(Rewriter):
        def stmt(self, stmt: Stmt) -> None:
            if stmt.op not in REPORTS:
                super().stmt(stmt)

    return Quiet(copier.b, copier.copies).prelude(stage)


class Foresight:
    """`unknown` has the values and stacks that depend on what the loop writes or, without `floats`, on any float.

    A `while` that may stop early for an unknown reason can still be `bounded` by what is known.
    """

    def __init__(self, stage: Block, dependence: Dependence, *, floats: bool) -> None:
        self.stage, self.dependence, self.survey, self.floats = stage, dependence, dependence.survey, floats
        self.unknown: set[Value | Buffer] = set()
        self.bounded: set[Stmt] = set()
        body = stage.stmts[-1].body
        self.unknown.update(stmt.result for stmt in body.walk() if stmt.results and self._is_opaque(stmt))
        known_before = -1
        while known_before != len(self.unknown):
            known_before = len(self.unknown)
            self._spread(body)

    def knows(self, *values: Value | Buffer) -> bool:
        return self.unknown.isdisjoint(values)

    def is_certain(self, site: Site) -> bool:
        """Whether a slice reaches the site exactly as often as the loop does."""
        trips = [loop.args[:2] if loop.op == "for" else (loop.args[0], loop.body.yields[0]) for loop in site.loops[1:]]
        return self.knows(*dict(site.guards), *(value for pair in trips for value in pair))

    def sliced(self, notes: Mapping[Stmt, Note]) -> Block:
        """The stage with no effects but the notes. It reaches each at least wherever the loop would.

        It has no checks, and may go where the loop would not: see `Cautious`.
        """
        return prune(_Slicer(self, notes).run(self.stage))

    def has_known_trips(self, loop: Stmt) -> bool:
        """Or at least a known bound on them."""
        if loop.op == "while":
            return loop in self.bounded or self.knows(loop.args[0], loop.body.yields[0])
        return self.knows(loop.args[0]) and (self.knows(loop.args[1]) or self._counts_bounded_trips(loop.args[1]))

    def _is_opaque(self, stmt: Stmt) -> bool:
        if stmt.op != "load":
            return stmt.op in WRITES
        if stmt.result.dtype.is_float and not self.floats:
            return True
        load, dependence = self.survey.sites[stmt], self.dependence
        is_rewritten = bool(load.loops) and any(dependence.crossing(load, 1, is_write))
        return is_rewritten or any(dependence.preceding(load, is_write))

    def _spread(self, block: Block) -> None:
        for stmt in block.stmts:
            if stmt.op == "if":
                for side in stmt.blocks:
                    self._spread(side)
                for result, *sides in zip(stmt.results, *(side.yields for side in stmt.blocks), strict=True):
                    self._follow([result], [stmt.args[0], *sides])
            elif stmt.blocks:
                self._spread_through(stmt)
            elif stmt.op == "save":
                self._follow([stmt.target], stmt.args)
            elif stmt.op == "fetch" and not self.is_certain(self.survey.sites[stmt]):
                self.unknown.add(stmt.result)  # it may never have been saved
            else:
                self._follow(stmt.results, [*stmt.args, stmt.target] if stmt.op == "fetch" else stmt.args)

    def _spread_through(self, loop: Stmt) -> None:
        self._spread(loop.body)
        params = loop.body.params[1:]
        for param, result, *sources in zip(params, loop.results, loop_initials(loop), loop_updates(loop), strict=True):
            self._follow([param, result], sources)
        ends = loop.args[:2] if loop.op == "for" else (loop.args[0], loop.body.yields[0])
        self._follow(loop.results, ends)
        if loop.op == "for":
            self._follow(params, ends)
        elif not self.knows(*ends):
            (self.bounded.add if self._has_bound(loop) else self.bounded.discard)(loop)
        if not self.has_known_trips(loop):
            self.unknown.update(loop.body.params)

    def _follow(self, values: Collection[Value | Buffer], sources: Sequence[Value | Buffer]) -> None:
        if not self.knows(*sources):
            self.unknown.update(values)

    def _has_bound(self, loop: Stmt) -> bool:
        """As a `for` with a `break` has. A large one that all iterations share says nothing of where they stop."""
        trip = loop.body.params[0]
        for test, holds in implied(loop.body.yields[0], True):
            if holds and self.knows(test) and test.stmt is not None and test.stmt.op == "lt":
                index, bound = test.stmt.args
                is_short = isinstance(bound, Const) and bound.value <= _LONGEST_FIXED_BOUND
                counts = any(trip in stmt.args for stmt in pure_ancestors(index, lambda _: False))
                if counts and (is_short or self.survey.level(bound)):
                    return True
        return False

    def _counts_bounded_trips(self, value: Value) -> bool:
        """An adjoint goes back through as many trips as a `while` made."""
        loop = value.stmt
        if loop is None or loop not in self.bounded:
            return False
        number = loop.results.index(value)
        start, step = loop_initials(loop)[number], loop_updates(loop)[number].stmt
        is_next = step is not None and step.op == "add" and step.args == (loop.body.params[0], const(1, value.dtype))
        return is_next and start is const(0, value.dtype)


class _Slicer(Rewriter):
    """What is unknown is zero in the copy, where nothing uses it."""

    def __init__(self, foresight: Foresight, notes: Mapping[Stmt, Note]) -> None:
        super().__init__()
        self.foresight, self.notes, self.knows = foresight, notes, foresight.knows

    def stmt(self, stmt: Stmt) -> None:
        if note := self.notes.get(stmt):
            note(self)
        is_left_out = stmt.op in OBSERVABLE or not self.knows(*stmt.results, stmt.buffer or TRUE)
        if is_left_out and not stmt.blocks:
            self.forget(stmt.results)
        else:
            super().stmt(stmt)

    def forget(self, values: Sequence[Value]) -> None:
        self.bind(values, [const(0, value.dtype) for value in values])

    def may_hold(self, condition: Value, holds: bool) -> Value:
        b, parts = self.b, [part for part in implied(condition, holds) if self.knows(part[0])]
        return b.reduce("and", [self[test] if wanted else b.op("not", self[test]) for test, wanted in parts], TRUE)

    def branch(self, stmt: Stmt) -> None:
        if self.knows(stmt.args[0]):
            return super().branch(stmt)
        for side, holds in zip(stmt.blocks, (True, False), strict=True):
            self.b.branch(self.may_hold(stmt.args[0], holds), partial(self.inline, side))
        return self.forget(stmt.results)

    def loop(self, stmt: Stmt) -> None:
        if not self.foresight.has_known_trips(stmt):  # what is known is the same in every trip
            self.forget((*stmt.body.params, *stmt.results))
            return self.block(stmt.body)
        if stmt not in self.foresight.bounded:
            return super().loop(stmt)
        b = self.b
        carried = [b.variable(self[value]) for value in loop_initials(stmt)]

        def trip(count: Value) -> Value:
            self.assign(carried, self.inline(stmt.body, count, *map(b.read, carried))[1:])
            return self.may_hold(stmt.body.yields[0], True)

        b.repeat(self.may_hold(stmt.args[0], True), trip)
        return self.bind(stmt.results, map(b.read, carried))
