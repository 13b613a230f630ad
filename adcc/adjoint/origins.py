"""Traces the loads that an adjoint repeats back to the primal stage."""

from adcc.ir.nodes import Block, Origin, Stmt, Value
from adcc.ir.rewrite import Rewriter
from adcc.ir.survey import Site, Survey


class LoadTagger(Rewriter):
    """Gives each load its `Origin`, which later copies keep."""

    def stmt(self, stmt: Stmt) -> None:
        if stmt.op != "load":
            return super().stmt(stmt)
        return self.bind(stmt.results, [self.element(stmt)])

    def element(self, access: Stmt) -> Value:
        buffer = access.target
        return self.b.emit("load", self.all(access.indices), [buffer.dtype], buffer=buffer, attr=Origin(access)).result


def repeated_loads(body: Block, survey: Survey) -> tuple[Site, ...]:
    origins = dict.fromkeys(stmt.attr.load for stmt in body.walk() if isinstance(stmt.attr, Origin))
    return tuple(survey.sites[origin] for origin in origins)
