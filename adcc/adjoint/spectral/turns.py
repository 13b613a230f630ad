"""The pass itself: gives each exit of a decomposition's region the derivative that comes from turning its vectors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from adcc.adjoint.activity import ActivityGraph
from adcc.adjoint.spectral.jets import SIZE, Jets
from adcc.adjoint.spectral.region import Region
from adcc.ir.nodes import TRUE, Block, Message, Stmt, Value, const
from adcc.ir.powers import unroll_powers
from adcc.ir.prune import prune
from adcc.ir.rewrite import Rewriter
from adcc.ir.spectrum import Spectrum, Turned

_ROUNDING = 16  # in units of the last place
_TIED = {
    1: Message(
        "warning",
        "tied-values",
        "two eigenvalues tie here, so the derivative of single eigenvectors is undefined and the gradient may be wrong",
        "form `Q @ f(D) @ Q.transpose()` in this kernel before storing anything, or use only the eigenvalues",
    ),
    2: Message(
        "warning",
        "tied-values",
        "two singular values tie or cancel here, so the derivative of U and V is undefined "
        "and the gradient may be wrong",
        "form `U @ V.transpose()` or `U @ f(S) @ V.transpose()` in this kernel before storing anything, "
        "or use `ti.polar_decompose`",
    ),
}


def add_turns(stage: Block) -> Block:
    count = len(list(_decompositions(stage)))
    if not count:
        return stage
    stage = _Undo().run(unroll_powers(stage))
    for position in reversed(range(count)):  # later ones first: an earlier one's jets may pass through them
        home, source = list(_decompositions(stage))[position]
        useful = ActivityGraph(stage).useful(lambda buffer: True)
        stage = _Turner(source, Region(home, source, useful)).run(stage)
    return prune(stage)


def _decompositions(block: Block) -> Iterator[tuple[Block, Stmt]]:
    for stmt in block.stmts:
        if stmt.op == "custom" and isinstance(stmt.attr, Spectrum):
            yield block, stmt
        for inner in stmt.blocks:
            yield from _decompositions(inner)


class _Undo(Rewriter):
    """An adjoint holds what the pass added for first order, which second order must not count twice."""

    def stmt(self, stmt: Stmt) -> None:
        if stmt.op not in ("unscale", "ratio"):
            return super().stmt(stmt)
        # As products, these stay within the region when their derivative does.
        b, (d, *factors, divisor) = self.b, self.all(stmt.args)
        inverse = b.op("div", 1, divisor)
        partial = b.op("mul", b.op("mul", factors[0], inverse), inverse) if factors else inverse
        return self.bind(stmt.results, [b.op("scale", d, partial)])

    def custom(self, stmt: Stmt) -> None:
        if isinstance(stmt.attr, Turned):
            self.bind(stmt.results, self.all(stmt.args[:1]))
        else:
            super().custom(stmt)


class _Turner(Jets):
    def __init__(self, source: Stmt, region: Region) -> None:
        super().__init__(source, region)
        self.spectrum = source.spectrum
        self.eps = float(np.finfo(source.result.dtype.numpy).eps)

    def leave(self, value: Value) -> Value:
        b, jet, span = self.b, self.jets[value], self.b.span
        shears = self.spectrum.split(self.all(self.source.results))[1]
        pairs = [pair for pair in self.pair_numbers if ("turn", pair) in jet]
        if not pairs:
            return self[value]
        slopes, sound = zip(*(self.slope(value, pair) for pair in pairs), strict=True)
        ok = b.reduce("and", [*sound, *map(self.is_regular, pairs)], TRUE)

        def rule(_: Sequence[Value], dots: Sequence[Value]) -> list[Value]:
            b.check(ok, _TIED[self.spectrum.factors])
            terms = [
                b.op("scale", b.cast(dot, value.dtype), slope) for dot, slope in zip(dots[1:], slopes, strict=True)
            ]
            return [b.reduce("add", [dots[0], *terms], dots[0])]

        b.span = self.source.span
        (turned,) = b.custom([self[value]], [self[value], *(shears[pair] for pair in pairs)], rule, Turned())
        b.span = span
        return turned

    def slope(self, value: Value, pair: int) -> tuple[Value, Value]:
        """The derivative by the pair's shear, and whether it can be trusted."""
        op, jet, zero = self.b.op, self.jets[value], const(0, value.dtype)
        turn, limit = jet["turn", pair], jet.get(("both", pair), zero)
        first, second, scale = (self.b.cast(number, value.dtype) for number in self.values_of(pair))
        gap = op("sub", second, first)

        def within(fraction: float) -> Value:
            return op("le", op("abs", gap), op("mul", scale, fraction))

        if value in self.region.settled:
            # The limit serves while the quotient differs from it by rounding alone, and not across a kink.
            noise = op("mul", op("add", jet[SIZE], op("mul", scale, op("abs", limit))), _ROUNDING * self.eps)
            agrees = op("le", op("abs", op("sub", turn, op("mul", gap, limit))), noise)
            tied = within(_ROUNDING * self.eps)
            at_limit = op("or", tied, op("and", agrees, within((_ROUNDING * self.eps) ** (1 / 3))))
            sound = op("or", agrees, op("not", tied))
        else:
            at_limit = tied = within(self.eps**0.5)  # any nearer, and what later cancels would lose half its digits
            sound = op("not", tied)
        quotient = op("mul", turn, op("div", 1, op("select", tied, 1, gap)))
        return op("select", at_limit, limit, quotient), sound

    def is_regular(self, pair: int) -> Value:
        """The rule of `svd` itself divides by the sum of the two values."""
        if self.spectrum.factors == 1:
            return TRUE
        op, (first, second, scale) = self.b.op, self.values_of(pair)
        least = op("max", op("mul", first, self.eps**0.5), op("mul", scale, _ROUNDING * self.eps))
        return op("not", op("le", op("add", first, second), least))

    def values_of(self, pair: int) -> tuple[Value, Value, Value]:
        """The pair's two values, and the largest magnitude of any."""
        b, (i, j) = self.b, self.spectrum.pairs[pair]
        values = self.all(self.source.results[: self.spectrum.size])
        return values[i], values[j], b.op("max", b.op("abs", values[0]), b.op("abs", values[-1]))
