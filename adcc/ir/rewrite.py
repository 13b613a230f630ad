"""The base of every pass: copies IR into a builder, which a subclass intercepts statement by statement."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from adcc.ir.builder import Builder, Variable
from adcc.ir.effects import SERIAL_LOOPS
from adcc.ir.nodes import Block, Kernel, Stmt, Value, const
from adcc.ir.ops import INTEGER_DIVISIONS, OPS
from adcc.ir.spectrum import Mark


class Rewriter:
    """`self[value]` is the copy of a value; one that was not copied stands for itself."""

    enters_rules = True  # whether it intercepts the statements of hand-written derivatives too

    def __init__(self, builder: Builder | None = None, copies: dict[Value, Value] | None = None) -> None:
        self.b = builder or Builder()
        self.copies = {} if copies is None else copies

    def __getitem__(self, value: Value) -> Value:
        return self.copies.get(value, value)

    def all(self, values: Iterable[Value]) -> tuple[Value, ...]:
        values = tuple(values)
        return tuple(map(self.copies.get, values, values))

    def bind(self, values: Iterable[Value], copies: Iterable[Value]) -> None:
        for value, copy in zip(values, copies, strict=True):
            self.copies[value] = copy
            if value.name and not copy.name and copy.stmt is not None:
                copy.name = value.name

    def run(self, block: Block) -> Block:
        self.block(block)
        return self.b.finish()

    def prelude(self, stage: Block) -> Stmt:
        """Copies what comes before the stage's parallel loop, and returns that loop."""
        self.block(Block(stmts=stage.stmts[:-1]))
        self.b.span = stage.stmts[-1].span
        return stage.stmts[-1]

    def bounds(self, loop: Stmt) -> list[tuple[Value, Value]]:
        return [(self[start], self[stop]) for _, start, stop in loop_bounds(loop)]

    def block(self, block: Block) -> None:
        for stmt in block.stmts:
            self.b.span = stmt.span
            self.stmt(stmt)

    def stmt(self, stmt: Stmt) -> None:
        op = stmt.op
        if op in OPS:  # most statements, so `bind` is written out
            result = stmt.results[0]
            copy = self.copies[result] = self.b.pure(op, self.all(stmt.args), result.dtype)
            if result.name and not copy.name and copy.stmt is not None:
                copy.name = result.name
        elif op == "if":
            self.branch(stmt)
        elif op in SERIAL_LOOPS:
            self.loop(stmt)
        elif op == "custom":
            self.custom(stmt)
        elif op == "check":
            self.b.check(self[stmt.args[0]], stmt.message, self.all(stmt.args[1:]))
        elif stmt.blocks:
            params = [Value(param.dtype, param.name) for param in stmt.body.params]
            self.b.region(op, self.all(stmt.args), params, partial(self.inline, stmt.body), stmt.attr).note = stmt.note
        else:
            dtypes = [result.dtype for result in stmt.results]
            made = self.b.emit(op, self.all(stmt.args), dtypes, buffer=stmt.buffer, attr=stmt.attr)
            made.note = stmt.note
            self.bind(stmt.results, made.results)

    def inline(self, block: Block, *params: Value) -> tuple[Value, ...]:
        """Copies the block's statements into the current block and returns what it yields."""
        self.bind(block.params, params)
        self.block(block)
        return self.all(block.yields)

    def branch(self, stmt: Stmt) -> None:
        self.copy_branch(stmt, self[stmt.args[0]])

    def copy_branch(self, stmt: Stmt, condition: Value, after_side: Callable[[Block], object] = lambda _: None) -> None:
        merged = [self.b.variable(const(0, result.dtype), result.name) for result in stmt.results]

        def side(block: Block) -> None:
            self.assign(merged, self.inline(block))
            after_side(block)

        self.b.branch(condition, partial(side, stmt.blocks[0]), partial(side, stmt.blocks[1]))
        self.bind(stmt.results, map(self.b.read, merged))

    def loop(self, stmt: Stmt) -> None:
        self.copy_loop(stmt)

    def copy_loop(
        self,
        stmt: Stmt,
        before_trip: Callable[[Value, Sequence[Value]], object] = lambda counter, carried: None,
        after_trip: Callable[[], object] = lambda: None,
    ) -> Stmt:
        """Copies a `for` or `while`, with extra statements at either end of its body."""
        counter, *params = stmt.body.params
        initial = self.all(loop_initials(stmt))
        carried = [self.b.variable(value, param.name) for value, param in zip(initial, params, strict=True)]

        def trip(index: Value) -> Value:
            current = [self.b.read(variable) for variable in carried]
            before_trip(index, current)
            yields = self.inline(stmt.body, index, *current)
            after_trip()
            self.assign(carried, yields[len(yields) - len(carried) :])
            return yields[0] if stmt.op == "while" else index

        if stmt.op == "for":
            copy = self.b.loop(self[stmt.args[0]], self[stmt.args[1]], trip, counter.name, stmt.order)
        else:
            copy = self.b.repeat(self[stmt.args[0]], trip, counter.name)
        copy.note = stmt.note
        self.bind(stmt.results, map(self.b.read, carried))
        return copy

    def custom(self, stmt: Stmt) -> None:
        args, count = self.all(stmt.args), len(stmt.results)
        rule = partial((self if self.enters_rules else Rewriter(self.b, self.copies)).inline, stmt.body)
        assert isinstance(stmt.attr, Mark | None)
        results = self.b.custom(args[:count], args[count:], lambda values, dots: rule(*values, *dots), stmt.attr)
        self.bind(stmt.results, results)

    def assign(self, variables: Sequence[Variable], values: Sequence[Value]) -> None:
        for variable, value in zip(variables, values, strict=True):
            self.b.write(variable, value)


