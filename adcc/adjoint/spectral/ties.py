"""Judges, in reverse mode, the adjoints that come back to vectors which left the region at a tie.

What became of them is out of sight, so the turn's term T / gap is 0 / 0 and is left out. That is right for U V^T and
for symmetric functions of the values, and wrong for U f(S) V^T, which gives itself away by its other adjoints: they
tell the two values apart, or fall on the zeros between them.

Adjoints are collected by taps. A tap is a zero that other values name as an input, so its adjoint is a weighted sum
of theirs.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from adcc.ir.builder import Builder
from adcc.ir.nodes import FALSE, Value, const

ROUNDING = 16  # in units of the last place
_STIFFEST = 64  # how fast the adjoints of a symmetric function may part as the gap opens


class Pair(NamedTuple):
    first: Value
    second: Value
    scale: Value  # the largest magnitude of any value

    def gap(self, b: Builder) -> Value:
        return b.op("sub", self.second, self.first)

    def is_within(self, b: Builder, fraction: float) -> Value:
        return b.op("le", b.op("abs", self.gap(b)), b.op("mul", self.scale, fraction))


class Evidence:
    """The adjoints of the taps. These are named ("value", k), ("end", value) and, for the pair numbered p:

    ("turn", p)     T, less what the limit accounts for
    ("between", p)  the adjoint of the zeros between the two values, and the part of the limit that is in sight
    ("settled", p)  the part of the gap's adjoint that comes from products within the region
    """

    def __init__(self, b: Builder, adjoints: Mapping[Hashable, Value], ends: Sequence[Value], eps: float) -> None:
        self.b, self.adjoints, self.eps = b, adjoints, eps
        self.zero = const(0, adjoints["value", 0].dtype)
        self.of_vectors = self.magnitude(adjoints["end", end] for end in ends)

    def total(self, terms: Iterable[Value]) -> Value:
        return self.b.reduce("add", terms, self.zero)

    def magnitude(self, terms: Iterable[Value]) -> Value:
        return self.total(self.b.op("abs", term) for term in terms)

    def loses_a_term(self, number: int, indices: tuple[int, int], pair: Pair, stretched: Value) -> Value:
        op, adjoints, tolerance = self.b.op, self.adjoints, self.eps**0.5
        first, second = (adjoints["value", k] for k in indices)
        scale, gap = op("select", op("gt", pair.scale, 0), pair.scale, 1), op("abs", pair.gap(self.b))
        size = op("add", self.of_vectors, op("mul", scale, self.magnitude([first, second])))
        turn, noise = op("abs", adjoints["turn", number]), op("mul", self.of_vectors, ROUNDING * self.eps)
        parting = op("sub", op("mul", op("sub", second, first), 0.5), adjoints["settled", number])
        signs = op("add", op("mul", scale, self.magnitude([parting, adjoints["between", number]])), stretched)
        allowed = op("mul", size, op("add", op("mul", op("div", gap, scale), _STIFFEST), tolerance))
        is_suspect = op("or", op("gt", turn, noise), op("gt", signs, allowed))
        # With any gap at all, T bounds the term.
        is_negligible = op("lt", op("mul", op("add", turn, noise), scale), op("mul", op("mul", size, gap), tolerance))
        return op("and", pair.is_within(self.b, tolerance), op("and", is_suspect, op("not", is_negligible)))

    def unlike_a_rotation(
        self, rows: Sequence[Sequence[Value]], copy: Callable[[Value], Value], indices: tuple[int, int], *, wary: bool
    ) -> Value:
        """How far the adjoints of U and V are from those of U V^T, which is the same for a stretch of either.

        Weights on a shear alone cannot tell U V^T from U f(S) V^T. If `wary`, they count as the second.
        """
        op, (i, j), size = self.b.op, indices, len(rows[0])

        def stretch(factor: Sequence[Sequence[Value]]) -> tuple[Value, Value]:
            def entry(m: int, n: int) -> Value:
                return self.total(op("mul", copy(row[m]), self.adjoints["end", row[n]]) for row in factor)

            return op("sub", entry(i, i), entry(j, j)), op("add", entry(i, j), entry(j, i))

        left, right = stretch(rows[:size]), stretch(rows[size:])
        is_shear = op("le", op("abs", left[0]), op("mul", self.of_vectors, ROUNDING * self.eps)) if wary else FALSE
        differences = [op("sub", one, other) for one, other in zip(left, right, strict=True)]
        return self.magnitude([*differences, op("select", is_shear, left[1], 0)])
