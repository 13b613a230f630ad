"""Offload for CUDA, pass by pass."""

from __future__ import annotations

from adcc.ir.nodes import Block, Kernel
from adcc.ir.powers import unroll_powers
from adcc.ir.sequentialise import sequentialise
from adcc.offload.bounds import insert_checks
from adcc.offload.cuda.accumulations import map_to_grid
from adcc.offload.cuda.scattered_stores import claim_gradients, is_scattered_store
from adcc.offload.cuda.tasks import DeviceKernel, Task
from adcc.offload.gather import scatter_to_gather
from adcc.offload.lower import decide_branches, drop_derivative_marks
from adcc.offload.sink import sink_accumulations
from adcc.offload.vectorise import arrange_axes

__all__ = ["DeviceKernel", "Task", "offload"]


def offload(kernel: Kernel, *, deterministic: bool, check_indices: bool = True) -> DeviceKernel:
    """Stages stay one for one, since the tape runs them one at a time. Each becomes any number of tasks."""
    tolerated = None if deterministic else is_scattered_store

    def offload_stage(stage: Block) -> tuple[Task, ...]:
        stage = sequentialise(
            insert_checks(unroll_powers(drop_derivative_marks(stage)), indices=check_indices), tolerated
        )
        tasks: list[Task] = []
        for part in scatter_to_gather(stage):
            part = sequentialise(decide_branches(sink_accumulations(arrange_axes(part))), tolerated)
            tasks += map_to_grid(claim_gradients(part), deterministic=deterministic)
        return tuple(tasks)

    return DeviceKernel(kernel, tuple(map(offload_stage, kernel.stages)))
