"""`deactivate_all`, as a program: on a tape it is a write like any other."""

from __future__ import annotations

from functools import partial
from weakref import WeakKeyDictionary

from adcc.ir.builder import Builder
from adcc.ir.nodes import DUAL, GRAD, Kernel, Value
from adcc.lang.sparse.levels import ACTIVE, FREE, RESTING, Grid, Level
from adcc.lang.sparse.tables import ZERO, Point, Tables
from adcc.lang.sparse.virtual import Buffers
from adcc.parse.trace import caller_span
from adcc.runtime import memory
from adcc.runtime.log import Origin
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.tape.context import current

_FEW_BLOCKS = 1024
_programs: WeakKeyDictionary[Level, dict[object, Program]] = WeakKeyDictionary()


def deactivate_all(top: Level) -> None:
    """Every sparse level from this one down."""
    levels = [level for level in top.subtree() if level.kind != "dense" and level.fields()]
    if not levels:
        return
    context = current()
    wiped = (level for level in levels if level.kind != "bitmasked")
    fields = list(dict.fromkeys(grid for level in wiped for grid in level.fields()))
    derived = [grid for grid in fields if grid.channels]
    frees, is_taped = _may_free(derived), context is not None and not (context.in_custom or context.is_off_tape)
    channels = (0, GRAD, DUAL) if frees else (0,) if is_taped else (0, GRAD)
    known = _programs.setdefault(top, {})
    key = frees, channels, *map(id, levels), *((id(grid.storage), *grid.channels) for grid in fields)
    if key not in known:
        known[key] = _program(levels, fields, channels, frees=frees)
    known[key].launch(())


def _may_free(derived: list[Grid]) -> bool:
    """Python finds a gradient by its cell. So a block that may yet get one rests, and keeps its slot."""
    context, pools = current(), {grid.block.pool for grid in derived if grid.block}
    if context is not None and not context.is_off_tape:
        return not derived or not (context.in_custom or any(grid.storage in context.storages for grid in derived))
    if not pools:
        return not derived
    # A chain of `grad` calls may come back past this, and must be refused if slots were freed. So that is rare.
    tops = {pool: pool.top.values.item(()) for pool in pools}
    active = sum(int((memory.to_host(pool.state.values[: top + 1]) == ACTIVE).sum()) for pool, top in tops.items())
    return sum(tops.values()) > 2 * active + _FEW_BLOCKS


def _program(levels: list[Level], fields: list[Grid], channels: tuple[int, ...], *, frees: bool) -> Program:
    b, buffers = Builder(), Buffers()
    b.span, tables = caller_span(), Tables(b, buffers)

    def clear(grids: list[Grid], at: Point, _: object) -> None:
        for grid in grids:
            tables.zero(grid, at, channels)

    def rest(table: Grid, at: Point, _: object) -> None:
        b.store(tables.of(table), at, b.op("neg", b.op("abs", b.load(tables.of(table), at))))

    def forget(level: Level, slot: Value) -> None:
        state = level.pool.state
        if not frees:
            is_active = b.op("eq", tables.load(state, slot, ZERO), ACTIVE)
            b.branch(is_active, partial(tables.store, state, (slot, ZERO), RESTING))
        else:
            tables.store(state, (slot, ZERO), FREE)
            tables.store(level.pool.spare, (b.op("sub", slot, 1), ZERO), 0)

    pointers = [level for level in levels if level.kind == "pointer"]
    alike: dict[object, list[Grid]] = {}
    for grid in (*fields, *(level.marks for level in levels if frees or level.kind != "pointer")):
        alike.setdefault((grid.block, *grid.level.extents.items()), []).append(grid)
    for grids in alike.values():
        tables.each(grids[0], partial(clear, grids))
    for level in pointers:
        if not frees:
            tables.each(level.marks, partial(rest, level.marks))
        b.parallel([tables.slots(level)], partial(forget, level), ["slot"])
    for level in pointers if frees else ():
        tables.store(level.pool.used, (), 0)
        tables.store(level.pool.top, (), 0)
    program = program_of(Kernel("deactivate_all", (), tuple(buffers.values()), (b.finish(),), b.span), buffers)
    program.origin = Origin(clears="some" if frees else "all")
    return program


def program_of(kernel: Kernel, buffers: Buffers) -> Program:
    return Program(kernel, {buffer: key for key, buffer in buffers.items() if isinstance(key, Storage)})
