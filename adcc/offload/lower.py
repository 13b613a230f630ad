"""Small rewrites that bracket offload."""

from __future__ import annotations

from adcc.ir.affine import Affine
from adcc.ir.nodes import FALSE, TRUE, Block, Const, Stmt, Value, const
from adcc.ir.prune import prune
from adcc.ir.ranges import Ranges
from adcc.ir.rewrite import Rewriter, loop_initials, substitute
from adcc.ir.sequentialise import sequentialise
from adcc.ir.survey import Guard, Site, Survey, implied
from adcc.ir.types import I32, I64
from adcc.offload.cost import trip_count


def drop_derivative_marks(stage: Block) -> Block:
    marks = ("detach", "custom")
    plain = substitute(stage, lambda stmt: stmt.op in marks, lambda copier, s: copier.all(s.args[: len(s.results)]))
    return stage if plain is stage else prune(plain)


def count_from_constants(stage: Block) -> Block:
    """Makes every serial loop start at a constant, so that its counter is the same in all vector lanes."""

    def has_moving_start(stmt: Stmt) -> bool:
        return stmt.op == "for" and not isinstance(stmt.args[0], Const)

    class Rebaser(Rewriter):
        def loop(self, stmt: Stmt) -> None:
            if not has_moving_start(stmt):
                return super().loop(stmt)
            b = self.b
            start, stop = self.all(stmt.args[:2])
            if not ranges.fits(ranges.survey.form(stmt.args[0]), start.dtype):
                start = b.op("wrapped", start)  # the index was an atom, and must still equal its form
            carried = [b.variable(self[value]) for value in loop_initials(stmt)]

            def trip(count: Value) -> None:
                index = b.op("add", b.cast(count, start.dtype), start)
                self.assign(carried, self.inline(stmt.body, index, *map(b.read, carried)))

            span = ranges.limit(stmt.args[1], 1) - ranges.limit(stmt.args[0], -1)
            is_short = ranges.interval(span)[1] <= start.dtype.limits[1]
            trips = b.op("sub", b.op("max", stop, start), start) if is_short else trip_count(b, start, stop)
            b.loop(const(0, trips.dtype), trips, trip, "trip", stmt.order)
            return self.bind(stmt.results, map(b.read, carried))

    if not any(map(has_moving_start, stage.walk())):
        return stage
    ranges = Ranges(Survey(stage))
    return sequentialise(Rebaser().run(stage), _involves_a_sum)


def _involves_a_sum(a: Site, b: Site) -> bool:
    """New counters can hide what was proved, which matters only to the schedule: it would put off such a sum."""
    return "accumulate" in (a.stmt.op, b.stmt.op)


def decide_branches(stage: Block) -> Block:
    """Drops the comparisons in branch conditions that the ranges of loop indices already settle."""
    survey = Survey(stage)
    ranges = Ranges(survey, survey.is_fixed)

    def least_gap(larger: Value, smaller: Value, guards: tuple[Guard, ...]) -> Affine:
        return ranges.limit(larger, -1, guards) - ranges.limit(smaller, 1, guards)

    def outcome(condition: Value, guards: tuple[Guard, ...]) -> Value | None:
        test = condition.stmt
        if test is None or test.op not in ("lt", "ge") or test.args[0].dtype not in (I32, I64):
            return None
        left, right = test.args
        if ranges.is_nonnegative(least_gap(left, right, guards), guards):
            return TRUE if test.op == "ge" else FALSE
        if ranges.is_nonnegative(least_gap(right, left, guards) - 1, guards):
            return TRUE if test.op == "lt" else FALSE
        return None

    class Decider(Rewriter):
        def branch(self, stmt: Stmt) -> None:
            parts = list(implied(stmt.args[0], True))
            settled = [outcome(test, survey.sites[stmt].guards) for test, _ in parts]
            if all(known is None for known in settled):
                return super().branch(stmt)
            tests = [known or self[test] for known, (test, _) in zip(settled, parts, strict=True)]
            tests = [test if holds else self.b.op("not", test) for test, (_, holds) in zip(tests, parts, strict=True)]
            self.copy_branch(stmt, self.b.reduce("and", tests, TRUE))
            # What the branch gave was an atom when indices were proved not to wrap, and must stay one.
            merged = [result for result in stmt.results if result.dtype in (I32, I64)]
            return self.bind(merged, [self.b.op("wrapped", self[result]) for result in merged])

    return prune(Decider().run(stage))
