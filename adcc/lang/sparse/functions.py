"""`ti.activate` and the other operations on sparse levels. An index counts the level's own cells, from 0."""

from __future__ import annotations

from typing import Any

from adcc.ir.messages import literal
from adcc.ir.nodes import FALSE, TRUE, Message, Value
from adcc.ir.types import I32
from adcc.lang.sparse.levels import Level
from adcc.lang.sparse.tables import ONE, ZERO, components
from adcc.lang.sparse.virtual import Write, grid_buffer, level_buffer, write
from adcc.parse.cells import converted
from adcc.parse.memory import Memory, index_list, wrong_index_count
from adcc.parse.trace import Trace, current, error
from adcc.parse.values import Scalar, describe, leaves, to_index, to_value


def activate(node: Any, indices: Any) -> None:
    """Activates a cell, and those above it."""
    trace, level = _level_of(node, "activate")
    trace.builder.store(level_buffer(trace.buffers, level), _point(level, indices, len(level.axes)), TRUE)


def deactivate(node: Any, indices: Any) -> None:
    """Deactivates a cell, or empties a list. What lay under a pointer or in a list is zero afterwards."""
    trace, level = _level_of(node, "deactivate", ("pointer", "bitmasked", "dynamic"))
    point = _list_at(level, indices) if level.kind == "dynamic" else _point(level, indices, len(level.axes))
    if level.kind == "dynamic":
        point.insert(level.list_axis, ZERO)
    trace.builder.store(level_buffer(trace.buffers, level), point, FALSE)


def is_active(node: Any, indices: Any) -> Scalar:
    """1 or 0."""
    trace, level = _level_of(node, "is_active", ("pointer", "bitmasked", "dynamic"))
    found = trace.builder.load(level_buffer(trace.buffers, level), _point(level, indices, len(level.axes)))
    return Scalar(trace.builder.cast(found, I32))


def length(node: Any, indices: Any) -> Scalar:
    """Of one of a dynamic level's lists."""
    trace, level = _level_of(node, "length", ("dynamic",))
    return Scalar(trace.builder.load(grid_buffer(trace.buffers, level.marks), _list_at(level, indices)))


def append(node: Any, indices: Any, val: Any) -> Scalar:
    """Adds an item to one of a dynamic level's lists, and gives its position. `val` has a part for each field there."""
    trace, level = _level_of(node, "append", ("dynamic",))
    b, point, axis = trace.builder, _list_at(level, indices), level.list_axis
    grids = [grid for grid in level.fields() if grid.level is level]
    places, numbers = [(grid, part) for grid in grids for part in components(grid)], list(leaves(val))
    if len(numbers) != len(places):
        message = f"an item of this list has {len(places)} numbers, but {describe(val)} has {len(numbers)}"
        raise error("shape-mismatch", message, "append one value for all the fields that are placed in the list")
    values = [converted(to_value(number), grid.dtype) for number, (grid, _) in zip(numbers, places, strict=True)]
    position = b.exchange(grid_buffer(trace.buffers, level.marks), point, ONE, "add")
    name = literal(grids[0].storage.name or "the field")
    text = f"a list of `{name}` is full: it has room for {level.shape[axis]} items"
    b.check(b.op("lt", position, level.shape[axis]), Message("error", "out-of-room", text, "make the lists longer"))
    point.insert(axis, position)
    for (grid, component), value in zip(places, values, strict=True):
        write(b, grid_buffer(trace.buffers, grid), (*point, *component), value, Write.APPENDED)
    return Scalar(position)


class List:
    """What a field gives in a kernel for all its indices but that of a dynamic level."""

    _noun = "list"

    def __init__(self, node: Any, indices: list[Any]) -> None:
        self._node, self._indices = node, indices

    def append(self, val: Any) -> Scalar:
        return append(self._node, self._indices, val)

    def length(self) -> Scalar:
        return length(self._node, self._indices)

    def deactivate(self) -> None:
        deactivate(self._node, self._indices)


def _level_of(node: Any, name: str, kinds: tuple[str, ...] = ()) -> tuple[Trace, Level]:
    trace = current(f"`ti.{name}`")
    level = getattr(node.parent() if isinstance(node, Memory) and hasattr(node, "parent") else node, "_level", None)
    if level is None or (kinds and level.kind not in kinds):
        given = f"a {level.kind} level" if level else describe(node)
        wanted = " or ".join(kinds) or "sparse"
        raise error("type-mismatch", f"`ti.{name}` cannot take {given}", f"pass a {wanted} level of a layout")
    return trace, level


def _point(level: Level, indices: Any, count: int) -> list[Value]:
    given = index_list(indices)
    if len(given) != count:
        raise wrong_index_count(f"the {level.kind} level", count, len(given))
    return [to_index(index) for index in given]


def _list_at(level: Level, indices: Any) -> list[Value]:
    """An index for the lists' own axis is allowed, and means nothing."""
    given = index_list(indices)
    if len(given) == len(level.axes):
        del given[level.list_axis]
    return _point(level, given, len(level.axes) - 1)
