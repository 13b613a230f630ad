"""Bounds on integer values, as constants or in terms of values that are held fixed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

from adcc.ir.affine import Affine
from adcc.ir.nodes import MAX_EXTENT, Const, Stmt, Value
from adcc.ir.survey import Guard, Site, Survey, integer_comparisons
from adcc.ir.types import I32, I64, DType

Interval = tuple[float, float]
Guards = tuple[Guard, ...]

_DEEPEST = 12


class Ranges:
    """Bounds may mention only atoms that are `fixed`. Without that test they are constants, at worst a type's limits.

    Forms are bounded in exact arithmetic. To bound a value, which may have wrapped, first ask for its `limit`.
    The `assumed` forms are taken to be at least zero.
    """

    def __init__(
        self, survey: Survey, fixed: Callable[[Value], bool] | None = None, assumed: Iterable[Affine] = ()
    ) -> None:
        self.survey = survey
        self.fixed = fixed or (lambda atom: False)
        self.constant: Ranges = Ranges(survey, None, assumed) if fixed else self
        self._extents = {extent for buffer in survey.accesses for extent in buffer.shape}
        self._facts: dict[Guards, list[Affine]] = {(): [] if fixed else list(assumed)}
        self._found: dict[tuple[Affine, Guards], Affine | None] = {}

    def bounds(self, form: Affine, guards: Guards = ()) -> tuple[Affine | None, Affine | None]:
        """The least and greatest values, inclusive, where the guards hold; None where there is no bound."""
        lowest = self._highest(-form, guards, 0)
        return None if lowest is None else -lowest, self._highest(form, guards, 0)

    def interval(self, form: Affine, guards: Guards = ()) -> Interval:
        return -self._greatest(-form, guards), self._greatest(form, guards)

    def is_nonnegative(self, form: Affine, guards: Guards = ()) -> bool:
        return self._greatest(-form, guards) <= 0 or self.constant._greatest(-form, guards) <= 0

    def fits(self, form: Affine, dtype: DType, guards: Guards = ()) -> bool:
        low, high = self.constant.interval(form, guards)
        return dtype.limits[0] <= low and high <= dtype.limits[1]

    def limit(self, value: Value, sign: int, guards: Guards = (), depth: int = 0) -> Affine:
        """A form that is at least (sign 1) or at most (sign -1) the value: its own, unless that can wrap past it."""
        form, itself = self.survey.form(value), Affine.of(value)
        if form == itself:
            return form
        farthest = self.constant._greatest(form * -sign, guards, depth)
        return form if farthest <= abs(value.dtype.limits[sign < 0]) else itself

    def spellings(self, value: Value, guards: Guards) -> Iterator[Affine]:
        """Forms congruent to the value: its own, and any in terms of a value that the guards compare."""
        form = self.survey.form
        yield form(value)
        for _, *compared in integer_comparisons(guards):
            for other in compared:
                is_compound = other.dtype is value.dtype and form(other) != Affine.of(other)
                if is_compound and form(other).terms == form(value).terms:
                    yield Affine.of(other) + (form(value).constant - form(other).constant)

    def is_exact(self, form: Affine, site: Site) -> bool:
        """Whether the site takes every combination of its loops' indices, or none, and these alone move the form."""
        survey = self.survey
        counters = [index for loop in site.loops for index in loop.body.params if index in survey.counters]
        return (
            all(self.fixed(condition) for condition, _ in site.guards)
            and all(loop.op != "while" for loop in site.loops)
            and all(self.fixed(end) for index in counters for end in survey.counters[index])
            and all(self.fixed(atom) or atom in counters for atom in form.terms)
        )

    def _greatest(self, form: Affine, guards: Guards, depth: int = 0) -> float:
        high = self._highest(form, guards, depth)
        return math.inf if high is None or high.terms else high.constant

    def _highest(self, form: Affine, guards: Guards, depth: int) -> Affine | None:
        moving = [atom for atom in form.terms if not self.fixed(atom)]
        if not moving:
            return form
        if depth > _DEEPEST:
            return self._by_types(form) if self.constant is self else None
        key = (form - form.constant, guards)
        if key not in self._found:
            survey = self.survey
            latest = max(moving, key=lambda atom: (survey.level(atom), atom not in survey.counters))
            self._found[key] = self._eliminate(key[0], latest, guards, depth + 1)
        found = self._found[key]
        return None if found is None else found + form.constant

    def _by_types(self, form: Affine) -> Affine:
        ends = (factor * self._type_limit(atom, factor) for atom, factor in form.terms.items())
        return Affine(form.constant + sum(ends))

    def _type_limit(self, atom: Value, sign: int) -> int:
        return ((0, MAX_EXTENT) if atom in self._extents else atom.dtype.limits)[sign > 0]

    def _eliminate(self, form: Affine, atom: Value, guards: Guards, depth: int) -> Affine | None:
        """Bounds the form by replacing `atom` with something that is at least as large (or small)."""
        factor = form.terms[atom]
        sign = 1 if factor > 0 else -1
        rest = form - Affine(0, {atom: factor})

        def given(limit: Affine) -> Affine | None:
            return self._highest(rest + limit * factor, guards, depth)

        candidates = [given(limit) for limit in self._limits(atom, sign, guards, depth)]
        stmt = atom.stmt
        if stmt is not None and stmt.op in ("min", "max", "select") and atom.dtype in (I32, I64):
            options = [given(self.limit(arg, sign, guards, depth)) for arg in stmt.args[-2:]]
            candidates.append(_tightest(options) if stmt.op == ("min" if sign > 0 else "max") else _loosest(options))
        if self.constant is self:
            candidates.append(given(Affine(self._type_limit(atom, sign))))
        for fact in self.constant._known(guards):
            if fact.terms.get(atom) == -sign and self._is_innermost(atom, fact):
                candidates.append(self._highest(form + fact * abs(factor), guards, depth))
        return _tightest(candidates)

    def _is_innermost(self, atom: Value, fact: Affine) -> bool:
        level = self.survey.level
        return all(self.fixed(other) or level(other) <= level(atom) for other in fact.terms)

    def _limits(self, atom: Value, sign: int, guards: Guards, depth: int) -> list[Affine]:
        """Upper (sign 1) or lower (sign -1) limits that follow from how the atom is defined."""
        if atom in self.survey.counters:
            end = self.limit(self.survey.counters[atom][sign > 0], sign, guards, depth)
            return [end - 1 if sign > 0 else end]
        stmt = atom.stmt
        if stmt is None or atom.dtype not in (I32, I64):
            return []
        if self.survey.form(atom) != Affine.of(atom):  # a sum that is an atom because it may have wrapped
            return [limit for limit in [self.limit(atom, sign, guards, depth)] if limit != Affine.of(atom)]
        source = stmt.args[0].dtype if stmt.args else None
        if stmt.op == "wrapped" or (stmt.op == "cast" and source is I32):
            return [self.limit(stmt.args[0], sign, guards, depth)]
        if stmt.op == "cast" and source is not None and not source.is_float and source.bits < atom.dtype.bits:
            return [Affine(source.limits[sign > 0])]
        operand = _positive_operand(stmt)
        if operand is None:
            return []
        if stmt.op in ("mod", "and"):
            return [Affine(operand - (stmt.op == "mod") if sign > 0 else 0)]
        if stmt.op == "floordiv":
            dividend = self._highest(self.limit(stmt.args[0], sign, guards, depth) * sign, guards, depth)
            return [] if dividend is None or dividend.terms else [Affine(dividend.constant * sign // operand)]
        return []

    def _known(self, guards: Guards) -> list[Affine]:
        """Forms that the guards show to be at least zero. Each comparison may rely on those before it."""
        if guards not in self._facts:
            earlier = guards[:-1]
            facts = list(self._known(earlier))
            for op, left, right in integer_comparisons(guards[-1:]):
                ordered = [(left, right)] * (op in ("gt", "ge", "eq")) + [(right, left)] * (op in ("lt", "le", "eq"))
                for larger, smaller in ordered if left.dtype in (I32, I64) else ():
                    pairs = itertools.product(self._both(larger, 1, earlier), self._both(smaller, -1, earlier))
                    facts += [above - below - int(op in ("gt", "lt")) for above, below in pairs]
            self._facts[guards] = facts
        return self._facts[guards]

    def _both(self, value: Value, sign: int, guards: Guards) -> list[Affine]:
        """Its limit and, if it may wrap, the value as an atom."""
        form = self.survey.form(value)
        if self.fits(form, value.dtype, guards):
            return [form]
        return list(dict.fromkeys([self.limit(value, sign, guards), Affine.of(value)]))


def _positive_operand(stmt: Stmt) -> int | None:
    operand = stmt.args[1] if len(stmt.args) == 2 else None
    return operand.value if isinstance(operand, Const) and operand.value > 0 else None


def _tightest(bounds: Iterable[Affine | None]) -> Affine | None:
    """The least of some upper bounds; the earlier one where two cannot be compared."""
    best = None
    for bound in bounds:
        if bound is not None and (best is None or (bound.terms == best.terms and bound.constant < best.constant)):
            best = bound
    return best


def _loosest(bounds: list[Affine | None]) -> Affine | None:
    a, b = bounds
    if a is None or b is None or a.terms != b.terms:
        return None
    return a if a.constant > b.constant else b
