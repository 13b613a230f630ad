"""Decides in which state a stage's adjoint must find each buffer.

    primal                            x must be                          forward sweep     return sweep
    x[i] = a; v = x[i]; y[i] = f(v)   as the stage left it               v = x[i]          uses f'(v)
    v = x[i]; x[i] = f(v)             as it was `before`                 v = x[i]          uses f'(v)
    x[j] = a; v = x[i]; x[i] = f(v)   as before, and then `replayed`     v = fetch(log)    uses f'(v)

Only loads that the adjoint repeats count. A replay may repeat more of them, so the decision is iterated.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from adcc.adjoint.atomics import expand_atomics
from adcc.adjoint.extremes import Winners, shared_extremes
from adcc.adjoint.origins import LoadTagger, repeated_loads
from adcc.adjoint.reverse import reverse_stage, with_gradients
from adcc.ir.dependence import Dependence, is_write
from adcc.ir.effects import WRITES
from adcc.ir.iterations import in_parallel
from adcc.ir.nodes import Apart, Block, Buffer, Kernel
from adcc.ir.simplify import simplify
from adcc.ir.stages import parallel_loop
from adcc.ir.survey import Site, Survey


@dataclass(frozen=True)
class StageAdjoint:
    """The `tasks` run in turn, and may share temporaries. `needed` are the accesses of `primal`, as sites in its
    `survey`, whose elements they load: loads, and the updates whose `winners` they elect.

    `before` are the buffers that they must find as they were before the stage; `replayed` are among them.
    """

    tasks: tuple[Block, ...]
    primal: Block
    survey: Survey
    needed: tuple[Site, ...]
    before: frozenset[Buffer]
    replayed: frozenset[Buffer]
    winners: Winners | None

    def narrowed(self, followed: Collection[Buffer]) -> "StageAdjoint":
        """Follows fewer buffers, and expects memory in the same state."""
        winners = _winners(self.primal, filter(with_gradients(followed), self.winners.tables if self.winners else ()))
        tasks = _tasks(self.primal, self.replayed, followed, winners)
        return replace(self, tasks=tuple(map(simplify, tasks)), winners=winners)

    def by_iterations(self, followed: Collection[Buffer]) -> Block | None:
        """If the last task replays a whole ordered loop: a parallel one, each of whose iterations replays itself.

        That does the same if its iterations do not race, and get from counters what index order gives.
        """
        if not (self.replayed and (view := in_parallel(self.primal))):
            return None
        dependence = Dependence(survey := Survey(view))
        lasting = {
            site.stmt
            for buffer in self.replayed
            for site in survey.accesses[buffer]
            if not any(overwriting(site, dependence))
        }
        swept = in_parallel(_swept(self.primal, followed, self.winners, self.replayed))
        return swept and simplify(reverse_stage(swept, self.replayed, followed, lasting))


def differentiate(stage: Block, followed: Collection[Buffer] = (), *, restorable: bool = True) -> StageAdjoint:
    """The `followed` buffers have gradients, although they declare none.

    Without `restorable` memory there is no replay, and the adjoint is right only if `before` was not changed.
    """
    adjoint = _differentiate(stage, followed, shared_extremes(stage, with_gradients(followed)), restorable)
    if any(stmt.buffer in adjoint.replayed for task in adjoint.tasks[:-1] for stmt in task.walk()):
        return _differentiate(stage, followed, frozenset(), restorable)  # only a replay could tell the winners
    return adjoint


def _differentiate(
    stage: Block, followed: Collection[Buffer], extremes: frozenset[Buffer], restorable: bool
) -> StageAdjoint:
    has_gradient = with_gradients(followed)
    stage = expand_atomics(stage, lambda buffer: has_gradient(buffer) and buffer not in extremes)
    survey = Survey(stage)
    dependence = Dependence(survey)
    replayed: frozenset[Buffer] = frozenset()
    winners = _winners(stage, extremes)
    while True:
        tasks = _tasks(stage, replayed, followed, winners)
        needed = repeated_loads(Block(stmts=[stmt for task in tasks for stmt in task.stmts]), survey)
        loads = [site for site in needed if site.stmt.results]
        before, mixed = set(replayed), set(replayed)
        for load in loads:
            buffer = load.stmt.target
            if buffer not in before and any(overwriting(load, dependence)):
                before.add(buffer)
        for load in loads:
            buffer = load.stmt.target
            if buffer in before - mixed and any(dependence.preceding(load, is_write)):
                mixed.add(buffer)
        if mixed == replayed or not restorable:
            simplified = tuple(map(simplify, tasks))
            return StageAdjoint(simplified, stage, survey, needed, frozenset(before), replayed, winners)
        replayed = frozenset(mixed)


def _winners(stage: Block, extremes: Iterable[Buffer]) -> Winners | None:
    return Winners(stage, buffers) if (buffers := set(extremes)) else None


def _swept(
    stage: Block, followed: Collection[Buffer], winners: Winners | None, counters: Collection[Buffer] = ()
) -> Block:
    return winners.as_stores(with_gradients(followed), counters) if winners else LoadTagger(counters).run(stage)


def _tasks(
    stage: Block, replayed: Collection[Buffer], followed: Collection[Buffer], winners: Winners | None
) -> list[Block]:
    sweep = reverse_stage(_swept(stage, followed, winners), replayed, followed)
    if winners and (loop := parallel_loop(sweep)):
        loop.attr = Apart(tuple(buffer.grad for buffer in winners.tables))
    return [*(winners.election() if winners else ()), sweep]


def overwriting(read: Site, dependence: Dependence) -> Iterator[Site]:
    """The writes that may destroy what the adjoint needs of the read. Of an extreme, it needs only the result."""
    if read.stmt.results:
        yield from [read] * is_write(read.stmt)
        yield from (write for write in dependence.following(read, is_write) if write.stmt is not read.stmt)


def adjoint_kernel(kernel: Kernel, stages: Sequence[Sequence[Block]]) -> Kernel:
    """With a stage for each task."""
    tasks = tuple(task for stage in stages for task in stage)
    return replace(kernel, name=f"{kernel.name}.grad", stages=tasks, results=())


def writes_to(buffer: Buffer, survey: Survey) -> list[Site]:
    return [site for site in survey.accesses.get(buffer, ()) if site.stmt.op in WRITES]
