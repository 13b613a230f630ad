"""Makes every index that is in bounds, and every dividend, equal to its affine form, as the later analyses assume.

Most are proved not to wrap. In the rest, `wrapped` makes an atom of as little as it must:

    x[t * 100 + i]                  x[wrapped(t * 100) + i]
    for i in a..b: x[3 * i]         x[wrapped(3 * a) + 3 * (i - a)]
    if c: x[i * 1103515245]         x[wrapped(i * 1103515245)]

The second holds because an index that takes every step of a loop would leave its axis before it could wrap back.
`sequentialise.py` can instead trust some values, in a version of the stage that tests their magnitudes at launch.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from functools import partial

from adcc.ir.affine import Affine
from adcc.ir.builder import Builder
from adcc.ir.dependence import flattenings
from adcc.ir.digits import residue
from adcc.ir.effects import ACCESSES, WRITES
from adcc.ir.nodes import MAX_EXTENT, TRUE, Block, Const, Stmt, Value, const
from adcc.ir.prune import prune
from adcc.ir.ranges import Ranges
from adcc.ir.rewrite import Rewriter, Speculator, pure_ancestors
from adcc.ir.survey import Site, Survey
from adcc.ir.types import F64, I32, I64, DType

_LARGEST_STEP = 2**24  # keeps a hoisted check's own arithmetic within 64 bits
_LARGEST_OFFSET = 2**15

_Spelling = Callable[[Rewriter], Value]


def equals_its_form(ranges: Ranges, index: Value, extent: Value) -> bool:
    """Whether ranges alone prove that of an index, wherever it is in bounds."""
    return _cannot_wrap_into(ranges, ranges.survey.form(index), index.dtype, extent)


def _cannot_wrap_into(ranges: Ranges, form: Affine, dtype: DType, extent: Value, *, plus_any: bool = False) -> bool:
    """`plus_any` adds an unknown value of the type to the form."""
    low, high = ranges.constant.interval(form)
    least, greatest = dtype.limits if plus_any else (0, 0)
    length = extent.value if isinstance(extent, Const) else MAX_EXTENT
    return low + least >= length - 2**dtype.bits and high + greatest < 2**dtype.bits


class Wrapping:
    """What may wrap in one stage. No proof uses a branch's condition, since accesses move out of branches."""

    def __init__(self, stage: Block) -> None:
        self._stage = stage
        self._survey = survey = Survey(stage)
        self._ranges = Ranges(survey, survey.is_fixed)
        self._spellings: dict[tuple[Stmt, int], _Spelling] = {}  # by statement and operand
        self._hidden: set[tuple[Stmt, int]] = set()  # the indices of which the analyses would see nothing
        for sites in survey.accesses.values():
            for site in sites:
                for axis in range(len(site.stmt.indices)):
                    self._consider_index(site, axis)
        for stmt in stage.walk():
            if _needs_exact_dividend(stmt) and not self._is_exact(stmt.args[0]):
                self._spellings[stmt, 0] = partial(_whole, stmt.args[0])

    def marked(self) -> Block:
        return prune(self.marker().run(self._stage)) if self._spellings else self._stage

    def marker(self, trusted: Collection[tuple[Stmt, int]] = ()) -> Rewriter:
        """Copies the stage's statements. `trusted` operands stay as they are."""
        return _Marker({place: spelling for place, spelling in self._spellings.items() if place not in trusted})

    def _is_exact(self, value: Value) -> bool:
        form = self._survey.form(value)
        return form == Affine.of(value) or self._ranges.fits(form, value.dtype)

    def _consider_index(self, site: Site, axis: int) -> None:
        survey, ranges, place = self._survey, self._ranges, (site.stmt, axis)
        index, extent = site.stmt.indices[axis], site.stmt.target.shape[axis]
        form, dtype = survey.form(index), index.dtype
        is_safe = partial(_cannot_wrap_into, ranges, dtype=dtype, extent=extent)
        if not all(self._rows_are_apart(site, form, *found) for found in flattenings(survey, form)):
            self._hide(place, form)
            return
        if is_safe(form):
            return
        wide = form.only(lambda atom: atom not in survey.counters and not self._is_small(atom, form, dtype))
        for inside in (wide, wide + form.constant):
            if wide.terms and is_safe(form - inside, plus_any=True):
                self._spellings[place] = partial(_split, inside, form - inside, dtype)
                return
        steps = form.only(survey.counters.__contains__)
        if not ranges.is_exact(form, site) or any(abs(step) > _LARGEST_STEP for step in steps.terms.values()):
            self._hide(place, form)
            return
        starts = {counter: survey.counters[counter][0] for counter in steps.terms}
        first = sum((Affine.of(starts[counter]) * step for counter, step in steps.terms.items()), form - steps)
        if is_safe(first):
            return
        known = steps.only(lambda counter: isinstance(starts[counter], Const))
        if sum(abs(Affine.of(starts[counter]).constant * step) for counter, step in known.terms.items()) < 2**30:
            self._spellings[place] = partial(_from_first, first, steps, starts, dtype)
        else:
            self._hide(place, form)

    def _is_small(self, atom: Value, form: Affine, dtype: DType) -> bool:
        return self._ranges.fits(Affine.of(atom) * form.terms[atom] * 16, dtype)

    def _rows_are_apart(self, site: Site, form: Affine, product: Value, row: Value, digit: Value) -> bool:
        """Whether `row * n` cannot wrap round to another row's."""
        rest = form - Affine.of(product) - Affine.of(digit)
        takes_every_row = self._ranges.is_exact(Affine.of(row) + Affine.of(digit), site)
        return takes_every_row and not rest.terms and abs(rest.constant) < _LARGEST_OFFSET

    def _hide(self, place: tuple[Stmt, int], form: Affine) -> None:
        outside = Affine(_offset(form))
        self._spellings[place] = partial(_split, form - outside, outside, place[0].args[place[1]].dtype)
        self._hidden.add(place)

    # Tests at launch

    def indices_to_test(self) -> list[tuple[Stmt, int]]:
        """Those of each buffer that is written, or whose gradient is, and that has a hidden index on the same axis."""
        axes = {(stmt.target, axis) for stmt, axis in self._hidden if self._can_test(stmt.args[axis])}
        return [
            (stmt, axis)
            for stmt, axis in self._spellings
            if stmt.op in ACCESSES and (stmt.target, axis) in axes and self._can_test(stmt.args[axis])
            if stmt.target.needs_grad or any(site.stmt.op in WRITES for site in self._survey.accesses[stmt.target])
        ]

    def dividends_to_test(self) -> list[tuple[Stmt, int]]:
        """Those that decide which elements of a written buffer are touched."""
        divisions = [stmt for stmt, _ in self._spellings if stmt.op not in ACCESSES]
        deciding = set(self._deciding_statements()) if divisions else set()
        return [(stmt, 0) for stmt in divisions if stmt in deciding and self._can_test(stmt.args[0])]

    def _deciding_statements(self) -> Iterator[Stmt]:
        for sites in self._survey.accesses.values():
            if any(site.stmt.op in WRITES for site in sites):
                for value in {value for site in sites for value in (*site.stmt.indices, *dict(site.guards))}:
                    yield from pure_ancestors(value, lambda other: other.dtype.is_float)

    def test(self, trusted: Collection[tuple[Stmt, int]], copier: Rewriter) -> Value:
        """Builds, before the stage's loop, the condition that none of these operands can wrap in it."""
        b, fixed = copier.b, Speculator(copier.b, copier.copies)

        def fetch(atom: Value) -> Value:
            return fixed[atom] if self._survey.is_fixed(atom) else b.load(atom.stmt.target, ())  # type: ignore[union-attr]

        values = dict.fromkeys(stmt.args[position] for stmt, position in trusted)
        tests = [b.op("lt", self._magnitude(b, value, fetch), value.dtype.limits[1]) for value in values]
        return b.reduce("and", dict.fromkeys(tests), TRUE)

    def _can_test(self, value: Value) -> bool:
        """Whether the test would pass for the least arguments."""
        least = self._magnitude(Builder(), value, lambda atom: const(0))
        return isinstance(least, Const) and least.value < value.dtype.limits[1]

    def _magnitude(self, b: Builder, value: Value, fetch: Callable[[Value], Value]) -> Value:
        """A bound on the sum of the magnitudes of the value's terms. It is an f64, so that it cannot wrap itself."""
        survey = self._survey

        def of_atom(atom: Value) -> Value:
            stmt = atom.stmt
            is_invariant_cell = stmt is not None and stmt.op == "load" and not stmt.args and not survey.level(atom)
            if survey.is_fixed(atom) or is_invariant_cell:
                return b.op("abs", b.cast(fetch(atom), F64))
            if atom in survey.counters:
                return b.op("max", *(self._magnitude(b, end, fetch) for end in survey.counters[atom]))
            if stmt is not None and stmt.op == "mul":
                return b.op("mul", *(self._magnitude(b, factor, fetch) for factor in stmt.args))
            return const(max(map(abs, self._ranges.constant.interval(Affine.of(atom)))), F64)

        form = survey.form(value)
        terms = [b.op("mul", of_atom(atom), abs(factor)) for atom, factor in form.terms.items()]
        return b.op("add", b.reduce("add", terms, const(0, F64)), abs(form.constant))


