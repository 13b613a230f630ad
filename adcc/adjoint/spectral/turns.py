"""The pass itself: gives each exit of a decomposition's region the derivative that comes from turning its vectors."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from adcc.adjoint.activity import ActivityGraph
from adcc.adjoint.spectral.jets import SIZE, Jets
from adcc.adjoint.spectral.region import Region
from adcc.adjoint.spectral.ties import ROUNDING, Evidence, Pair
from adcc.ir.messages import LOOSE_AT_A_TIE
from adcc.ir.nodes import FALSE, TRUE, Block, Message, Stmt, Value, const
from adcc.ir.powers import unroll_powers
from adcc.ir.prune import prune
from adcc.ir.rewrite import Rewriter
from adcc.ir.spectrum import Spectrum, Turned

_UNEVEN = Message(
    "error",
    "tied-values",
    "two values tie here but are treated differently, so the derivative needs that of single vectors, which have none",
    "apply the same function to each value",
)
_CANCELLING = Message(
    "error",
    "tied-values",
    "two singular values, with their signs, sum to zero here, so U and V have no derivative",
    "keep that sum away from zero, or use only the values",
)


def add_turns(stage: Block, *, forward: bool = False) -> Block:
    count = len(list(_decompositions(stage)))
    if not count:
        return stage
    has_turns = any(stmt.op == "check" and stmt.message in (_UNEVEN, *LOOSE_AT_A_TIE.values()) for stmt in stage.walk())
    turner = (_SecondTurner if has_turns else _ForwardTurner) if forward else _ReverseTurner
    stage = _Undo().run(unroll_powers(stage))
    for position in reversed(range(count)):  # later ones first: an earlier one's jets may pass through them
        home, source = list(_decompositions(stage))[position]
        useful = ActivityGraph(stage).useful(lambda buffer: True)
        stage = turner(source, Region(home, source, useful)).run(stage)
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
    """Where a term cannot be trusted, a derivative that needs it is an error."""

    order = 1  # how often the gap divides a loose end's rounding

    def __init__(self, source: Stmt, region: Region) -> None:
        super().__init__(source, region)
        self.spectrum, self.dtype = source.spectrum, source.result.dtype
        self.eps = max(float(np.finfo(dtype.numpy).eps) for dtype in {value.dtype for value in region.members})
        self.shears: Sequence[Value] = ()
        self.motion: Value = const(0, self.dtype)  # a zero, whose tangent is the size of the matrix's
        self.trusts_loose_ends = False

    def seed(self) -> None:
        self.shears = self.spectrum.split(self.all(self.source.results))[1]
        self.prepare()
        super().seed()

    def prepare(self) -> None:
        raise NotImplementedError

    def tapped(self, value: Value, pairs: Sequence[int]) -> list[tuple[Value, Value]]:
        """More inputs for an exit, each with its slope."""
        return []

    def leave(self, value: Value) -> Value:
        b = self.b
        pairs = [pair for pair in self.pair_numbers if ("turn", pair) in self.jets[value]]
        if not pairs:
            return self[value]
        slopes, sound = zip(*(self.slope(value, pair) for pair in pairs), strict=True)
        terms = [(self.shears[pair], slope) for pair, slope in zip(pairs, slopes, strict=True)]
        terms += self.tapped(value, pairs)
        is_regular, is_settled = b.reduce("and", map(self.is_regular, pairs), TRUE), value in self.region.settled

        def check(motion: Value, shears: Sequence[Value]) -> None:
            b.check(b.op("or", is_regular, b.op("not", b.op("exceeds", motion, 0))), _CANCELLING)
            if is_settled or not self.trusts_loose_ends:
                noise = b.op("mul", b.op("abs", motion), ROUNDING * self.eps)
                idle = [b.op("not", b.op("exceeds", shear, noise)) for shear in shears]
                ok = [b.op("or", *either) for either in zip(sound, idle, strict=True)]
                b.check(b.reduce("and", ok, TRUE), _UNEVEN if is_settled else LOOSE_AT_A_TIE[self.spectrum.factors])

        def rule(_: Sequence[Value], dots: Sequence[Value]) -> list[Value]:
            check(dots[1], dots[2 : 2 + len(pairs)])
            return [self.weighted(dots[0], dots[2:], terms)]

        span, b.span = b.span, self.source.span
        (turned,) = b.custom([self[value]], [self[value], self.motion, *(term[0] for term in terms)], rule, Turned())
        b.span = span
        return turned

    def weighted(self, start: Value, dots: Sequence[Value], terms: Sequence[tuple[Value, Value]]) -> Value:
        b = self.b
        parts = [b.op("scale", b.cast(dot, start.dtype), slope) for dot, (_, slope) in zip(dots, terms, strict=True)]
        return b.reduce("add", [start, *parts], start)

    def slope(self, value: Value, pair: int) -> tuple[Value, Value]:
        """The derivative by the pair's shear, and whether it can be trusted."""
        b, op, jet, zero = self.b, self.b.op, self.jets[value], const(0, value.dtype)
        turn, limit = jet["turn", pair], jet.get(("both", pair), zero)
        values = Pair(*(b.cast(number, value.dtype) for number in self.values_of(pair)))
        gap = values.gap(b)
        if value in self.region.settled:
            # The limit serves while the quotient differs from it by rounding alone, and not across a kink.
            noise = op("mul", op("add", jet[SIZE], op("mul", values.scale, op("abs", limit))), ROUNDING * self.eps)
            agrees = op("le", op("abs", op("sub", turn, op("mul", gap, limit))), noise)
            tied = values.is_within(b, ROUNDING * self.eps)
            at_limit = op("or", tied, op("and", agrees, values.is_within(b, (ROUNDING * self.eps) ** (1 / 3))))
            sound = op("or", agrees, op("not", tied))
        else:
            # Any nearer, and the rounding of what later cancels would outweigh the gap.
            at_limit = tied = values.is_within(b, self.eps ** (1 / (self.order + 1)))
            sound = op("not", tied)
        quotient = op("mul", turn, op("div", 1, op("select", tied, 1, gap)))
        return op("select", at_limit, limit, quotient), sound

    def is_regular(self, pair: int) -> Value:
        """The rule of `svd` itself divides by the sum of the two values."""
        if self.spectrum.factors == 1:
            return TRUE
        op, (first, second, scale), eps = self.b.op, self.values_of(pair), float(np.finfo(self.dtype.numpy).eps)
        least = op("max", op("mul", first, eps**0.5), op("mul", scale, ROUNDING * eps))
        return op("not", op("le", op("add", first, second), least))

    def values_of(self, pair: int) -> Pair:
        b, (i, j) = self.b, self.spectrum.pairs[pair]
        values = self.all(self.source.results[: self.spectrum.size])
        return Pair(values[i], values[j], b.op("max", b.op("abs", values[0]), b.op("abs", values[-1])))


