"""Which accesses can touch the same element, and how many iterations apart.

Indices and dividends are taken to equal their affine forms, which `wrapping.py` must have seen to.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence

from adcc.ir.affine import Affine
from adcc.ir.digits import congruences, residue
from adcc.ir.nodes import MAX_EXTENT, Buffer, Const, Stmt, Value
from adcc.ir.parity import Parities
from adcc.ir.ranges import Interval, Ranges
from adcc.ir.rewrite import loop_bounds
from adcc.ir.survey import Site, Survey, integer_comparisons

Distances = list[Interval]
_ANY: Interval = (-math.inf, math.inf)
_MOST_STEPS_TRIED = 64


class Dependence:
    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        self.ranges = Ranges(survey)
        self._parities = Parities(survey)
        self._relative: dict[tuple[int, tuple[Affine, ...]], Ranges] = {}

    def distances(self, a: Site, b: Site, depth: int) -> Distances | None:
        """Bounds on (b's index - a's index) for each axis of their common loop at `depth`, counted from 1, when
        they touch one element in one trip of the loops around that. None if they never do.

        One past the innermost common loop, this is [] when they may meet within a single trip.
        """
        survey = self.survey
        loop = a.loops[depth - 1] if depth <= len(common_loops(a, b)) else None
        indices = [] if loop is None or loop.op == "while" else [index for index, _, _ in loop_bounds(loop)]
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
        inside = [site for site in self.survey.accesses[buffer] if site.loops[:1] == (loop,)]
        if len({_kind(site.stmt) for site in inside}) == 1 and commute(inside[0].stmt, inside[0].stmt):
            return
        is_shared = functools.cache(functools.partial(self._is_shared_accumulation, inside))
        for a, b in itertools.combinations_with_replacement(inside, 2):
            if commute(a.stmt, b.stmt) or (distances := self.distances(a, b, 1)) is None:
                continue
            is_put_off = (is_shared(first) and self.may_precede(first, then) for first, then in ((a, b), (b, a)))
            if crosses_iterations(distances) or any(is_put_off):
                yield a, b

    def _is_shared_accumulation(self, among: Sequence[Site], site: Site) -> bool:
        return site.stmt.op == "accumulate" and any(
            other.stmt.op == "accumulate" and crosses_iterations(self.distances(site, other, 1)) for other in among
        )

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
