"""Recognises accumulations to a segment that each iteration looks up, as in the rows of a sparse matrix.

    parallel for i: for k in starts[i]..starts[i + 1]: y[k] += ...

Only the data can say whether iterations share elements, so a loop before this one checks that the segments ascend.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from adcc.ir.affine import Affine
from adcc.ir.effects import WRITES
from adcc.ir.nodes import TRUE, Const, Stmt, Value, const
from adcc.ir.ops import OPS
from adcc.ir.rewrite import Recomputer, Rewriter, loop_bounds
from adcc.ir.survey import Site, Survey
from adcc.ir.types import I64
from adcc.offload.sharing import Shared


class _Segment(NamedTuple):
    first: Affine
    length: Value


class Segments:
    """Serial loops must start at constants."""

    def __init__(self, loop: Stmt, survey: Survey) -> None:
        self._loop, self._survey = loop, survey
        written = {stmt.buffer for stmt in loop.body.walk() if stmt.op in WRITES}
        self._prelude: dict[Stmt, None] = {}  # what can be run ahead; what follows a check may rely on it
        for stmt in itertools.takewhile(lambda stmt: stmt.op != "check", loop.body.stmts):
            is_safe = stmt.op in OPS or (stmt.op == "load" and stmt.buffer not in written)
            if is_safe and all(map(self._is_known, stmt.args)):
                self._prelude[stmt] = None

    def cover(self, shared: Shared) -> bool:
        return bool(self._of(shared))

    def ascend(self, shared: Shared, fixed: Recomputer) -> Value:
        """Builds the test that no iteration's segments start before an earlier one's end."""
        b, ((index, start, stop),) = fixed.b, loop_bounds(self._loop)
        holds, end = b.variable(TRUE, "ascend"), b.variable(const(I64.limits[0], I64), "end")

        def inspect(position: Value) -> None:
            copier = Rewriter(b, fixed.copies | {index: position})
            for stmt in self._prelude:
                copier.stmt(stmt)
            here, before = Recomputer(b, copier.copies), b.read(end)
            for segment in self._of(shared):
                first = segment.first.build(b, here.__getitem__)
                b.write(holds, b.op("and", b.read(holds), b.op("ge", first, before)))
                b.write(end, b.op("max", b.read(end), b.op("add", first, b.cast(here[segment.length], I64))))

        b.loop(fixed[start], fixed[stop], inspect, index.name)
        return b.read(holds)

    def _of(self, shared: Shared) -> list[_Segment]:
        """Along the first axis on which every accumulation stays within a segment."""
        for axis in range(len(shared.buffer.shape) if len(self._loop.body.params) == 1 else 0):
            found = [segment for site in shared.sites if (segment := self._segment(site, axis))]
            if len(found) == len(shared.sites):
                return list(dict.fromkeys(found))
        return []

    def _segment(self, site: Site, axis: int) -> _Segment | None:
        form = self._survey.form(site.stmt.indices[axis])
        for ((trip, start, stop),) in (loop_bounds(loop) for loop in site.loops[1:] if loop.op != "while"):
            first = form - Affine(0, {trip: 1})
            is_looked_up = any(atom.stmt in self._prelude and self._survey.level(atom) for atom in first.terms)
            from_zero = isinstance(start, Const) and start.value == 0
            if is_looked_up and from_zero and all(map(self._is_known, [*first.terms, stop])):
                return _Segment(first, stop)
        return None

    def _is_known(self, value: Value) -> bool:
        return self._survey.is_fixed(value) or value in self._loop.body.params or value.stmt in self._prelude
