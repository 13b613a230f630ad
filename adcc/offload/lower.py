"""Small rewrites that bracket offload."""

from __future__ import annotations

from adcc.ir.nodes import FALSE, TRUE, Block, Const, Stmt, Value, const
from adcc.ir.prune import prune
from adcc.ir.ranges import Ranges
from adcc.ir.rewrite import Rewriter, loop_initials
from adcc.ir.survey import Guard, Survey, implied
from adcc.ir.types import I32, I64


def drop_derivative_marks(stage: Block) -> Block:
    class Dropper(Rewriter):
        def stmt(self, stmt: Stmt) -> None:
            if stmt.op in ("detach", "custom"):
                self.bind(stmt.results, self.all(stmt.args[: len(stmt.results)]))
            else:
                super().stmt(stmt)

    return prune(Dropper().run(stage)) if any(stmt.op in ("detach", "custom") for stmt in stage.walk()) else stage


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
            carried = [b.variable(self[value]) for value in loop_initials(stmt)]

            def trip(count: Value) -> None:
                self.assign(carried, self.inline(stmt.body, b.op("add", count, start), *map(b.read, carried)))

            trips = b.op("sub", b.op("max", stop, start), start)
            b.loop(const(0, start.dtype), trips, trip, "trip", reverse=stmt.attr).note = stmt.note
            return self.bind(stmt.results, map(b.read, carried))

    return Rebaser().run(stage) if any(map(has_moving_start, stage.walk())) else stage


def decide_branches(stage: Block) -> Block:
    """Drops the comparisons in branch conditions that the ranges of loop indices already settle."""
    survey = Survey(stage)
    ranges = Ranges(survey, survey.is_fixed)
    constant_ranges = Ranges(survey)

    def least(left: Value, right: Value, guards: tuple[Guard, ...]) -> float:
        gap = survey.form(left) - survey.form(right)
        return max(ranges.interval(gap, guards)[0], constant_ranges.interval(gap, guards)[0])

    def outcome(condition: Value, guards: tuple[Guard, ...]) -> Value | None:
        test = condition.stmt
        if test is None or test.op not in ("lt", "ge") or test.args[0].dtype not in (I32, I64):
            return None
        left, right = test.args
        if ranges.cannot_wrap(left) and ranges.cannot_wrap(right):
            if least(left, right, guards) >= 0:
                return TRUE if test.op == "ge" else FALSE
            if least(right, left, guards) > 0:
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
            return self.copy_branch(stmt, self.b.reduce("and", tests, TRUE))

    return prune(Decider().run(stage))
