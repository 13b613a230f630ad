"""Finds the accumulations that several iterations make to one element, and the part of the buffer they cover."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from adcc.ir.boxes import AxisRange, hull
from adcc.ir.dependence import Dependence, crosses_iterations
from adcc.ir.nodes import Buffer, Operator, Role, Stmt
from adcc.ir.ranges import Ranges
from adcc.ir.survey import Site


@dataclass(eq=False)
class Shared:
    """Accumulations to one buffer with one operator. Iterations that meet are at most `reach` apart on each axis."""

    buffer: Buffer
    operator: Operator
    sites: list[Site]
    reach: list[float]
    box: list[AxisRange]
    data_dependent: bool


def shared_accumulations(loop: Stmt, dependence: Dependence) -> Iterator[Shared]:
    """The loop must have no conflicts, so nothing else in it touches an element that iterations share."""
    survey = dependence.survey
    ranges = Ranges(survey, survey.is_fixed)
    for buffer, accesses in survey.accesses.items():
        by_operator = defaultdict(list)
        for site in accesses:
            if site.stmt.op == "accumulate" and site.loops[:1] == (loop,) and buffer.role is not Role.PER_LANE:
                by_operator[site.stmt.operator].append(site)
        for operator, candidates in by_operator.items():
            sites, reach = _meetings(candidates, dependence, len(loop.body.params))
            if sites:
                atoms = {atom for site in sites for index in site.stmt.indices for atom in survey.form(index).terms}
                data_dependent = any(survey.level(atom) and atom not in survey.counters for atom in atoms)
                yield Shared(buffer, operator, sites, reach, hull(ranges, sites), data_dependent)


def _meetings(candidates: Sequence[Site], dependence: Dependence, axes: int) -> tuple[list[Site], list[float]]:
    met: set[Stmt] = set()
    reach = [0.0] * axes

    def compare(a: Site, b: Site) -> None:
        distances = dependence.distances(a, b, 1)
        if distances is not None and crosses_iterations(distances):
            met.update((a.stmt, b.stmt))
            reach[:] = [max(known, -low, high) for known, (low, high) in zip(reach, distances, strict=True)]

    for site in candidates:
        compare(site, site)
    # Large unrolled scatters meet themselves anywhere, so comparing their pairs would add nothing.
    anywhere = met.copy() if all(_is_far(known) for known in reach) else set()
    for k, a in enumerate(candidates):
        for b in candidates[:k]:
            if not (a.stmt in anywhere and b.stmt in anywhere):
                compare(a, b)
    return [site for site in candidates if site.stmt in met], [math.inf if anywhere else known for known in reach]


def _is_far(distance: float) -> bool:
    return distance > 16
