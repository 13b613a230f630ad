"""Sorts the accesses that may meet into what each iteration claims of a table, which has an entry for each element.

The table leaves out the axes that cannot, or need not, tell iterations apart. That can only add conflicts.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from adcc.ir.dependence import Dependence, commute, crosses_iterations, is_write
from adcc.ir.iterations import rank_type
from adcc.ir.nodes import Buffer, Role, Stmt, Value, const
from adcc.ir.ops import OPS
from adcc.ir.rewrite import Rewriter, Speculator, pure_ancestors
from adcc.ir.survey import Site
from adcc.offload.inspection.foresight import Foresight

_MOST_SLICES = 4


class Kind(enum.IntEnum):
    """How an iteration uses an element. Each one overrides those before it, in the table."""

    READ = 0  # others may read it too
    SUM = 1  # others may accumulate to it too, so this may be put off: nothing else may touch it
    LAST_SUM = 2  # the same, but its own iteration may use it first
    OWN = 3  # no other may touch it


class Axis(NamedTuple):
    """One of a buffer's. If all that index it are a few `slices`, which a launch fixes, the table has only those."""

    number: int
    slices: tuple[Value, ...] = ()

    def position(self, copier: Rewriter, access: Stmt, before: Sequence[Value]) -> Value:
        """`before` are the values from before the loop. Another access's index may be in a branch of its own."""
        if not self.slices:
            return copier[access.indices[self.number]]
        b, fixed = copier.b, Speculator(copier.b, {value: copier[value] for value in before})
        own, first = fixed[access.indices[self.number]], const(len(self.slices) - 1)
        found: Value = first
        for position, other in reversed(list(enumerate(self.slices[:-1]))):
            found = b.op("select", b.op("eq", own, fixed[other]), const(position), found)
        return found


class Claim(NamedTuple):
    table: Buffer
    axes: tuple[Axis, ...]
    kind: Kind


def groups(buffer: Buffer, dependence: Dependence, loop: Stmt) -> list[list[Site]]:
    """The sets of accesses that have a conflict, each with all that may touch the same elements."""
    sites = [site for site in dependence.survey.accesses[buffer] if site.loops[:1] == (loop,)]
    group = {site.stmt: [site] for site in sites}
    writes = [site for site in sites if is_write(site.stmt)]
    for a, b in ((write, other) for write in writes for other in dependence.meeting(write, 1, bool)):
        if group[a.stmt] is not group[b.stmt]:
            joined = sorted(group[a.stmt] + group[b.stmt], key=lambda site: site.order)
            group.update((site.stmt, joined) for site in joined)
    return list({id(group[a.stmt]): group[a.stmt] for a, _ in dependence.conflicts(loop, buffer)}.values())


def kinds(sites: Sequence[Site], dependence: Dependence) -> dict[Stmt, Kind]:
    form = dependence.survey.form
    sums = [site.stmt for site in sites if site.stmt.op == "accumulate" and not site.stmt.results]

    def kind(site: Site) -> Kind:
        access = site.stmt
        if access not in sums or access.operator is not sums[0].operator:
            return Kind.READ if access.op == "load" else Kind.OWN
        rivals = [other for other in sites if not commute(access, other.stmt)]
        if any(list(map(form, other.stmt.indices)) == list(map(form, access.indices)) for other in rivals):
            return Kind.OWN
        later = [other for other in rivals if dependence.may_precede(site, other)]
        if any(sources(other, dependence) == sources(site, dependence) for other in later):
            return Kind.OWN
        return Kind.SUM if later else Kind.LAST_SUM

    return {site.stmt: kind(site) for site in sites}


def always_races(sites: Sequence[Site], dependence: Dependence) -> bool:
    """As `a[i] = a[i - 1]` and `s[None] = f(s[None])` do, for which a test would be wasted."""
    survey, counters = dependence.survey, sites[0].loops[0].body.params

    def steps(site: Site) -> list[dict[Value, int]]:
        return [survey.form(index).terms for index in site.stmt.indices]

    def is_plain(site: Site) -> bool:
        atoms = (atom for terms in steps(site) for atom in terms)
        return not site.guards and all(atom in counters or not survey.level(atom) for atom in atoms)

    return any(
        not commute(a.stmt, b.stmt) and steps(a) == steps(b) and crosses_iterations(dependence.distances(a, b, 1))
        for a, b in itertools.combinations_with_replacement(filter(is_plain, sites), 2)
    )


