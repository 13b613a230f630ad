"""Which accesses can touch the same element, and how many iterations apart.

Indices and dividends are taken to equal their affine forms, which `wrapping.py` must have seen to.
"""

import functools
import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from adcc.ir.affine import Affine
from adcc.ir.digits import congruences, residue
from adcc.ir.effects import WRITES
from adcc.ir.nearby import Nearby, Query
from adcc.ir.nodes import MAX_EXTENT, Buffer, Const, Stmt, Value
from adcc.ir.parity import Parities
from adcc.ir.ranges import Interval, Ranges
from adcc.ir.rewrite import loop_bounds
from adcc.ir.survey import Site, Survey, integer_comparisons

Distances = list[Interval]
# Picks accesses. It may tell them apart only by their operation, their operator, and what they commute with.
Pick = Callable[[Stmt], bool]
_ANY: Interval = (-math.inf, math.inf)
_MOST_STEPS_TRIED = 64
_FEWEST_ALIKE = 4


class Dependence:
    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        self.ranges = Ranges(survey)
        self._parities = Parities(survey)
        self._nearby: dict[tuple[Buffer, Stmt | None], list[tuple[Stmt | None, Nearby]]] = {}
        self._alike: dict[int, bool] = {}  # by the identity of a group, which its index keeps alive
        self._relative: dict[tuple[int, tuple[Affine, ...]], Ranges] = {}

    def distances(self, a: Site, b: Site, depth: int) -> Distances | None:
        """Bounds on (b's index - a's index) for each axis of their common loop at `depth`, counted from 1, when
        they touch one element in one trip of the loops around that. None if they never do.

        One past the innermost common loop, this is [] when they may meet within a single trip.
        """
        survey = self.survey
        loop = a.loops[depth - 1] if depth <= len(common_loops(a, b)) else None
        indices = _counters(loop)
        pairs = list(zip(a.stmt.indices, b.stmt.indices, strict=True))
        if any(x is not y and isinstance(x, Const) and isinstance(y, Const) and x.value != y.value for x, y in pairs):
            return None
        gaps = {index: self._gap(Affine(0, {index: 1}), a, Affine(0, {index: 1}), b) for index in indices}
        equations = []
        for x, y in pairs + self._implied_by_digits(a, b, depth):
            here, there = survey.form(x), survey.form(y)
            if self._never_equal(here, a, there, b, depth):
                return None
            here, there = self._without_radix(here, there, gaps, depth)
            steps = self._steps(here, indices)
            if steps.terms and steps == self._steps(there, indices):
                equations.append((steps.terms, self._difference(here - steps, a, there - steps, b, depth)))
        for _ in range(len(indices)):
            for steps_by_index, total in equations:
                _narrow(gaps, steps_by_index, total)
        if any(low > high for low, high in gaps.values()) or not self._keep_to_colour(a, b, gaps, depth):
            return None
        if a is not b and (self._parities.never_meet(a, b, depth) or self._across_a_diagonal(a, b, depth)):
            return None
        return [_ANY] if loop is not None and not indices else list(gaps.values())

    def spread(self, sites: Sequence[Site], depth: int) -> Distances:
        """Bounds that hold for the `distances` of every pair of these, found without comparing them."""
        survey, indices = self.survey, _counters(sites[0].loops[depth - 1])
        gaps = dict.fromkeys(indices, _ANY)
        for axis in range(len(sites[0].stmt.indices)):
            forms = [survey.form(site.stmt.indices[axis]) for site in sites]
            steps = self._steps(forms[0], indices)
            if steps.terms and all(self._steps(form, indices) == steps for form in forms):
                shared = steps + forms[0].only(lambda atom: survey.level(atom) < depth)
                lows, highs = zip(*(self.ranges.interval(form - shared) for form in forms), strict=True)
                _narrow(gaps, steps.terms, (min(lows) - max(highs), max(highs) - min(lows)))
        return list(gaps.values())

    def may_precede(self, a: Site, b: Site) -> bool:
        """Whether `a` may touch an element before `b` does, within one iteration of any parallel loop."""
        loops = common_loops(a, b)
        for depth, loop in enumerate(loops, 1):
            gaps = self.distances(a, b, depth)
            if gaps is None:
                return False
            if loop.op != "parallel" and (gaps[0][0] < 0 if loop.order.reverse else gaps[0][1] > 0):
                return True
            if not all(low <= 0 <= high for low, high in gaps):
                return False
        return a.order < b.order and self.distances(a, b, len(loops) + 1) is not None

    def conflicts(self, loop: Stmt, buffer: Buffer) -> Iterator[tuple[Site, Site]]:
        """Pairs of accesses whose order matters and that different iterations of a top-level loop may share.

        An accumulation that iterations share may be put off, so its own iteration must not use the element later.
        """
        for a in self._inside(buffer, loop):
            rivals = functools.partial(is_rival, a.stmt)
            found = {b.order: b for b in self._candidates(a, 1, rivals, loop, crossing=True) if b.order >= a.order}
            yield from ((a, b) for _, b in sorted(found.items()) if crosses_iterations(self.distances(a, b, 1)))
        for a in self._inside(buffer, loop):
            if a.stmt.op == "accumulate":
                yield from self._put_off(a)

    def _put_off(self, update: Site) -> Iterator[tuple[Site, Site]]:
        is_shared = functools.cache(lambda: any(self.crossing(update, 1, lambda other: other.op == "accumulate")))
        for other in self.following(update, functools.partial(is_rival, update.stmt)):
            if not is_shared():
                return
            if other.loops[:1] == update.loops[:1] and not crosses_iterations(self.distances(update, other, 1)):
                yield (update, other) if update.order < other.order else (other, update)

    # These look only at accesses to the same buffer that lie near enough, so they cost about what they find.

    def meeting(self, site: Site, depth: int, picks: Pick) -> Iterator[Site]:
        """The accesses in the site's loop at `depth` that may touch its element, in one trip of the loops around."""
        found = self._candidates(site, depth, picks, site.loops[depth - 1])
        return (other for other in found if self.distances(site, other, depth) is not None)

    def crossing(self, site: Site, depth: int, picks: Pick) -> Iterator[Site]:
        """Those of them that may do so in another trip of that loop."""
        found = self._candidates(site, depth, picks, site.loops[depth - 1], crossing=True)
        return (other for other in found if crosses_iterations(self.distances(site, other, depth)))

    def preceding(self, site: Site, picks: Pick) -> Iterator[Site]:
        """The accesses, anywhere in the stage, that `may_precede` the site."""
        return (other for other in self._to_one_side(site, picks, -1) if self.may_precede(other, site))

    def following(self, site: Site, picks: Pick) -> Iterator[Site]:
        return (other for other in self._to_one_side(site, picks, 1) if self.may_precede(site, other))

    def _to_one_side(self, site: Site, picks: Pick, sign: int) -> Iterator[Site]:
        repeats = any(loop.op != "parallel" for loop in site.loops)
        query = Query([*map(self.survey.form, site.stmt.indices)])
        for like, nearby in self._indexed(site.stmt.target, None):
            if (like is None or picks(like)) and (repeats or (nearby.sites[-(sign > 0)].order - site.order) * sign > 0):
                for other in itertools.chain.from_iterable(nearby.groups(query)):
                    if (repeats or (other.order - site.order) * sign > 0) and picks(other.stmt):
                        yield other

    def _candidates(self, site: Site, depth: int, picks: Pick, loop: Stmt, *, crossing: bool = False) -> Iterator[Site]:
        forms = [*map(self.survey.form, site.stmt.indices)]
        query = Query(forms, frozenset(_counters(loop)) if crossing and _counters(loop) else None)
        for like, nearby in self._indexed(site.stmt.target, loop):
            for group in nearby.groups(query) if like is None or picks(like) else ():
                if not (crossing and self._keep_to_one_trip(site, group, depth)):
                    yield from (other for other in group if picks(other.stmt))

    def _keep_to_one_trip(self, site: Site, group: Sequence[Site], depth: int) -> bool:
        """One test serves for many accesses with the same indices, under any conditions."""
        if len(group) <= _FEWEST_ALIKE:
            return False
        first = group[0]
        if id(group) not in self._alike:
            self._alike[id(group)] = all(other.stmt.indices == first.stmt.indices for other in group)
        return self._alike[id(group)] and not crosses_iterations(self.distances(site, first._replace(guards=()), depth))

    def _inside(self, buffer: Buffer, loop: Stmt | None) -> list[Site]:
        return self.survey.accesses[buffer] if loop is None else self.survey.within(loop).get(buffer, [])

    def _indexed(self, buffer: Buffer, loop: Stmt | None) -> list[tuple[Stmt | None, Nearby]]:
        """An index for each kind of access, with one of that kind. Stores of rare constants share one, with None."""
        if (buffer, loop) not in self._nearby:
            sites, depth = self._inside(buffer, loop), len(self.survey.sites[loop].loops) + 1 if loop else 1
            keys = [
                (site.stmt.op, site.stmt.attr if site.stmt.op != "load" else None, _kind(site.stmt)) for site in sites
            ]
            counts, by_kind = Counter(keys), defaultdict(list)
            for key, site in zip(keys, sites, strict=True):
                by_kind[None if isinstance(key[2], Const) and counts[key] <= _FEWEST_ALIKE else key].append(site)
            self._nearby[buffer, loop] = [
                (key and alike[0].stmt, Nearby(self.ranges, depth, alike)) for key, alike in by_kind.items()
            ]
        return self._nearby[buffer, loop]

    def _implied_by_digits(self, a: Site, b: Site, depth: int) -> list[tuple[Value, Value]]:
        """Values that are equal at the two sites whenever their indices are."""
        survey, digits = self.survey, []
        for x, y in zip(a.stmt.indices, b.stmt.indices, strict=True):
            moving = [atom for atom in survey.form(x).terms if survey.level(atom) >= depth]
            if len(moving) == 1 and moving[0].stmt is not None and survey.form(x) == survey.form(y):
                digits += moving
        equal = []
        for number, modulus in congruences(digits, lambda value: survey.level(value) < depth):
            low, high = self._difference(survey.form(number), a, survey.form(number), b, depth)
            if modulus == math.inf or max(-low, high) < modulus:
                equal.append((number, number))
        return equal

    def _steps(self, form: Affine, indices: Sequence[Value]) -> Affine:
        """The part of the form that follows the loop's indices, looking through a clamp such as `max(i - 1, 0)`."""
        for _ in range(2):
            clamp = next(iter(form.terms)).stmt if list(form.terms.values()) == [1] else None
            if clamp is not None and clamp.op in ("min", "max") and clamp.result.dtype.is_signed:
                form = self.survey.form(max(clamp.args, key=self.survey.level))
        return form.only(indices.__contains__)

    def _gap(self, here: Affine, a: Site, there: Affine, b: Site) -> Interval:
        """Bounds on `there - here`, for forms whose atoms vary independently at the two sites."""
        (low_a, high_a), (low_b, high_b) = self.ranges.interval(here, a.guards), self.ranges.interval(there, b.guards)
        return low_b - high_a, high_b - low_a

    def _difference(self, here: Affine, a: Site, there: Affine, b: Site, depth: int) -> Interval:
        """Bounds on `here - there`, where atoms from outside the loop are the same at both sites."""
        shared = there.only(lambda atom: self.survey.level(atom) < depth and atom in here.terms)
        return self._gap(there - shared, b, here - shared, a)

    def _never_equal(self, here: Affine, a: Site, there: Affine, b: Site, depth: int) -> bool:
        level = self.survey.level
        outside = (here - there).only(lambda atom: level(atom) < depth)
        inside = [factor for form in (here, there) for atom, factor in form.terms.items() if level(atom) >= depth]
        divisor, offset = math.gcd(*outside.terms.values(), *inside), here.constant - there.constant
        if offset % divisor if divisor else offset:
            return True
        low, high = self._difference(here, a, there, b, depth)
        if low > 0 or high < 0 or (here.terms != there.terms and self._on_either_side(here, a, there, b, depth)):
            return True
        for site, other in ((a, there), (b, here)):
            if all(level(atom) < depth for atom in other.terms) and self._guarded_apart(here - there, site):
                return True
        return not inside and self._residues_differ(outside + offset)

    def _across_a_diagonal(self, a: Site, b: Site, depth: int) -> bool:
        """Recognises `m[i, j]` and `m[j, i]` where `j < i`."""
        form = self.survey.form
        pairs = [(form(x), form(y)) for x, y in zip(a.stmt.indices, b.stmt.indices, strict=True)]
        unlike = [(here, there) for here, there in pairs if here.terms and there.terms and here.terms != there.terms]
        return any(
            self._never_equal(row - column, a, other_row - other_column, b, depth)
            for (row, other_row), (column, other_column) in itertools.combinations(unlike, 2)
        )

    def _on_either_side(self, here: Affine, a: Site, there: Affine, b: Site, depth: int) -> bool:
        """Whether a value from outside the loop parts the two, as `k` parts row `k` from the rows in `k + 1..n`."""
        ranges = self._ranges_in_bounds(a, b, depth)
        for form, site, other, other_site in ((here, a, there, b), (there, b, here, a)):
            low, high = ranges.bounds(other, other_site.guards)
            gaps = [low and low - form, high and form - high]
            if any(gap and ranges.constant.is_nonnegative(gap - 1, site.guards) for gap in gaps):
                return True
        return False

    def _ranges_in_bounds(self, a: Site, b: Site, depth: int) -> Ranges:
        """Accesses that meet are both in bounds. If `k` is an index of either, that shows that `k + 1` cannot wrap."""
        survey = self.survey
        facts: dict[Affine, None] = {}
        for index, extent in zip((*a.stmt.indices, *b.stmt.indices), a.stmt.target.shape * 2, strict=True):
            form = survey.form(index)
            if form.terms and all(survey.level(atom) < depth for atom in form.terms):
                length = extent.value if isinstance(extent, Const) else MAX_EXTENT
                facts.update(dict.fromkeys([form, -form + (length - 1)]))
        key = depth, tuple(facts)
        if key not in self._relative:
            self._relative[key] = Ranges(survey, lambda atom: survey.level(atom) < depth, facts)
        return self._relative[key]

    def _residues_differ(self, gap: Affine) -> bool:
        """Recognises `(t + 1) % 2 - t % 2`."""
        residues = [residue(atom) for atom in gap.terms]
        if gap.constant or sorted(gap.terms.values()) != [-1, 1] or residues[0] is None or residues[1] is None:
            return False
        (x, modulus), (y, other) = residues[0], residues[1]
        shift = (self.survey.form(x) - self.survey.form(y)).number
        return modulus == other and shift is not None and shift % modulus != 0

    def _guarded_apart(self, gap: Affine, site: Site) -> bool:
        form = self.survey.form
        return any(
            op in ("ne", "lt", "gt") and form(left) - form(right) in (gap, -gap)
            for op, left, right in integer_comparisons(site.guards)
        )

    def _without_radix(
        self, here: Affine, there: Affine, gaps: dict[Value, Interval], depth: int
    ) -> tuple[Affine, Affine]:
        """`i * n + j` with 0 <= j < n is as good as two axes: pins both indices and returns nothing left to solve."""
        moving = here.only(lambda atom: self.survey.level(atom) >= depth)
        if here == there and len(moving.terms) == 2:
            for _, row, digit in flattenings(self.survey, moving):
                if self.survey.level(self.survey.counters[digit][1]) < depth:
                    gaps.update((index, (0, 0)) for index in (row, digit) if index in gaps)
                    return Affine(), Affine()
        return here, there

    def _keep_to_colour(self, a: Site, b: Site, gaps: dict[Value, Interval], depth: int) -> bool:
        """Where both sites need `(i + j) % m == colour`, keeps the gaps that allow it. False if there are none."""
        level = self.survey.level
        for op, left, right in integer_comparisons(tuple(guard for guard in a.guards if guard in b.guards)):
            for parity, colour in ((residue(left), right), (residue(right), left)):
                if parity is None or level(colour) >= depth or not (op == "eq" or (op == "ne" and parity[1] == 2)):
                    continue
                if op == "ne" and self.survey.form(colour).number not in (0, 1):
                    continue
                moving = self.survey.form(parity[0]).only(lambda atom: level(atom) >= depth).terms
                ends = [gaps.get(atom, _ANY) for atom in moving]
                if math.prod(high - low + 1 for low, high in ends) > _MOST_STEPS_TRIED:
                    continue
                steps = itertools.product(*(range(int(low), int(high) + 1) for low, high in ends))
                allowed = [step for step in steps if sum(map(operator.mul, moving.values(), step)) % parity[1] == 0]
                if not allowed:
                    return False
                for atom, along in zip(moving, zip(*allowed, strict=True), strict=True):
                    gaps[atom] = min(along), max(along)
        return True