class _ForwardTurner(_Turner):
    """What will become of a loose end is unknown, so any shear of a tied pair is an error there."""

    def prepare(self) -> None:
        b = self.b

        def size(_: Sequence[Value], dots: Sequence[Value]) -> list[Value]:
            return [b.reduce("add", [b.op("abs", dot) for dot in dots], dots[0])]

        (self.motion,) = b.custom([self.motion], self.all(self.source.args[len(self.source.results) :]), size)


class _SecondTurner(_ForwardTurner):
    """For an adjoint that has divided by the gap once already."""

    order = 2


class _ReverseTurner(_Turner):
    """Taps the adjoints of the loose ends, for `ties.py` to judge together."""

    def __init__(self, source: Stmt, region: Region) -> None:
        super().__init__(source, region)
        self.taps: dict[Hashable, Value] = {}
        # Only U and V together make something smooth without the values.
        self.trusts_loose_ends = self.spectrum.factors == 2 and len(region.loose) >= 2 * self.spectrum.size**2

    def prepare(self) -> None:
        b, region, zero = self.b, self.region, const(0, self.dtype)
        if not region.loose:
            return
        values, _, rows = self.spectrum.split(self.source.results)
        names: list[Hashable] = [("value", k) for k in range(len(values))] + [("end", end) for end in region.loose]
        names += [(kind, pair) for kind in ("turn", "between", "settled") for pair in self.pair_numbers]
        count, is_whole = (
            len(self.shears),
            len(rows) > len(values) and all(set(row) <= set(region.loose) for row in rows),
        )
        wary = region.uses_values

        def rule(_: Sequence[Value], dots: Sequence[Value]) -> list[Value]:
            evidence, lost = Evidence(b, dict(zip(names, dots[count:], strict=True)), region.loose, self.eps), []
            for pair, indices in enumerate(self.spectrum.pairs):
                if region.loose_columns.intersection(indices):
                    stretched = (
                        evidence.unlike_a_rotation(rows, self.__getitem__, indices, wary=wary) if is_whole else zero
                    )
                    lost.append(evidence.loses_a_term(pair, indices, self.values_of(pair), stretched))
            b.check(b.op("not", b.reduce("or", lost, FALSE)), LOOSE_AT_A_TIE[self.spectrum.factors])
            return [*dots[:count], *[zero] * len(names)]

        results = b.custom([zero] * (count + len(names)), [*self.shears, *[self.shears[0]] * len(names)], rule)
        self.shears, self.taps = results[:count], dict(zip(names, results[count:], strict=True))
        for k, value in enumerate(values):
            self.copies[value] = self.tap(self[value], ("value", k))

    def tap(self, value: Value, name: Hashable) -> Value:
        terms = [(self.taps[name], const(1, value.dtype))]
        inputs = [value, self.taps[name]]
        return self.b.custom([value], inputs, lambda _, dots: [self.weighted(dots[0], dots[1:], terms)], Turned())[0]

    def stmt(self, stmt: Stmt) -> None:
        if self.taps and stmt in self.region.zeros:
            zero = self.tap(self[stmt.args[-1]], ("between", self.region.zeros[stmt]))
            self.b.store(stmt.target, self.all(stmt.indices), zero)
        else:
            super().stmt(stmt)

    def tapped(self, value: Value, pairs: Sequence[int]) -> list[tuple[Value, Value]]:
        b, jet, taps = self.b, self.jets[value], self.taps
        if value in self.region.settled:
            explained = pairs if taps and value in self.region.self_contained else ()
            return [(taps["settled", pair], jet["gap", pair]) for pair in explained if ("gap", pair) in jet]
        terms = [(taps["end", value], jet[SIZE])]
        for pair in pairs:
            limit, gap = (
                jet.get(("both", pair), const(0, value.dtype)),
                b.cast(self.values_of(pair).gap(b), value.dtype),
            )
            rest = b.op("sub", jet["turn", pair], b.op("scale", limit, gap))
            terms += [(taps["turn", pair], rest), (taps["between", pair], limit)]
        return terms
