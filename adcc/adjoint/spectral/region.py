"""Finds the values that depend on which vectors a decomposition chose at a tie.

It evaluates the code at a tie with two choices of vectors, and with random numbers for all else. That is only a
guess at where the dependence ends: the compiled code tests it on the real numbers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from adcc.adjoint.activity import ActivityGraph, Node
from adcc.ir.effects import REPORTS, SERIAL_LOOPS
from adcc.ir.nodes import Block, Const, Stmt, Value
from adcc.ir.ops import OPS, evaluate
from adcc.ir.rewrite import loop_initials
from adcc.ir.spectrum import Spectrum
from adcc.ir.types import F64

_POLYNOMIAL = frozenset({"add", "sub", "neg", "mul", "scale", "select", "cast", "div"})
_TIED_VALUE = 1.3
_MOST_LOOSE_ENDS = 9  # beyond this many, following the vectors to each end costs more code than it is worth

Probe = tuple[float, float]


def _zeros_between(block: Block, onward: set[Node], spectrum: Spectrum) -> dict[Stmt, int]:
    """The stores of the zeros in a diagonal matrix that is made from the values, each with the number of its pair."""
    entries = {
        stmt: tuple(sorted(index.value for index in stmt.indices[-2:] if isinstance(index, Const)))
        for stmt in block.walk()
        if stmt.op == "store"
    }
    diagonal = {stmt.target for stmt, entry in entries.items() if entry == (0, 0) and stmt.args[-1] in onward}
    return {
        stmt: spectrum.pairs.index(entry)
        for stmt, entry in entries.items()
        if stmt.target in diagonal and entry in spectrum.pairs and isinstance(stmt.args[-1], Const)
    }


class Region:
    """`members` are polynomials in the vectors' entries, and `settled` are the last of them, free of the choice.

    `exits` are the members that other code uses, and `loose` are those of them that still depend on the choice, through
    the vectors numbered `loose_columns`. `moved` are the values between the spectrum and a member.
    `self_contained` are the settled values that no loose end comes back into.
    """

    def __init__(self, home: Block, source: Stmt, useful: set[Node]) -> None:
        after = Block((), home.stmts[home.stmts.index(source) + 1 :], home.yields)
        values, _, rows = source.spectrum.split(source.results)
        self._useful = useful
        self._random = np.random.default_rng(0)
        self._probes: dict[Value, Probe] = dict.fromkeys(values, (_TIED_VALUE, _TIED_VALUE))
        self._choose_vectors(rows)
        vectors = {entry for row in rows for entry in row}
        self.members, self.settled = set(vectors), set[Value]()
        self._visit(after)
        flow = ActivityGraph(after)
        if len(self._loose_ends(after)) > _MOST_LOOSE_ENDS:
            self.members &= vectors | flow.upstream(self.settled)
        ends = self._loose_ends(after)
        self.exits = self.settled | ends
        self.loose = [value for stmt in (source, *after.walk()) for value in stmt.results if value in ends]
        behind = flow.upstream(ends)
        self.loose_columns = {column for row in rows for column, entry in enumerate(row) if entry in behind}
        self.self_contained = self.settled - flow.downstream(flow.downstream(ends) - self.members)
        onward = flow.downstream(values)
        self.moved = onward & flow.upstream(self.members)
        self.uses_values = not useful.isdisjoint(values)
        self.zeros = _zeros_between(after, onward, source.spectrum)

    def is_open(self, value: Value) -> bool:
        return value in self.members and value not in self.settled

    def _choose_vectors(self, rows: Sequence[Sequence[Value]]) -> None:
        size = len(rows[0])

        def rotation() -> np.ndarray:
            orthogonal = np.linalg.qr(self._random.normal(size=(size, size)))[0]
            orthogonal[:, 0] *= np.linalg.det(orthogonal)
            return orthogonal

        first = np.vstack([rotation() for _ in range(len(rows) // size)])
        probes = zip(first.ravel().tolist(), (first @ rotation()).ravel().tolist(), strict=True)
        self._probes.update(zip([entry for row in rows for entry in row], probes, strict=True))

    def _probe(self, value: Value) -> Probe:
        if isinstance(value, Const):
            return value.value, value.value
        if value not in self._probes:
            number = self._random.uniform(0.5, 1.5) if value.dtype.is_float else 1
            self._probes[value] = number, number
        return self._probes[value]

    def _visit(self, block: Block) -> None:
        for stmt in block.stmts:
            if stmt.op in OPS:
                self._operation(stmt)
            elif stmt.op == "if":
                self._branch(stmt)
            elif stmt.op in SERIAL_LOOPS:  # probed as if it made no trip
                for copies in (stmt.body.params[1:], stmt.results):
                    self._probes.update(zip(copies, map(self._probe, loop_initials(stmt)), strict=True))
                self._visit(stmt.body)
            elif stmt.op == "custom":
                self._probes.update(zip(stmt.results, map(self._probe, stmt.args), strict=False))

    def _branch(self, stmt: Stmt) -> None:
        for block in stmt.blocks:
            self._visit(block)
        for result, *sides in zip(stmt.results, *(block.yields for block in stmt.blocks), strict=True):
            self._probes[result] = self._chosen(stmt.args[0], *sides)
            if result in self._useful and any(map(self.is_open, sides)):
                self.members.add(result)

    def _chosen(self, condition: Value, then: Value, otherwise: Value) -> Probe:
        """Avoids a float zero, which would hide what it multiplies."""
        taken, other = map(self._probe, (then, otherwise) if self._probe(condition)[0] else (otherwise, then))
        return taken if any(taken) or not then.dtype.is_float else other

    def _operation(self, stmt: Stmt) -> None:
        op, args, result = stmt.op, stmt.args, stmt.result
        first, second = self._probes[result] = self._chosen(*args) if op == "select" else self._evaluate(stmt)
        is_polynomial = op in _POLYNOMIAL and not (op == "div" and self.is_open(args[1]))
        if is_polynomial and result in self._useful and result.dtype.is_float and any(map(self.is_open, args)):
            self.members.add(result)
            if op in ("add", "sub") and abs(first) > 1e-12 and math.isclose(first, second, rel_tol=1e-9):
                self.settled.add(result)

    def _evaluate(self, stmt: Stmt) -> Probe:
        source, target = (F64 if value.dtype.is_float else value.dtype for value in (stmt.args[-1], stmt.result))

        def outcome(numbers: Sequence[float]) -> float:
            if stmt.op == "bitcast" or (not source.is_float and stmt.op != "cast" and target.bits > 1):
                return 1
            number = evaluate(stmt.op, numbers, source, target)
            if stmt.op in ("min", "max"):
                return number or numbers[0] or numbers[1]
            return number if math.isfinite(number) else _TIED_VALUE

        first, second = zip(*map(self._probe, stmt.args), strict=True)
        number = outcome(first)
        return number, number if first == second else outcome(second)

    def _loose_ends(self, block: Block) -> set[Value]:
        """The open values that pass a derivative to something outside the region."""
        used = list(block.yields)
        for stmt in block.walk():
            if stmt.op == "if":
                for result, *sides in zip(stmt.results, *(side.yields for side in stmt.blocks), strict=True):
                    used += sides if self._is_outside(result) else ()
            elif stmt.op in OPS:
                used += stmt.args if self._is_outside(stmt.result) else ()
            elif stmt.op not in REPORTS:
                used += (*stmt.args, *(stmt.body.yields if stmt.op in SERIAL_LOOPS else ()))
        return {value for value in used if self.is_open(value) and value in self._useful}

    def _is_outside(self, value: Value) -> bool:
        return value in self._useful and value not in self.members
