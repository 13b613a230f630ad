"""A digest of a kernel that does not go through the printer, to hold the printer and the reader to."""

from __future__ import annotations

import hashlib

from adcc.ir.nodes import Block, Buffer, Const, Kernel, Value


def structure(kernel: Kernel) -> str:
    numbers: dict[Value | Buffer, int] = {}
    parts: list[object] = []

    def value(item: Value) -> object:
        return repr(item) if type(item) is Const else numbers.setdefault(item, len(numbers))

    def buffer(item: Buffer) -> int:
        if item not in numbers:
            numbers[item] = len(numbers)
            shape = [value(extent) for extent in item.shape]
            root = item.channel and buffer(item.root)
            parts.append(
                (
                    item,
                    item.dtype,
                    shape,
                    item.strides,
                    item.element_rank,
                    item.offset,
                    item.needs_grad,
                    item.channel,
                    root,
                )
            )
        return numbers[item]

    def block(body: Block) -> None:
        parts.append([(value(param), param.dtype) for param in body.params])
        for stmt in body.stmts:
            results = [(value(result), result.dtype) for result in stmt.results]
            target = stmt.buffer and buffer(stmt.buffer)
            parts.append(
                (stmt.op, [value(arg) for arg in stmt.args], results, target, stmt.attr, stmt.span and stmt.span[:])
            )
            for inner in stmt.blocks:
                block(inner)
        parts.append(("end", [value(item) for item in body.yields]))

    parts.append([(value(param), param.dtype) for param in kernel.inputs])
    parts.append([[buffer(item) for item in buffers] for buffers in (kernel.buffers, kernel.results)])
    for stage in kernel.stages:
        block(stage)
    return hashlib.sha256(repr(parts).encode(errors="surrogatepass")).hexdigest()
