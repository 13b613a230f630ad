"""Rewrites the atomics whose derivative depends on the old contents as a load, an operation and a store."""

from __future__ import annotations

from collections.abc import Callable

from adcc.ir.nodes import Block, Buffer, Stmt
from adcc.ir.rewrite import Rewriter
from adcc.ir.sequentialise import sequentialise


def expand_atomics(stage: Block, has_derivative: Callable[[Buffer], bool]) -> Block:
    """Afterwards every accumulation that has a derivative is a plain sum, and none returns a value."""

    def must_expand(stmt: Stmt) -> bool:
        return stmt.op == "accumulate" and (
            bool(stmt.results) or (stmt.operator != "add" and has_derivative(stmt.target))
        )

    class Expander(Rewriter):
        def stmt(self, stmt: Stmt) -> None:
            if not must_expand(stmt):
                return super().stmt(stmt)
            indices = self.all(stmt.indices)
            old = self.b.load(stmt.target, indices)
            self.b.store(stmt.target, indices, self.b.op(stmt.operator, old, self[stmt.args[-1]]))
            return self.bind(stmt.results, [old] * len(stmt.results))

    return sequentialise(Expander().run(stage)) if any(map(must_expand, stage.walk())) else stage
