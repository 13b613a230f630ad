"""Rewrites the atomics whose derivative depends on the old contents, so that the plain rules serve them.

    primal                     forward sweep            return sweep
    old = atomic_op(x[i], v)   old = x[i]               g = x.grad[i]; x.grad[i] = 0
                               x[i] = op(old, v)        v.grad += g * dop/dv; x.grad[i] += g * dop/dold + old.grad

Iterations that share x[i] then conflict, so the loop runs in index order and its adjoint in the reverse.
"""

from __future__ import annotations

from collections.abc import Callable

from adcc.ir.nodes import Block, Buffer, Stmt, Value
from adcc.ir.rewrite import Rewriter, substitute
from adcc.ir.sequentialise import sequentialise


def expand_atomics(stage: Block, has_derivative: Callable[[Buffer], bool]) -> Block:
    """Afterwards every accumulation that has a derivative is a plain sum that returns nothing."""

    def must_expand(stmt: Stmt) -> bool:
        return (
            stmt.op == "accumulate" and has_derivative(stmt.target) and (bool(stmt.results) or stmt.operator != "add")
        )

    expanded = substitute(stage, must_expand, _expand)
    return stage if expanded is stage else sequentialise(expanded)


def _expand(copier: Rewriter, stmt: Stmt) -> list[Value]:
    b, indices = copier.b, copier.all(stmt.indices)
    old = b.load(stmt.target, indices)
    b.store(stmt.target, indices, b.op(stmt.operator, old, copier[stmt.args[-1]]))
    return [old] * len(stmt.results)
