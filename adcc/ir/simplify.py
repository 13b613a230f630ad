"""Folds, shares and prunes, and keeps in values what would otherwise be read back from memory."""

import itertools
from collections import Counter

from adcc.ir.contents import Contents
from adcc.ir.effects import LOOPS, SPECULATABLE, WRITES
from adcc.ir.nodes import Block, Buffer, Const, Stmt, Value
from adcc.ir.prune import prune
from adcc.ir.rewrite import Rewriter
from adcc.ir.types import BOOL

_MOST_SELECTED, _MOST_SPECULATED = 4, 24  # statements for a number, and for a condition


def simplify(stage: Block, *, keeps_cuts: bool = True) -> Block:
    """Unless it `keeps_cuts`, the result has the same values, but may have other derivatives."""
    return prune(_Simplifier(keeps_cuts).run(stage))


class _Simplifier(Rewriter):
    def __init__(self, keeps_cuts: bool) -> None:
        super().__init__()
        self.keeps_cuts = keeps_cuts
        self.contents = Contents()
        self.loads_ahead: Counter[tuple[Buffer | None, tuple[Value, ...]]] = Counter()

    def block(self, block: Block) -> None:
        outer_loads = self.loads_ahead
        self.loads_ahead = Counter((stmt.buffer, stmt.args) for stmt in block.stmts if stmt.op == "load")
        with self.contents.block():
            super().block(block)
        self.loads_ahead = outer_loads

    def stmt(self, stmt: Stmt) -> None:
        if stmt.op == "load":
            self.loads_ahead[stmt.buffer, stmt.args] -= 1
            self.bind(stmt.results, [self.load(stmt.target, self.all(stmt.args))])
        elif stmt.op in WRITES:
            self.write(stmt)
        elif stmt.blocks:
            self.compound(stmt)
        else:
            super().stmt(stmt)

    def load(self, buffer: Buffer, indices: tuple[Value, ...]) -> Value:
        value = self.contents.get(buffer, indices)
        if value is None:
            value = self.b.load(buffer, indices)
            self.contents.note(buffer, indices, value)
        return value

    def write(self, stmt: Stmt) -> None:
        buffer, indices, value = stmt.target, self.all(stmt.indices), self[stmt.args[-1]]
        # Passing a float around a buffer that has no gradient would reconnect what the buffer cuts.
        transparent = buffer.needs_grad or not (buffer.dtype.is_float and self.keeps_cuts)
        read_back = transparent and stmt.op == "accumulate" and self.loads_ahead[buffer, stmt.indices] > 0
        if read_back:
            old = self.load(buffer, indices)
            self.bind(stmt.results, [old] * len(stmt.results))
            value = self.b.op(stmt.operator, old, value)
            self.b.store(buffer, indices, value)
        else:
            super().stmt(stmt)
        self.contents.overwrite(buffer, indices)
        if read_back or (transparent and stmt.op == "store"):
            self.contents.note(buffer, indices, value)

    def compound(self, stmt: Stmt) -> None:
        if stmt.op == "if" and all(map(self.can_speculate, stmt.blocks)):
            sides = [self.inline(block) for block in stmt.blocks]
            self.bind(
                stmt.results, [self.b.op("select", self[stmt.args[0]], *pair) for pair in zip(*sides, strict=True)]
            )
            return
        written = {inner.target for block in stmt.blocks for inner in block.walk() if inner.op in WRITES}
        if stmt.op == "parallel":
            # A value from before a parallel loop would have to travel through scratch memory: reloading is simpler.
            self.contents.forget_all()
        elif stmt.op in LOOPS:
            self.contents.forget(written)
        super().stmt(stmt)
        self.contents.forget(written)

    def can_speculate(self, block: Block) -> bool:
        """Only integer work: it makes `a and b` one condition that the analyses can read, and has no gradient."""
        stmts = list(itertools.islice(block.walk(), _MOST_SPECULATED + 1))
        is_test = any(value.dtype is BOOL and not isinstance(value, Const) for value in block.yields)
        return len(stmts) <= (_MOST_SPECULATED if is_test else _MOST_SELECTED) and all(map(self.is_harmless, stmts))

    def is_harmless(self, stmt: Stmt) -> bool:
        is_known = stmt.op == "load" and self.contents.get(stmt.target, self.all(stmt.args)) is not None
        is_pure = is_known or stmt.op in SPECULATABLE or stmt.op == "if"
        return is_pure and not any(result.dtype.is_float for result in stmt.results)
