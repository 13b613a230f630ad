"""The whole compiler, from the front end's IR to the IR that is emitted: each target's passes, in order."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from adcc.adjoint.overwrites import StageAdjoint, adjoint_kernel, differentiate
from adcc.adjoint.standalone import Standalone, standalone_adjoint
from adcc.adjoint.tangent import tangent
from adcc.compiler.options import Options
from adcc.ir.induction import count_trips
from adcc.ir.nodes import Block, Buffer, Kernel, Role
from adcc.ir.powers import unroll_powers
from adcc.ir.rewrite import map_stages
from adcc.ir.sequentialise import multiversion, sequentialise
from adcc.ir.simplify import simplify
from adcc.ir.stages import parallel_loop, split_stages
from adcc.offload.bounds import insert_checks, skip_bad_accesses
from adcc.offload.choices import split_chosen_indices
from adcc.offload.cuda.accumulations import map_to_grid
from adcc.offload.cuda.separate_sums import separate_sums
from adcc.offload.cuda.tasks import DeviceKernel
from adcc.offload.distribute import map_to_threads
from adcc.offload.gather import scatter_to_gather
from adcc.offload.hoist import hoist_invariants
from adcc.offload.inspection.sums import inspect_sums
from adcc.offload.inspection.versions import Policy, inspect_at_launch
from adcc.offload.lower import count_from_constants, decide_branches, drop_derivative_marks
from adcc.offload.recurrences import carry_recurrences
from adcc.offload.sink import sink_accumulations
from adcc.offload.tuning import Tuning
from adcc.offload.vectorise import arrange_axes


class Variant(NamedTuple):
    """What to compile: "forward", "adjoint" (for a tape) or "standalone" (for `kernel.grad()`).

    With `duals`, the code also carries the tangents of those buffers and of scratch cells. An adjoint passes gradients
    through the `followed` buffers, which declare none, and finds memory as the adjoint for `saved_for` would need it.
    """

    direction: str = "forward"
    duals: frozenset[Buffer] | None = None
    followed: frozenset[Buffer] = frozenset()
    saved_for: frozenset[Buffer] = frozenset()


class Context(NamedTuple):
    options: Options
    variant: Variant = Variant()
    vector_bits: int = 0


@dataclass(frozen=True)
class Unit:
    """What one pass hands to the next. A stage may be split into several `tasks`, which the tape runs as one.

    `alike` has, by stage, what `StageAdjoint.by_iterations` gave. It only goes along until `test-at-launch`.
    """

    kernel: Kernel
    tasks: Sequence[Sequence[Block]] = ()
    device: DeviceKernel | None = None
    alike: Mapping[int, Block] = field(default_factory=dict)

    @property
    def stages(self) -> Sequence[Sequence[Block]]:
        return self.tasks or [[stage] for stage in self.kernel.stages]

    def split(self, transform: Callable[[Block], Iterable[Block]]) -> Unit:
        """Replaces each task with any number."""
        tasks = [[part for task in stage for part in transform(task)] for stage in self.stages]
        return replace(self.with_tasks(tasks), alike=self.alike)

    def with_tasks(self, tasks: Sequence[Sequence[Block]]) -> Unit:
        return Unit(replace(self.kernel, stages=tuple(task for stage in tasks for task in stage)), tasks)

    def map(self, transform: Callable[[Block], Block]) -> Unit:
        alike = {number: transform(task) for number, task in self.alike.items()}
        return replace(self.split(lambda task: [transform(task)]), alike=alike)

    def adjoints(self, followed: frozenset[Buffer]) -> list[StageAdjoint]:
        if followed not in self._adjoints:
            self._adjoints[followed] = [differentiate(stage, followed) for stage in self.kernel.stages]
        return self._adjoints[followed]

    @cached_property
    def _adjoints(self) -> dict[frozenset[Buffer], list[StageAdjoint]]:
        return {}

    @cached_property
    def standalone(self) -> Standalone:
        return standalone_adjoint(self.kernel)


Pass = Callable[[Unit, Context], Unit]


def _splitting(transform: Callable[[Block, Context], Iterable[Block]]) -> Pass:
    return lambda unit, context: unit.split(lambda task: transform(task, context))


def _each(transform: Callable[[Block], Block]) -> Pass:
    return lambda unit, _: unit.map(transform)


def _regrouping(transform: Callable[[Block], Iterable[Block]]) -> Pass:
    """For a pass that builds new loops over the same iterations, which therefore stay apart."""

    def parts(task: Block) -> Iterator[Block]:
        before = parallel_loop(task)
        for part in transform(task):
            if before and (after := parallel_loop(part)):
                after.attr = before.attr
            yield part

    return lambda unit, _: unit.split(parts)


def _skip_bad_accesses(unit: Unit, context: Context) -> Unit:
    return Unit(map_stages(unit.kernel, skip_bad_accesses)) if context.options.bounds == "warn" else unit


def _multiversion(unit: Unit, _: Context) -> Unit:
    stages = (version for stage in unit.kernel.stages for version in multiversion(stage))
    return Unit(replace(unit.kernel, stages=tuple(stages)))


def _adjoint(unit: Unit, context: Context) -> Unit:
    direction, _, followed, saved_for = context.variant
    if direction != "adjoint":
        return Unit(unit.standalone.kernel, unit.standalone.tasks) if direction == "standalone" else unit
    stages = [stage if followed == saved_for else stage.narrowed(followed) for stage in unit.adjoints(saved_for)]
    tasks = [stage.tasks for stage in reversed(stages)]
    alike = {k: task for k, stage in enumerate(reversed(stages)) if (task := stage.by_iterations(followed))}
    return Unit(adjoint_kernel(unit.kernel, tasks), tasks, alike=alike)


def _tangent(unit: Unit, context: Context) -> Unit:
    if (duals := context.variant.duals) is None:
        return unit

    def has_dual(root: Buffer) -> bool:
        return root in duals or (root.role is Role.SCRATCH and root.needs_grad)

    unit = unit.map(lambda task: tangent(task, has_dual))
    return replace(unit, kernel=replace(unit.kernel, name=f"{unit.kernel.name}.tangent"))


def _insert_checks(unit: Unit, context: Context) -> Unit:
    return unit.map(lambda task: insert_checks(task, indices=context.options.bounds == "error"))


def _test_at_launch(unit: Unit, context: Context) -> Unit:
    options = context.options
    policy = Policy.for_gpu() if options.arch == "cuda" else Policy.for_cpu(options.chunk_work)
    return unit.with_tasks(
        [
            [*stage[:-1], *inspect_at_launch(stage[-1], policy, unit.alike.get(number))]
            for number, stage in enumerate(unit.stages)
        ]
    )


def _map_to_threads(unit: Unit, context: Context) -> Unit:
    tuning = Tuning(context.vector_bits, context.options.deterministic, context.options.chunk_work)
    return Unit(replace(unit.kernel, stages=tuple(map_to_threads(tasks, tuning) for tasks in unit.stages)))


def _map_to_grid(unit: Unit, context: Context) -> Unit:
    stages = tuple(map_to_grid(tasks, deterministic=context.options.deterministic) for tasks in unit.stages)
    device = DeviceKernel(unit.kernel, stages)
    return Unit(device.flattened, device=device)


# Their product, the `ir` stage, is shared by all of a kernel's variants.
STAGING: dict[str, Pass] = {
    "skip-bad-accesses": _skip_bad_accesses,
    "simplify": _each(simplify),
    "count-trips": _each(count_trips),
    "split-stages": lambda unit, _: Unit(split_stages(unit.kernel)),
    "multiversion": _multiversion,
}
_SEQUENTIALISE = _splitting(lambda task, _: [sequentialise(task)])
_SHARED: dict[str, Pass] = {
    **STAGING,
    "adjoint": _adjoint,
    "tangent": _tangent,
    "drop-derivative-marks": _each(drop_derivative_marks),
    "unroll-powers": _each(unroll_powers),
    "insert-checks": _insert_checks,
    "sequentialise": _SEQUENTIALISE,
    "test-at-launch": _test_at_launch,
    "scatter-to-gather": _regrouping(scatter_to_gather),
    "arrange-axes": _regrouping(lambda task: [arrange_axes(task)]),
}
_SINKING: dict[str, Pass] = {
    "sink-accumulations": _each(sink_accumulations),
    "decide-branches": _each(decide_branches),
    "sequentialise-again": _SEQUENTIALISE,  # a condition that was dropped may have kept two iterations apart
}
PASSES: dict[str, dict[str, Pass]] = {
    "cpu": {
        **_SHARED,
        **_SINKING,
        "test-sums-at-launch": _splitting(lambda task, context: inspect_sums(task, context.options.chunk_work)),
        "count-from-constants": _each(count_from_constants),
        "hoist-invariants": _each(hoist_invariants),
        "split-chosen-indices": _each(split_chosen_indices),
        "carry-recurrences": _each(carry_recurrences),
        "map-to-threads": _map_to_threads,
    },
    "cuda": {
        **_SHARED,
        "separate-sums": _splitting(lambda task, _: separate_sums(task)),
        **_SINKING,
        "map-to-grid": _map_to_grid,
    },
}
