"""Small whole powers as products. That waits until after differentiation, since a product's terms can overflow."""

from __future__ import annotations

from adcc.ir.builder import Builder
from adcc.ir.nodes import Block, Const, Stmt, Value
from adcc.ir.rewrite import Rewriter

_LARGEST = 32


def small_whole(exponent: Value) -> int | None:
    is_small = isinstance(exponent, Const) and abs(exponent.value) <= _LARGEST and exponent.value % 1 == 0
    return int(exponent.value) if is_small else None  # type: ignore[attr-defined]


def unroll_powers(stage: Block) -> Block:
    def power_of(stmt: Stmt) -> int | None:
        return small_whole(stmt.args[1]) if stmt.op == "pow" else None

    class Unroller(Rewriter):
        def stmt(self, stmt: Stmt) -> None:
            if power := power_of(stmt):
                self.bind(stmt.results, [_by_squaring(self.b, self[stmt.args[0]], power)])
            else:
                super().stmt(stmt)

    return Unroller().run(stage) if any(map(power_of, stage.walk())) else stage


def _by_squaring(b: Builder, base: Value, power: int) -> Value:
    if power < 0:
        return b.op("div", 1, _by_squaring(b, base, -power))
    if power == 1:
        return base
    half = _by_squaring(b, base, power // 2)
    square = b.op("mul", half, half)
    return b.op("mul", square, base) if power % 2 else square
