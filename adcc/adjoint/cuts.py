"""Where gradients stop: on purpose, or in a float buffer that has no gradient."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from adcc.adjoint.activity import ActivityGraph
from adcc.ir.nodes import GRAD, Buffer, Kernel, Role, Stmt
from adcc.ir.rewrite import Rewriter, map_stages


def detach_loads(kernel: Kernel) -> Kernel:
    """The kernel as it runs under `no_grad`: all that it writes is a constant."""

    class Detacher(Rewriter):
        def stmt(self, stmt: Stmt) -> None:
            super().stmt(stmt)
            if stmt.buffer is not None and stmt.results and stmt.result.dtype.is_float:
                self.copies[stmt.result] = self.b.op("detach", self[stmt.result])

    return map_stages(kernel, lambda stage: Detacher().run(stage))


@dataclass(frozen=True)
class Cuts:
    """How a kernel moves values through buffers that have no gradient.

    `stores` are the writes to such buffers of values that have a derivative, and `relays` those of values
    from another such buffer. `loads` read such a buffer into something that has a gradient. `results` says
    which of the returned values have a derivative. `gradient_loads` read a gradient into something that has one.
    """

    stores: tuple[Stmt, ...]
    relays: tuple[tuple[Buffer, Stmt], ...]
    loads: tuple[Stmt, ...]
    results: tuple[bool, ...]
    gradient_loads: tuple[Stmt, ...]


def find_cuts(kernel: Kernel, with_derivatives: Collection[Buffer]) -> Cuts:
    """For a kernel as the front end made it."""

    def carries(buffer: Buffer) -> bool:
        return buffer in with_derivatives and buffer.role is not Role.SCRATCH

    def cuts(stmt: Stmt) -> bool:
        return stmt.buffer not in with_derivatives and not stmt.target.channel

    flow = ActivityGraph(kernel.stages[0], through=lambda buffer: buffer.role is Role.SCRATCH)
    varied, useful = flow.varied(carries), flow.useful(carries)
    writes, loads = list(filter(cuts, flow.writes)), list(filter(cuts, flow.loads))
    relays = []
    for source in dict.fromkeys(load.target for load in loads if writes):
        reached = flow.downstream(load.result for load in loads if load.buffer is source)
        relays += [(source, write) for write in writes if write.args[-1] in reached]
    return Cuts(
        tuple(write for write in writes if write.args[-1] in varied),
        tuple(relays),
        tuple(load for load in loads if load.result in useful),
        tuple(cell in varied for cell in kernel.results),
        tuple(load for load in flow.loads if load.target.channel == GRAD and load.result in useful),
    )
