"""Asks ahead for the rows that a loop looks up in a large buffer, since the processor cannot guess them.

lanes for i in a..b:                  lanes for i in a..b:
    p = ids[i]                ==>         prefetch(rows[ids[min(i + ahead, b - 1)], k]), for a k in each cache line
    ... rows[p, k] ...                    ...
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from adcc.ir.affine import Affine, Forms
from adcc.ir.builder import Builder
from adcc.ir.effects import ACCESSES, SPECULATABLE, WRITES
from adcc.ir.nodes import Block, Buffer, Const, Role, Stmt, Value
from adcc.ir.rewrite import Rewriter
from adcc.ir.types import I32, I64
from adcc.offload.vectorise import element_strides

_AHEAD = 16
_CACHE_LINE = 64
_SHORTEST_ROW = 2 * _CACHE_LINE  # the processor itself overlaps the waits for shorter ones
_MOST_LINES = 8  # for an iteration
_CACHED_BYTES_PER_WORK = 32  # a buffer of less than this times a chunk's work stays in the cache


class _Element(NamedTuple):
    buffer: Buffer
    indices: tuple[Affine, ...]


def prefetch_lookups(stage: Block, chunk_work: int) -> Block:
    """Edits the stage in place, since the extents of its temporaries are values in it. It leaves dead code."""
    for loop in [stmt for stmt in stage.walk() if stmt.op == "lanes"]:
        lookups = _Lookups(loop, _CACHED_BYTES_PER_WORK * chunk_work)
        if lookups.lines:
            loop.body.stmts[:0] = lookups.ahead().stmts
    return stage


class _Lookups:
    """`early` has the statements that a later iteration is sure to run, and that may run at any time."""

    def __init__(self, loop: Stmt, cached_bytes: int) -> None:
        self.loop, self.form = loop, Forms()
        stmts = list(loop.body.walk())
        self.late = {value for stmt in stmts for value in (*stmt.results, *(p for b in stmt.blocks for p in b.params))}
        self.moving, self.looked_up, self.early = set(loop.body.params), set[Value](), list[Stmt]()
        self._find_early({stmt.buffer for stmt in stmts if stmt.op in WRITES})
        self.counters = {stmt.body.params[0]: stmt.args[:2] for stmt in stmts if stmt.op in ("for", "lanes")}
        accesses = (
            [s for s in stmts if s.op in ACCESSES and _is_large(s.target, cached_bytes)] if self.looked_up else []
        )
        self.lines = self._lines(accesses)

    def _find_early(self, written: set[Buffer | None]) -> None:
        is_checked = False  # what follows a check may rely on it
        for stmt in self.loop.body.stmts:
            is_checked |= any(part.op == "check" for part in Block(stmts=[stmt]).walk())
            is_safe = stmt.op in SPECULATABLE or (stmt.op == "load" and stmt.buffer not in written and not is_checked)
            if is_safe and not stmt.result.dtype.is_float and self.late.isdisjoint(stmt.args):
                self.early.append(stmt)
                self.late.remove(stmt.result)
                if not self.moving.isdisjoint(stmt.args):
                    self.moving.add(stmt.result)
                    if stmt.op == "load" or not self.looked_up.isdisjoint(stmt.args):
                        self.looked_up.add(stmt.result)

    def _lines(self, accesses: list[Stmt]) -> list[_Element]:
        columns: dict[tuple[_Element, int], set[int]] = defaultdict(set)
        for access in (access for access in accesses if 1 in element_strides(access.target)):
            forms, axis = [self.form(index) for index in access.indices], element_strides(access.target).index(1)
            within = forms[axis].only(self.late.__contains__) + forms[axis].constant
            forms[axis] -= within
            atoms = {atom for form in forms for atom in form.terms}
            if (span := self._span(within)) and self.late.isdisjoint(atoms) and not self.looked_up.isdisjoint(atoms):
                columns[_Element(access.target, tuple(forms)), axis].update((span[0], span[-1]))
        lines = []
        for ((buffer, row), axis), ends in columns.items():
            first, last, size = min(ends), max(ends), buffer.dtype.numpy.itemsize
            if _SHORTEST_ROW <= (last + 1 - first) * size <= _MOST_LINES * _CACHE_LINE:
                for column in range(first, last + 1, _CACHE_LINE // size):
                    lines.append(_Element(buffer, (*row[:axis], row[axis] + column, *row[axis + 1 :])))
        return lines[:_MOST_LINES]

    def _span(self, rest: Affine) -> range:
        """The values of a constant plus perhaps the counter of a loop of fixed length. Of anything else, none."""
        if not rest.terms:
            return range(rest.constant, rest.constant + 1)
        (atom, step), *others = rest.terms.items()
        ends = [end.value for end in self.counters.get(atom, ()) if isinstance(end, Const)]
        if len(ends) < 2 or others:
            return range(0)
        return range(rest.constant + ends[0] * step, rest.constant + ends[1] * step, step)

    def ahead(self) -> Block:
        b, (index,) = Builder(), self.loop.body.params
        b.span = self.loop.span
        later = Rewriter(b, {index: _later(b, index, self.loop.args[1])})
        later.block(Block(stmts=self.early))
        for buffer, forms in self.lines:
            kinds = [I64 if any(atom.dtype is I64 for atom in form.terms) else I32 for form in forms]
            indices = [form.build(b, later.__getitem__, kind) for form, kind in zip(forms, kinds, strict=True)]
            b.emit("prefetch", indices, buffer=buffer)
        return b.finish()


def _later(b: Builder, index: Value, stop: Value) -> Value:
    """An index of the loop, even where the sum wraps."""
    return b.op("min", b.op("max", b.op("add", index, _AHEAD), index), b.op("sub", stop, 1))


def _is_large(buffer: Buffer, cached_bytes: int) -> bool:
    size = buffer.static_size
    return buffer.role in (Role.FIELD, Role.ARRAY) and (
        size is None or size * buffer.dtype.numpy.itemsize > cached_bytes
    )
