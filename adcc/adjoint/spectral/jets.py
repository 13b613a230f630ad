"""Copies the code after a decomposition, with its derivatives by the turn and the gap of each pair of vectors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial

from adcc.adjoint.rules import RULES, Chain
from adcc.adjoint.spectral.region import Region
from adcc.ir.builder import Variable
from adcc.ir.nodes import Block, Const, Stmt, Value, const
from adcc.ir.ops import OPS
from adcc.ir.rewrite import Rewriter, loop_initials, loop_updates

# By ("turn" | "gap" | "both", the pair's number), or SIZE; what is missing is zero.
Key = tuple[str, int]
Jet = dict[Key, Value]
SIZE = ("size", 0)  # bounds the terms that a member is summed from, and so its rounding error


class Jets(Rewriter):
    """Code outside the region sees what `leave` gives for each exit. Members are built from the `plain` values."""

    def __init__(self, source: Stmt, region: Region) -> None:
        super().__init__()
        self.source = source
        self.region = region
        self.pair_numbers = range(len(source.spectrum.pairs))
        self.jets: dict[Value, Jet] = {}
        self.plain: dict[Value, Value] = {}

    def leave(self, value: Value) -> Value:
        raise NotImplementedError

    def define(self, value: Value, jet: Jet) -> None:
        self.jets[value] = jet
        if self.region.is_open(value):
            self.plain[value] = self[value]
        if value in self.region.exits:
            self.copies[value] = self.leave(value)

    def inside(self, value: Value) -> Value:
        return self.plain.get(value) or self[value]

    def jet(self, value: Value, *, whole: bool = True) -> Jet:
        """Past an exit the turn is accounted for, so only the derivatives by the gaps go on."""
        jet = self.jets.get(value, {})
        return jet if whole and value in self.plain else {key: part for key, part in jet.items() if key[0] == "gap"}

    def stmt(self, stmt: Stmt) -> None:
        if stmt.op in OPS and stmt.result in self.region.members:
            args = tuple(map(self.inside, stmt.args))
            self.bind(stmt.results, [self.b.pure(stmt.op, args, stmt.result.dtype)])
            self.define(stmt.result, self.polynomial(stmt, args))
            return
        super().stmt(stmt)
        if stmt.op in RULES and stmt.result in self.region.moved:
            self.define(stmt.result, self.by_gaps(stmt, self.all(stmt.args)))

    def total(self, terms: Iterable[tuple[Key, Value]]) -> Jet:
        jet: Jet = {}
        for key, term in terms:
            jet[key] = self.b.op("add", jet[key], term) if key in jet else term
        return jet

    def by_gaps(self, stmt: Stmt, args: Sequence[Value]) -> Jet:
        out = self[stmt.result]
        return self.total(
            (key, self.b.cast(rule(Chain(self.b, args, out, part, forward=True)), out.dtype))
            for arg, rule in zip(stmt.args, RULES[stmt.op], strict=True)
            if rule
            for key, part in self.jet(arg, whole=False).items()
        )

    def polynomial(self, stmt: Stmt, args: Sequence[Value]) -> Jet:
        b, op, jets = self.b, stmt.op, [self.jet(arg) for arg in stmt.args]
        if op == "cast":
            return {key: b.cast(part, stmt.result.dtype) for key, part in jets[0].items()}
        if op == "select":
            zero = const(0, stmt.result.dtype)
            keys = jets[1] | jets[2]
            return {key: b.op(op, args[0], jets[1].get(key, zero), jets[2].get(key, zero)) for key in keys}
        if op in ("add", "sub", "neg"):
            if op != "add":
                jets[-1] = {key: part if key == SIZE else b.op("neg", part) for key, part in jets[-1].items()}
            return self.total(term for jet in jets for term in jet.items())
        if op == "div":
            inverse = b.op("div", 1, args[1])
            slope = b.op("neg", b.op("mul", inverse, inverse))
            by_gaps = {key: b.op("mul", part, slope) for key, part in jets[1].items()}
            return self.product("mul", (args[0], inverse), (jets[0], by_gaps))
        return self.product(op, args, jets)

    def product(self, op: str, args: Sequence[Value], jets: Sequence[Jet]) -> Jet:
        b, (x, y), (left, right) = self.b, args, jets
        if any(isinstance(arg, Const) and arg.value == 0 for arg in args):
            return {}
        terms = [(key, b.op(op, part, y)) for key, part in left.items() if key != SIZE]
        terms += [(key, b.op(op, x, part)) for key, part in right.items() if key != SIZE]
        for pair in self.pair_numbers:
            for one, other in ((("turn", pair), ("gap", pair)), (("gap", pair), ("turn", pair))):
                if one in left and other in right:
                    terms.append((("both", pair), b.op(op, left[one], right[other])))
        sizes = [jet.get(SIZE) or b.op("abs", arg) for arg, jet in zip(args, jets, strict=True)]
        return self.total([*terms, (SIZE, b.op(op, *sizes))])

    def branch(self, stmt: Stmt) -> None:
        b, members, depth = self.b, self.region.members, self.b.depth
        merged = [b.variable(const(0, result.dtype), result.name) for result in stmt.results]
        followed = {r: dict[Key, Variable]() for r in stmt.results if r in members or r in self.region.moved}

        def side(block: Block) -> None:
            self.block(block)
            for result, variable, value in zip(stmt.results, merged, block.yields, strict=True):
                b.write(variable, self.inside(value) if result in members else self[value])
                for key, part in self.jet(value, whole=result in members).items() if result in followed else ():
                    b.write(followed[result].setdefault(key, b.variable(const(0, part.dtype), depth=depth)), part)

        b.branch(self[stmt.args[0]], partial(side, stmt.blocks[0]), partial(side, stmt.blocks[1]))
        self.bind(stmt.results, map(b.read, merged))
        for result, parts in followed.items():
            self.define(result, {key: b.read(variable) for key, variable in parts.items()})

    def loop(self, stmt: Stmt) -> None:
        b, params = self.b, stmt.body.params[1:]
        carried = {
            (k, ("gap", pair)): b.variable(const(0, param.dtype))
            for k, param in enumerate(params)
            if param in self.region.moved
            for pair in self.pair_numbers
        }

        def write(values: Sequence[Value]) -> None:
            for (k, key), variable in carried.items():
                b.write(variable, self.jet(values[k]).get(key) or const(0, variable.dtype))

        def read(values: Sequence[Value]) -> None:
            for (k, key), variable in carried.items():
                self.jets.setdefault(values[k], {})[key] = b.read(variable)

        write(loop_initials(stmt))
        self.copy_loop(stmt, lambda index, current: read(params), lambda: write(loop_updates(stmt)))
        read(stmt.results)

    def custom(self, stmt: Stmt) -> None:
        Rewriter(self.b, self.copies).custom(stmt)
        if stmt is self.source:
            self.seed()
        elif not self.region.moved.isdisjoint(stmt.results):
            rule = Block(stmt.body.params, [part for part in stmt.body.stmts if part.op != "check"], stmt.body.yields)
            for key in (("gap", pair) for pair in self.pair_numbers):
                dots = [self.jet(arg).get(key) or const(0, arg.dtype) for arg in stmt.args[len(stmt.results) :]]
                parts = Rewriter(self.b, self.copies).inline(rule, *self.all(stmt.results), *dots)
                for result, part in zip(stmt.results, parts, strict=True):
                    self.jets.setdefault(result, {})[key] = part

    def seed(self) -> None:
        spectrum, dtype = self.source.spectrum, self.source.result.dtype
        values, _, rows = spectrum.split(self.source.results)
        jets: dict[Value, Jet] = {value: {} for value in values}
        jets |= {entry: {SIZE: const(1, dtype)} for row in rows for entry in row}
        for pair, (i, j) in enumerate(spectrum.pairs):
            jets[values[i]]["gap", pair], jets[values[j]]["gap", pair] = const(-0.5, dtype), const(0.5, dtype)
            for row in rows:
                jets[row[i]]["turn", pair], jets[row[j]]["turn", pair] = self.b.op("neg", self[row[j]]), self[row[i]]
        for value, jet in jets.items():
            self.define(value, jet)
