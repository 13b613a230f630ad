"""What offload makes for a GPU: tasks, each of which is one launch of one device function.

A task's body is serial code for one thread, or a few statements that every thread repeats and then a `parallel` loop.
These statements have a meaning of their own in it:

    allocate, of a PER_LANE buffer    each thread has a copy, which starts at the operator's identity
    load, of a PER_LANE buffer        the copies of a whole warp, combined; only the first lane may use it
    allocate, of a PER_BLOCK buffer   each block has a copy, likewise
    atomic                            on one of the task's `sums`, a sum that does not depend on the order
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from adcc.ir.builder import Builder
from adcc.ir.messages import literal
from adcc.ir.nodes import Block, Buffer, Const, Kernel, Message, Role, Stmt, Value, const
from adcc.ir.ops import OPS
from adcc.ir.rewrite import Recomputer, loop_bounds
from adcc.ir.survey import Survey
from adcc.ir.types import I64
from adcc.offload.cost import trip_count

WARP, BLOCK = 32, 256
LONG_FOR_ONE_THREAD = 10_000
_BLOCKS_FOR_UNKNOWN_SIZE = 1024
_ONE_THREAD = "one-thread"
_OWN = Role.TEMPORARY, Role.PER_BLOCK


class Reduction(NamedTuple):
    """After the loop, each block combines its threads' copies of `own` into its row of `partials`."""

    own: Buffer
    partials: Buffer
    operator: str


@dataclass(frozen=True, eq=False)
class Task:
    """`blocks`, `serial_trips` and the sizes of temporaries follow from the kernel's parameters alone.

    `sums` are temporaries that must be cleared first. A temporary lives until the end of the stage. The parts of the
    `epilogue` each end in a parallel loop, which every block runs by itself once all its threads have come that far.
    """

    body: Block
    blocks: Value
    threads: int
    reductions: tuple[Reduction, ...] = ()
    sums: tuple[Buffer, ...] = ()
    epilogue: tuple[Block, ...] = ()
    serial_loop: Stmt | None = None
    serial_trips: Value | None = None

    def walk(self) -> Iterator[Stmt]:
        return (stmt for part in (self.body, *self.epilogue) for stmt in part.walk())

    @property
    def temporaries(self) -> list[Buffer]:
        used = [stmt.target for stmt in self.walk() if stmt.buffer and stmt.buffer.role is Role.TEMPORARY]
        return list(dict.fromkeys([*used, *(reduction.partials for reduction in self.reductions)]))

    @property
    def has_growing_stack(self) -> bool:
        return has_growing_stack(self.body)


@dataclass(frozen=True)
class DeviceKernel:
    kernel: Kernel
    stages: tuple[tuple[Task, ...], ...]

    def tasks(self) -> Iterator[Task]:
        return (task for stage in self.stages for task in stage)

    @property
    def flattened(self) -> Kernel:
        """With a stage for each task, for dumps."""
        return replace(self.kernel, stages=tuple(part for task in self.tasks() for part in (task.body, *task.epilogue)))

    def serial_loops(self) -> list[Stmt]:
        """Those that run on one thread, whatever the arguments and the data are."""
        return [task.serial_loop for task in self.tasks() if task.serial_loop in task.body.stmts]

    def float_atomics(self) -> list[Stmt]:
        """The updates whose rounding depends on the order in which threads arrive."""
        atomics = (stmt for stmt in self.flattened.walk() if stmt.op == "atomic" and stmt.operator in ("add", "mul"))
        return [stmt for stmt in atomics if stmt.target.dtype.is_float and stmt.target.role not in _OWN]


def has_growing_stack(block: Block) -> bool:
    return any(stmt.op == "save" and not stmt.target.shape for stmt in block.walk())


def iterations(b: Builder, loop: Stmt, survey: Survey) -> Value | None:
    """The number of them, if the host can tell it."""
    bounds = [(start, stop) for _, start, stop in loop_bounds(loop)]
    if not all(survey.host_knows(end) for ends in bounds for end in ends):
        return None
    rebuilt = Recomputer(b)
    return b.reduce("mul", (trip_count(b, rebuilt[start], rebuilt[stop]) for start, stop in bounds), const(1, I64))


def grid(b: Builder, count: Value | None, most_blocks: int, least_blocks: int = 0) -> tuple[Value, int]:
    """Blocks and threads. They depend on the problem's size alone, never on the device, so neither do the results."""
    if count is None:
        return const(min(most_blocks, _BLOCKS_FOR_UNKNOWN_SIZE), I64), BLOCK
    threads = min(BLOCK, max(-(-count.value // WARP), 1) * WARP) if isinstance(count, Const) else BLOCK
    blocks = b.op("floordiv", b.op("add", count, threads - 1), threads)
    return b.op("min", b.op("max", blocks, least_blocks), most_blocks), threads


def serial_task(stage: Block) -> Task:
    """It is not launched at all if the kernel's arguments rule out everything that it does."""
    b, survey = Builder(), Survey(stage)
    effects = [stmt for stmt in stage.stmts if stmt.op not in OPS and stmt.op != "load"]
    blocks: Value = const(bool(effects), I64)
    if len(effects) == 1 and effects[0].op == "if" and not effects[0].blocks[1].stmts:
        condition = effects[0].args[0]
        blocks = b.cast(Recomputer(b)[condition], I64) if survey.host_knows(condition) else blocks
    loop = next((stmt for stmt in stage.walk() if stmt.order.conflicts), None)
    if any(stmt.op == "check" and stmt.message.code == _ONE_THREAD for stmt in stage.walk()):
        loop = None  # only the device knows whether it runs, and warns then
    return Task(stage, blocks, 1, serial_loop=loop, serial_trips=_nested_trips(b, loop, survey) if loop else None)


def on_one_thread(loop: Stmt) -> Message:
    remedy = "write the results to a field that the loop does not read, or run this program on the CPU"
    return Message(
        "warning", _ONE_THREAD, literal(f"this loop runs on one GPU thread: {loop.order.conflicts[0]}"), remedy
    )


def _nested_trips(b: Builder, loop: Stmt, survey: Survey) -> Value | None:
    trips = iterations(b, loop, survey)
    inner = [stmt for stmt in loop.body.stmts if stmt.op not in OPS]
    if trips is not None and len(inner) == 1 and inner[0].op == "for":
        return b.op("mul", trips, _nested_trips(b, inner[0], survey) or 1)
    return trips
