"""Which of the compiler's strategies a program reached, read off its offloaded IR."""

from adcc.ir.nodes import Cause, Role
from adcc.offload import choices, compaction, inner_lanes, nests, packing, products, recurrences, tiles, zeros
from adcc.offload.cuda import accumulations, separate_sums
from adcc.offload.inspection import sums, versions
from adcc.offload.schedule import Strategy

_CAUSES = {Cause.DEPENDENCE: "in order", Cause.SLICES: "tested slices", Cause.WRAPPING: "tested wrapping"}
_CUDA_CAUSES = {**_CAUSES, Cause.PRODUCT: "serial"}
_SHARED = {"gather": "the scatter became this gather"}
_CPU_NOTES = {
    **_SHARED,
    **{strategy.name.lower(): strategy.value for strategy in Strategy},
    "distribute": "only the statements that depend on other trips",
    "inner lanes": "which are vectorised instead",
    "scalar": "scalar: it does little but follow indices",
}
_CUDA_NOTES = {
    **_SHARED,
    **{strategy.name.lower(): strategy.value for strategy in accumulations.Strategy},
    "own task": separate_sums.OWN_TASK,
    "cut": separate_sums.CUT,
    "collapsed": nests.COLLAPSED,
}
_TESTS = {"tested races": versions.NOTE, "tested sums": sums.NOTE, "split scans": inner_lanes.SPLIT}
_TABLES = {"winners": ".winner", "counters": ".slots"}

ON_CPU = {*_CAUSES.values(), *_CPU_NOTES, "running total", "wrapped", "per lane", "whole vectors", "masked vectors"}
ON_CUDA = {*_CUDA_CAUSES.values(), *_CUDA_NOTES, "running total", "wrapped"}
# Families of their own reach these.
IN_LOOKUPS = {*_TESTS, *_TABLES, "prefetch"}
IN_NESTS = {
    "products": products.NOTE,
    "collapsed": nests.COLLAPSED,
    "packed": packing.NOTE,
    "tiles": tiles.NOTE,
    "zeros": zeros.NOTE,
    "compaction": compaction.NOTE,
    "choices": choices.NOTE,
    "recurrences": recurrences.NOTE,
}


def reached(kernel, *, on_cuda=False):
    found, notes = set(), _TESTS | (_CUDA_NOTES if on_cuda else _CPU_NOTES | IN_NESTS)
    for stmt in kernel.walk():
        found.update(name for name, text in notes.items() if text in stmt.note)
        found.update(_CUDA_CAUSES[one.cause] for one in stmt.order.conflicts if one.cause in _CUDA_CAUSES)
        if stmt.buffer and stmt.buffer.role is Role.TEMPORARY:
            found.update(name for name, suffix in _TABLES.items() if stmt.buffer.name.endswith(suffix))
        if stmt.op in ("wrapped", "prefetch"):
            found.add(stmt.op)
        elif stmt.op in ("for", "while") and any(param.name.endswith(".total") for param in stmt.body.params):
            found.add("running total")
        elif stmt.op == "allocate" and stmt.target.role is Role.PER_LANE and not on_cuda:
            found.add("per lane")
        elif stmt.op == "lanes" and stmt.lanes.width > 1:
            found.add("whole vectors" if stmt.lanes.whole else "masked vectors")
    return found
