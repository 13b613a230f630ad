"""Small whole powers as products. That waits until after differentiation, since a product's terms can overflow."""

from __future__ import annotations

from adcc.ir.builder import Builder
from adcc.ir.nodes import Block, Const, Stmt, Value
from adcc.ir.rewrite import Rewriter, substitute

_LARGEST = 32


def small_whole(exponent: Value) -> int | None:
    is_small = isinstance(exponent, Const) and abs(exponent.value) <= _LARGEST and exponent.value % 1 == 0
    return int(exponent.value) if is_small else None  # type: ignore[attr-defined]


def unroll_powers(stage: Block) -> Block:
    def product(copier: Rewriter, stmt: Stmt) -> list[Value]:
        return [_by_squaring(copier.b, copier[stmt.args[0]], small_whole(stmt.args[1]) or 1)]

    return substitute(stage, lambda stmt: stmt.op == "pow" and small_whole(stmt.args[1]), product)


def _by_squaring(b: Builder, base: Value, power: int) -> Value:
    if power < 0:
        return b.op("div", 1, _by_squaring(b, base, -power))
    if power == 1:
        return base
    half = _by_squaring(b, base, power // 2)
    square = b.op("mul", half, half)
    return b.op("mul", square, base) if power % 2 else square