class Recomputer(Rewriter):
    """Builds, where it is asked for, a copy of any pure expression whose leaves it has copies of or can see."""

    def __getitem__(self, value: Value) -> Value:
        rebuilt: dict[Value, Value] = {}
        for stmt in pure_ancestors(value, self.copies.__contains__):
            args = tuple([rebuilt.get(arg) or self.copies.get(arg, arg) for arg in stmt.args])
            rebuilt[stmt.result] = self.rebuild(stmt, args)
        return rebuilt.get(value) or self.copies.get(value, value)

    def rebuild(self, stmt: Stmt, args: tuple[Value, ...]) -> Value:
        return self.b.pure(stmt.op, args, stmt.result.dtype)


class Speculator(Recomputer):
    """For values that the program itself may never compute: dividing by zero is then no error."""

    def rebuild(self, stmt: Stmt, args: tuple[Value, ...]) -> Value:
        if stmt.op in INTEGER_DIVISIONS and not stmt.result.dtype.is_float:
            args = args[0], self.b.op("select", self.b.op("eq", args[1], 0), 1, args[1])
        return super().rebuild(stmt, args)


def pure_ancestors(value: Value, is_known: Callable[[Value], bool]) -> list[Stmt]:
    """The pure operations that compute the value from known or impure ones, each after those that it uses."""
    ordered: dict[Stmt, None] = {}
    pending = [(value, False)]
    while pending:
        value, has_operands = pending.pop()
        stmt = value.stmt
        if stmt is None or stmt in ordered or stmt.op not in OPS or is_known(value):
            continue
        if has_operands:
            ordered[stmt] = None
        else:
            pending += [(value, True), *((arg, False) for arg in reversed(stmt.args))]
    return list(ordered)


def substitute(
    stage: Block, picks: Callable[[Stmt], object], results: Callable[[Rewriter, Stmt], Sequence[Value]] | None = None
) -> Block:
    """Builds `results` in place of each picked statement, or leaves it out. With none, it is the stage itself."""

    class Substituter(Rewriter):
        def stmt(self, stmt: Stmt) -> None:
            if not picks(stmt):
                super().stmt(stmt)
            elif results:
                self.bind(stmt.results, results(self, stmt))

    return Substituter().run(stage) if any(map(picks, stage.walk())) else stage


def nest_loops(
    b: Builder, bounds: Sequence[tuple[Value, Value]], names: Sequence[str], body: Callable[..., object]
) -> Stmt | None:
    """Serial loops, one inside the other, around `body(*indices)`. Returns the outermost."""
    if not bounds:
        body()
        return None
    return b.loop(*bounds[0], lambda index: nest_loops(b, bounds[1:], names[1:], partial(body, index)), names[0])


def loop_initials(stmt: Stmt) -> tuple[Value, ...]:
    """The values that a `for` or `while` carries into its first trip."""
    return stmt.args[len(stmt.args) - len(stmt.results) :]


def loop_updates(stmt: Stmt) -> tuple[Value, ...]:
    """The values that a trip carries into the next."""
    return stmt.body.yields[len(stmt.body.yields) - len(stmt.results) :]


def loop_bounds(stmt: Stmt) -> list[tuple[Value, Value, Value]]:
    """(index, start, stop) for each axis of a counted loop."""
    if stmt.op == "chunks":
        return [(stmt.body.params[0], const(0, stmt.args[0].dtype), stmt.args[0])]
    axes = len(stmt.body.params) if stmt.op == "parallel" else 1
    return [(stmt.body.params[axis], stmt.args[2 * axis], stmt.args[2 * axis + 1]) for axis in range(axes)]


def free_values(block: Block) -> list[Value]:
    """The values, constants included, that the block uses but does not define, in order of first use."""
    used: dict[Value, None] = dict.fromkeys(block.yields)
    defined = set(block.params)
    for stmt in block.walk():
        used.update(dict.fromkeys(stmt.args))
        defined.update(stmt.results)
        for inner in stmt.blocks:
            used.update(dict.fromkeys(inner.yields))
            defined.update(inner.params)
    return [value for value in used if value not in defined]


def count_uses(stmts: Iterable[Stmt]) -> Counter[Value]:
    return Counter(value for stmt in stmts for value in (*stmt.args, *(y for b in stmt.blocks for y in b.yields)))


def map_stages(kernel: Kernel, transform: Callable[[Block], Block]) -> Kernel:
    return replace(kernel, stages=tuple(map(transform, kernel.stages)))
