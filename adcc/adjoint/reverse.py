"""Reverse mode for one stage. To sweep a block is to recompute it without its effects, then to go back through it:

    primal                 forward sweep                       return sweep
    v = x[i]               v = x[i]                            x.grad[i] += v.grad
    w = f(v)               w = f(v)                            v.grad += f'(v) * w.grad
    y[i] = v                                                   v.grad += y.grad[i]; y.grad[i] = 0
    y[i] += v                                                  v.grad += y.grad[i]
    if c: B                if c: B                             if c: sweep(B)
    for k in a..b: B       for k: save the carried values; B   for k in reversed a..b: fetch them; sweep(B)
    while: B               the same, counting the trips        the same, as a counted loop
    parallel for i: B                                          parallel for i: sweep(B)
    w = custom(v): R       w = v                               sweep(R) at zero tangents, which transposes it

Pruning then removes every recomputation and every stack that no derivative uses. The sweep assumes that each
load finds in memory what it found going forward; `overwrites.py` arranges that.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial

from adcc.adjoint.activity import ActivityGraph, Node
from adcc.adjoint.curvature import adjoint_of_square
from adcc.adjoint.refusals import checked
from adcc.adjoint.replay import Logged, Replayer, with_log_positions
from adcc.adjoint.rules import RULES, Chain
from adcc.adjoint.spectral.turns import add_turns
from adcc.ir.builder import Builder, Variable
from adcc.ir.effects import OBSERVABLE, SERIAL_LOOPS, WRITES
from adcc.ir.nodes import Block, Buffer, Const, Role, Stmt, Value, const
from adcc.ir.prune import prune
from adcc.ir.rewrite import Rewriter, loop_initials, loop_updates
from adcc.ir.spectrum import Rising
from adcc.ir.stages import parallel_loop
from adcc.ir.types import I64

_LONGEST_FIXED_STACK = 64


def with_gradients(followed: Collection[Buffer]) -> Callable[[Buffer], bool]:
    """Tells whether a buffer has a gradient, declared or not."""
    return lambda buffer: buffer.needs_grad or buffer in followed


def reverse_stage(
    stage: Block, replayed: Collection[Buffer] = (), followed: Collection[Buffer] = (), lasting: Collection[Stmt] = ()
) -> Block:
    """The stage's adjoint. It repeats the writes to `replayed` buffers; a recomputed load keeps its `Origin`."""
    b, copies, has_gradient = Builder(), dict[Value, Value](), with_gradients(followed)
    stage = add_turns(stage)
    loop = parallel_loop(stage)
    body, logged = loop.body if loop else stage, Logged()
    if replayed:
        body, logged = with_log_positions(body, replayed, lasting)
    flow = ActivityGraph(body)
    sweeper = _Sweeper(b, copies, flow.varied(has_gradient) & flow.useful(has_gradient), logged, followed)

    def iteration(*indices: Value) -> None:
        if replayed:
            Replayer(b, copies, replayed, logged).inline(body, *indices)
        sweeper.sweep(body, indices)

    if loop is None:
        iteration()
    else:
        b.parallel(sweeper.bounds(sweeper.prelude(stage)), iteration, [index.name for index in body.params])
    return prune(b.finish())


