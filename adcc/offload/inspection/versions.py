"""Replaces an ordered loop with tasks that test it, a parallel version, and the ordered one for when the test fails.

Which version runs depends on the data alone, so the bits do too.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from adcc.ir.dependence import Dependence
from adcc.ir.effects import WRITES
from adcc.ir.iterations import in_parallel
from adcc.ir.nodes import FALSE, GRAD, TRUE, Block, Buffer, Stmt
from adcc.ir.prune import prune
from adcc.ir.rewrite import Rewriter
from adcc.ir.sequentialise import contested
from adcc.ir.stages import parallel_loop
from adcc.ir.survey import Site, Survey
from adcc.offload.cost import size
from adcc.offload.cuda.tasks import LONG_FOR_ONE_THREAD, on_one_thread
from adcc.offload.inspection.claims import Claim, Kind, always_races, claims, groups, is_owned, kinds
from adcc.offload.inspection.counters import Counter, counter, is_counter
from adcc.offload.inspection.flags import Flag
from adcc.offload.inspection.foresight import Foresight, quiet_prelude
from adcc.offload.inspection.guarded import Version, is_large, iterations, unshared
from adcc.offload.inspection.inspector import Inspector, claims_of
from adcc.offload.inspection.sums import in_one_place
from adcc.offload.sink import sink_accumulations

NOTE = "a test at launch found no race"


class Policy(NamedTuple):
    """What a test may cost on a target. Costs are in the simple operations of `cost.py`."""

    least_work: int  # of the whole loop
    float_share: float  # of the loop's cost, for a test that reads floats: those change, so it is seldom remembered
    least_counted: int  # of an iteration that uses a counter
    most_runs: int  # in which counters are added up
    bins_per_iteration: int
    warns: bool = False  # when the ordered version runs

    @classmethod
    def for_cpu(cls, chunk_work: int) -> Policy:
        return cls(chunk_work, max(1 / 8, 1000 / chunk_work), chunk_work // 1000, 64, 4)

    @classmethod
    def for_gpu(cls) -> Policy:
        """One thread of a GPU is so slow that almost any test pays."""
        return cls(256, float("inf"), 0, 1024, 1024, True)


def inspect_at_launch(stage: Block, policy: Policy, alike: Block | None = None) -> list[Block]:
    """For an adjoint that replays, `alike` is a parallel loop that does the same if its own iterations do not race."""
    original = alike if alike and parallel_loop(alike) else in_parallel(stage)
    if original is None or any(stmt.op == "print" for stmt in original.walk()):
        return [stage]
    copier = Rewriter()
    if is_large(copier, copier.prelude(original), Survey(original), policy.least_work) is FALSE:
        return [stage]
    is_replay = original is alike
    hopeful, counters = _without_counters(original, policy) if is_replay or _ascends(stage) else (original, [])
    if not parallel_loop(hopeful):
        return [stage]
    hopeful = sink_accumulations(hopeful)  # sinking adds accesses, which the test must see
    dependence = Dependence(Survey(hopeful))
    buffers, rivals = _rivals(hopeful, dependence)
    if any(always_races(sites, dependence) for sites in rivals):
        return [stage]
    used = {access: kind for sites in rivals for access, kind in kinds(sites, dependence).items()}
    own = {access for access, kind in used.items() if kind is Kind.OWN}
    serial, inspector = Flag("in_order"), None
    if rivals:
        if (found := _affordable_slice(hopeful, dependence, rivals, used, policy)) is None:
            return [stage]
        inspector = Inspector(found[0], serial)
        for sites in in_one_place(hopeful.stmts[-1], dependence):
            if is_owned(sites, found[1], dependence):
                own.update(site.stmt for site in sites)
                buffers.append(sites[0].stmt.target)
    own |= unshared(buffers, hopeful.stmts[-1], dependence) - used.keys()
    parallel = Version(own, _unread_replay(dependence) if is_replay else ())
    failed = Flag("failed")
    return [
        _start(original, policy, counters, serial, failed, inspector),
        *(
            task
            for one in counters
            for task in (one.count(serial, failed), _give_up(serial, failed), *one.scan(serial))
        ),
        *(inspector.tasks() if inspector else ()),
        parallel.task(hopeful, serial.is_clear, buffers, NOTE),
        *(one.commit(serial) for one in counters if not is_replay),
        _ordered_version(stage, original, policy, serial, inspector),
    ]


def _ascends(stage: Block) -> bool:
    return not stage.stmts[-1].order.reverse


def _rivals(stage: Block, dependence: Dependence) -> tuple[list[Buffer], list[list[Site]]]:
    loop = stage.stmts[-1]
    buffers = contested(loop, dependence)
    return buffers, [group for buffer in buffers for group in groups(buffer, dependence, loop)]


def _without_counters(stage: Block, policy: Policy) -> tuple[Block, list[Counter]]:
    """One at a time, since the slots of one may decide what is added to the next."""
    counters: list[Counter] = []
    if size(stage) < policy.least_counted:
        return stage, counters
    while parallel_loop(stage) and any(stmt.op == "accumulate" and stmt.results for stmt in stage.walk()):
        dependence = Dependence(Survey(stage))
        foresight = Foresight(stage, dependence, floats=True)
        candidates = filter(is_counter, _rivals(stage, dependence)[1])
        found = next(filter(None, (counter(sites, foresight, policy.most_runs) for sites in candidates)), None)
        if found is None:
            break
        stage, counters = found.filled(), [*counters, found]
    return stage, counters


def _affordable_slice(
    stage: Block, dependence: Dependence, rivals: Sequence[Sequence[Site]], used: dict[Stmt, Kind], policy: Policy
) -> tuple[Block, dict[Stmt, Claim]] | None:
    for floats in (True, False):
        foresight = Foresight(stage, dependence, floats=floats)
        claimed = claims(rivals, used, foresight)
        if claimed is None or not (loop := parallel_loop(sliced := claims_of(foresight, claimed))):
            return None
        has_floats = any(stmt.op == "load" and stmt.result.dtype.is_float for stmt in loop.body.walk())
        if not has_floats or size(sliced) <= policy.float_share * size(stage):
            return sliced, claimed
    return None


def _unread_replay(dependence: Dependence) -> set[Stmt]:
    """The writes that a replay repeats only for other iterations to read."""
    return {
        write.stmt
        for buffer, sites in dependence.survey.accesses.items()
        for write in sites
        if write.stmt.op in WRITES and not (write.stmt.results or buffer.channel & GRAD)
        if not any(read.stmt.results for read in dependence.following(write, _may_read))
    }


def _may_read(access: Stmt) -> bool:
    return access.op != "store"


def _start(
    stage: Block, policy: Policy, counters: Sequence[Counter], serial: Flag, failed: Flag, inspector: Inspector | None
) -> Block:
    """It also makes the checks that come before the loop, for all the tasks."""
    copier = Rewriter()
    b, loop = copier.b, copier.prelude(stage)
    tests = [one.fits(copier, iterations(copier, loop), policy.bins_per_iteration) for one in counters]
    tests.append(is_large(copier, loop, Survey(stage), policy.least_work))
    serial.set(b, b.op("not", b.reduce("and", tests, TRUE)))
    if counters:
        failed.set(b, FALSE)
    if inspector:
        inspector.start(b)
    return prune(b.finish())


def _give_up(serial: Flag, failed: Flag) -> Block:
    copier = Rewriter()
    copier.b.branch(failed.is_set(copier), partial(serial.set, copier.b))
    return copier.b.finish()


def _ordered_version(stage: Block, hopeful: Block, policy: Policy, serial: Flag, inspector: Inspector | None) -> Block:
    copier = Rewriter()
    b, b.span = copier.b, stage.stmts[-1].span
    if inspector:
        inspector.remember(copier)
    # What the parallel version changes must not be read after it. The rest stays outside, where offload can use it.
    written = {stmt.buffer for stmt in stage.walk() if stmt.op in WRITES}
    reads_written = (any(inner.buffer in written for inner in Block(stmts=[stmt]).walk()) for stmt in stage.stmts)
    first = next((k for k, is_late in enumerate(reads_written) if is_late or stage.stmts[k].blocks), 0)
    copier.block(Block(stmts=stage.stmts[:first]))

    def run() -> None:
        if policy.warns and (nest := next((stmt for stmt in stage.stmts if stmt.order.conflicts), None)):
            counting = Rewriter(b)
            count = iterations(counting, quiet_prelude(counting, hopeful))
            b.check(b.op("lt", count, LONG_FOR_ONE_THREAD), on_one_thread(nest))
        copier.block(Block(stmts=stage.stmts[first:]))

    b.branch(serial.is_set(copier), run)
    return prune(b.finish())
