"""Which branches of the differentiated kernels never ran. No check can say anything of those."""

from adcc.adjoint.flows import flows
from adcc.check.replay.instrument import KernelEdit
from adcc.ir.diagnostics import Span
from adcc.ir.nodes import Block, Stmt
from adcc.ir.rewrite import Rewriter
from adcc.ir.types import I32
from adcc.parse.trace import Condition
from adcc.runtime.storage import Storage

_MOST_NAMED = 8


class Branches:
    """Copies of one source line, as unrolling and inlining make, share their marks."""

    def __init__(self) -> None:
        self._marks: dict[tuple[Span, bool], Storage] = {}

    def rewrite(self, edit: KernelEdit) -> Block | None:
        """For the declared replica. It starts from the front end's own statements, which the conditions name."""
        marks, kernel, due = self._marks, edit.origin.kernel, dict[Stmt, list[Condition]]()
        for condition in edit.origin.conditions:
            due.setdefault(condition.after, []).append(condition)
        if not (due and any(flows(kernel).values())):
            return None

        class Marker(Rewriter):
            def stmt(self, stmt: Stmt) -> None:
                if stmt.op != "print":
                    super().stmt(stmt)
                for _, test, span, has_else in due.get(stmt, ()):
                    for holds in (True, False)[: 1 + has_else]:
                        ran = marks.setdefault((Span(span.file, span.line), holds), Storage.allocate(I32, ()))
                        taken = self.b.cast(self[test] if holds else self.b.op("not", self[test]), I32)
                        self.b.accumulate(edit.table(ran), (), taken, "max")

        return Marker().run(kernel.stages[0])

    def notes(self) -> list[str]:
        idle = sorted(key for key, ran in self._marks.items() if not ran.values)
        idle = [(span, holds) for span, holds in idle if holds or (span, True) not in idle]
        places = [f"the {'branch' if holds else '`else`'} of {span}" for span, holds in idle[:_MOST_NAMED]]
        more = f", and {len(idle) - _MOST_NAMED} more" * (len(idle) > _MOST_NAMED)
        return [f"these never ran, so their derivatives are not checked: {', '.join(places)}{more}"] * bool(idle)
