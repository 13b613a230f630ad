"""Decides in which state a stage's adjoint must find each buffer.

    primal                            x must be                          forward sweep     return sweep
    x[i] = a; v = x[i]; y[i] = f(v)   as the stage left it               v = x[i]          uses f'(v)
    v = x[i]; x[i] = f(v)             as it was `before`                 v = x[i]          uses f'(v)
    x[j] = a; v = x[i]; x[i] = f(v)   as before, and then `replayed`     v = fetch(log)    uses f'(v)

Only loads that the adjoint repeats count. A replay may repeat more of them, so the decision is iterated.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

from adcc.adjoint.atomics import expand_atomics
from adcc.adjoint.reverse import reverse_stage, with_gradients
from adcc.ir.dependence import Dependence
from adcc.ir.effects import WRITES
from adcc.ir.nodes import Block, Buffer, Kernel, Origin, Stmt
from adcc.ir.rewrite import Rewriter
from adcc.ir.simplify import simplify
from adcc.ir.survey import Site, Survey


@dataclass(frozen=True)
class StageAdjoint:
    """`needed` are the loads of `primal`, as sites in its `survey`, that `body` repeats.

    `before` are the buffers that `body` must find as they were before the stage; `replayed` are among them.
    """

    body: Block
    primal: Block
    survey: Survey
    needed: tuple[Site, ...]
    before: frozenset[Buffer]
    replayed: frozenset[Buffer]

    def narrowed(self, followed: Collection[Buffer]) -> "StageAdjoint":
        """Follows fewer buffers, and expects memory in the same state."""
        return replace(self, body=simplify(reverse_stage(self.primal, self.replayed, followed)))


def differentiate(stage: Block, followed: Collection[Buffer] = (), *, restorable: bool = True) -> StageAdjoint:
    """The `followed` buffers have gradients, although they declare none.

    Without `restorable` memory there is no replay, and the adjoint is right only if `before` was not changed.
    """
    stage = expand_atomics(stage, with_gradients(followed))
    survey = Survey(stage)
    dependence = Dependence(survey)
    tagged = LoadTagger().run(stage)
    replayed: frozenset[Buffer] = frozenset()
    while True:
        body = reverse_stage(tagged, replayed, followed)
        needed = repeated_loads(body, survey)
        writes = {buffer: writes_to(buffer, survey) for buffer in {load.stmt.target for load in needed}}
        before, mixed = set(replayed), set(replayed)
        for load in needed:
            buffer = load.stmt.target
            if buffer not in before and any(dependence.may_precede(load, write) for write in writes[buffer]):
                before.add(buffer)
        for load in needed:
            buffer = load.stmt.target
            if buffer in before - mixed and any(dependence.may_precede(write, load) for write in writes[buffer]):
                mixed.add(buffer)
        if mixed == replayed or not restorable:
            return StageAdjoint(simplify(body), stage, survey, needed, frozenset(before), replayed)
        replayed = frozenset(mixed)


def adjoint_kernel(kernel: Kernel, stages: list[StageAdjoint]) -> Kernel:
    """The adjoints of the kernel's stages, last first."""
    return replace(kernel, name=f"{kernel.name}.grad", stages=tuple(s.body for s in reversed(stages)), results=())


def writes_to(buffer: Buffer, survey: Survey) -> list[Site]:
    return [site for site in survey.accesses.get(buffer, ()) if site.stmt.op in WRITES]


def repeated_loads(body: Block, survey: Survey) -> tuple[Site, ...]:
    origins = dict.fromkeys(stmt.attr.load for stmt in body.walk() if isinstance(stmt.attr, Origin))
    return tuple(survey.sites[origin] for origin in origins)


class LoadTagger(Rewriter):
    """Gives each load its `Origin`, which later copies keep."""

    def stmt(self, stmt: Stmt) -> None:
        if stmt.op != "load":
            return super().stmt(stmt)
        copy = self.b.emit("load", self.all(stmt.args), [stmt.result.dtype], buffer=stmt.buffer, attr=Origin(stmt))
        return self.bind(stmt.results, copy.results)
