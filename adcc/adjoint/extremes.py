"""The adjoint of a maximum or minimum that iterations share. Its gradient goes to the last update that equals it.

    primal                  before the sweep, with x as the stage left it     swept as if it were
    atomic_max(x[e], v)     if v == x[e]: winner[e] = max(winner[e], rank)    if winner[e] == rank and v == x[e]:
                                                                                  x[e] = v

Only the winner touches an element's gradient, so the loop stays parallel. With no winner, the old contents keep it.
This relies on `v` having the same bits forward and backward, as a branch's condition does.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from functools import partial

from adcc.adjoint.origins import LoadTagger
from adcc.ir.builder import Builder
from adcc.ir.dependence import Dependence, commute, is_rival
from adcc.ir.effects import OBSERVABLE, WRITES
from adcc.ir.iterations import in_parallel, rank, rank_type
from adcc.ir.nodes import FALSE, Block, Buffer, Const, Role, Stmt, Value, const
from adcc.ir.prune import prune
from adcc.ir.rewrite import Rewriter
from adcc.ir.stages import parallel_loop
from adcc.ir.survey import Site, Survey

_MOST_POLLED = 16


def shared_extremes(stage: Block, has_gradient: Callable[[Buffer], bool]) -> frozenset[Buffer]:
    """The buffers that the stage uses for nothing else."""
    updates = (stmt for stmt in stage.walk() if stmt.op == "accumulate" and stmt.operator in ("min", "max"))
    candidates = {stmt.target for stmt in updates if has_gradient(stmt.target)}
    view = in_parallel(stage) or stage
    if not (candidates and parallel_loop(view)):
        return frozenset()
    dependence = Dependence(Survey(view))

    def is_undisturbed(site: Site) -> bool:
        """Minima and maxima may share a buffer, as a bounding box's corners do, but not an element."""
        is_extreme = site.stmt.op == "accumulate" and site.stmt.operator in ("min", "max") and not site.stmt.results
        return is_extreme and bool(site.loops) and not any(dependence.meeting(site, 1, partial(is_rival, site.stmt)))

    def qualifies(buffer: Buffer) -> bool:
        sites = dependence.survey.accesses[buffer]
        is_pure = all(commute(site.stmt, sites[0].stmt) for site in sites) or all(map(is_undisturbed, sites))
        return is_pure and any(any(dependence.crossing(site, 1, bool)) for site in sites if site.loops)

    return frozenset(filter(qualifies, candidates))


class Winners:
    """For some of the stage's `shared_extremes`. A table has its buffer's axes, less those on which nothing moves."""

    def __init__(self, stage: Block, buffers: Collection[Buffer]) -> None:
        self.stage, self.view = stage, in_parallel(stage) or stage
        self.loop, survey = self.view.stmts[-1], Survey(self.view)
        dtype = rank_type(Rewriter().bounds(self.loop))
        self.axes: dict[Buffer, list[int]] = {}
        self.tables: dict[Buffer, Buffer] = {}
        for buffer in filter(buffers.__contains__, survey.accesses):
            columns = zip(*(site.stmt.indices for site in survey.accesses[buffer]), strict=True)
            axes = [k for k, used in enumerate(columns) if len(set(used)) > 1 or survey.level(used[0])]
            self.axes[buffer] = axes
            self.tables[buffer] = Buffer(
                f"{buffer.name}.winner", dtype, [buffer.shape[k] for k in axes], Role.TEMPORARY
            )

    def election(self) -> list[Block]:
        """The tasks that fill the tables."""
        return [*map(self._cleared, self.tables.values()), prune(_Elector(self).run(self.view))]

    def as_stores(self, has_gradient: Callable[[Buffer], bool], counters: Collection[Buffer] = ()) -> Block:
        """What to sweep in place of the stage. Its loads are tagged."""
        others = (stmt.target for stmt in self.stage.walk() if stmt.op in WRITES and stmt.buffer not in self.tables)
        is_small = sum(table.static_size or _MOST_POLLED + 1 for table in self.tables.values()) <= _MOST_POLLED
        return _Claimant(self, counters, skips_losers=is_small and not any(map(has_gradient, others))).run(self.stage)

    def _cleared(self, table: Buffer) -> Block:
        b = Builder()
        b.span = self.loop.span

        def clear(*at: Value) -> None:
            b.store(table, at, const(0, table.dtype))

        b.parallel([(const(0, n.dtype), n) for n in table.shape], clear) if table.shape else clear()
        return b.finish()


class _Contestant(LoadTagger):
    def __init__(self, winners: Winners, counters: Collection[Buffer] = ()) -> None:
        super().__init__(counters)
        self.winners = winners

    def own_rank(self) -> Value:
        loop = self.winners.loop
        return rank(self.b, self.bounds(loop), self.all(loop.body.params))

    def entry(self, update: Stmt) -> tuple[Buffer, Sequence[Value]]:
        buffer = update.target
        return self.winners.tables[buffer], [self[update.indices[axis]] for axis in self.winners.axes[buffer]]

    def if_equal(self, update: Stmt, then: Callable[[], object]) -> None:
        self.b.branch(self.b.op("eq", self[update.args[-1]], self.element(update)), then)


class _Elector(_Contestant):
    def stmt(self, stmt: Stmt) -> None:
        if stmt.buffer in self.winners.tables:
            self.if_equal(stmt, lambda: self.b.accumulate(*self.entry(stmt), self.own_rank(), "max"))
        elif stmt.op == "accumulate" and stmt.results:
            self.bind(stmt.results, [self.element(stmt)])
        elif stmt.op not in OBSERVABLE:
            super().stmt(stmt)


class _Claimant(_Contestant):
    """With `skips_losers`, an iteration that won nothing does nothing."""

    def __init__(self, winners: Winners, counters: Collection[Buffer], *, skips_losers: bool) -> None:
        super().__init__(winners, counters)
        self.skips_losers = skips_losers

    def block(self, block: Block) -> None:
        if not (self.skips_losers and block is self.winners.loop.body):
            return super().block(block)
        b, own = self.b, self.own_rank()
        entries = [
            b.load(table, [const(k) for k in at])
            for table in self.winners.tables.values()
            for at in itertools.product(*(range(n.value) for n in table.shape if isinstance(n, Const)))
        ]
        has_won = b.reduce("or", [b.op("eq", entry, own) for entry in entries], FALSE)
        return b.branch(has_won, partial(super().block, block))

    def stmt(self, stmt: Stmt) -> None:
        if stmt.buffer not in self.winners.tables:
            return super().stmt(stmt)
        b = self.b
        store = partial(b.store, stmt.target, self.all(stmt.indices), self[stmt.args[-1]])
        return b.branch(b.op("eq", b.load(*self.entry(stmt)), self.own_rank()), partial(self.if_equal, stmt, store))
