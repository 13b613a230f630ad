"""Maps a stage's tasks to threads and vector lanes, which also go to the independent work in a serial loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial

from adcc.ir.builder import Builder
from adcc.ir.dependence import Dependence
from adcc.ir.effects import REPORTS
from adcc.ir.nodes import Block, Buffer, Role, Stmt, Value
from adcc.ir.prune import prune
from adcc.ir.rewrite import Rewriter, pure_ancestors
from adcc.ir.stages import parallel_loop
from adcc.ir.survey import Survey
from adcc.offload.batches import Split, worthwhile_split
from adcc.offload.partition import partition
from adcc.offload.prefetch import prefetch_lookups
from adcc.offload.tuning import Tuning
from adcc.offload.vectorise import static_trips

_FEWEST_TRIPS = 16
_NOTE = "only the statements that depend on other trips run in order"
_MOST_HELD_BYTES = 512 << 10


def map_to_threads(tasks: Sequence[Block], tuning: Tuning) -> Block:
    """One stage that runs the tasks in turn. Their serial loops must start at constants."""
    b = Builder()
    temporaries = _unallocated(tasks)
    for temporary in temporaries:
        b.emit("allocate", temporary.shape, buffer=temporary)
    for task in tasks:
        if parallel_loop(task):
            _partition_if_it_runs(b, task, tuning)
        else:
            _Distributor(b, task, tuning).block(task)
    # Their extents were computed outside any task, and the buffers name those very values.
    extents = (extent for temporary in temporaries for extent in temporary.shape)
    sizing = dict.fromkeys(stmt for extent in extents for stmt in pure_ancestors(extent, lambda _: False))
    return prune(prefetch_lookups(Block(stmts=[*sizing, *b.finish().stmts]), tuning.chunk_work))


def _partition_if_it_runs(b: Builder, task: Block, tuning: Tuning) -> None:
    """A version of a loop that this launch does not take costs nothing."""
    *prelude, loop = task.stmts
    guard = loop.body.stmts[0] if len(loop.body.stmts) == 1 else loop
    if guard.op != "if" or guard.blocks[1].stmts or guard.args[0].stmt not in prelude:
        return partition(b, task, tuning)
    inner = Stmt(
        "parallel", loop.args, (), (Block(loop.body.params, guard.body.stmts),), attr=loop.attr, span=loop.span
    )
    inner.note = loop.note
    copier = Rewriter(b)
    copier.prelude(task)
    quiet = [
        stmt for stmt in prelude if not any(part.op in REPORTS for part in Block(stmts=[stmt]).walk()) or stmt.results
    ]
    return b.branch(copier[guard.args[0]], lambda: _partition_if_it_runs(b, Block(stmts=[*quiet, inner]), tuning))


def _unallocated(tasks: Sequence[Block]) -> list[Buffer]:
    stmts = [stmt for task in tasks for stmt in task.walk() if stmt.buffer and stmt.buffer.role is Role.TEMPORARY]
    allocated = {stmt.target for stmt in stmts if stmt.op == "allocate"}
    return list(dict.fromkeys(stmt.target for stmt in stmts if stmt.target not in allocated))


class _Distributor(Rewriter):
    def __init__(self, b: Builder, stage: Block, tuning: Tuning) -> None:
        super().__init__(b)
        self.stage, self.tuning = stage, tuning

    @cached_property
    def dependence(self) -> Dependence:
        return Dependence(Survey(self.stage))

    def loop(self, stmt: Stmt) -> None:
        split = worthwhile_split(stmt, lambda: self.dependence) if self.is_long(stmt) else None
        if split is None:
            return super().loop(stmt)

        def in_parallel(first: Value, last: Value, body: Callable[[Builder, Value], None]) -> None:
            b = Builder()
            b.span = stmt.span
            b.parallel([(first, last)], partial(body, b), [stmt.body.params[0].name])
            partition(self.b, b.finish(), self.tuning, shares_nothing=True)

        return split.build(self, self.batch_length(split), in_parallel, _NOTE)

    def is_long(self, loop: Stmt) -> bool:
        if loop.op != "for":
            return False
        trips = static_trips(*loop.args[:2])
        return self.dependence.survey.is_fixed(loop.args[1]) if trips is None else trips >= _FEWEST_TRIPS

    def batch_length(self, split: Split) -> int:
        """Long enough to share among threads, and short enough that what is held stays in the cache."""
        if not split.held:
            return 1 << 30
        most = min(self.tuning.chunk_work, _MOST_HELD_BYTES // sum(value.dtype.numpy.itemsize for value in split.held))
        return min(1 << max(most, 1).bit_length() - 1, static_trips(*split.loop.args[:2]) or most + 1)
