"""Hashes all that a slice depends on to 64 bits, by following the slice or, where that is quicker, whole tables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from adcc.ir.builder import Builder
from adcc.ir.effects import ACCESSES
from adcc.ir.iterations import rank
from adcc.ir.nodes import FALSE, TRUE, Block, Buffer, Const, Role, Stmt, Value, const
from adcc.ir.ops import OPS
from adcc.ir.prune import prune
from adcc.ir.rewrite import Rewriter, free_values
from adcc.ir.survey import Survey
from adcc.ir.types import I64, U32, U64
from adcc.offload.cost import GUESSED_TRIPS
from adcc.offload.inspection.caution import Cautious
from adcc.offload.inspection.guarded import iterations

_GOLDEN = 0x9E3779B97F4A7C15
_ELEMENTS_PER_LOOKUP = 4  # of a table, that are as quick to hash in a row


class Fingerprint:
    def __init__(self, sliced: Block) -> None:
        self.sliced, self.loop = sliced, sliced.stmts[-1]
        self.cell = Buffer("fingerprint", U64, (), Role.TEMPORARY)
        self.sources = [stmt for stmt in self.loop.body.walk() if _is_source(stmt)]
        self.tables = list(dict.fromkeys(stmt.target for stmt in self.sources if stmt.buffer))

    def start(self, b: Builder) -> None:
        """For a task before the others."""
        b.store(self.cell, (), const(_GOLDEN, U64))

    def tasks(self, runs: Callable[[Rewriter], Value]) -> list[Block]:
        def way(wholly: bool, copier: Rewriter) -> Value:
            b, is_dense = copier.b, self._is_dense(copier)
            return b.op("and", is_dense if wholly else b.op("not", is_dense), runs(copier))

        if not self.sources:
            return []
        copier = Rewriter()
        copier.prelude(self.sliced)
        is_dense = self._is_dense(copier)
        tasks = [] if is_dense is TRUE else [_Follower(self.sliced, self.cell, self.sources).task(partial(way, False))]
        return tasks + [self._whole(table, partial(way, True)) for table in self.tables if is_dense is not FALSE]

    def finish(self, copier: Rewriter) -> Value:
        """For a task after the others. Mixes in the values from before the loop."""
        b, body = copier.b, self.loop.body
        copier.prelude(self.sliced)
        extents = [n for stmt in body.walk() if stmt.op in ACCESSES for n in stmt.target.shape if not n.stmt]
        key = b.load(self.cell, ())
        for value in dict.fromkeys([*self.loop.args, *free_values(body), *extents]):
            if not (isinstance(value, Const) or value.dtype.is_float):
                key = _mixed(b, key, copier[value])
        return b.op("hash", key)

    def _is_dense(self, copier: Rewriter) -> Value:
        """Whether the slice reads nothing but tables, here and there, and much of them."""
        b, survey = copier.b, Survey(self.sliced)
        if not all(stmt.buffer and stmt.buffer.role is not Role.TEMPORARY for stmt in self.sources):
            return FALSE
        sites = [survey.sites[load] for load in self.sources]
        atoms = {atom for load in self.sources for index in load.indices for atom in survey.form(index).terms}
        if all(atom in self.loop.body.params or survey.is_fixed(atom) for atom in atoms):
            return FALSE
        lookups = sum(GUESSED_TRIPS if len(site.loops) > 1 else 1 for site in sites) * _ELEMENTS_PER_LOOKUP
        sizes = [b.reduce("mul", [b.cast(n, I64) for n in table.shape], const(1, I64)) for table in self.tables]
        return b.op("le", b.reduce("add", sizes, sizes[0]), b.op("mul", iterations(copier, self.loop), lookups))

    def _whole(self, table: Buffer, runs: Callable[[Rewriter], Value]) -> Block:
        copier = Rewriter()
        b = copier.b
        copier.prelude(self.sliced)
        condition, shape = runs(copier), list(table.shape or [const(1)])
        # Two narrow elements, half of the longest axis apart, make one word.
        axis = max(range(len(shape)), key=lambda k: n.value if isinstance(n := shape[k], Const) else 2**31 - k)
        extent, is_paired = shape[axis], table.dtype.bits <= 32 and bool(table.shape)
        shape[axis] = b.op("sub", extent, b.op("shr", extent, 1)) if is_paired else extent
        bounds = [(const(0, n.dtype), n) for n in shape]

        def element(*at: Value) -> None:
            place = b.op("add", b.cast(rank(b, bounds, at), U64), self.tables.index(table) << 44)
            word = _word(b, b.load(table, at[: len(table.shape)]))
            if is_paired:  # on an axis of odd length, the middle element is in both halves
                other = [*at[:axis], b.op("add", at[axis], b.op("shr", extent, 1)), *at[axis + 1 :]]
                word = b.op("or", word, b.op("shl", _word(b, b.load(table, other)), 32))
            b.accumulate(self.cell, (), _mixed(b, b.op("mul", place, _GOLDEN), word))

        b.parallel(bounds, lambda *at: b.branch(condition, partial(element, *at)))
        return prune(b.finish())


def _is_source(stmt: Stmt) -> bool:
    """Floats steer only through the integers that are made of them, which change far less often."""
    comes_in = stmt.op == "load" or (stmt.op in OPS and stmt.args[-1].dtype.is_float)
    return comes_in and not stmt.result.dtype.is_float


def _word(b: Builder, value: Value) -> Value:
    """A narrow value leaves the upper half zero."""
    return b.bitcast(value, U64) if value.dtype.bits == 64 else b.cast(b.cast(value, U32), U64)


def _mixed(b: Builder, key: Value, value: Value) -> Value:
    return b.op("hash", b.op("xor", b.op("add", key, _GOLDEN), _word(b, value)))


class _Follower(Cautious):
    def __init__(self, sliced: Block, cell: Buffer, sources: Sequence[Stmt]) -> None:
        super().__init__(sliced)
        self.cell, self.sources = cell, sources

    def iteration(self, indices: Sequence[Value]) -> None:
        b = self.b
        place = rank(b, self.bounds(self.outer), indices)
        is_narrow = place.dtype is U32 and all(stmt.result.dtype.bits <= 32 for stmt in self.sources)
        self.own = b.variable(b.op("shl", _word(b, place), 32) if is_narrow else b.op("hash", _word(b, place)), "key")
        super().iteration(indices)
        b.accumulate(self.cell, (), b.read(self.own))

    def stmt(self, stmt: Stmt) -> None:
        if stmt.op != "store":
            super().stmt(stmt)
        if _is_source(stmt):
            self.b.write(self.own, _mixed(self.b, self.b.read(self.own), self[stmt.result]))
