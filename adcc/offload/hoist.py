"""Moves loads, and arithmetic on them, out of loops that do not change them."""

from adcc.ir.effects import LOOPS, SPECULATABLE
from adcc.ir.nodes import Apart, Block, Stmt, Value
from adcc.ir.ops import ELEMENTARY
from adcc.ir.survey import Site
from adcc.offload.bounds import Prover


def hoist_invariants(stage: Block) -> Block:
    """What moves may not have run at all, so only loads that are in bounds whatever the branches do are moved."""
    return _Hoister(stage).run(stage)


class _Hoister(Prover):
    def __init__(self, stage: Block) -> None:
        super().__init__(stage)
        self.moved: set[Stmt] = set()

    def stmt(self, stmt: Stmt) -> None:
        if stmt in self.moved:
            return
        if stmt.op in LOOPS:
            movable = self.movable(stmt)
            for inner in _worth_moving(movable, stmt) if stmt.op == "parallel" else movable:
                self.b.span = inner.span
                super().stmt(inner)
                self.moved.add(inner)
            self.b.span = stmt.span
        super().stmt(stmt)

    def movable(self, loop: Stmt) -> list[Stmt]:
        found, staying = [], set(loop.body.params)
        for stmt in loop.body.walk():
            if stmt in self.moved:
                continue
            if staying.isdisjoint(stmt.args) and self.can_move(stmt, self.survey.sites[loop]):
                found.append(stmt)
            else:
                staying.update(stmt.results, *(block.params for block in stmt.blocks))
        return found

    def can_move(self, stmt: Stmt, loop: Site) -> bool:
        if stmt.op != "load":
            return stmt.op in SPECULATABLE
        if any(isinstance(outer.attr, Apart) and outer.attr.covers(stmt.target) for outer in loop.loops):
            return False  # a test at launch vouches only for the loads that are made
        is_invariant = self.survey.level(stmt.result) <= len(loop.loops)
        return is_invariant and not self.doubtful_axes(loop._replace(stmt=stmt))


def _worth_moving(stmts: list[Stmt], loop: Stmt) -> list[Stmt]:
    """The slow operations, and the caps on scatters' indices, which bound their partial results; with what they use.

    Anything else is as quick to redo as to hand to the threads.
    """
    indices = (index.stmt for stmt in loop.body.walk() if stmt.op == "accumulate" for index in stmt.indices)
    wanted: set[Value] = {index.args[1] for index in indices if index and index.op == "min"}
    for stmt in reversed(stmts):
        if stmt.op in ELEMENTARY or stmt.op in ("div", "sqrt") or stmt.result in wanted:
            wanted.update(stmt.results, stmt.args)
    return [stmt for stmt in stmts if stmt.result in wanted]
