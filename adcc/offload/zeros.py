"""Skips an adjoint's inner loop, or the sums in one, where no gradient comes in, as when a `min` picked another.

    g = select(won, d, 0)                  g = select(won, d, 0)
    for k: x.grad[k] += scale(g, f(k))  ==>  if g != 0:
                                               for k: x.grad[k] += scale(g, f(k))

Vector code then leaves them out when that holds in all lanes.
"""

from __future__ import annotations

import math
from collections import Counter

from adcc.ir.effects import OBSERVABLE
from adcc.ir.nodes import FALSE, Block, Buffer, Const, Stmt, Value
from adcc.ir.ops import OPS
from adcc.ir.rewrite import Rewriter, count_uses, free_values, loop_initials, loop_updates
from adcc.offload.cost import size

NOTE = "inner work is skipped where its gradient is zero"
_BY_FIRST = frozenset({"scale", "unscale", "ratio", "neg", "cast"})  # these are zero if their first operand is
_SUMS = ("add", "sub")
_LEAST_WORK = 8
_MOST_SEEDS = 4


def skip_zero_gradients(stage: Block) -> Block:
    """For a stage that is a parallel loop alone."""
    candidates = _often_zero(stage) if any(stmt.op == "scale" for stmt in stage.walk()) else set()
    if not candidates:
        return stage
    finder = _Finder(stage)
    finder.search(stage.stmts[-1].body, candidates, in_loop=False)
    if not (finder.loops or finder.tails):
        return stage
    loop = _Skipper(finder.loops, finder.tails).run(stage).stmts[-1]
    loop.note = "\n".join([*loop.note.splitlines(), NOTE])
    return Block(stmts=[loop])


def _is_zero(value: Value) -> bool:
    return isinstance(value, Const) and value.value == 0


def _is_total(stmt: Stmt, block: Block) -> bool:
    return stmt.op in _SUMS and stmt.args[0] in block.params and stmt.result in block.yields


def _often_zero(stage: Block) -> set[Value]:
    """The floats that a choice between something and zero decides."""
    found: set[Value] = set()
    for stmt in stage.walk():
        if stmt.op == "select" and stmt.result.dtype.is_float and any(map(_is_zero, stmt.args[1:])):
            found.add(stmt.result)
        elif stmt.op == "if":
            sides = zip(stmt.results, *(side.yields for side in stmt.blocks), strict=True)
            found.update(result for result, *given in sides if result.dtype.is_float and any(map(_is_zero, given)))
        elif stmt.op in {*_BY_FIRST, *_SUMS, "mul"} and found.issuperset(stmt.args[: 1 + (stmt.op in _SUMS)]):
            found.add(stmt.result)
    return found


class _Finder:
    """`loops` has the values whose being zero leaves each nothing to do, and `tails` the same for parts of blocks."""

    def __init__(self, stage: Block) -> None:
        self.uses = count_uses(stage.walk())
        self.fetches = Counter(stmt.buffer for stmt in stage.walk() if stmt.op == "fetch")
        self.loops: dict[Stmt, list[Value]] = {}
        self.tails: dict[Block, tuple[Value, dict[Stmt, None]]] = {}

    def search(self, block: Block, candidates: set[Value], *, in_loop: bool) -> None:
        for stmt in block.stmts:
            left = candidates
            if stmt.op in ("for", "lanes") and size(stmt.body) >= _LEAST_WORK:
                seeds = [value for value in free_values(Block(stmts=[stmt])) if value in candidates]
                if seeds and self.does_nothing(stmt, _Zeros(seeds)):
                    self.loops[stmt], left = seeds, candidates - set(seeds)
            for inner in stmt.blocks:
                self.search(inner, left, in_loop=in_loop or stmt.op != "if")
        chosen = [stmt.result for stmt in block.stmts if stmt.op == "select" and stmt.result in candidates]
        tails = [(seed, self.tail(block, seed)) for seed in chosen[:_MOST_SEEDS] if in_loop]
        seed, tail = max(tails, key=lambda found: len(found[1]), default=(FALSE, {}))
        if size(Block(stmts=tail)) >= _LEAST_WORK:
            self.tails[block] = seed, tail

    def tail(self, block: Block, seed: Value) -> dict[Stmt, None]:
        """The block's sums of what is zero if the seed is, where they can come last, and what only they use."""
        zeros = _Zeros([seed])
        for stmt in block.stmts:
            if stmt.op in OPS and stmt.result is not seed:
                zeros.is_idle(stmt)
        found, uses, in_the_way = [], Counter[Value](), set[Buffer | None]()
        for stmt in reversed(block.stmts):
            is_sum = stmt.op == "accumulate" and stmt.buffer not in in_the_way and zeros.is_idle(stmt)
            is_free = stmt.op in OPS and stmt.result is not seed
            is_total = is_free and _is_total(stmt, block) and self.uses[stmt.result] == 1 and not zeros.of(stmt.args[1])
            if is_sum or is_total or (is_free and 0 < uses[stmt.result] == self.uses[stmt.result]):
                found.append(stmt)
                uses.update(stmt.args)
            else:
                in_the_way.update(inner.buffer for inner in Block(stmts=[stmt]).walk())
        return dict.fromkeys(reversed(found))

    def does_nothing(self, loop: Stmt, zeros: _Zeros) -> bool:
        fetches = Counter(stmt.buffer for stmt in loop.body.walk() if stmt.op == "fetch")
        if any(stmt.op == "save" and fetches[stmt.buffer] < self.fetches[stmt.buffer] for stmt in loop.body.walk()):
            return False
        ends = zip(loop.results, loop_initials(loop), strict=True)
        return zeros.is_idle(loop) and all(zeros.of(end) is zeros.of(start) for end, start in ends if self.uses[end])


