"""Builds IR. It folds constants, shares equal expressions, and turns assignable variables into SSA."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from adcc.ir.diagnostics import Span
from adcc.ir.effects import SERIAL_LOOPS
from adcc.ir.folding import fold
from adcc.ir.nodes import ASCENDING, Attribute, Block, Buffer, Const, Message, Operator, Order, Stmt, Value, const
from adcc.ir.ops import COMPARISONS
from adcc.ir.spectrum import Mark
from adcc.ir.types import BOOL, I64, DType

Operand = Value | float


class Variable:
    """Assignable in the block that made it and in the blocks inside, but not from within a parallel loop."""

    __slots__ = ("depth", "initial", "name")

    def __init__(self, initial: Value, name: str, depth: int) -> None:
        self.initial = initial
        self.name = name
        self.depth = depth

    @property
    def dtype(self) -> DType:
        return self.initial.dtype


class _Frame:
    """A block under construction."""

    def __init__(self, op: str) -> None:
        self.op = op
        self.stmts: list[Stmt] = []
        self.assigned: dict[Variable, Value] = {}
        self.carried: dict[Variable, Value] = {}
        self.expressions: list[tuple[Any, ...]] = []
        self.stopped: set[Buffer] = set()


def _detach_loads(stmts: list[Stmt], buffer: Buffer) -> None:
    for position, stmt in reversed(list(enumerate(stmts))):
        for block in stmt.blocks:
            _detach_loads(block.stmts, buffer)
        if stmt.op == "load" and stmt.buffer is buffer:
            load = Stmt("load", stmt.args, (Value(buffer.dtype),), buffer=buffer, attr=stmt.attr, span=stmt.span)
            stmts[position : position + 1] = load, Stmt("detach", load.results, stmt.results, span=stmt.span)


class Builder:
    """Control flow takes callbacks that build the inner blocks. New statements get the current `span`."""

    def __init__(self) -> None:
        self.span: Span | None = None
        self._frames = [_Frame("stage")]
        self._expressions: dict[tuple[Any, ...], Value] = {}

    def finish(self) -> Block:
        return Block(stmts=self._frames[0].stmts)

    @property
    def latest(self) -> Stmt | None:
        """The last statement of the block under construction."""
        return next(reversed(self._frames[-1].stmts), None)

    # Values

    def op(self, op: str, *operands: Operand) -> Value:
        """A pure operation. A Python number takes the type of the other operands."""
        typed = operands[1:] if op == "select" else operands
        dtype = next(operand.dtype for operand in typed if isinstance(operand, Value))
        args = tuple([operand if isinstance(operand, Value) else const(operand, dtype) for operand in operands])
        return self.pure(op, args, BOOL if op in COMPARISONS else dtype)

    def cast(self, value: Value, dtype: DType) -> Value:
        if value.dtype is dtype:
            return value
        return self.op("ne", value, 0) if dtype is BOOL else self.pure("cast", (value,), dtype)

    def bitcast(self, value: Value, dtype: DType) -> Value:
        return value if value.dtype is dtype else self.pure("bitcast", (value,), dtype)

    def pure(self, op: str, args: tuple[Value, ...], dtype: DType) -> Value:
        key = (op, args, dtype)
        value = self._expressions.get(key) or fold(self.op, op, args, dtype)
        if value is None:
            value = self._expressions[key] = Value(dtype)
            frame = self._frames[-1]
            frame.expressions.append(key)
            frame.stmts.append(Stmt(op, args, (value,), (), None, None, self.span))
        return value

    def reduce(self, op: str, values: Iterable[Value], empty: Value) -> Value:
        """The values combined from left to right, or `empty` if there are none."""
        total = None
        for value in values:
            total = value if total is None else self.op(op, total, value)
        return empty if total is None else total

    # Effects

    def emit(
        self,
        op: str,
        args: Sequence[Value],
        dtypes: Sequence[DType] = (),
        blocks: tuple[Block, ...] = (),
        buffer: Buffer | None = None,
        attr: Attribute = None,
    ) -> Stmt:
        """Appends a statement as it is given."""
        stmt = Stmt(op, tuple(args), tuple([Value(dtype) for dtype in dtypes]), blocks, buffer, attr, self.span)
        self._frames[-1].stmts.append(stmt)
        return stmt

    def load(self, buffer: Buffer, indices: Sequence[Value]) -> Value:
        """Indices are i32 or i64. Offload adds the bounds checks."""
        return self.emit("load", indices, (buffer.dtype,), buffer=buffer).result

    def stop_gradient(self, buffer: Buffer) -> None:
        """Detaches the loads that the innermost open block has so far. Later ones ask `is_stopped`."""
        if buffer.dtype.is_float and buffer not in self._frames[-1].stopped:
            self._frames[-1].stopped.add(buffer)
            _detach_loads(self._frames[-1].stmts, buffer)

    def is_stopped(self, buffer: Buffer) -> bool:
        return any(buffer in frame.stopped for frame in self._frames)

    def store(self, buffer: Buffer, indices: Sequence[Value], value: Value) -> None:
        self.emit("store", (*indices, value), buffer=buffer)

    def accumulate(self, buffer: Buffer, indices: Sequence[Value], value: Value, operator: str = "add") -> None:
        self.emit("accumulate", (*indices, value), buffer=buffer, attr=Operator(operator))

    def exchange(self, buffer: Buffer, indices: Sequence[Value], value: Value, operator: str) -> Value:
        """Accumulates and returns the old contents. Simplification drops the result if nothing uses it."""
        return self.emit(
            "accumulate", (*indices, value), (buffer.dtype,), buffer=buffer, attr=Operator(operator)
        ).result

    def atomic(self, buffer: Buffer, indices: Sequence[Value], value: Value, operator: Operator) -> None:
        self.emit("atomic", (*indices, value), buffer=buffer, attr=operator)

    def check(self, ok: Value, message: Message, values: Sequence[Value] = ()) -> None:
        if not (isinstance(ok, Const) and ok.value):
            self.emit("check", (ok, *values), attr=message)

    def print(self, message: Message, values: Sequence[Value]) -> None:
        self.emit("print", values, attr=message)

    # Variables

    @property
    def depth(self) -> int:
        """How many blocks enclose the next statement."""
        return len(self._frames) - 1

    def variable(self, initial: Value, name: str = "", depth: int | None = None) -> Variable:
        """Pass the `depth` of an enclosing block to declare it there; `initial` must then be visible there."""
        _suggest_name(initial, name)
        return Variable(initial, name, self.depth if depth is None else depth)

    def read(self, variable: Variable) -> Value:
        for depth in range(len(self._frames) - 1, variable.depth - 1, -1):
            frame = self._frames[depth]
            if variable in frame.assigned:
                return frame.assigned[variable]
            if depth > variable.depth and frame.op in SERIAL_LOOPS:
                param = frame.carried[variable] = frame.assigned[variable] = Value(variable.dtype, variable.name)
                return param
        return variable.initial

    def write(self, variable: Variable, value: Value) -> None:
        assert value.dtype is variable.dtype, (variable.name, value.dtype, variable.dtype)
        _suggest_name(value, variable.name)
        self._frames[-1].assigned[variable] = value

    # Control flow

    def branch(
        self, condition: Value, then: Callable[[], object], otherwise: Callable[[], object] | None = None
    ) -> None:
        """With a constant condition only the taken side is built, in the current block."""
        otherwise = otherwise or (lambda: None)
        if isinstance(condition, Const):
            (then if condition.value else otherwise)()
            return
        sides = [self._nested("if", then), self._nested("if", otherwise)]
        changed = [var for var in {**sides[0].assigned, **sides[1].assigned} if var.depth <= self.depth]
        outcomes = {var: [side.assigned.get(var) or self.read(var) for side in sides] for var in changed}
        inner = {value for side in sides for stmt in side.stmts for value in stmt.results}
        merged = [var for var in changed if not inner.isdisjoint(outcomes[var])]
        if sides[0].stmts or sides[1].stmts:
            blocks = [Block((), side.stmts, [outcomes[var][k] for var in merged]) for k, side in enumerate(sides)]
            stmt = self.emit("if", (condition,), [var.dtype for var in merged], tuple(blocks))
            for var, result in zip(merged, stmt.results, strict=True):
                self.write(var, result)
                del outcomes[var]
        for var, (chosen, other) in outcomes.items():
            self.write(var, self.op("select", condition, chosen, other))

    def choose(self, condition: Value, then: Callable[[], Value], otherwise: Value) -> Value:
        """`then()`, computed only where the condition holds, or else `otherwise`."""
        result = self.variable(otherwise)
        self.branch(condition, lambda: self.write(result, then()))
        return self.read(result)

    def loop(
        self, start: Value, stop: Value, body: Callable[[Value], object], name: str = "", order: Order = ASCENDING
    ) -> Stmt:
        """A serial loop over start <= index < stop."""
        index = Value(start.dtype, name)
        frame = self._nested("for", lambda: body(index))
        return self._close_loop(frame, (start, stop), index, (), order)

    def repeat(self, go: Value, body: Callable[[Value], Value], name: str = "") -> Stmt:
        """While `go` holds, runs `body` on the trip number (an i64 from 0); it returns the next `go`."""
        trip, again = Value(I64, name), []
        frame = self._nested("while", lambda: again.append(body(trip)))
        return self._close_loop(frame, (go,), trip, again, None)

    def parallel(
        self, bounds: Sequence[tuple[Value, Value]], body: Callable[..., object], names: Sequence[str] = ()
    ) -> Stmt:
        """A parallel loop over one (start, stop) per axis, at the top level only. `body` takes the indices."""
        indices = [Value(start.dtype, names[axis] if names else "") for axis, (start, _) in enumerate(bounds)]
        return self.region("parallel", [end for pair in bounds for end in pair], indices, body)

    def region(
        self,
        op: str,
        args: Sequence[Value],
        params: Sequence[Value],
        body: Callable[..., object],
        attr: Attribute = None,
    ) -> Stmt:
        """A loop whose iterations share no variables."""
        frame = self._nested(op, lambda: body(*params))
        assert all(var.depth > self.depth for var in frame.assigned), f"a variable is assigned inside {op}"
        return self.emit(op, args, (), (Block(params, frame.stmts),), attr=attr)

    def custom(
        self,
        values: Sequence[Value],
        inputs: Sequence[Value],
        rule: Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]],
        mark: Mark | None = None,
    ) -> tuple[Value, ...]:
        """Float `values` with a hand-written derivative: `rule(values, input tangents)` gives their tangents.

        The rule is built from pure operations and checks, may use any visible value, and is linear in the
        tangents. Reverse mode transposes it and second order differentiates it.
        """
        params = [Value(value.dtype) for value in (*values, *inputs)]
        tangents: list[Value] = []
        frame = self._nested("custom", lambda: tangents.extend(rule(params[: len(values)], params[len(values) :])))
        block = Block(params, frame.stmts, tangents)
        return self.emit("custom", (*values, *inputs), [value.dtype for value in values], (block,), attr=mark).results

    def detached(self, params: Sequence[Value], body: Callable[..., Sequence[Value]]) -> tuple[Block, list[Variable]]:
        """A block that goes nowhere yet, and the variables from outside that it would assign."""
        yields: list[Value] = []
        frame = self._nested("block", lambda: yields.extend(body(*params)))
        return Block(params, frame.stmts, yields), [var for var in frame.assigned if var.depth <= self.depth]

    def _nested(self, op: str, build: Callable[[], object]) -> _Frame:
        frame, span = _Frame(op), self.span
        self._frames.append(frame)
        try:
            build()
        finally:
            self._frames.pop()
            for key in frame.expressions:
                del self._expressions[key]
        self.span = span
        return frame

    def _close_loop(
        self, frame: _Frame, args: Sequence[Value], counter: Value, yields: Sequence[Value], attr: Attribute
    ) -> Stmt:
        outer = {var: value for var, value in frame.assigned.items() if var.depth <= self.depth}
        carried = [var for var, value in outer.items() if value is not frame.carried.get(var)]
        params = [frame.carried.get(var) or Value(var.dtype, var.name) for var in carried]
        block = Block((counter, *params), frame.stmts, (*yields, *(outer[var] for var in carried)))
        only_read = {param: self.read(var) for var, param in frame.carried.items() if outer[var] is param}
        if only_read:
            _substitute(block, only_read)
        initial = [self.read(var) for var in carried]
        stmt = self.emit(frame.op, (*args, *initial), [var.dtype for var in carried], (block,), attr=attr)
        for var, result in zip(carried, stmt.results, strict=True):
            self.write(var, result)
        return stmt


def _suggest_name(value: Value, name: str) -> None:
    if name and not value.name and value.stmt is not None:
        value.name = name


def _substitute(block: Block, replacements: dict[Value, Value]) -> None:
    for stmt in block.stmts:
        stmt.args = tuple([replacements.get(arg, arg) for arg in stmt.args])
        for inner in stmt.blocks:
            _substitute(inner, replacements)
    block.yields = tuple([replacements.get(value, value) for value in block.yields])
