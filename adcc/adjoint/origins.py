"""Traces the loads that an adjoint repeats back to the primal stage."""

from collections.abc import Collection

from adcc.ir.nodes import Block, Buffer, Origin, Stmt, Value
from adcc.ir.rewrite import Rewriter
from adcc.ir.survey import Site, Survey


class LoadTagger(Rewriter):
    """Gives each load its `Origin`, which later copies keep.

    What an accumulation returns becomes a load of its own, except from the `counters`.
    """

    def __init__(self, counters: Collection[Buffer] = ()) -> None:
        super().__init__()
        self.counters = counters

    def stmt(self, stmt: Stmt) -> None:
        if not (stmt.op == "load" or (stmt.op == "accumulate" and stmt.results and stmt.buffer not in self.counters)):
            return super().stmt(stmt)
        self.bind(stmt.results, [self.element(stmt)])
        if stmt.op == "accumulate":
            self.b.accumulate(stmt.target, self.all(stmt.indices), self[stmt.args[-1]], stmt.operator)
        return None

    def element(self, access: Stmt) -> Value:
        buffer = access.target
        return self.b.emit("load", self.all(access.indices), [buffer.dtype], buffer=buffer, attr=Origin(access)).result


def repeated_loads(body: Block, survey: Survey) -> tuple[Site, ...]:
    origins = dict.fromkeys(stmt.attr.load for stmt in body.walk() if isinstance(stmt.attr, Origin))
    return tuple(survey.sites[origin] for origin in origins)
