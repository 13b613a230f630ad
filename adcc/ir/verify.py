"""Checks that IR is well formed. Tests run it after every pass, and the reader on what it reads."""

from __future__ import annotations

from collections.abc import Iterable
from types import NoneType, UnionType

from adcc.ir.effects import ACCESSES, SERIAL_LOOPS, STACK_ACCESSES
from adcc.ir.nodes import Apart, Block, Const, Kernel, Lanes, Message, Operator, Order, Origin, Role, Stmt, Value
from adcc.ir.ops import COMPARISONS, OPS
from adcc.ir.rewrite import loop_bounds, loop_initials
from adcc.ir.spectrum import Mark
from adcc.ir.types import BOOL, I32, I64, U64, DType

_ATTRIBUTES: dict[str, type | UnionType] = {
    "load": Origin | None, "accumulate": Operator, "atomic": Operator, "allocate": Operator | None,
    "check": Message, "print": Message, "for": Order, "lanes": Lanes, "custom": Mark | None,
    "parallel": Apart | None,
}  # fmt: skip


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
            _require(is_well_typed(stmt), stmt, f"is ill typed: {stmt.args} -> {stmt.results}")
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


def is_well_typed(stmt: Stmt) -> bool:
    op, args, results = stmt.op, _types(stmt.args), _types(stmt.results)
    if not isinstance(stmt.attr, _ATTRIBUTES.get(op, NoneType)):
        return False
    if op in OPS:
        return _is_well_typed_operation(op, args, results[0])
    if op in ACCESSES or op in STACK_ACCESSES:
        return _is_well_typed_access(stmt, args, results)
    if op == "prefetch":
        return len(args) == len(stmt.target.shape) and set(args) <= {I32, I64}
    if op == "if":
        return args == [BOOL] and all(_types(block.yields) == results for block in stmt.blocks)
    if not stmt.blocks:
        return op != "check" or args[0] is BOOL
    params, yields = _types(stmt.body.params), _types(stmt.body.yields)
    if op == "custom":
        return params == args and yields == results == args[: len(results)] != [] and all(t.is_float for t in args)
    if op in SERIAL_LOOPS and not _types(loop_initials(stmt)) == params[1:] == results:
        return False
    if op == "while":
        return args[0] is BOOL and yields == [BOOL, *results]
    return yields == results and all(set(_types(axis)) in ({I32}, {I64}) for axis in loop_bounds(stmt))


def _is_well_typed_access(stmt: Stmt, args: list[DType], results: list[DType]) -> bool:
    dtype, is_stack, indices = stmt.target.dtype, stmt.target.role is Role.STACK, _types(stmt.indices)
    rank = 1 if is_stack else len(stmt.target.shape)
    if is_stack != (stmt.op in STACK_ACCESSES) or len(indices) != rank or {*args[rank:], *results} != {dtype}:
        return False
    if isinstance(stmt.attr, Operator) and stmt.op != "atomic":
        return (
            set(indices) <= {I32, I64} and stmt.attr in OPS and _is_well_typed_operation(stmt.attr, [dtype] * 2, dtype)
        )
    return set(indices) <= {I32, I64}


def _is_well_typed_operation(op: str, args: list[DType], result: DType) -> bool:
    arity, accepts, _ = OPS[op]
    if len(args) != arity or accepts == ("int" if args[-1].is_float else "float"):
        return False
    if op in ("cast", "bitcast"):
        return op == "cast" or args[0].bits == result.bits
    if op == "select":
        return args == [BOOL, result, result]
    if op == "hash":
        return args == [U64] and result is U64
    if args[0] is BOOL and op not in ("not", "and", "or", "xor", "eq", "ne"):
        return False
    return len(set(args)) == 1 and result is (BOOL if op in COMPARISONS else args[0])
