"""The adjoint for `kernel.grad()` off a tape, where nothing was saved and memory is as the launch left it.

primal, by stage               forward sweep     return sweep
cell = f(a[0])                 cell = f(a[0])    second: a.grad[0] += f'(a[0]) * cell.grad
parallel: y[i] = g(cell)                         first: parallel: cell.grad += g'(cell) * y.grad[i]
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from adcc.adjoint.overwrites import LoadTagger, StageAdjoint, adjoint_kernel, differentiate, repeated_loads, writes_to
from adcc.ir.dependence import Dependence
from adcc.ir.effects import REPORTS, WRITES
from adcc.ir.nodes import Block, Buffer, Kernel, Role, Stmt
from adcc.ir.prune import prune
from adcc.ir.ranges import Ranges
from adcc.ir.rewrite import substitute
from adcc.ir.simplify import simplify
from adcc.ir.survey import Site, Survey


class Hazard(NamedTuple):
    """A write that may destroy what a needed load read. If `certain`, it does whenever their index ranges overlap."""

    load: Site
    load_survey: Survey
    write: Site
    write_survey: Survey
    certain: bool


def standalone_adjoint(kernel: Kernel) -> tuple[Kernel, list[Hazard]]:
    """The adjoint's stages follow others that recompute the scratch cells it needs."""
    stages = [differentiate(stage, restorable=False) for stage in kernel.stages]
    cells: set[Buffer] = set()
    recomputation: list[Block] = []
    hazards: list[Hazard] = []
    for number, stage in reversed(list(enumerate(stages))):
        cells |= _cells(stage.needed)
        block, loads = _recompute(stage, cells)
        recomputation[:0] = [simplify(block)] if block.stmts else []
        needed = {site.stmt: site for site in (*stage.needed, *loads)}
        hazards += _hazards(list(needed.values()), stage.survey, [later.survey for later in stages[number + 1 :]])
    adjoint = adjoint_kernel(kernel, stages)
    return replace(adjoint, stages=(*recomputation, *adjoint.stages)), hazards


def _cells(loads: Sequence[Site]) -> set[Buffer]:
    return {load.stmt.target for load in loads if load.stmt.target.role is Role.SCRATCH}


def _recompute(stage: StageAdjoint, cells: set[Buffer]) -> tuple[Block, Sequence[Site]]:
    """The part of the stage that writes the cells. Adds to `cells` those that this part reads."""

    def is_dropped(stmt: Stmt) -> bool:
        return stmt.op in REPORTS or (stmt.op in WRITES and stmt.buffer not in cells)

    while any(writes_to(cell, stage.survey) for cell in cells):
        block = prune(substitute(LoadTagger().run(stage.primal), is_dropped))
        loads = repeated_loads(block, stage.survey)
        if _cells(loads) <= cells:
            return block, loads
        cells |= _cells(loads)
    return Block(), ()


def _hazards(loads: Sequence[Site], survey: Survey, later: Sequence[Survey]) -> Iterator[Hazard]:
    dependence = Dependence(survey)
    for load in loads:
        for write in writes_to(load.stmt.target, survey):
            if dependence.may_precede(load, write):
                certain = _is_dense(load, survey) and _is_dense(write, survey) and _in_step(load, write, survey)
                yield Hazard(load, survey, write, survey, certain)
        for other in later:
            for write in writes_to(load.stmt.target, other):
                yield Hazard(load, survey, write, other, _is_dense(load, survey) and _is_dense(write, other))


def _is_dense(site: Site, survey: Survey) -> bool:
    """Whether the site touches every element within its index ranges."""
    ranges = Ranges(survey, survey.host_knows)
    forms = [survey.form(index) for index in site.stmt.indices]
    steps = [form.only(lambda atom: not survey.host_knows(atom)).terms for form in forms]
    counters = [atom for step in steps for atom in step]
    return (
        not site.guards
        and all(ranges.is_exact(form, site) for form in forms)
        and all(list(step.values()) in ([], [1], [-1]) for step in steps)
        and len(counters) == len(set(counters))
    )


def _in_step(load: Site, write: Site, survey: Survey) -> bool:
    pairs = zip(load.stmt.indices, write.stmt.indices, strict=True)
    return load.order < write.order and all(
        survey.form(a) == survey.form(b) or (survey.host_knows(a) and survey.host_knows(b)) for a, b in pairs
    )
