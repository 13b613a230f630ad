"""Recursion to a depth that is known only at run time, as a loop with a stack in memory.

The function's body is translated once, with a placeholder for each call of itself. It is then rebuilt so that it can
stop at a call and later skip forward to just after it. `mode` is 0 while it runs, -k once it has stopped at call k, and
k while it skips to that.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby

from adcc.ir.builder import Builder, Variable
from adcc.ir.nodes import FALSE, TRUE, Block, Buffer, Message, Stmt, Value, const
from adcc.ir.rewrite import Rewriter, free_values, loop_initials, loop_updates
from adcc.ir.types import DType

CALL = "call"  # a placeholder's operation; no pass ever sees one
DEEPEST = 4096
_TOO_DEEP = Message("error", "recursion", f"this recurses more than {DEEPEST:,} calls deep", "use a loop")
Allocate = Callable[[DType, Sequence[int]], Buffer]


def run_recursively(b: Builder, body: Block, arguments: Sequence[Value], allocate: Allocate) -> list[Value]:
    """What the body yields for these values of its parameters."""
    return _Machine(b, body).run(arguments, allocate)


def _calls(stmts: Sequence[Stmt]) -> Iterator[Stmt]:
    return (stmt for stmt in Block(stmts=stmts).walk() if stmt.op == CALL)


class _Machine:
    def __init__(self, b: Builder, body: Block) -> None:
        self.b, self.body, self.depth = b, body, b.depth
        self.numbers = {call: number for number, call in enumerate(_calls(body.stmts), 1)}
        self.mode = b.variable(const(0), "mode")
        self.passed, self.returned = ([self._new(value) for value in values] for values in (body.params, body.yields))
        self.frame: dict[Value, Variable] = {}  # what a call must not lose
        self._find_frame(body)

    def _new(self, like: Value) -> Variable:
        return self.b.variable(const(0, like.dtype), like.name, self.depth)

    def _pieces(self, block: Block) -> Iterator[Stmt | Block]:
        """The statements that have a call in them, and the stretches between."""
        for has_call, run in groupby(block.stmts, lambda stmt: any(_calls([stmt]))):
            stmts = list(run)
            yield from stmts if has_call else [Block(stmts=stmts)]

    def _find_frame(self, body: Block) -> None:
        defined, used = list[Value](), set[Value]()

        def visit(block: Block) -> None:
            defined.extend(block.params)
            used.update(block.params, block.yields)
            for piece in self._pieces(block):
                if isinstance(piece, Block):
                    defined.extend(result for stmt in piece.stmts for result in stmt.results)
                    used.update(free_values(piece))
                else:
                    defined.extend(piece.results)
                    used.update(piece.args, piece.results)
                    for inner in piece.blocks:
                        visit(inner)

        visit(body)
        self.frame = {value: self._new(value) for value in defined if value in used}

    def run(self, arguments: Sequence[Value], allocate: Allocate) -> list[Value]:
        b, saved = self.b, [self.mode, *self.frame.values()]
        counts, places = Counter[DType](), []
        for variable in saved:
            places.append(const(counts[variable.dtype]))
            counts[variable.dtype] += 1
        stacks = {dtype: allocate(dtype, (DEEPEST, count)) for dtype, count in counts.items()}
        height = b.variable(const(0), "height")

        def push() -> Value:
            b.check(b.op("lt", b.read(height), DEEPEST), _TOO_DEEP)
            b.write(self.mode, b.op("neg", b.read(self.mode)))
            for variable, place in zip(saved, places, strict=True):
                b.store(stacks[variable.dtype], (b.read(height), place), b.read(variable))
            b.write(height, b.op("add", b.read(height), 1))
            b.write(self.mode, const(0))
            self._set(self.body.params, [*map(b.read, self.passed)])
            return TRUE

        def pop() -> Value:
            b.write(height, b.op("sub", b.read(height), 1))
            for variable, place in zip(saved, places, strict=True):
                b.write(variable, b.load(stacks[variable.dtype], (b.read(height), place)))
            return TRUE

        def trip(_: Value) -> Value:
            again = b.variable(FALSE)

            def leave() -> None:
                Rewriter(b).assign(self.returned, self._get(self.body.yields))
                b.branch(b.op("gt", b.read(height), 0), lambda: b.write(again, pop()))

            self._block(self.body)
            b.branch(self._is_running(), leave, lambda: b.write(again, push()))
            return b.read(again)

        self._set(self.body.params, arguments)
        b.repeat(TRUE, trip)
        return [*map(b.read, self.returned)]

    def _get(self, values: Sequence[Value]) -> list[Value]:
        return [self.b.read(self.frame[value]) if value in self.frame else value for value in values]

    def _set(self, values: Sequence[Value], copies: Sequence[Value]) -> None:
        for value, copy in zip(values, copies, strict=True):
            if value in self.frame:
                self.b.write(self.frame[value], copy)

    def _is_running(self) -> Value:
        return self.b.op("eq", self.b.read(self.mode), 0)

    def _if_running(self, action: Callable[[], object]) -> None:
        self.b.branch(self._is_running(), action)

    def _enters(self, condition: Value, block: Block) -> Value:
        b, mode = self.b, self.b.read(self.mode)
        skips_in = [b.op("eq", mode, self.numbers[call]) for call in _calls(block.stmts)]
        return b.reduce("or", [b.op("and", self._is_running(), condition), *skips_in], FALSE)

    def _block(self, block: Block) -> None:
        for piece in self._pieces(block):
            if isinstance(piece, Block):
                self._if_running(partial(self._stretch, piece))
            else:
                self.b.span = piece.span
                {CALL: self._call, "if": self._branch}.get(piece.op, self._loop)(piece)

    def _stretch(self, block: Block) -> None:
        free = free_values(block)
        copier = Rewriter(self.b, dict(zip(free, self._get(free), strict=True)))
        copier.block(block)
        results = [result for stmt in block.stmts for result in stmt.results]
        self._set(results, copier.all(results))

    def _call(self, call: Stmt) -> None:
        b, number = self.b, self.numbers[call]

        def stop() -> None:
            Rewriter(b).assign(self.passed, self._get(call.args))
            b.write(self.mode, const(-number))

        def resume() -> None:
            self._set(call.results, [*map(b.read, self.returned)])
            b.write(self.mode, const(0))

        b.branch(b.op("eq", b.read(self.mode), number), resume, partial(self._if_running, stop))

    def _branch(self, stmt: Stmt) -> None:
        b, (condition,) = self.b, self._get(stmt.args)

        def side(block: Block) -> None:
            self._block(block)
            self._if_running(lambda: self._set(stmt.results, self._get(block.yields)))

        tests = [self._enters(*pair) for pair in zip((condition, b.op("not", condition)), stmt.blocks, strict=True)]
        for test, block in zip(tests, stmt.blocks, strict=True):
            b.branch(test, partial(side, block))

    def _loop(self, stmt: Stmt) -> None:
        b, (counter, *carried), is_for = self.b, stmt.body.params, stmt.op == "for"

        def goes_on(test: Value) -> Value:
            return b.op("lt", *self._get([counter, stmt.args[1]])) if is_for else self._get([test])[0]

        def trip(_: Value) -> Value:
            self._block(stmt.body)
            again = None if is_for else goes_on(stmt.body.yields[0])
            updates = [b.op("add", *self._get([counter]), 1), *self._get(loop_updates(stmt))]
            self._if_running(partial(self._set, stmt.body.params, updates))
            return b.op("and", self._is_running(), again or goes_on(counter))

        first = self._get([stmt.args[0] if is_for else const(0, counter.dtype), *loop_initials(stmt)])
        self._if_running(partial(self._set, stmt.body.params, first))
        entered = self._enters(goes_on(stmt.args[0]), stmt.body)
        b.repeat(entered, trip)
        self._if_running(lambda: self._set(stmt.results, self._get(carried)))
