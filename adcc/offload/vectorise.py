"""Chooses the axis of a parallel loop that runs in vector lanes, and how many lanes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from adcc.ir.builder import Builder
from adcc.ir.effects import ACCESSES, LOOPS, SERIAL_LOOPS, STACK_ACCESSES
from adcc.ir.nodes import Block, Buffer, Const, Lanes, Stmt, Value
from adcc.ir.ops import ELEMENTARY, OPS
from adcc.ir.rewrite import Rewriter, free_values, loop_bounds, nest_loops
from adcc.ir.stages import parallel_loop
from adcc.ir.types import F16
from adcc.offload.cost import statement_cost
from adcc.offload.uniformity import Uniformity

_SHORTEST_VECTOR_AXIS = 5
_MOST_LANES = 64
_LONGEST_WIDENED_LOG = 256  # trips, so that it stays in the cache
_FEWEST_WIDENED_TRIPS = 256
_MOST_WIDENED_STATEMENTS = 800  # times the registers for each value, to keep compile time down


def static_trips(start: Value, stop: Value) -> int | None:
    return max(stop.value - start.value, 0) if isinstance(start, Const) and isinstance(stop, Const) else None


def arrange_axes(stage: Block) -> Block:
    """Puts last the axis along which most accesses are contiguous, and makes short axes after it serial loops."""
    loop = parallel_loop(stage)
    if loop is None or len(loop.body.params) == 1:
        return stage
    axes = loop_bounds(loop)
    is_long = [(static_trips(start, stop) or _SHORTEST_VECTOR_AXIS) >= _SHORTEST_VECTOR_AXIS for _, start, stop in axes]
    best = max(range(len(axes)), key=lambda k: (is_long[k], _contiguous_accesses(loop.body, axes[k][0]), k))
    if best == len(axes) - 1:
        return stage
    inner = [axes[k] for k in range(best + 1, len(axes)) if not is_long[k]]
    outer = [*(axis for axis in axes if axis not in inner and axis is not axes[best]), axes[best]]
    copier = Rewriter()
    copier.prelude(stage)

    def ends(group: list[tuple[Value, Value, Value]]) -> list[tuple[Value, Value]]:
        return [(copier[start], copier[stop]) for _, start, stop in group]

    def body(*indices: Value) -> None:
        copier.bind([index for index, _, _ in outer + inner], indices)
        copier.block(loop.body)

    def iteration(*indices: Value) -> None:
        nest_loops(copier.b, ends(inner), [index.name for index, _, _ in inner], partial(body, *indices))

    copier.b.parallel(ends(outer), iteration, [index.name for index, _, _ in outer]).note = loop.note
    return copier.b.finish()


def vector_nest(b: Builder, width: int, bounds: Sequence[tuple[Value, Value]], body: Callable[..., None]) -> None:
    """Serial loops around `body(*indices)`, with the last in lanes."""

    def row(*outer: Value) -> None:
        trips = static_trips(*bounds[-1])
        lanes = Lanes(width, trips is not None and trips % width == 0)
        b.region("lanes", bounds[-1], [Value(bounds[-1][0].dtype, "k")], partial(body, *outer), lanes)

    if bounds:
        nest_loops(b, bounds[:-1], ["k"] * len(bounds), row)
    else:
        body()


def element_strides(buffer: Buffer) -> list[int | None]:
    """The step in memory along each axis; None where it is known only at run time."""
    if buffer.strides is not None:
        return list(buffer.strides)
    strides: list[int | None] = []
    step: int | None = 1
    for extent in reversed(buffer.shape):
        strides.insert(0, step)
        step = step * extent.value if step is not None and isinstance(extent, Const) else None
    return strides


def memory_stride(access: Stmt, uniformity: Uniformity, *, usual: bool = False) -> int | None:
    """The step in memory from each lane's element to the next, if it is a constant."""
    total = 0
    for index, stride in zip(access.indices, element_strides(access.target), strict=True):
        step = uniformity.usual_stride(index) if usual else uniformity.stride(index)
        if step is None or (step and stride is None):
            return None
        total += step * (stride or 0)
    return total


def _contiguous_accesses(body: Block, index: Value) -> int:
    uniformity = Uniformity(body, index)
    return sum(stmt.op in ACCESSES and memory_stride(stmt, uniformity, usual=True) == 1 for stmt in body.walk())


