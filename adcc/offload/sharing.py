"""Finds the accumulations that several iterations make to one element, and the part of the buffer they cover."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from adcc.ir.boxes import AxisRange, hull
from adcc.ir.dependence import Dependence, Distances
from adcc.ir.nodes import Buffer, Operator, Role, Stmt
from adcc.ir.ranges import Ranges
from adcc.ir.survey import Site

_MOST_PARTNERS = 4  # for each site, on average; with more, one bound serves for all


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
    operator = candidates[0].stmt.operator

    def partners(site: Site) -> Iterator[Site]:
        return dependence.crossing(site, 1, lambda other: other.op == "accumulate" and other.operator is operator)

    met, reach = [site for site in candidates if any(partners(site))], [0.0] * axes
    found: Iterable[Distances | None] = [dependence.distances(site, site, 1) for site in met]
    if all(_is_far(known) for known in _farthest(found, reach)):
        return met, [math.inf] * axes
    budget = _MOST_PARTNERS * len(met)
    pairs = list(itertools.islice(((a, b) for a in met for b in partners(a)), budget + 1))
    found = [dependence.spread(met, 1)] if len(pairs) > budget else (dependence.distances(*pair, 1) for pair in pairs)
    return met, _farthest(found, reach)


def _farthest(found: Iterable[Distances | None], reach: list[float]) -> list[float]:
    for distances in filter(None, found):
        reach = [max(known, -low, high) for known, (low, high) in zip(reach, distances, strict=True)]
    return reach


def _is_far(distance: float) -> bool:
    return distance > 16
