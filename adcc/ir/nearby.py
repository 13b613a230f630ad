"""An index of one buffer's accesses by place, so that an unrolled loop's are not compared pair by pair."""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from adcc.ir.affine import Affine
from adcc.ir.nodes import Value
from adcc.ir.ranges import Interval, Ranges
from adcc.ir.survey import Site

_FEW = 4  # sites that are quicker to compare than to sort
_MOST_FAMILIES = 8


class Query(NamedTuple):
    """An access's indices. With `counters`, sites that can meet it only where all of these are equal are left out."""

    forms: Sequence[Affine]
    counters: frozenset[Value] | None = None


class Nearby:
    """The sites, sorted by their indices from `axis` on. Atoms from outside the loop at `depth` are equal at all."""

    def __init__(self, ranges: Ranges, depth: int, sites: Sequence[Site], axis: int = 0) -> None:
        self.ranges, self.depth, self.sites, self.axis = ranges, depth, sites, axis
        self._families: list[_Family] = []

    def groups(self, query: Query) -> Iterator[Sequence[Site]]:
        """Every site that may touch the query's element, and maybe others. Those of a group lie close together."""
        if query.counters is not None and not query.counters:
            return
        if len(self.sites) <= _FEW or self.axis == len(query.forms):
            yield self.sites
            return
        self._families = self._families or self._sorted()
        for family in self._families:
            yield from family.groups(query)

    def _sorted(self) -> list[_Family]:
        by_terms = defaultdict(list)
        for site in self.sites:
            by_terms[frozenset(self.form(site).terms.items())].append(site)
        largest = sorted(by_terms.values(), key=len, reverse=True)
        rest = [site for sites in largest[_MOST_FAMILIES:] for site in sites]
        return [_Family(self, sites) for sites in (*largest[:_MOST_FAMILIES], rest) if sites]

    def form(self, site: Site) -> Affine:
        return self.ranges.survey.form(site.stmt.indices[self.axis])


class _Row(NamedTuple):
    """Sites by the interval of their index, in ascending order. No interval is longer than `longest`."""

    spans: list[Interval]
    inside: list[Nearby]
    longest: float


class _Family:
    """Sites whose indices on one axis differ only by constants, or else all the rest."""

    def __init__(self, owner: Nearby, sites: Sequence[Site]) -> None:
        self.owner, self.sites = owner, sites
        self.forms = forms = [owner.form(site) for site in sites]
        terms = [term for term in forms[0].terms.items() if all(term in form.terms.items() for form in forms)]
        self.shared = Affine(0, dict(sorted(terms, key=lambda term: -abs(term[1]))))
        self.step = math.gcd(*(factor for form in forms for factor in (form - self.shared).terms.values()))
        self._spans: dict[Affine, tuple[list[Interval], Interval]] = {}
        self._rows: dict[tuple[Affine, int], dict[int, _Row]] = {}

    def groups(self, query: Query) -> Iterator[Sequence[Site]]:
        form = query.forms[self.owner.axis]
        equal = self._equal(form)
        step = math.gcd(self.step, *(form - equal).terms.values(), *(self.shared - equal).terms.values())
        row = self._by_remainder(equal, step).get(_remainder(form, step))
        if row is None:
            return
        low, high = self.owner.ranges.interval(form - equal)
        onward = query if query.counters is None else Query(query.forms, query.counters.difference(equal.terms))
        for k in range(bisect.bisect_left(row.spans, (low - row.longest,)), len(row.spans)):
            if row.spans[k][0] > high:
                break
            if row.spans[k][1] >= low:
                yield from row.inside[k].groups(onward)

    def _equal(self, form: Affine) -> Affine:
        """The terms that have one value wherever the form meets a site: those from outside, and leading digits."""
        ranges, shared = self.owner.ranges, self.shared
        common = shared.only(lambda atom: form.terms.get(atom) == shared.terms[atom])
        equal = common.only(lambda atom: ranges.survey.level(atom) < self.owner.depth)
        for atom, factor in (common - equal).terms.items():
            wider = equal + Affine(0, {atom: factor})
            (low, high), (_, (least, most)) = ranges.interval(form - wider), self._spans_without(wider)
            if max(high - least, most - low) < abs(factor):
                equal = wider
        return equal

    def _spans_without(self, terms: Affine) -> tuple[list[Interval], Interval]:
        """The interval of the rest of each site's index, and one that holds them all."""
        if terms not in self._spans:
            spans = [self.owner.ranges.interval(form - terms) for form in self.forms]
            self._spans[terms] = spans, (min(low for low, _ in spans), max(high for _, high in spans))
        return self._spans[terms]

    def _by_remainder(self, equal: Affine, step: int) -> dict[int, _Row]:
        if (equal, step) not in self._rows:
            found: dict[int, dict[Interval, list[Site]]] = defaultdict(lambda: defaultdict(list))
            for site, form, span in zip(self.sites, self.forms, self._spans_without(equal)[0], strict=True):
                found[_remainder(form, step)][span].append(site)
            self._rows[equal, step] = {remainder: self._row(by_span) for remainder, by_span in found.items()}
        return self._rows[equal, step]

    def _row(self, by_span: dict[Interval, list[Site]]) -> _Row:
        owner, spans = self.owner, sorted(by_span)
        inside = [Nearby(owner.ranges, owner.depth, by_span[span], owner.axis + 1) for span in spans]
        return _Row(spans, inside, max(high - low for low, high in spans))


def _remainder(form: Affine, step: int) -> int:
    return form.constant % step if step else form.constant