def claims(
    contested: Collection[Sequence[Site]], used: dict[Stmt, Kind], foresight: Foresight
) -> dict[Stmt, Claim] | None:
    """As few as imply the rest, or None if a group has nothing known to tell its iterations apart."""
    found: dict[Stmt, Claim] = {}
    seen: set[object] = set()
    for sites in contested:
        axes, buffer = _axes(sites, foresight), sites[0].stmt.target
        if axes is None:
            return None
        shape = [const(len(axis.slices)) if axis.slices else buffer.shape[axis.number] for axis in axes]
        places = {site.stmt: tuple(foresight.survey.form(site.stmt.indices[k]) for k, _ in axes) for site in sites}
        kept = list(_not_implied(sites, places, used))
        signature = frozenset((places[site.stmt], used[site.stmt], site.loops, site.guards) for site in kept)
        if signature not in seen:
            seen.add(signature)
            dtype = rank_type(Rewriter().bounds(sites[0].loops[0]))
            table = Buffer(f"{buffer.name}.owner", dtype, shape, Role.TEMPORARY)
            found.update((site.stmt, Claim(table, axes, used[site.stmt])) for site in kept)
    return found


def is_owned(sites: Sequence[Site], claimed: Mapping[Stmt, Claim], dependence: Dependence) -> bool:
    """Whether accesses that all go to one place are each iteration's own, because some claim on that place is."""
    survey = dependence.survey
    place = [survey.form(sites[0].stmt.indices[k]) for k in moving_axes(sites, dependence)]
    return any(
        claim.kind is Kind.OWN
        and [survey.form(access.indices[axis.number]) for axis in claim.axes] == place
        and all(_is_reached_with(survey.sites[access], site) for site in sites)
        for access, claim in claimed.items()
    )


def _is_reached_with(a: Site, b: Site) -> bool:
    """Whether `a` runs wherever `b` does."""
    return a.loops == b.loops[: len(a.loops)] and a.guards == b.guards[: len(a.guards)]


def _not_implied(sites: Sequence[Site], places: Mapping[Stmt, object], used: dict[Stmt, Kind]) -> Iterator[Site]:
    def implies(a: Site, b: Site) -> bool:
        here, there = used[a.stmt], used[b.stmt]
        is_as_strong = here is there or (here is Kind.OWN and there is not Kind.SUM)
        return is_as_strong and _is_reached_with(a, b) and places[a.stmt] == places[b.stmt]

    kept: list[Site] = []
    for site in sorted(sites, key=lambda site: (-used[site.stmt], len(site.loops), len(site.guards))):
        if not any(implies(other, site) for other in kept):
            kept.append(site)
            yield site


def _axes(sites: Sequence[Site], foresight: Foresight) -> tuple[Axis, ...] | None:
    survey = foresight.survey
    columns = [tuple(dict.fromkeys(column)) for column in zip(*(site.stmt.indices for site in sites), strict=True)]
    known = [k for k, column in enumerate(columns) if foresight.knows(*column)]
    moving = [k for k in moving_axes(sites, foresight.dependence) if k in known]
    if not moving and len(known) < len(columns):
        return None
    if moving and all(len(set(map(survey.form, columns[k]))) == 1 for k in moving):
        return tuple(map(Axis, moving))

    def axis(k: int) -> Axis:
        are_slices = len(columns[k]) <= _MOST_SLICES and len({index.dtype for index in columns[k]}) == 1
        return Axis(k, columns[k] if are_slices and all(map(survey.is_fixed, columns[k])) else ())

    return tuple(axis(k) for k in known if len(columns[k]) > 1 or survey.level(columns[k][0]))


def moving_axes(sites: Sequence[Site], dependence: Dependence) -> list[int]:
    """Those on which iterations may differ."""
    columns = zip(*(site.stmt.indices for site in sites), strict=True)
    return [
        k for k, column in enumerate(columns) if any(_sources_of(index, sites, dependence) for index in set(column))
    ]


def sources(site: Site, dependence: Dependence) -> set[Value]:
    return {source for index in site.stmt.indices for source in _sources_of(index, [site], dependence)}


def _sources_of(value: Value, sites: Sequence[Site], dependence: Dependence) -> set[Value]:
    """What makes the value differ between iterations. An inner loop's counter differs only as its start does."""
    survey = dependence.survey
    starts = {
        loop.body.params[0]: loop.args[0] if loop.op == "for" else const(0) for site in sites for loop in site.loops[1:]
    }
    found, pending = set(), [value]
    while pending:
        whole = pending.pop()
        for leaf in (whole, *(arg for stmt in pure_ancestors(whole, lambda _: False) for arg in stmt.args)):
            if leaf in starts:
                pending.append(starts.pop(leaf))
            elif survey.level(leaf) and not (leaf.stmt and leaf.stmt.op in OPS) and not _is_inner_counter(leaf, sites):
                found.add(leaf)
    return found


def _is_inner_counter(value: Value, sites: Sequence[Site]) -> bool:
    return any(value is loop.body.params[0] for site in sites for loop in site.loops[1:])
