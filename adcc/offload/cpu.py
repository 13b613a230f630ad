"""Offload for the CPU, pass by pass."""

from __future__ import annotations

from adcc.ir.builder import Builder
from adcc.ir.nodes import Block, Kernel
from adcc.ir.powers import unroll_powers
from adcc.ir.prune import prune
from adcc.ir.rewrite import map_stages
from adcc.ir.sequentialise import sequentialise
from adcc.ir.stages import parallel_loop
from adcc.ir.survey import Site, Survey
from adcc.offload.bounds import insert_checks
from adcc.offload.distribute import distribute
from adcc.offload.gather import scatter_to_gather
from adcc.offload.hoist import hoist_invariants
from adcc.offload.inner_lanes import vectorise_inner_loops
from adcc.offload.lower import count_from_constants, decide_branches, drop_derivative_marks
from adcc.offload.partition import partition
from adcc.offload.plan import Machine
from adcc.offload.sink import sink_accumulations
from adcc.offload.vectorise import arrange_axes


def offload(kernel: Kernel, machine: Machine, *, check_indices: bool = True) -> Kernel:
    """Stages stay one for one, since the tape runs them one at a time."""

    def offload_stage(stage: Block) -> Block:
        stage = insert_checks(unroll_powers(drop_derivative_marks(stage)), indices=check_indices)
        b = Builder()
        for task in scatter_to_gather(sequentialise(stage)):
            task = sink_accumulations(arrange_axes(task))
            task = sequentialise(decide_branches(task))
            if (rebased := count_from_constants(task)) is not task:
                task = sequentialise(rebased, _involves_no_sum)
            task = hoist_invariants(task)
            if parallel_loop(task):
                partition(b, vectorise_inner_loops(task, machine.vector_bits), machine)
            else:
                distribute(b, task, machine)
        return prune(b.finish())

    return map_stages(kernel, offload_stage)


def _involves_no_sum(survey: Survey, a: Site, b: Site) -> bool:
    """New counters can hide what was proved, which matters only to the plan: it would put off such a sum."""
    return "accumulate" not in (a.stmt.op, b.stmt.op)