def choose_width(loop: Stmt, uniformity: Uniformity, vector_bits: int) -> tuple[int, str]:
    """The number of lanes, and the reason if it is 1."""
    stmts = list(loop.body.walk())
    dtypes = {value.dtype for stmt in stmts for value in (*stmt.args, *stmt.results)}
    if any(stmt.op == "lanes" for stmt in stmts):
        return 1, "memory is contiguous along its inner loops, which are vectorised instead"
    if any(stmt.op == "print" for stmt in stmts):
        return 1, "it prints"
    if F16 in dtypes:
        return 1, "it computes in f16"
    if any(stmt.op in STACK_ACCESSES and uniformity.varies(stmt.args[0]) for stmt in stmts):
        return 1, "iterations log different numbers of values"
    if any(stmt.op == "accumulate" and stmt.results for stmt in stmts):
        return 1, "it uses what an atomic returns"
    scattered = sum(stmt.op in ACCESSES and memory_stride(stmt, uniformity, usual=True) is None for stmt in stmts)
    arithmetic = sum(statement_cost(stmt) for stmt in stmts if stmt.op in OPS)
    if scattered > arithmetic or _scatters_in_ragged_loops(loop, uniformity):
        return 1, "it does little but follow indices"
    width = register_lanes(loop, vector_bits)
    _, start, stop = loop_bounds(loop)[-1]
    trips = static_trips(start, stop)
    for _ in range(_registers_for_a_value(loop, uniformity, vector_bits).bit_length() - 1):
        wastes_little = -trips % (2 * width) <= -trips % width + trips // 8 if trips else not _
        width *= 2 if wastes_little and width < _MOST_LANES else 1
    while trips is not None and width > 1 and width // 2 >= trips:
        width //= 2
    return width, "it has one iteration"


def _scatters_in_ragged_loops(loop: Stmt, uniformity: Uniformity) -> bool:
    """Where lanes make different numbers of trips, and each walks through memory of its own, few operations gain."""
    ragged = (stmt for stmt in loop.body.walk() if stmt.op in SERIAL_LOOPS and uniformity.diverges(stmt))
    stmts = {stmt for inner in ragged for stmt in inner.body.walk()}
    scattered = [s for s in stmts if s.op in ACCESSES and memory_stride(s, uniformity, usual=True) is None]
    writes = sum(stmt.op != "load" for stmt in scattered)
    saved = sum(statement_cost(stmt) for stmt in stmts if stmt.op in OPS)
    return bool(writes) and 3 * len(scattered) + 4 * writes > saved


def register_lanes(loop: Stmt, vector_bits: int) -> int:
    """How many of the loop's widest floats a register holds."""
    dtypes = {value.dtype for stmt in loop.body.walk() for value in (*stmt.args, *stmt.results)}
    return vector_bits // max([32, *(dtype.bits for dtype in dtypes if dtype.is_float)])


def _registers_for_a_value(loop: Stmt, uniformity: Uniformity, vector_bits: int) -> int:
    """Several, where inner loops would otherwise wait for what they carry, or sum across the lanes on every trip."""
    stmts = list(loop.body.walk())
    loops = [stmt for stmt in stmts if stmt.op in LOOPS]
    if not loops:
        return _registers_in_a_flat_loop(loop, stmts, uniformity)
    inside = [stmt for inner in loops for stmt in inner.body.walk()]
    strides = {memory_stride(stmt, uniformity, usual=True) for stmt in inside if stmt.op in ACCESSES}
    sums_lanes = any(stmt.op == "accumulate" and not uniformity.varies(*stmt.indices) for stmt in inside)
    sides = (side for stmt in stmts if stmt.op == "if" and uniformity.varies(*stmt.args) for side in stmt.blocks)
    has_idle_lanes = any(map(uniformity.diverges, loops)) or any(s.op in LOOPS for side in sides for s in side.walk())
    if has_idle_lanes or not strides <= {0, 1}:
        return 1 + sums_lanes
    live = max(_live_floats(inner, uniformity) for inner in loops)
    registers = 32 if vector_bits == 512 else 16
    logs = [
        inner.op == "for" and static_trips(*inner.args[:2])
        for inner in loops
        if any(stmt.op == "save" for stmt in inner.body.stmts)
    ]
    count = 4 if all(trips and trips <= _LONGEST_WIDENED_LOG for trips in logs) else 2
    while count > 1 and (count * live > registers or count * len(stmts) > _MOST_WIDENED_STATEMENTS):
        count //= 2
    return max(count, 1 + sums_lanes)


def _registers_in_a_flat_loop(loop: Stmt, stmts: Sequence[Stmt], uniformity: Uniformity) -> int:
    """Several for a short body, since the processor alone overlaps too few trips of a slow function or a reduction."""
    trips = static_trips(*loop_bounds(loop)[-1][1:])
    strides = [(stmt.op, memory_stride(stmt, uniformity)) for stmt in stmts if stmt.op in ACCESSES]
    if 8 * len(stmts) > _MOST_WIDENED_STATEMENTS or any(stride not in (0, 1) for _, stride in strides):
        return 1
    if trips is not None and trips < _FEWEST_WIDENED_TRIPS:
        return 1
    if ("accumulate", 0) in strides or any(stmt.op in ELEMENTARY or stmt.op == "sqrt" for stmt in stmts):
        return 4
    return 1 if trips is None else 2


def _live_floats(loop: Stmt, uniformity: Uniformity) -> int:
    """The vectors that stay in registers from trip to trip, and two for the work in hand."""
    kept = [*loop.body.params, *(value for value in free_values(loop.body) if value.stmt and value.stmt.op != "load")]
    return 2 + sum(value.dtype.is_float and uniformity.varies(value) for value in kept)
