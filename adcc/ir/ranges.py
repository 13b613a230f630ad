"""Bounds on integer values, as constants or in terms of values that are held fixed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from adcc.ir.affine import Affine
from adcc.ir.nodes import Const, Stmt, Value
from adcc.ir.survey import Guard, Site, Survey, integer_comparisons
from adcc.ir.types import BOOL, I32, I64

Interval = tuple[float, float]
_DEEPEST = 12


class Ranges:
    """Bounds may mention only atoms that are `fixed`; with none fixed they are constants."""

    def __init__(self, survey: Survey, fixed: Callable[[Value], bool] = lambda atom: False) -> None:
        self.survey = survey
        self.fixed = fixed
        self._facts: dict[tuple[Guard, ...], list[Affine]] = {}
        self._found: dict[tuple[Affine, tuple[Guard, ...]], Affine | None] = {}

    def bounds(self, form: Affine, guards: tuple[Guard, ...] = ()) -> tuple[Affine | None, Affine | None]:
        """The least and greatest values, inclusive, where the guards hold; None where there is no bound."""
        lowest = self._highest(-form, guards, 0)
        return None if lowest is None else -lowest, self._highest(form, guards, 0)

    def interval(self, form: Affine, guards: tuple[Guard, ...] = ()) -> Interval:
        low, high = self.bounds(form, guards)
        return (
            -math.inf if low is None or low.terms else low.constant,
            math.inf if high is None or high.terms else high.constant,
        )

    def is_exact(self, form: Affine, site: Site) -> bool:
        """Whether the site really meets both bounds, provided that none of its loops is empty."""
        survey = self.survey
        counters = [index for loop in site.loops for index in loop.body.params if index in survey.counters]
        return (
            not site.guards
            and all(loop.op != "while" for loop in site.loops)
            and all(self.fixed(end) for index in counters for end in survey.counters[index])
            and all(self.fixed(atom) or atom in counters for atom in form.terms)
        )

    def _highest(self, form: Affine, guards: tuple[Guard, ...], depth: int) -> Affine | None:
        moving = [atom for atom in form.terms if not self.fixed(atom)]
        if not moving:
            return form
        if depth > _DEEPEST:
            return None
        if (form, guards) not in self._found:
            survey = self.survey
            latest = max(moving, key=lambda atom: (survey.level(atom), atom not in survey.counters))
            self._found[form, guards] = self._eliminate(form, latest, guards, depth + 1)
        return self._found[form, guards]

    def _eliminate(self, form: Affine, atom: Value, guards: tuple[Guard, ...], depth: int) -> Affine | None:
        """Bounds the form by replacing `atom` with something that is at least as large (or small)."""
        factor = form.terms[atom]
        sign = 1 if factor > 0 else -1
        rest = form - Affine(0, {atom: factor})

        def given(limit: Affine) -> Affine | None:
            return self._highest(rest + limit * factor, guards, depth)

        candidates = [given(limit) for limit in self._limits(atom, sign, guards, depth)]
        stmt = atom.stmt
        if stmt is not None and stmt.op in ("min", "max", "select") and atom.dtype in (I32, I64):
            options = [given(self.survey.form(arg)) for arg in stmt.args[-2:]]
            candidates.append(_tightest(options) if stmt.op == ("min" if sign > 0 else "max") else _loosest(options))
        for fact in self._known(guards):
            if fact.terms.get(atom) == -sign and self._is_innermost(atom, fact):
                candidates.append(self._highest(form + fact * abs(factor), guards, depth))
        return _tightest(candidates)

    def _is_innermost(self, atom: Value, fact: Affine) -> bool:
        level = self.survey.level
        return all(self.fixed(other) or level(other) <= level(atom) for other in fact.terms)

    def _limits(self, atom: Value, sign: int, guards: tuple[Guard, ...], depth: int) -> list[Affine]:
        """Upper (sign 1) or lower (sign -1) limits that follow from how the atom is defined."""
        form = self.survey.form
        if atom in self.survey.counters:
            start, stop = self.survey.counters[atom]
            return [form(stop) - 1 if sign > 0 else form(start)]
        stmt = atom.stmt
        if stmt is None:
            return []
        source = stmt.args[0].dtype if stmt.args else None
        if stmt.op == "cast" and source is not None and (source is BOOL or (not source.is_float and source.bits < 32)):
            return [Affine(source.limits[sign > 0])] if atom.dtype in (I32, I64) else []
        operand = _positive_operand(stmt)
        if operand is None or atom.dtype not in (I32, I64):
            return []
        if stmt.op in ("mod", "and"):
            return [Affine(operand - (stmt.op == "mod") if sign > 0 else 0)]
        if stmt.op == "floordiv" and all(part.stmt is None for part in form(stmt.args[0]).terms):
            dividend = self._highest(form(stmt.args[0]) * sign, guards, depth)
            return [] if dividend is None or dividend.terms else [Affine(dividend.constant * sign // operand)]
        return []

    def _known(self, guards: tuple[Guard, ...]) -> list[Affine]:
        """Forms that the guards show to be at least zero."""
        if guards not in self._facts:
            facts = self._facts[guards] = []
            for op, left, right in integer_comparisons(guards):
                if left.dtype in (I32, I64) and self.cannot_wrap(left) and self.cannot_wrap(right):
                    gap = self.survey.form(left) - self.survey.form(right)
                    facts += {"gt": [gap - 1], "ge": [gap], "lt": [-gap - 1], "le": [-gap], "eq": [gap, -gap]}.get(
                        op, []
                    )
        return self._facts[guards]

    def cannot_wrap(self, value: Value) -> bool:
        # A NaN cast to an integer is the least i32, so `cell - 1 >= 0` says nothing about `cell`.
        atoms = self.survey.form(value).terms
        return value in atoms or all(atom in self.survey.counters or self.survey.from_launch(atom) for atom in atoms)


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
