"""How values differ between the vector lanes of a loop."""

from collections.abc import Callable

from adcc.ir.nodes import Block, Buffer, Const, Stmt, Value
from adcc.ir.ops import OPS
from adcc.ir.rewrite import loop_initials, loop_updates, pure_ancestors
from adcc.ir.types import I32, I64


class Uniformity:
    """Serial loops in `body` must start at constants; see `count_from_constants`."""

    def __init__(self, body: Block, index: Value) -> None:
        self._strides: dict[Value | Buffer, int | None] = {index: 1}
        self._usual: dict[Value, int | None] = {}
        self._changed = True
        while self._changed:
            self._changed = False
            self._block(body)

    def stride(self, value: Value | Buffer) -> int | None:
        """The step from each lane to the next: 0 if all lanes agree, None if there is no constant step."""
        return self._strides.get(value, 0)

    def varies(self, *values: Value | Buffer) -> bool:
        return any(self._strides.get(value, 0) != 0 for value in values)

    def usual_stride(self, value: Value) -> int | None:
        """The stride away from the edges, for an index that is clamped or wraps around."""
        return self._usual.get(value) or self.stride(value)

    def follows_data(self, condition: Value) -> bool:
        """Whether lanes differ on it by more than their indices, whose tests mostly hold for long runs of lanes."""
        operands = [
            arg for stmt in pure_ancestors(condition, lambda value: not self.varies(value)) for arg in stmt.args
        ]
        sources = (value for value in (condition, *operands) if self.varies(value))
        return any(value.dtype.is_float or (value.stmt is not None and value.stmt.op not in OPS) for value in sources)

    def diverges(self, loop: Stmt) -> bool:
        """Whether lanes may leave a serial loop on different trips."""
        return self.varies(*loop.args[:2]) if loop.op == "for" else self.varies(loop.args[0], loop.body.yields[0])

    def _vary(self, value: Value | Buffer) -> None:
        # Only carried values and stacks can be used before this pass reaches them.
        self._changed |= self._strides.get(value, 0) is not None
        self._strides[value] = None

    def _block(self, block: Block) -> None:
        strides = self._strides
        for stmt in block.stmts:
            if stmt.op in OPS:
                if self.varies(*stmt.args):
                    strides[stmt.result] = self._linear(stmt, self.stride)
                    self._usual[stmt.result] = self._usually_linear(stmt)
            elif stmt.op == "if":
                for side in stmt.blocks:
                    self._block(side)
                for result, *sides in zip(stmt.results, *(side.yields for side in stmt.blocks), strict=True):
                    if self.varies(stmt.args[0], *sides):
                        strides[result] = None
            elif stmt.blocks:
                self._loop(stmt)
            elif stmt.op == "save":
                if self.varies(*stmt.args):
                    self._vary(stmt.target)
            elif stmt.results and (stmt.op == "accumulate" or self.varies(stmt.target, *stmt.args)):
                strides[stmt.result] = None

    def _loop(self, loop: Stmt) -> None:
        self._block(loop.body)
        carried = zip(loop.body.params[1:], loop_initials(loop), loop_updates(loop), loop.results, strict=True)
        for param, initial, update, result in carried:
            if self.diverges(loop) or self.varies(initial, update):
                self._vary(param)
                self._strides[result] = None

    def _usually_linear(self, stmt: Stmt) -> int | None:
        if stmt.op not in ("min", "max", "mod", "rem", "and", "abs", "select") or stmt.result.dtype not in (I32, I64):
            return self._linear(stmt, self.usual_stride)
        steps = {self.usual_stride(arg) for arg in stmt.args[stmt.op == "select" :]} - {0}
        return steps.pop() if len(steps) == 1 else None

    def _linear(self, stmt: Stmt, stride: Callable[[Value], int | None]) -> int | None:
        steps = [step for step in map(stride, stmt.args) if step is not None]
        if len(steps) < len(stmt.args) or stmt.result.dtype not in (I32, I64):
            return None
        step = 0
        if stmt.op in ("add", "sub"):
            step = steps[0] + steps[1] if stmt.op == "add" else steps[0] - steps[1]
        elif stmt.op == "neg":
            step = -steps[0]
        elif stmt.op == "mul":
            factor = next((arg.value for arg in stmt.args if isinstance(arg, Const)), 0)
            step = factor * sum(steps)
        elif stmt.op == "wrapped" or (stmt.op == "cast" and (stmt.result.dtype is I32 or stmt.args[0].stmt is None)):
            step = steps[0]  # only the index itself may be widened: a sum could wrap between lanes
        return step if 0 < abs(step) < 2**20 else None
