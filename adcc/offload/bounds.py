"""Memory safety: checks each index against its own axis, and each integer divisor against zero.

A check is dropped where ranges prove it, and moved before the loops where an affine index is sure to meet its
extremes. Only the rest are made element by element.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from adcc.ir.affine import Affine
from adcc.ir.builder import Builder
from adcc.ir.effects import ACCESSES, LOOPS
from adcc.ir.messages import DIVISION_BY_ZERO, bad_index
from adcc.ir.nodes import TRUE, Block, Buffer, Stmt, Value, const
from adcc.ir.ops import INTEGER_DIVISIONS
from adcc.ir.ranges import Ranges
from adcc.ir.rewrite import Rewriter, Speculator, loop_bounds
from adcc.ir.survey import Site, Survey
from adcc.ir.types import I64, U32, U64


def insert_checks(stage: Block, *, indices: bool = True) -> Block:
    """Pass `indices=False` for a stage that `skip_bad_accesses` has made safe."""
    return _Checker(stage, indices).run(stage)


def skip_bad_accesses(stage: Block) -> Block:
    """For `--bounds warn`: a bad read gives 0 and a bad write is dropped. It runs before differentiation."""
    return _Skipper(stage).run(stage)


def in_bounds(b: Builder, buffer: Buffer, indices: Sequence[Value]) -> Value:
    """A condition in the form that `decide_branches` can settle."""
    tests = []
    for index, extent in zip(indices, buffer.shape, strict=True):
        tests += [b.op("ge", index, 0), b.op("lt", index, b.cast(extent, index.dtype))]
    return b.reduce("and", tests, TRUE)


class Prover(Rewriter):
    """A pass that can ask which indices of the stage it copies may be out of bounds."""

    def __init__(self, stage: Block) -> None:
        super().__init__()
        self.survey = Survey(stage)
        self.ranges = Ranges(self.survey, self.survey.is_fixed)

    def doubtful_axes(self, site: Site) -> list[int]:
        def is_inside(form: Affine, extent: Value) -> bool:
            """A form that stays within the axis has not wrapped, so it is the index."""
            gaps = (form, self.survey.form(extent) - form - 1)
            return all(self.ranges.is_nonnegative(gap, site.guards) for gap in gaps)

        return [
            axis
            for axis, (index, extent) in enumerate(zip(site.stmt.indices, site.stmt.target.shape, strict=True))
            if not any(is_inside(form, extent) for form in self.ranges.spellings(index, site.guards))
        ]

    def check_index(self, buffer: Buffer, axis: int, index: Value, level: str) -> Value:
        b, unsigned = self.b, U64 if index.dtype is I64 else U32
        ok = b.op("lt", b.bitcast(index, unsigned), b.cast(buffer.shape[axis], unsigned))
        message, extents = bad_index(buffer, axis, level)
        b.check(ok, message, [b.op("add", index, sum(buffer.offset[axis : axis + 1])), *extents])
        return ok


class _Skipper(Prover):
    def stmt(self, stmt: Stmt) -> None:
        axes = self.doubtful_axes(self.survey.sites[stmt]) if stmt.op in ACCESSES else []
        if not axes:
            return super().stmt(stmt)
        b = self.b
        tests = [self.check_index(stmt.target, axis, self[stmt.indices[axis]], "warning") for axis in axes]
        outcome = [b.variable(const(0, result.dtype)) for result in stmt.results]

        def access() -> None:
            Rewriter.stmt(self, stmt)
            self.assign(outcome, self.all(stmt.results))

        b.branch(b.reduce("and", tests, TRUE), access)
        return self.bind(stmt.results, map(b.read, outcome))


class _Checker(Prover):
    def __init__(self, stage: Block, indices: bool) -> None:
        super().__init__(stage)
        sites = [site for sites in self.survey.accesses.values() for site in sites] if indices else []
        self.doubtful = {site.stmt: self.doubtful_axes(site) for site in sites}
        self.top_level: dict[Value, Value] = {}  # the copies of what the stage's own statements have given so far
        self.stage = stage
        self.checked: dict[tuple[Value, Value | None], None] = {}

    def block(self, block: Block) -> None:
        count = len(self.checked)
        for stmt in block.stmts:
            self.b.span = stmt.span
            self.stmt(stmt)
            if block is self.stage:
                self.top_level.update(zip(stmt.results, self.all(stmt.results), strict=True))
        while len(self.checked) > count:
            self.checked.popitem()

    def stmt(self, stmt: Stmt) -> None:
        if stmt.op in LOOPS and not self.survey.sites[stmt].loops:
            self.hoist(stmt)
            self.b.span = stmt.span
        elif stmt.op in INTEGER_DIVISIONS and not stmt.result.dtype.is_float and self.is_new(stmt.args[1], None):
            self.b.check(self.b.op("ne", self[stmt.args[1]], 0), DIVISION_BY_ZERO)
        for axis in self.doubtful.get(stmt, ()):
            if self.is_new(stmt.indices[axis], stmt.target.shape[axis]):
                self.check_index(stmt.target, axis, self[stmt.indices[axis]], "error")
        super().stmt(stmt)

    def is_new(self, value: Value, limit: Value | None) -> bool:
        known = (value, limit) in self.checked
        self.checked[value, limit] = None
        return not known

    def hoist(self, outermost: Stmt) -> None:
        by_place: dict[tuple[object, ...], list[tuple[Site, int]]] = {}
        for site in (self.survey.sites[stmt] for stmt in outermost.body.walk() if self.doubtful.get(stmt)):
            for axis in list(self.doubtful[site.stmt]):
                if self.ranges.is_exact(self.survey.form(site.stmt.indices[axis]), site):
                    self.doubtful[site.stmt].remove(axis)
                    by_place.setdefault((site.loops, site.guards), []).append((site, axis))
        for axes in by_place.values():
            self.check_extremes(axes)

    def check_extremes(self, axes: Sequence[tuple[Site, int]]) -> None:
        """For accesses that all lie in the same loops and branches."""
        b, fixed, (place, _) = self.b, Speculator(self.b, self.top_level), axes[0]
        bounds = {
            index: (fixed[start], fixed[stop]) for loop in place.loops for index, start, stop in loop_bounds(loop)
        }
        runs = [fixed[test] if holds else b.op("not", fixed[test]) for test, holds in place.guards]
        runs += [b.op("lt", *ends) for ends in bounds.values()]

        def extreme(form: Affine, sign: int) -> Value:
            def at_end(atom: Value) -> Value:
                if atom not in bounds:
                    return fixed[atom]
                return _last_index(b, *bounds[atom]) if form.terms[atom] * sign > 0 else bounds[atom][0]

            return form.build(b, at_end)

        def check_all() -> None:
            checked = set()
            for (site, axis), sign in itertools.product(axes, (-1, 1)):
                b.span, buffer = site.stmt.span, site.stmt.target
                index = extreme(self.survey.form(site.stmt.indices[axis]), sign)
                if (index, buffer.shape[axis]) not in checked:
                    checked.add((index, buffer.shape[axis]))
                    self.check_index(buffer, axis, index, "error")

        b.branch(b.reduce("and", runs, TRUE), check_all)


def _last_index(b: Builder, start: Value, stop: Value) -> Value:
    """Of a loop that is not empty. A very long one is cut short where it has left any axis, but cannot wrap back."""
    last = b.op("sub", stop, 1)
    if start.dtype is not I64:
        return last
    return b.op("add", start, b.bitcast(b.op("min", b.bitcast(b.op("sub", last, start), U64), 2**32), I64))
