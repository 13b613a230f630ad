"""Keeps a loop parallel only if its iterations are provably independent.

Any other loop runs in index order, so that even a program with a race has one result and one gradient. Its `Order`
keeps its axes and a conflict for each contested buffer, from which a target picks its schedule.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from adcc.ir.dependence import Dependence
from adcc.ir.nodes import TRUE, Block, Buffer, Cause, Conflict, Order, Stmt, Value
from adcc.ir.prune import prune
from adcc.ir.rewrite import Rewriter, Speculator, nest_loops
from adcc.ir.stages import parallel_loop
from adcc.ir.survey import Site, Survey
from adcc.ir.wrapping import Wrapping


def sequentialise(stage: Block, matters: Callable[[Site, Site], bool] = lambda a, b: True) -> Block:
    loop = parallel_loop(stage)
    if loop is None:
        return stage
    dependence = Dependence(Survey(stage))
    by_buffer = (_conflicts(dependence, loop, buffer) for buffer in dependence.survey.accesses)
    firsts = (next((pair for pair in pairs if matters(*pair)), None) for pairs in by_buffer)
    conflicts = [_describe(*pair) for pair in firsts if pair]
    return in_order(stage, *conflicts) if conflicts else stage


def contested(loop: Stmt, dependence: Dependence) -> list[Buffer]:
    return [buffer for buffer in dependence.survey.accesses if any(_conflicts(dependence, loop, buffer))]


def in_order(stage: Block, *conflicts: Conflict) -> Block:
    """The stage, with its parallel loop made serial."""
    copier = Rewriter()
    _run_in_order(copier, copier.prelude(stage), *conflicts)
    return copier.b.finish()


def multiversion(stage: Block) -> list[Block]:
    """Stages of which a launch runs one: the loop in parallel if tests at launch allow that, and otherwise in order.

    In all of them, indices equal their affine forms.
    """
    wrapping = Wrapping(stage)
    conservative = _split_on_slices(wrapping.marked())
    if parallel_loop(stage):
        indices = wrapping.indices_to_test()
        dividends = [] if parallel_loop(conservative[0]) else wrapping.dividends_to_test()
        for trusted in [indices] * bool(indices) + [indices + dividends] * bool(dividends):
            test = partial(wrapping.test, trusted)
            speculative = _split_on_slices(_parallel_if(test, stage, wrapping.marker(trusted)))
            if parallel_loop(speculative[0]):
                return [*speculative, _in_order_unless(test, stage, wrapping.marker(), Cause.WRAPPING)]
    return conservative


def _split_on_slices(stage: Block) -> list[Block]:
    """For a loop such as `x[new, i] = f(x[old, i - 1])`: one stage for `new != old` and a serial one for the rest."""
    loop = parallel_loop(stage)
    if loop is None:
        return [stage]
    survey = Survey(stage)
    dependence = Dependence(survey)
    pairs: dict[tuple[Value, Value], None] = {}
    for conflict in (pair for buffer in survey.accesses for pair in _conflicts(dependence, loop, buffer)):
        pair = _separating_arguments(survey, *conflict)
        if pair is None:
            return [sequentialise(stage)]
        pairs[pair] = None
    if not pairs:
        return [stage]

    def apart(copier: Rewriter) -> Value:
        b, fixed = copier.b, Speculator(copier.b)
        return b.reduce("and", [b.op("ne", fixed[x], fixed[y]) for x, y in pairs], TRUE)

    fast = sequentialise(_parallel_if(apart, stage, Rewriter()))
    if not parallel_loop(fast):
        return [sequentialise(stage)]
    return [fast, _in_order_unless(apart, stage, Rewriter(), Cause.SLICES)]


def _parallel_if(test: Callable[[Rewriter], Value], stage: Block, copier: Rewriter) -> Block:
    b, loop = copier.b, copier.prelude(stage)
    holds = test(copier)
    names = [index.name for index in loop.body.params]
    b.parallel(copier.bounds(loop), lambda *at: b.branch(holds, partial(copier.inline, loop.body, *at)), names)
    return prune(b.finish())


def _in_order_unless(test: Callable[[Rewriter], Value], stage: Block, copier: Rewriter, cause: Cause) -> Block:
    b, loop = copier.b, copier.prelude(stage)
    b.branch(b.op("not", test(copier)), partial(_run_in_order, copier, loop, Conflict(cause)))
    return prune(b.finish())


def _conflicts(dependence: Dependence, loop: Stmt, buffer: Buffer) -> Iterator[tuple[Site, Site]]:
    return iter(()) if loop.apart.covers(buffer) else dependence.conflicts(loop, buffer)


def _separating_arguments(survey: Survey, a: Site, b: Site) -> tuple[Value, Value] | None:
    for x, y in zip(a.stmt.indices, b.stmt.indices, strict=True):
        known = survey.from_launch(x) and survey.from_launch(y) and x.dtype is y.dtype
        if known and (survey.form(x) - survey.form(y)).terms:
            return x, y
    return None


def _run_in_order(copier: Rewriter, loop: Stmt, *conflicts: Conflict) -> None:
    bounds = copier.bounds(loop)
    outermost = nest_loops(copier.b, bounds, [i.name for i in loop.body.params], partial(copier.inline, loop.body))
    assert outermost is not None
    outermost.attr = Order(axes=len(bounds), conflicts=conflicts)


def _describe(a: Site, b: Site) -> Conflict:
    is_counter = any(site.stmt.op == "accumulate" and site.stmt.results for site in (a, b))
    lines = sorted({site.stmt.span.line for site in (a, b) if site.stmt.span})
    return Conflict(Cause.COUNTER if is_counter else Cause.DEPENDENCE, a.stmt.target, tuple(lines))
