"""Tests at launch whether accumulations through looked-up indices are in fact each iteration's own.

    parallel for i: for k in starts[i]..starts[i + 1]: y[k] += ...        parallel for i: y[ids[i]] += ...

If so they are plain updates, with no partial results to clear and merge.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from adcc.ir.dependence import Dependence
from adcc.ir.effects import WRITES
from adcc.ir.nodes import FALSE, TRUE, Block, Stmt, Value, const
from adcc.ir.prune import prune
from adcc.ir.rewrite import Rewriter
from adcc.ir.stages import parallel_loop
from adcc.ir.survey import Site, Survey
from adcc.ir.types import I64
from adcc.offload.inspection.claims import Kind, claims, moving_axes, sources
from adcc.offload.inspection.flags import Flag
from adcc.offload.inspection.foresight import Foresight
from adcc.offload.inspection.guarded import Version, is_large, iterations, unshared
from adcc.offload.inspection.inspector import Inspector, claims_of
from adcc.offload.sharing import shared_accumulations

NOTE = "a test at launch found that no two iterations update one element"
_WORK_PER_SMALL_ELEMENT = 60  # partial results of a buffer cost little if a chunk has this much work for each element


def inspect_sums(stage: Block, least_work: int) -> list[Block]:
    loop = parallel_loop(stage)
    if loop is None or not _may_scatter(loop):
        return [stage]
    written = {stmt.buffer for stmt in loop.body.walk() if stmt.op in WRITES}
    if any(stmt.buffer in written for stmt in Block(stmts=stage.stmts[:-1]).walk()):
        return [stage]  # the second version would start from what the first left
    dependence = Dependence(Survey(stage))
    foresight = Foresight(stage, dependence, floats=False)
    hopes = [
        sites
        for sites in in_one_place(loop, dependence)
        if all(foresight.is_certain(site) and foresight.knows(*site.stmt.indices) for site in sites)
        if (sites[0].stmt.target.static_size or least_work) * _WORK_PER_SMALL_ELEMENT > least_work
        if _may_be_own(_after_prelude(stage), sites, dependence, least_work) is not FALSE
    ]
    hopes = [sites for sites in hopes if _is_segment(sites, dependence)] or hopes  # one failure would spoil all
    used = {site.stmt: Kind.OWN for sites in hopes for site in sites}
    claimed = claims(hopes, used, foresight)
    if not claimed or not parallel_loop(sliced := claims_of(foresight, claimed)):
        return [stage]
    shared, start, end = Flag("is_shared"), _after_prelude(stage), Rewriter()
    inspector, buffers = Inspector(sliced, shared), [sites[0].stmt.target for sites in hopes]
    tests = [_may_be_own(start, sites, dependence, least_work) for sites in hopes]
    shared.set(start.b, start.b.op("not", start.b.reduce("and", tests, TRUE)))
    inspector.start(start.b)
    end.b.span = loop.span
    inspector.remember(end)
    return [
        prune(start.b.finish()),
        *inspector.tasks(),
        end.b.finish(),
        Version({*used, *unshared(buffers, loop, dependence)}).task(stage, shared.is_clear, buffers, NOTE),
        Version().task(stage, shared.is_set, ()),
    ]


def in_one_place(loop: Stmt, dependence: Dependence) -> Iterator[list[Site]]:
    """Shared accumulations that all go to one row, or one segment, which the iteration looks up."""
    survey = dependence.survey
    for shared in shared_accumulations(loop, dependence):
        sites, axes = shared.sites, moving_axes(shared.sites, dependence)
        found = {source for site in sites for source in sources(site, dependence)} - set(loop.body.params)
        is_looked_up = found and all(s.stmt and s.stmt.op == "load" and survey.level(s) == 1 for s in found)
        if is_looked_up and len({tuple(survey.form(site.stmt.indices[k]) for k in axes) for site in sites}) == 1:
            yield sites


def _may_scatter(loop: Stmt) -> bool:
    """A quick test, which spares most loops the analyses."""
    stmts = list(loop.body.walk())
    looks_up = any(stmt.op == "load" and not stmt.result.dtype.is_float for stmt in stmts)
    return looks_up and any(stmt.op == "accumulate" and stmt.indices for stmt in stmts)


def _is_segment(sites: Sequence[Site], dependence: Dependence) -> bool:
    indices = sites[0].stmt.indices
    return any(dependence.survey.level(indices[axis]) > 1 for axis in moving_axes(sites, dependence))


def _may_be_own(copier: Rewriter, sites: Sequence[Site], dependence: Dependence, least_work: int) -> Value:
    """Not if there are more iterations than places."""
    b, loop, shape = copier.b, sites[0].loops[0], sites[0].stmt.target.shape
    places = b.reduce("mul", [b.cast(shape[axis], I64) for axis in moving_axes(sites, dependence)], const(1, I64))
    has_room = TRUE if _is_segment(sites, dependence) else b.op("le", iterations(copier, loop), places)
    return b.op("and", has_room, is_large(copier, loop, dependence.survey, 2 * least_work))


def _after_prelude(stage: Block) -> Rewriter:
    copier = Rewriter()
    copier.prelude(stage)
    return copier
