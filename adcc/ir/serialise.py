"""Keeps a loop parallel only if its iterations are provably independent.

Any other loop runs in index order, so that even a program with a race has one result and one gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from adcc.ir.dependence import Dependence
from adcc.ir.nodes import TRUE, Block, Stmt, Value
from adcc.ir.prune import prune
from adcc.ir.rewrite import Rewriter, Speculator, loop_bounds, nest_loops
from adcc.ir.stages import parallel_loop
from adcc.ir.survey import Site, Survey
from adcc.ir.wrapping import Wrapping

# Picks the possible conflicts that a back end has its own way to deal with.
Excuse = Callable[[Survey, Site, Site], bool]


def serialise(stage: Block, excused: Excuse | None = None) -> Block:
    loop = parallel_loop(stage)
    conflict = next(_conflicts(Survey(stage), loop, excused), None) if loop else None
    return stage if conflict is None else in_order(stage, _reason(*conflict))


def in_order(stage: Block, reason: str) -> Block:
    """The stage, with its parallel loop made serial."""
    copier = Rewriter()
    _run_in_order(copier, _copy_prelude(stage, copier), reason)
    return copier.b.finish()


def versions(stage: Block, excused: Excuse | None = None) -> list[Block]:
    """Stages of which a launch runs one: the loop in parallel if tests at launch allow that, and otherwise in order.

    In all of them, indices equal their affine forms.
    """
    wrapping = Wrapping(stage)
    cautious = _split_on_slices(wrapping.marked(), excused)
    if parallel_loop(stage):
        indices = wrapping.indices_to_test()
        dividends = [] if parallel_loop(cautious[0]) else wrapping.dividends_to_test()
        for trusted in [indices] * bool(indices) + [indices + dividends] * bool(dividends):
            test = partial(wrapping.test, trusted)
            hopeful = _split_on_slices(_parallel_if(test, stage, wrapping.marker(trusted)), excused)
            if parallel_loop(hopeful[0]):
                return [*hopeful, _in_order_unless(test, stage, wrapping.marker(), "an index may wrap")]
    return cautious


def _split_on_slices(stage: Block, excused: Excuse | None) -> list[Block]:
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

    def apart(copier: Rewriter) -> Value:
        b, fixed = copier.b, Speculator(copier.b)
        return b.reduce("and", [b.op("ne", fixed[x], fixed[y]) for x, y in pairs], TRUE)

    fast = serialise(_parallel_if(apart, stage, Rewriter()), excused)
    if not parallel_loop(fast):
        return [serialise(stage, excused)]
    return [fast, _in_order_unless(apart, stage, Rewriter(), "the slices coincide")]


def _parallel_if(test: Callable[[Rewriter], Value], stage: Block, copier: Rewriter) -> Block:
    b, loop = copier.b, _copy_prelude(stage, copier)
    holds = test(copier)
    b.parallel(
        [(copier[start], copier[stop]) for _, start, stop in loop_bounds(loop)],
        lambda *indices: b.branch(holds, partial(copier.inline, loop.body, *indices)),
        [index.name for index in loop.body.params],
    )
    return prune(b.finish())


def _in_order_unless(test: Callable[[Rewriter], Value], stage: Block, copier: Rewriter, reason: str) -> Block:
    b, loop = copier.b, _copy_prelude(stage, copier)
    b.branch(b.op("not", test(copier)), partial(_run_in_order, copier, loop, reason))
    return prune(b.finish())


def _copy_prelude(stage: Block, copier: Rewriter) -> Stmt:
    """Copies what comes before the stage's parallel loop, and returns that loop."""
    copier.block(Block(stmts=stage.stmts[:-1]))
    copier.b.span = stage.stmts[-1].span
    return stage.stmts[-1]


def _conflicts(survey: Survey, loop: Stmt, excused: Excuse | None) -> Iterator[tuple[Site, Site]]:
    return (pair for pair in Dependence(survey).conflicts(loop) if not (excused and excused(survey, *pair)))


def _separating_arguments(survey: Survey, a: Site, b: Site) -> tuple[Value, Value] | None:
    for x, y in zip(a.stmt.indices, b.stmt.indices, strict=True):
        known = survey.from_launch(x) and survey.from_launch(y) and x.dtype is y.dtype
        if known and (survey.form(x) - survey.form(y)).terms:
            return x, y
    return None


def _run_in_order(copier: Rewriter, loop: Stmt, reason: str) -> None:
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