class _Zeros:
    """Follows values through statements, given that the seeds are zero."""

    def __init__(self, seeds: list[Value]) -> None:
        self.same: dict[Value, Value | None] = dict.fromkeys(seeds)

    def of(self, value: Value) -> Value | None:
        """What it is known to equal; None stands for zero."""
        return None if _is_zero(value) else self.same.get(value, value)

    def is_idle(self, stmt: Stmt) -> bool:
        """Whether it leaves memory as it was, and says nothing that the forward launch did not."""
        if stmt.op in OPS:
            self.same[stmt.result] = self.operation(stmt)
        elif stmt.op == "if":
            if not all(self.is_idle(inner) for side in stmt.blocks for inner in side.stmts):
                return False
            for result, first, second in zip(stmt.results, *(side.yields for side in stmt.blocks), strict=True):
                self.same[result] = self.of(first) if self.of(first) is self.of(second) else result
        elif stmt.blocks:
            return self.loop(stmt)
        elif stmt.op == "accumulate":
            return stmt.operator == "add" and not stmt.results and self.of(stmt.args[-1]) is None
        elif stmt.op == "check":
            return stmt.message.code == "out-of-bounds" and stmt.message.level == "error"
        return stmt.op not in OBSERVABLE

    def operation(self, stmt: Stmt) -> Value | None:
        known = [self.of(arg) for arg in stmt.args]
        by_number = stmt.op == "mul" and any(isinstance(arg, Const) and math.isfinite(arg.value) for arg in stmt.args)
        if (stmt.op in _BY_FIRST and known[0] is None) or (by_number and None in known):
            return None
        if stmt.op in _SUMS and known[1] is None:
            return known[0]
        if (stmt.op == "add" and known[0] is None) or (stmt.op == "select" and known[1] is known[2]):
            return known[-1]
        return stmt.result

    def loop(self, loop: Stmt) -> bool:
        """Takes each carried value to stay as it began, until a trip shows otherwise."""
        params = loop.body.params[1:]
        steady = dict(zip(params, map(self.of, loop_initials(loop)), strict=True))
        while True:
            self.same.update((param, steady.get(param, param)) for param in params)
            if not all(map(self.is_idle, loop.body.stmts)):
                return False
            updates = zip(params, loop_updates(loop), strict=True)
            moved = [param for param, update in updates if param in steady and self.of(update) is not steady[param]]
            if not moved:
                self.same.update((end, steady.get(param, end)) for end, param in zip(loop.results, params, strict=True))
                return True
            for param in moved:
                del steady[param]


class _Skipper(Rewriter):
    def __init__(self, seeds: dict[Stmt, list[Value]], tails: dict[Block, tuple[Value, dict[Stmt, None]]]) -> None:
        super().__init__()
        self.seeds, self.tails = seeds, tails

    def block(self, block: Block) -> None:
        if block not in self.tails:
            return super().block(block)
        seed, tail = self.tails[block]
        super().block(Block(stmts=[stmt for stmt in block.stmts if stmt not in tail]))
        b, totals = (
            self.b,
            {stmt.result: self.b.variable(self[stmt.args[0]]) for stmt in tail if _is_total(stmt, block)},
        )

        def run() -> None:
            self.block(Block(stmts=tail))
            self.assign(list(totals.values()), self.all(totals))

        b.branch(b.op("ne", self[seed], 0), run)
        return self.bind(totals, map(b.read, totals.values()))

    def stmt(self, stmt: Stmt) -> None:
        if stmt not in self.seeds:
            return super().stmt(stmt)
        b = self.b
        results = [b.variable(self[start]) for start in loop_initials(stmt)]

        def run() -> None:
            Rewriter.stmt(self, stmt)
            self.assign(results, self.all(stmt.results))

        b.branch(b.reduce("or", [b.op("ne", self[seed], 0) for seed in self.seeds[stmt]], FALSE), run)
        return self.bind(stmt.results, map(b.read, results))
