"""What the host works out to launch a stage: each task's blocks, and where its temporaries lie in one workspace."""

from collections.abc import Sequence
from typing import NamedTuple

from adcc.ir.builder import Builder
from adcc.ir.nodes import FALSE, Block, Buffer, Value, const
from adcc.ir.rewrite import Speculator, free_values
from adcc.ir.types import I64, DType
from adcc.offload.cuda.tasks import LONG_FOR_ONE_THREAD, Task

_ALIGNMENT = 256


class Step(NamedTuple):
    """In bytes: the `offsets` of the task's temporaries, and each offset and size that must be `cleared` first."""

    task: Task
    blocks: Value
    offsets: list[Value]
    cleared: list[tuple[Value, Value]]
    is_long_for_one_thread: Value


class Plan(NamedTuple):
    """The `arithmetic` is pure, and computes the other values from the kernel's inputs."""

    arithmetic: Block
    workspace: Value
    steps: list[Step]

    def inputs(self, among: Sequence[Value]) -> list[Value]:
        """Those that it uses."""
        used = {*free_values(self.arithmetic), *(step.blocks for step in self.steps)}
        return [value for value in among if value in used]


def plan(tasks: Sequence[Task]) -> Plan:
    b, sums = Builder(), {buffer for task in tasks for buffer in task.sums}
    known = Speculator(b)
    places: dict[Buffer, tuple[Value, Value]] = {}
    workspace: Value = const(0, I64)
    for buffer in dict.fromkeys(buffer for task in tasks for buffer in task.temporaries):
        size: Value = const(_sum_bytes(buffer.dtype) if buffer in sums else buffer.dtype.numpy.itemsize, I64)
        for extent in buffer.shape:
            size = b.op("mul", size, b.op("max", b.cast(known[extent], I64), 0))
        places[buffer] = workspace, size
        workspace = b.op("add", workspace, b.op("and", b.op("add", size, _ALIGNMENT - 1), -_ALIGNMENT))
    steps = []
    for task in tasks:
        trips = task.serial_trips
        is_long = FALSE if trips is None else b.op("ge", known[trips], LONG_FOR_ONE_THREAD)
        offsets, cleared = [places[one][0] for one in task.temporaries], [places[one] for one in task.sums]
        steps.append(Step(task, known[task.blocks], offsets, cleared, is_long))
    return Plan(b.finish(), workspace, steps)


def _sum_bytes(dtype: DType) -> int:
    """Of a `Sum` in the prelude."""
    return 8 * (4 if dtype.bits == 64 else 3)
