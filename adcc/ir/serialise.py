"""Keeps a loop parallel only if its iterations are provably independent.

Any other loop runs in index order, so that even a program with a race has one result and one gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from adcc.ir.builder import Builder
from adcc.ir.dependence import Dependence
from adcc.ir.nodes import Block, Stmt, Value
from adcc.ir.prune import prune
from adcc.ir.rewrite import Recomputer, Rewriter, loop_bounds, nest_loops
from adcc.ir.stages import parallel_loop
from adcc.ir.survey import Site, Survey

# Picks the possible conflicts that a back end has its own way to deal with.
Excuse = Callable[[Survey, Site, Site], bool]


def serialise(stage: Block, excused: Excuse | None = None) -> Block:
    loop = parallel_loop(stage)
    conflict = next(_conflicts(Survey(stage), loop, excused), None) if loop else None
    return stage if conflict is None else in_order(stage, _reason(*conflict))


def in_order(stage: Block, reason: str) -> Block:
    """The stage, with its parallel loop made serial."""
    copier = Rewriter()
    copier.block(Block(stmts=stage.stmts[:-1]))
    _run_in_order(copier, stage.stmts[-1], reason)
    return copier.b.finish()


def split_on_arguments(stage: Block, excused: Excuse | None = None) -> list[Block]:
    """For a loop such as `x[new, i] = f(x[old, i - 1])`: one stage for `new != old` and a serial one for the rest."""
    loop = parallel_loop(stage)
    if loop is None:
        return [stage]
    survey = Survey(stage)
    pairs: dict[tuple[Value, Value], None] = {}
    for conflict in _conflicts(survey, loop, excused):
        pair = _separating_arguments(survey, *conflict)
        if pair is None:
            return [serialise(stage, excused)]
        pairs[pair] = None
    if not pairs:
        return [stage]

    def apart(b: Builder) -> Value:
        tests = [b.op("ne", Recomputer(b)[x], Recomputer(b)[y]) for x, y in pairs]
        return b.reduce("and", tests, tests[0])

    fast, slow = Rewriter(), Rewriter()
    for copier in (fast, slow):
        copier.block(Block(stmts=stage.stmts[:-1]))
        copier.b.span = loop.span
    fast.b.parallel(
        [(fast[start], fast[stop]) for _, start, stop in loop_bounds(loop)],
        lambda *indices: fast.b.branch(apart(fast.b), partial(fast.inline, loop.body, *indices)),
        [index.name for index in loop.body.params],
    )
    slow.b.branch(slow.b.op("not", apart(slow.b)), partial(_run_in_order, slow, loop, "the slices coincide"))
    return [serialise(prune(fast.b.finish()), excused), prune(slow.b.finish())]


def _conflicts(survey: Survey, loop: Stmt, excused: Excuse | None) -> Iterator[tuple[Site, Site]]:
    return (pair for pair in Dependence(survey).conflicts(loop) if not (excused and excused(survey, *pair)))


def _separating_arguments(survey: Survey, a: Site, b: Site) -> tuple[Value, Value] | None:
    for x, y in zip(a.stmt.indices, b.stmt.indices, strict=True):
        known = survey.from_launch(x) and survey.from_launch(y) and x.dtype is y.dtype
        if known and (survey.form(x) - survey.form(y)).terms:
            return x, y
    return None


def _run_in_order(copier: Rewriter, loop: Stmt, reason: str) -> None:
    copier.b.span = loop.span
    bounds = [(copier[start], copier[stop]) for _, start, stop in loop_bounds(loop)]
    outermost = nest_loops(copier.b, bounds, [i.name for i in loop.body.params], partial(copier.inline, loop.body))
    assert outermost is not None
    outermost.note = f"serial: {reason}"


def _reason(a: Site, b: Site) -> str:
    name = a.stmt.target.name
    if any(site.stmt.op == "accumulate" and site.stmt.results for site in (a, b)):
        return f"the value that an atomic on {name} returns is used"
    lines = sorted({site.stmt.span.line for site in (a, b) if site.stmt.span})
    return f"iterations may depend on each other through {name} (line {' and '.join(map(str, lines))})"
