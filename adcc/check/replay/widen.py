"""The same kernel with every float in 64 bits. Constants keep the values that their own type rounded them to."""

from dataclasses import replace

from adcc.ir.nodes import Apart, Block, Buffer, Const, Kernel, Stmt, Value, const
from adcc.ir.types import F64, DType


def is_narrow(dtype: DType) -> bool:
    return dtype.is_float and dtype is not F64


def has_narrow_floats(kernel: Kernel) -> bool:
    values = (value for stmt in kernel.walk() for value in (*stmt.args, *stmt.results))
    return any(is_narrow(item.dtype) for items in (kernel.params, kernel.buffers, values) for item in items)


def widen(kernel: Kernel) -> Kernel:
    """Buffers keep their order, and their strides in elements."""
    widener = _Widener()
    return replace(
        kernel,
        params=widener.values(kernel.params),
        buffers=tuple(map(widener.buffer, kernel.buffers)),
        stages=tuple(map(widener.block, kernel.stages)),
        results=tuple(map(widener.buffer, kernel.results)),
        seed=kernel.seed and widener.values((kernel.seed,))[0],
    )


def _wide(dtype: DType) -> DType:
    return F64 if dtype.is_float else dtype


class _Widener:
    def __init__(self) -> None:
        self._values: dict[Value, Value] = {}
        self._buffers: dict[Buffer, Buffer] = {}

    def values(self, values: tuple[Value, ...]) -> tuple[Value, ...]:
        for value in values:
            if value not in self._values:
                dtype = _wide(value.dtype)
                self._values[value] = (
                    const(value.value, dtype) if isinstance(value, Const) else Value(dtype, value.name)
                )
        return tuple([self._values[value] for value in values])

    def buffer(self, buffer: Buffer) -> Buffer:
        root = buffer.root
        if root not in self._buffers:
            self._buffers[root] = Buffer(
                root.name,
                _wide(root.dtype),
                self.values(root.shape),
                root.role,
                needs_grad=root.needs_grad,
                strides=root.strides,
                element_rank=root.element_rank,
                offset=root.offset,
            )
        return self._buffers[root].in_channel(buffer.channel)

    def block(self, block: Block) -> Block:
        params = self.values(block.params)
        return Block(params, [new for stmt in block.stmts for new in self._stmts(stmt)], self.values(block.yields))

    def _stmts(self, stmt: Stmt) -> list[Stmt]:
        args = self.values(stmt.args)
        if stmt.op == "cast" and stmt.result.dtype.is_float and args[0].dtype.is_float:
            self._values[stmt.result] = args[0]
            return []
        if stmt.op == "bitcast" and (is_narrow(stmt.args[0].dtype) or is_narrow(stmt.result.dtype)):
            between = Value(stmt.args[0].dtype if args[0].dtype.is_float else stmt.result.dtype)
            first, second = ("cast", "bitcast") if args[0].dtype.is_float else ("bitcast", "cast")
            return [
                Stmt(first, args, (between,), span=stmt.span),
                Stmt(second, (between,), self.values(stmt.results), span=stmt.span),
            ]
        blocks, buffer = tuple(map(self.block, stmt.blocks)), stmt.buffer and self.buffer(stmt.buffer)
        attr = Apart(tuple(map(self.buffer, stmt.attr.buffers))) if isinstance(stmt.attr, Apart) else stmt.attr
        return [Stmt(stmt.op, args, self.values(stmt.results), blocks, buffer, attr, stmt.span)]
