"""Checks that IR is well formed. Tests run it after every pass."""

from __future__ import annotations

from collections.abc import Iterable

from adcc.ir.effects import ACCESSES, SERIAL_LOOPS, STACK_ACCESSES
from adcc.ir.nodes import Block, Const, Kernel, Role, Stmt, Value
from adcc.ir.ops import COMPARISONS, OPS
from adcc.ir.rewrite import loop_bounds, loop_initials, loop_updates
from adcc.ir.types import BOOL, I32, I64, DType


class InvalidIR(Exception):
    """A bug in the pass that made the IR."""


def verify(kernel: Kernel) -> Kernel:
    defined: set[Value] = set()

    def block(body: Block, outer: set[Value], nested: bool) -> None:
        visible = set(outer)

        def define(values: Iterable[Value]) -> None:
            for value in values:
                _require(value not in defined, value, "is defined twice")
                defined.add(value)
                visible.add(value)

        def use(values: Iterable[Value], user: object) -> None:
            for value in values:
                _require(isinstance(value, Const) or value in visible, user, f"uses {value} outside its scope")

        define(body.params)
        for stmt in body.stmts:
            use(stmt.args, stmt)
            _require(not (nested and stmt.op == "parallel"), stmt, "is not at the top level")
            if stmt.buffer is not None and stmt.buffer.role in (Role.FIELD, Role.ARRAY, Role.SCRATCH):
                _require(stmt.buffer.root in kernel.buffers, stmt, "uses an undeclared buffer")
            _require(_is_well_typed(stmt), stmt, f"is ill typed: {stmt.args} -> {stmt.results}")
            for inner in stmt.blocks:
                block(inner, visible, True)
            define(stmt.results)
        use(body.yields, "a yield")

    for stage in kernel.stages:
        block(stage, set(kernel.inputs), False)
    return kernel


def _require(holds: bool, subject: object, complaint: str) -> None:
    if not holds:
        raise InvalidIR(f"{subject} {complaint}")


def _types(values: Iterable[Value]) -> list[DType]:
    return [value.dtype for value in values]


def _is_well_typed(stmt: Stmt) -> bool:
    args, results = _types(stmt.args), _types(stmt.results)
    if stmt.op in OPS:
        return _is_well_typed_operation(stmt.op, args, results[0])
    if stmt.op in ACCESSES or stmt.op in STACK_ACCESSES:
        indices = _types(stmt.indices)
        rank = 1 if stmt.target.role is Role.STACK else len(stmt.target.shape)
        return len(indices) == rank and set(indices) <= {I32, I64} and {*args[rank:], *results} == {stmt.target.dtype}
    if stmt.op == "if":
        return args == [BOOL] and all(_types(block.yields) == results for block in stmt.blocks)
    if stmt.op == "custom":
        return _types(stmt.body.params) == args and _types(stmt.body.yields) == results == args[: len(results)]
    if stmt.op in SERIAL_LOOPS and not (
        _types(loop_initials(stmt)) == _types(stmt.body.params[1:]) == _types(loop_updates(stmt)) == results
    ):
        return False
    if stmt.op == "while":
        return args[0] is BOOL and stmt.body.yields[0].dtype is BOOL
    if stmt.blocks:
        return all(set(_types(axis)) in ({I32}, {I64}) for axis in loop_bounds(stmt))
    return args[0] is BOOL if stmt.op == "check" else stmt.op in ("print", "allocate")


def _is_well_typed_operation(op: str, args: list[DType], result: DType) -> bool:
    arity, accepts, _ = OPS[op]
    if len(args) != arity or accepts == ("int" if args[-1].is_float else "float"):
        return False
    if op in ("cast", "bitcast"):
        return op == "cast" or args[0].bits == result.bits
    if op == "select":
        return args == [BOOL, result, result]
    if args[0] is BOOL and op not in ("not", "and", "or", "xor", "eq", "ne"):
        return False
    return len(set(args)) == 1 and result is (BOOL if op in COMPARISONS else args[0])
