"""Computes a `while` loop's own counters from the number of the trip, so that analyses see them and adjoints log none.

while go carrying k = 0:                      while go counting trip:
    ... x[k] ...                       ==>        ... x[trip] ...
    next = k if breaks else k + 1                 yield ~breaks & (trip + 1 < n)
    yield ~breaks & (next < n), next
"""

from __future__ import annotations

from collections.abc import Mapping

from adcc.ir.affine import Forms
from adcc.ir.effects import SPECULATABLE
from adcc.ir.nodes import Block, Stmt, Value
from adcc.ir.rewrite import Rewriter, loop_initials, loop_updates, pure_ancestors
from adcc.ir.simplify import simplify
from adcc.ir.survey import implied
from adcc.ir.types import I32, I64


def count_trips(stage: Block) -> Block:
    steps = {loop: found for loop in stage.walk() if loop.op == "while" and (found := _steps(loop))}
    return simplify(_Counter(steps).run(stage)) if steps else stage


def _steps(loop: Stmt) -> dict[int, int]:
    """By position, what each carried integer gains in every trip that another follows."""
    form, facts, steps = Forms(), dict(implied(loop.body.yields[0], True)), {}
    for position, (param, update) in enumerate(zip(loop.body.params[1:], loop_updates(loop), strict=True)):
        if param.dtype in (I32, I64) and (step := (form(_given(update, facts)) - form(param)).number):
            steps[position] = step
    return steps


def _given(value: Value, facts: Mapping[Value, bool]) -> Value:
    """Looks through the choices that the facts settle."""
    while (choice := value.stmt) and choice.op in ("select", "if"):
        sides = (
            choice.args[1:] if choice.op == "select" else [b.yields[choice.results.index(value)] for b in choice.blocks]
        )
        settled = (
            side for side, holds in zip(sides, (True, False), strict=True) if _follows(choice.args[0], holds, facts)
        )
        if (side := next(settled, None)) is None:
            break
        value = side
    return value


def _follows(condition: Value, holds: bool, facts: Mapping[Value, bool]) -> bool:
    return all(facts.get(test) is wanted for test, wanted in implied(condition, holds))


class _Counter(Rewriter):
    def __init__(self, steps: Mapping[Stmt, Mapping[int, int]]) -> None:
        super().__init__()
        self.steps = steps

    def loop(self, stmt: Stmt) -> None:
        if stmt not in self.steps:
            return super().loop(stmt)
        b, body, initial = self.b, stmt.body, self.all(loop_initials(stmt))
        carried = [b.variable(value, param.name) for value, param in zip(initial, body.params[1:], strict=True)]

        def trip(count: Value) -> Value:
            current, onward = list(map(b.read, carried)), {}
            for position, step in self.steps[stmt].items():
                start = initial[position]
                current[position] = b.op("add", b.op("mul", b.cast(count, start.dtype), step), start)
                onward[loop_updates(stmt)[position]] = b.op("add", current[position], step)
            self.assign(carried, self.inline(body, count, *current)[1:])
            return self.going_on(body.yields[0], onward)

        b.repeat(self[stmt.args[0]], trip, body.params[0].name).note = stmt.note
        return self.bind(stmt.results, map(b.read, carried))

    def going_on(self, condition: Value, onward: dict[Value, Value]) -> Value:
        """The counters differ from `onward` only where the rest of the condition ends the loop anyway."""
        for step in pure_ancestors(condition, onward.__contains__):
            if step.op in SPECULATABLE and any(arg in onward for arg in step.args):
                args = tuple(onward.get(arg) or self[arg] for arg in step.args)
                onward[step.result] = self.b.pure(step.op, args, step.result.dtype)
        return onward.get(condition) or self[condition]
