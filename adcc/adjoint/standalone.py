"""The adjoint for `kernel.grad()` off a tape, where nothing was saved and memory is as the launch left it.

primal, by stage               forward sweep     return sweep
cell = f(a[0])                 cell = f(a[0])    second: a.grad[0] += f'(a[0]) * cell.grad
parallel: y[i] = g(cell)                         first: parallel: cell.grad += g'(cell) * y.grad[i]
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from adcc.adjoint.origins import LoadTagger, repeated_loads
from adcc.adjoint.overwrites import StageAdjoint, adjoint_kernel, differentiate, overwriting, writes_to
from adcc.ir.dependence import Dependence
from adcc.ir.effects import REPORTS, WRITES
from adcc.ir.nodes import Block, Buffer, Kernel, Role, Stmt
from adcc.ir.prune import prune
from adcc.ir.rewrite import substitute
from adcc.ir.simplify import simplify
from adcc.ir.survey import Site, Survey


class Hazard(NamedTuple):
    """A write that may destroy what a needed load read."""

    load: Site
    load_survey: Survey
    write: Site
    write_survey: Survey


class Hazards(list[Hazard]):
    """With the loads that the adjoint repeats, by stage."""

    def __init__(self) -> None:
        self.needed: list[tuple[Survey, Sequence[Site]]] = []


class Standalone(NamedTuple):
    """`tasks` has the kernel's stages, in the groups that share temporaries."""

    kernel: Kernel
    hazards: Hazards
    tasks: Sequence[Sequence[Block]]


def standalone_adjoint(kernel: Kernel) -> Standalone:
    """The adjoint's stages follow others that recompute the scratch cells it needs."""
    stages = [differentiate(stage, restorable=False) for stage in kernel.stages]
    cells: set[Buffer] = set()
    recomputation: list[Block] = []
    hazards = Hazards()
    for number, stage in reversed(list(enumerate(stages))):
        cells |= _cells(stage.needed)
        block, loads = _recompute(stage, cells)
        recomputation[:0] = [simplify(block)] if block.stmts else []
        needed = {site.stmt: site for site in (*stage.needed, *loads)}
        hazards.needed.append((stage.survey, list(needed.values())))
        hazards.extend(_hazards(list(needed.values()), stage.survey, [later.survey for later in stages[number + 1 :]]))
    tasks = [*((block,) for block in recomputation), *(stage.tasks for stage in reversed(stages))]
    return Standalone(adjoint_kernel(kernel, tasks), hazards, tasks)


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
        for write in sorted(overwriting(load, dependence), key=lambda site: site.order):
            yield Hazard(load, survey, write, survey)
        for other in later:
            for write in writes_to(load.stmt.target, other):
                yield Hazard(load, survey, write, other)
