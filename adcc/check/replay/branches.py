"""Which branches of the differentiated kernels never ran. No check can say anything of those."""

import linecache
import re

from adcc.adjoint.flows import flows
from adcc.check.replay.instrument import KernelEdit
from adcc.ir.diagnostics import Span
from adcc.ir.nodes import Block, Stmt, const
from adcc.ir.rewrite import Rewriter
from adcc.ir.types import I32
from adcc.runtime.storage import Storage

_MOST_NAMED = 8


class Branches:
    """Copies of one source line, as unrolling and inlining make, share their marks."""

    def __init__(self) -> None:
        self._marks: dict[tuple[Span, bool], Storage] = {}

    def rewrite(self, edit: KernelEdit) -> Block | None:
        marks, sides = self._marks, {stmt: _written_sides(stmt) for stmt in edit.kernel.walk() if stmt.op == "if"}
        if not (any(sides.values()) and any(flows(edit.origin.kernel).values())):
            return None

        class Marker(Rewriter):
            def branch(self, stmt: Stmt) -> None:
                def mark(side: Block) -> None:
                    if stmt.span and (holds := side is stmt.blocks[0]) in sides[stmt]:
                        key = Span(stmt.span.file, stmt.span.line), holds
                        ran = marks.setdefault(key, Storage.allocate(I32, ()))
                        self.b.accumulate(edit.table(ran), (), const(1), "max")

                self.copy_branch(stmt, self[stmt.args[0]], mark)

        return Marker().run(edit.body)

    def notes(self) -> list[str]:
        idle = sorted(key for key, ran in self._marks.items() if not ran.values)
        idle = [(span, holds) for span, holds in idle if holds or (span, True) not in idle]
        places = [f"the {'branch' if holds else '`else`'} of {span}" for span, holds in idle[:_MOST_NAMED]]
        more = f", and {len(idle) - _MOST_NAMED} more" * (len(idle) > _MOST_NAMED)
        return [f"these never ran, so their derivatives are not checked: {', '.join(places)}{more}"] * bool(idle)


def _written_sides(branch: Stmt) -> list[bool]:
    """The sides that the user wrote. The front end also makes branches for `and`, `or`, `break` and `return`."""
    span = branch.span
    text = linecache.getline(span.file, span.line) if span else ""
    keyword = re.match(r"\s*(el)?if\b", text)
    if span is None or keyword is None or span.column >= keyword.end():
        return []
    return [True, False][: 1 + any(stmt.span != span for stmt in branch.blocks[1].stmts)]