class _Sweeper(Rewriter):
    enters_rules = False

    def __init__(
        self, b: Builder, copies: dict[Value, Value], active: set[Node], logged: Logged, followed: Collection[Buffer]
    ) -> None:
        super().__init__(b, copies)
        self.has_gradient = with_gradients(followed)
        self.active = active
        self.logged = logged
        self.bars: dict[Value, Variable] = {}
        self.depths: dict[Value, int] = {}
        self.histories: dict[Stmt, tuple[list[Buffer], Value, Value]] = {}

    def sweep(self, block: Block, params: Sequence[Value], seeds: Sequence[tuple[Value, Value | None]] = ()) -> None:
        """`seeds` pairs yielded values with their adjoints."""
        self.bind(block.params, params)
        self.depths.update(dict.fromkeys(block.params, self.b.depth))
        last = block.stmts[-1] if block.stmts else None
        for stmt in block.stmts:
            self.b.span = stmt.span
            self.depths.update(dict.fromkeys(stmt.results, self.b.depth))
            if stmt.op in SERIAL_LOOPS:
                self.loop_with_history(stmt)
            elif not (stmt is last and stmt.op == "if"):  # nothing needs it, and a chain of `elif`s would be quadratic
                self.stmt(stmt)
        for value, bar in seeds:
            self.contribute(value, bar)
        for stmt in reversed(block.stmts):
            self.b.span = stmt.span
            self.back(stmt)

    # The forward sweep

    def stmt(self, stmt: Stmt) -> None:
        if stmt in self.logged:
            log, position = self.logged[stmt]
            self.bind(stmt.results, self.b.emit("fetch", [self[position]], [log.dtype], buffer=log).results)
        elif stmt.op not in OBSERVABLE:
            super().stmt(stmt)

    def loop_with_history(self, stmt: Stmt) -> None:
        b = self.b
        start, stop = self.all(stmt.args[:2]) if stmt.op == "for" else (const(0, I64), const(0, I64))
        trips = self.position(stop, start) if stmt.op == "for" else None
        shape = [trips] if isinstance(trips, Const) and 0 < trips.value <= _LONGEST_FIXED_STACK else []
        stacks = [Buffer(f"{p.name or 'carried'}.stack", p.dtype, shape, Role.STACK) for p in stmt.body.params[1:]]
        end = b.variable(stop, "trips" * (stmt.op == "while"))

        def save(index: Value, carried: Sequence[Value]) -> None:
            for stack, value in zip(stacks, carried, strict=True):
                b.emit("save", (self.position(index, start), value), buffer=stack)
            if stmt.op == "while":
                b.write(end, b.op("add", index, 1))

        self.copy_loop(stmt, save)
        self.histories[stmt] = stacks, start, b.read(end)

    def position(self, index: Value, start: Value) -> Value:
        """In a loop's stacks. An i32 loop can make over 2**31 trips."""
        return self.b.op("sub", self.b.cast(index, I64), self.b.cast(start, I64))

    # Adjoints of values

    def bar(self, value: Value) -> Value | None:
        """The adjoint gathered so far; None for a symbolic zero."""
        return self.b.read(self.bars[value]) if value in self.bars else None

    def contribute(self, value: Value, amount: Value | None) -> None:
        if amount is None or value not in self.active:
            return
        if value not in self.bars:
            self.bars[value] = self.b.variable(const(0, value.dtype), _grad_name(value), self.depths[value])
        bar = self.bars[value]
        self.b.write(bar, self.b.op("add", self.b.read(bar), self.b.cast(amount, value.dtype)))

    # The return sweep

    def back(self, stmt: Stmt) -> None:
        if stmt.op in RULES:
            self.back_operation(stmt)
        elif stmt.op == "load":
            if bar := self.bar(stmt.result):
                self.b.accumulate(stmt.target.grad, self.all(stmt.args), bar)
        elif stmt.op in WRITES and self.has_gradient(stmt.target):
            indices = self.all(stmt.indices)
            self.contribute(stmt.args[-1], self.b.load(stmt.target.grad, indices))
            if stmt.op == "store":
                self.b.store(stmt.target.grad, indices, const(0, stmt.target.dtype))
        elif stmt.op == "if":
            self.back_branch(stmt)
        elif stmt.op in SERIAL_LOOPS:
            self.back_loop(stmt)
        elif stmt.op == "custom" and any(map(self.bar, stmt.results)):
            self.back_custom(stmt)

    def back_operation(self, stmt: Stmt) -> None:
        bar = self.bar(stmt.result)
        if bar is None:
            return
        chain = Chain(self.b, self.all(stmt.args), self[stmt.result], bar, forward=False)
        for arg, rule in zip(stmt.args, RULES[stmt.op], strict=True):
            if rule and arg in self.active:
                self.contribute(arg, rule(chain))

    def back_branch(self, stmt: Stmt) -> None:
        bars = [self.bar(result) for result in stmt.results]
        sides = [partial(self.sweep, side, (), list(zip(side.yields, bars, strict=True))) for side in stmt.blocks]
        self.b.branch(self[stmt.args[0]], *sides)

    def back_loop(self, stmt: Stmt) -> None:
        b = self.b
        stacks, start, stop = self.histories[stmt]
        counter, *params = stmt.body.params
        bars = {
            k: b.variable(self.bar(stmt.results[k]) or const(0, param.dtype), _grad_name(param))
            for k, param in enumerate(params)
            if param in self.active
        }

        def trip(index: Value) -> None:
            position = self.position(index, start)
            carried = [b.emit("fetch", [position], [stack.dtype], buffer=stack).result for stack in stacks]
            self.sweep(stmt.body, (index, *carried), [(loop_updates(stmt)[k], b.read(bar)) for k, bar in bars.items()])
            for k, bar in bars.items():
                b.write(bar, self.bar(params[k]) or const(0, bar.dtype))

        b.loop(start, stop, trip, counter.name, stmt.order._replace(reverse=not stmt.order.reverse))
        for k, bar in bars.items():
            self.contribute(loop_initials(stmt)[k], b.read(bar))

    def back_custom(self, stmt: Stmt) -> None:
        """The rule is linear in the tangents, so its adjoint at any point, such as zero, is its transpose."""
        if isinstance(stmt.attr, Rising):
            bar = self.b.read(self.bars[stmt.result])
            self.contribute(stmt.args[1], adjoint_of_square(self.b, self[stmt.result], bar))
            return
        count, rule = len(stmt.results), stmt.body
        dots = rule.params[count:]
        inner = _Sweeper(self.b, self.copies, ActivityGraph(rule).downstream(dots), {}, ())
        params = (*self.all(stmt.results), *(const(0, dot.dtype) for dot in dots))
        inner.sweep(rule, params, list(zip(rule.yields, map(self.bar, stmt.results), strict=True)))
        amounts = checked(self, stmt, list(map(self.bar, stmt.results)), list(map(inner.bar, dots)))
        for value, amount in zip(stmt.args[count:], amounts, strict=True):
            self.contribute(value, amount)


def _grad_name(value: Value) -> str:
    return value.name and f"{value.name}.grad"
