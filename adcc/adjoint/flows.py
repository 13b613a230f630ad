"""How derivatives enter a kernel, cross it and leave it. All of this is for kernels as the front end made them."""

from collections.abc import Sequence
from dataclasses import replace

from adcc.adjoint.activity import ActivityGraph
from adcc.ir.effects import ACCESSES
from adcc.ir.nodes import Buffer, Kernel, Role, Stmt, const
from adcc.ir.rewrite import Rewriter, map_stages
from adcc.ir.types import F64


def flows(kernel: Kernel) -> dict[Buffer, list[Stmt]]:
    """For each field and array, the writes to fields and arrays of what depends on a float read from it."""
    graph = ActivityGraph(kernel.stages[0], through=lambda buffer: buffer.role is Role.SCRATCH)
    reads: dict[Buffer, list[Stmt]] = {}
    for stmt in kernel.walk():
        if stmt.op in ACCESSES and stmt.results and _can_carry(stmt.target):
            reads.setdefault(stmt.target, []).append(stmt)
    writes = [write for write in graph.writes if _can_carry(write.target)]
    reached = {buffer: graph.downstream(stmt.result for stmt in stmts) for buffer, stmts in reads.items()}
    return {buffer: [write for write in writes if write.args[-1] in reached[buffer]] for buffer in reads}


def _can_carry(buffer: Buffer) -> bool:
    return buffer.dtype.is_float and buffer.role is not Role.SCRATCH and not buffer.channel


def through_arrays(kernel: Kernel, params: Sequence[int]) -> Kernel:
    """Takes these parameters from one more array, and stores its results in another, where both can have derivatives.

    An array that would be empty is left out.
    """
    given = Buffer("arguments", F64, [const(len(params))], Role.ARRAY)
    returned = Buffer("returned", F64, [const(len(kernel.results))], Role.ARRAY)
    copier = Rewriter()
    b = copier.b
    b.span = kernel.span
    for slot, param in enumerate(kernel.params[position] for position in params):
        copier.bind([param], [b.cast(b.load(given, [const(slot)]), param.dtype)])
    copier.block(kernel.stages[0])
    for slot, cell in enumerate(kernel.results):
        b.store(returned, [const(slot)], b.cast(b.load(cell, ()), F64))
    added = [buffer for buffer in (given, returned) if buffer.static_size]
    return replace(kernel, buffers=(*kernel.buffers, *added), stages=(b.finish(),))


def detach_loads(kernel: Kernel) -> Kernel:
    """The kernel as it runs under `no_grad`: all that it writes is a constant."""

    class Detacher(Rewriter):
        def stmt(self, stmt: Stmt) -> None:
            super().stmt(stmt)
            if stmt.buffer is not None and stmt.results and stmt.result.dtype.is_float:
                self.copies[stmt.result] = self.b.op("detach", self[stmt.result])

    return map_stages(kernel, lambda stage: Detacher().run(stage))