def flattenings(survey: Survey, form: Affine) -> Iterator[tuple[Value, Value, Value]]:
    """(i * n, i, j) for each `i * n + j` in the form, where i and j are loops' indices and j runs from 0 to n."""
    for product, digit in itertools.permutations([atom for atom, factor in form.terms.items() if factor == 1], 2):
        if product.stmt is not None and product.stmt.op == "mul" and digit in survey.counters:
            start, stop = survey.counters[digit]
            for row, radix in itertools.permutations(product.stmt.args):
                if radix is stop and row in survey.counters and survey.form(start).number == 0:
                    yield product, row, digit


def common_loops(a: Site, b: Site) -> Sequence[Stmt]:
    return [x for x, y in zip(a.loops, b.loops, strict=False) if x is y]


def crosses_iterations(distances: Distances | None) -> bool:
    return distances is not None and any(gap != (0, 0) for gap in distances)


def commute(a: Stmt, b: Stmt) -> bool:
    """Whether two accesses to one element may happen in either order, rounding aside."""
    kind = _kind(a)
    return kind is not None and kind == _kind(b)


def is_rival(a: Stmt, b: Stmt) -> bool:
    return not commute(a, b)


def is_write(access: Stmt) -> bool:
    return access.op in WRITES


def _counters(loop: Stmt | None) -> list[Value]:
    return [] if loop is None or loop.op == "while" else [index for index, _, _ in loop_bounds(loop)]


def _kind(access: Stmt) -> object:
    if access.op == "load":
        return "load"
    if access.op == "store":
        return access.args[-1] if isinstance(access.args[-1], Const) else None
    return None if access.results else access.operator


def _narrow(gaps: dict[Value, Interval], steps: dict[Value, int], total: Interval) -> None:
    """Tightens the gaps, given that the sum of step * gap lies in `total`."""
    for index, step in sorted(steps.items(), key=lambda item: -abs(item[1])):
        low, high = total
        for other, factor in steps.items():
            if other is not index:
                ends = (gaps[other][0] * factor, gaps[other][1] * factor)
                low, high = low - max(ends), high - min(ends)
        if step < 0:
            low, high, step = -high, -low, -step
        gaps[index] = (
            max(gaps[index][0], -(-low // step) if math.isfinite(low) else -math.inf),
            min(gaps[index][1], high // step if math.isfinite(high) else math.inf),
        )
