"""Recovers values that a stage both wrote and overwrote, which memory holds neither before nor after it.

    primal          replay, on restored memory     forward sweep        return sweep
    x[i] += a       x[i] += a                                           a.grad += x.grad[i]
    v = x[j]        v = x[j]; save(log[n], v)      v = fetch(log[n])    x.grad[j] += v.grad
    x[j] = f(v)     x[j] = f(v)                                         v.grad += f'(v) * x.grad[j]; x.grad[j] = 0

The position n is an ordinary carried value, so the return sweep recovers it like any other.
"""

from collections.abc import Collection

from adcc.ir.builder import Builder, Variable
from adcc.ir.effects import REPORTS, WRITES
from adcc.ir.nodes import Block, Buffer, Origin, Role, Stmt, Value, const
from adcc.ir.rewrite import Rewriter
from adcc.ir.types import I64

Logged = dict[Stmt, tuple[Buffer, Value]]


def with_log_positions(body: Block, buffers: Collection[Buffer], lasting: Collection[Stmt]) -> tuple[Block, Logged]:
    """A copy of the body that also computes, for each load from `buffers`, where its value is logged.

    A load whose origin is among the `lasting` needs no log, since the replay leaves its value in memory.
    """
    numberer = _Numberer(buffers, lasting)
    copy = numberer.run(body)
    copy.params = body.params
    return copy, numberer.logged


class _Numberer(Rewriter):
    def __init__(self, buffers: Collection[Buffer], lasting: Collection[Stmt]) -> None:
        super().__init__()
        self.buffers, self.lasting = buffers, lasting
        self.logged: Logged = {}
        self.logs: dict[Buffer, tuple[Buffer, Variable]] = {}
        self.loops = 0

    def loop(self, stmt: Stmt) -> None:
        self.loops += 1
        super().loop(stmt)
        self.loops -= 1

    def stmt(self, stmt: Stmt) -> None:
        is_lasting = isinstance(stmt.attr, Origin) and stmt.attr.load in self.lasting
        if not stmt.results or stmt.buffer not in self.buffers or is_lasting:
            return super().stmt(stmt)
        place = self.next_place(stmt.target)
        copy = self.b.emit(stmt.op, self.all(stmt.args), [stmt.result.dtype], buffer=stmt.buffer, attr=stmt.attr)
        self.logged[copy] = place
        return self.bind(stmt.results, copy.results)

    def next_place(self, buffer: Buffer) -> tuple[Buffer, Value]:
        name = f"{buffer.name}.log"
        if not self.loops:  # a slot of its own keeps the position the same in every vector lane
            return Buffer(name, buffer.dtype, [const(1)], Role.STACK), const(0)
        if buffer not in self.logs:
            self.logs[buffer] = Buffer(name, buffer.dtype, (), Role.STACK), self.b.variable(const(0, I64), "n", 0)
        log, cursor = self.logs[buffer]
        position = self.b.read(cursor)
        self.b.write(cursor, self.b.op("add", position, 1))
        return log, position


class Replayer(Rewriter):
    """Copies a body with no effects but its writes to `buffers` and the logging of its loads from them."""

    enters_rules = False

    def __init__(self, b: Builder, copies: dict[Value, Value], buffers: Collection[Buffer], logged: Logged) -> None:
        super().__init__(b, copies)
        self.buffers = buffers
        self.logged = logged

    def stmt(self, stmt: Stmt) -> None:
        if stmt.op in REPORTS or (stmt.op in WRITES and stmt.buffer not in self.buffers):
            return
        super().stmt(stmt)
        if stmt in self.logged:
            log, position = self.logged[stmt]
            self.b.emit("save", (self[position], self[stmt.result]), buffer=log)
