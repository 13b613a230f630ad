"""The versions of a parallel loop, of which a launch runs one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial

from adcc.ir.dependence import Dependence
from adcc.ir.nodes import Apart, Block, Buffer, Stmt, Value, const
from adcc.ir.prune import prune
from adcc.ir.rewrite import Rewriter, Speculator
from adcc.ir.survey import Survey
from adcc.ir.types import I64
from adcc.offload.cost import trip_count, work
from adcc.offload.inspection.foresight import quiet_prelude
from adcc.offload.sharing import shared_accumulations


def iterations(copier: Rewriter, loop: Stmt) -> Value:
    return copier.b.reduce("mul", [trip_count(copier.b, *ends) for ends in copier.bounds(loop)], const(1, I64))


def is_large(copier: Rewriter, loop: Stmt, survey: Survey, least_work: int) -> Value:
    b, fixed = copier.b, Speculator(copier.b, copier.copies)
    each = work(b, loop.body, lambda value: fixed[value] if survey.is_fixed(value) else None)
    return b.op("ge", b.op("mul", iterations(copier, loop), each), least_work)


def unshared(buffers: Collection[Buffer], loop: Stmt, dependence: Dependence) -> set[Stmt]:
    """The accumulations to these buffers that are proved to meet no other iteration's."""
    shared = {site.stmt for one in shared_accumulations(loop, dependence) for site in one.sites}
    return {stmt for stmt in loop.body.walk() if stmt.op == "accumulate" and stmt.buffer in buffers} - shared


class Version(Rewriter):
    """The `own` accumulations become loads and stores, which no schedule puts off. `dropped` statements go."""

    def __init__(self, own: Collection[Stmt] = (), dropped: Collection[Stmt] = ()) -> None:
        super().__init__()
        self.own, self.dropped = own, dropped

    def task(self, stage: Block, runs: Callable[[Rewriter], Value], apart: Sequence[Buffer], note: str = "") -> Block:
        b, loop = self.b, quiet_prelude(self, stage)
        test, names = runs(self), [index.name for index in loop.body.params]
        copy = b.parallel(self.bounds(loop), lambda *at: b.branch(test, partial(self.inline, loop.body, *at)), names)
        buffers = tuple(dict.fromkeys([*loop.apart.buffers, *apart]))
        copy.attr, copy.note = Apart(buffers) if buffers else None, "\n".join(filter(None, (loop.note, note)))
        return prune(b.finish())

    def stmt(self, stmt: Stmt) -> None:
        if stmt in self.dropped:
            return
        if stmt.op == "accumulate" and stmt in self.own:
            b, at = self.b, self.all(stmt.indices)
            old = b.load(stmt.target, at)
            b.store(stmt.target, at, b.op(stmt.operator, old, self[stmt.args[-1]]))
            self.bind(stmt.results, [old] * len(stmt.results))
        else:
            super().stmt(stmt)