def _needs_exact_dividend(stmt: Stmt) -> bool:
    """Wrapping changes no remainder by a power of two."""
    if stmt.op not in ("floordiv", "mod") or stmt.result.dtype not in (I32, I64):
        return False
    found = residue(stmt.result)
    return found is None or found[1].bit_count() != 1


def _offset(form: Affine) -> int:
    """The constant, if it may stay outside an atom. That keeps neighbouring accesses comparable."""
    return form.constant if abs(form.constant) < _LARGEST_OFFSET else 0


def _whole(value: Value, copier: Rewriter) -> Value:
    return copier.b.op("wrapped", copier[value])


def _split(inside: Affine, outside: Affine, dtype: DType, copier: Rewriter) -> Value:
    b = copier.b
    atom = b.op("wrapped", inside.build(b, copier.__getitem__, dtype))
    moving = (outside - outside.constant).build(b, copier.__getitem__, dtype)
    return b.op("add", b.op("add", atom, moving), outside.constant)


def _from_first(first: Affine, steps: Affine, starts: dict[Value, Value], dtype: DType, copier: Rewriter) -> Value:
    b = copier.b
    index = _split(first - _offset(first), Affine(_offset(first)), dtype, copier)
    for counter, step in steps.terms.items():
        trips = b.op("sub", b.cast(copier[counter], dtype), b.cast(_whole(starts[counter], copier), dtype))
        index = b.op("add", index, b.op("mul", trips, step))
    return index


class _Marker(Rewriter):
    def __init__(self, spellings: dict[tuple[Stmt, int], _Spelling]) -> None:
        super().__init__()
        self.spellings = spellings

    def stmt(self, stmt: Stmt) -> None:
        spellings = [self.spellings.get((stmt, position)) for position in range(len(stmt.args))]
        if not any(spellings):
            return super().stmt(stmt)
        args = tuple([spell(self) if spell else self[arg] for spell, arg in zip(spellings, stmt.args, strict=True)])
        if stmt.op not in ACCESSES:
            return self.bind(stmt.results, [self.b.op(stmt.op, *args)])
        dtypes = [result.dtype for result in stmt.results]
        return self.bind(stmt.results, self.b.emit(stmt.op, args, dtypes, (), stmt.buffer, stmt.attr).results)
