"""Moves loads, and arithmetic on them, out of serial loops that do not change them."""

from __future__ import annotations

from adcc.ir.nodes import Block, Stmt, Value
from adcc.ir.ops import INTEGER_DIVISIONS, OPS
from adcc.ir.rewrite import Rewriter
from adcc.ir.survey import Site
from adcc.offload.bounds import Prover


def hoist_invariants(stage: Block) -> Block:
    """What moves may not have run at all, so only loads that are in bounds whatever the branches do are moved."""
    has_loop = any(stmt.op in ("for", "while") for stmt in stage.walk())
    return _Hoister(stage).run(stage) if has_loop else stage


class _Hoister(Prover):
    def __init__(self, stage: Block) -> None:
        super().__init__(stage)
        self.moved: set[Stmt] = set()

    def stmt(self, stmt: Stmt) -> None:
        if stmt not in self.moved:
            super().stmt(stmt)

    def loop(self, stmt: Stmt) -> None:
        site = self.survey.sites[stmt]
        staying: set[Value] = set(stmt.body.params)
        for inner in stmt.body.walk():
            if inner in self.moved:
                continue
            if staying.isdisjoint(inner.args) and self.can_move(inner, site):
                self.b.span = inner.span
                Rewriter.stmt(self, inner)
                self.moved.add(inner)
            else:
                staying.update(inner.results, *(block.params for block in inner.blocks))
        self.b.span = stmt.span
        super().loop(stmt)

    def can_move(self, stmt: Stmt, loop: Site) -> bool:
        if stmt.op != "load":
            return stmt.op in OPS and stmt.op not in INTEGER_DIVISIONS
        is_invariant = self.survey.level(stmt.result) <= len(loop.loops)
        return is_invariant and not self.doubtful_axes(loop._replace(stmt=stmt))
