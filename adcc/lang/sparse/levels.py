"""The tree of a layout, and the memory that belongs to its levels.

A pointer level has a `Pool` of blocks, and a table with an entry for each of its cells: the slot of the cell's block,
0 if it has none, or minus the slot if the block is *resting*, which is inactive and holds zeros. Whatever lies under
the pointer has one row for each slot. Row 0 stays zero, so a read needs no branch.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Literal
from weakref import WeakValueDictionary

import numpy as np

from adcc.ir.types import I32, U8, DType
from adcc.lang.container import allocate
from adcc.parse.trace import error
from adcc.runtime import memory
from adcc.runtime.arch import backend_for
from adcc.runtime.config import settings
from adcc.runtime.storage import Storage
from adcc.tape.context import current

Kind = Literal["dense", "pointer", "bitmasked", "dynamic"]
FREE, ACTIVE, RESTING = range(3)  # the states of a slot

_CELLS_PER_GB = 1 << 26  # at 16 bytes for a cell
_MOST_CELLS = 1 << 30  # so that an i32 can count them
_LARGEST_TABLE = 1 << 16  # a pointer level with more cells in one block of its parent is split in several
_SPLIT_TABLE = 1 << 10
_LARGEST_UNPOOLED_LISTS = 1 << 22
_POOL_STATE = ("top", "used", "state", "spare", "origin")
_numbers = itertools.count()


class Level:
    """`factors` divide each cell of the level `above` further, by axis. `shape` leaves out a list's padding."""

    def __init__(self, above: Level | None = None, kind: Kind = "dense", factors: Mapping[int, int] = {}) -> None:
        self.above, self.kind, self.factors = above, kind, dict(factors)
        self.path: tuple[Level, ...] = (*above.path, self) if above else (self,)
        self.axes = sorted({axis for level in self.path for axis in level.factors})
        self.extents = {a: math.prod(level.factors.get(a, 1) for level in self.path) for a in self.axes}
        sizes = dict(zip(above.axes, above.shape, strict=True)) if above else {}
        self.shape: tuple[int, ...] = tuple([sizes.get(axis, 1) * self.factors.get(axis, 1) for axis in self.axes])
        self.sparse = tuple([level for level in self.path if level.kind != "dense"])
        self.pointers = tuple([level for level in self.path if level.kind == "pointer"])
        self.owner = self.pointers[-1] if self.pointers else None
        self.lists = above  # of a dynamic level: the one that has a cell for each list
        self._children: WeakValueDictionary[int, Level] = WeakValueDictionary()
        self._grids: WeakValueDictionary[int, Grid] = WeakValueDictionary()
        if above:
            above._children[next(_numbers)] = self

    def __repr__(self) -> str:
        return f"{self.kind}{len(self.path) - 1}"

    def __reduce__(self) -> Any:
        if self is ROOT:
            return "ROOT"
        state = {name: value for name, value in vars(self).items() if name in ("shape", "lists", "marks", "_kept")}
        if "pool" in vars(self):
            state["_kept"] = {name: _contents(getattr(self.pool, name)) for name in _POOL_STATE}
        return Level, (self.above, self.kind, self.factors), state

    def divided(self, kind: Kind, factors: Mapping[int, int]) -> Level:
        """A level under this one, perhaps through others that programs never see."""
        if kind == "dynamic":
            return self._with_lists(*next(iter(factors.items())))
        if kind == "pointer" and self.cells_in(self.owner) * math.prod(factors.values()) > _LARGEST_TABLE:
            most = round(_SPLIT_TABLE ** (1 / len(factors)))
            inner = {axis: max(d for d in range(1, most + 1) if n % d == 0) for axis, n in factors.items()}
            if 1 < math.prod(inner.values()) < math.prod(factors.values()):
                return Level(self.divided(kind, {a: n // inner[a] for a, n in factors.items()}), kind, inner)
        return Level(self, kind, factors)

    def _with_lists(self, axis: int, length: int) -> Level:
        """Lists that could be large lie in chunks, which are the blocks of a pointer level."""
        if not self.owner and self.cells_in(None) * length <= _LARGEST_UNPOOLED_LISTS:
            return Level(self, "dynamic", {axis: length})
        chunk = min(max(32, 1 << length.bit_length() // 2), length)
        level = Level(Level(self, "pointer", {axis: -(-length // chunk)}), "dynamic", {axis: chunk})
        level.shape, level.lists = Level(self, "dense", {axis: length}).shape, self
        return level

    @property
    def list_axis(self) -> int:
        """Of a dynamic level: which of a cell's indices is its position in its list."""
        return self.axes.index(*self.factors)

    def extents_in(self, outer: Level | None) -> list[int]:
        """Within one cell of a level above it."""
        return [extent // (outer.extents.get(axis, 1) if outer else 1) for axis, extent in self.extents.items()]

    def cells_in(self, outer: Level | None) -> int:
        return math.prod(self.extents_in(outer))

    def subtree(self) -> Iterator[Level]:
        """Each level comes before those under it."""
        yield self
        for child in list(self._children.values()):
            yield from child.subtree()

    def fields(self) -> list[Grid]:
        """Those at this level and under it."""
        return [grid for level in self.subtree() for grid in list(level._grids.values()) if grid.is_field]

    @property
    def has_derivatives(self) -> bool:
        """Python finds a gradient by its cell, so blocks that may hold one cannot simply go to other cells."""
        return any(grid.channels for grid in self.fields())

    @cached_property
    def pool(self) -> Pool:
        pool = Pool(self)
        for name, contents in vars(self).pop("_kept", {}).items():
            _fill(getattr(pool, name), contents)
            pool.peak.values[...] = pool.top.values[None]
        return pool

    @cached_property
    def marks(self) -> Grid:
        """A pointer level's table, a bitmasked one's mask, or the lengths of a dynamic one's lists."""
        assert self.above and self.lists
        if self.kind == "dynamic":
            return Grid(self.lists, I32, f"{self}.length")
        if self.kind == "bitmasked":
            return Grid(self, U8, f"{self}.mask")
        return Grid(self, I32, f"{self}.table", is_table=True)

    @cached_property
    def wanted(self) -> Grid:
        """Which of a pointer level's cells the next loop will write to, or how much it will append to each list."""
        is_table, level = self.kind == "pointer", self.marks.level
        return Grid(level, U8 if is_table else I32, f"{self}.wanted", is_table=is_table)

    @cached_property
    def listed(self) -> Grid:
        """Which cells were active when a loop that changes this began."""
        return Grid(self, U8, f"{self}.listed")


ROOT = Level()


class Grid:
    """An element for each cell of a level. Under a pointer level, its `block`, it is indexed by slot and cell."""

    def __init__(
        self,
        level: Level,
        dtype: DType,
        name: str,
        element_shape: tuple[int, ...] = (),
        *,
        is_field: bool = False,
        is_table: bool = False,
    ) -> None:
        self.level, self.dtype, self.name, self.element_shape = level, dtype, name, element_shape
        self.is_field = is_field
        self.block = level.above.owner if is_table and level.above else level.owner
        self.cells = level.cells_in(self.block)
        self.channels: set[int] = set()
        self.stops_gradient, self.offset = False, (0,) * len(level.axes)
        level._grids[next(_numbers)] = self

    @cached_property
    def storage(self) -> Storage:
        if self.block:
            storage = self.block.pool.rows_of(self.dtype, self.cells, self.element_shape)
            self.block.pool.grids[id(storage)] = self
        else:
            storage = allocate(self.dtype, tuple(self.level.extents.values()), self.element_shape, planar=True)
        storage.name, storage.is_bookkeeping = self.name, not self.is_field
        storage.stops_gradient = self.stops_gradient
        for channel in self.channels:
            storage.channel(channel)
        _fill(storage, vars(self).pop("_kept", {}))
        return storage

    def __reduce__(self) -> Any:
        """Like the original, a copy gets its memory on first use, when its tree is complete."""
        state = {name: value for name, value in vars(self).items() if name != "storage"}
        if "storage" in vars(self):
            state |= {"_kept": _contents(self.storage), "name": self.storage.name}
        return Grid, (self.level, self.dtype, self.name), state


def _contents(storage: Storage) -> dict[int, np.ndarray]:
    if current() is not None:
        raise error("cut-gradient", "a sparse field cannot be copied on a tape", "copy it before the tape")
    return {c: memory.to_host(memory.in_use(array)) for c, array in enumerate(storage.channels) if array is not None}


def _fill(storage: Storage, contents: Mapping[int, np.ndarray]) -> None:
    for channel, rows in contents.items():
        if storage.pool and len(rows) > storage.values.shape[0]:
            message = "this copy of a sparse field has more blocks than there is room for"
            raise error("out-of-room", message, "pass a larger `device_memory_GB` to `ti.init`")
        storage.channel(channel)[slice(len(rows)) if storage.pool else ...] = rows


class Pool:
    """The blocks of one pointer level. Slots up to `top` have been handed out, and `used` of them still are.

    The next one is `spare[used]`, or `used + 1` where that is 0. `origin` has each slot's cell.
    `peak` is the highest `top` ever, and nothing puts it back. `limit`, unless it is 0, stands in for `rows`.
    """

    def __init__(self, level: Level) -> None:
        self.level = level
        gigabytes = settings.options.sparse_memory or (1 if settings.options.arch == "cpu" else 0.25)
        inside = [other for other in level.subtree() if level in other.pointers[-2:]]
        largest = max(other.cells_in(level) for other in inside if other.owner is level or other.kind == "pointer")
        self.rows = 1 + min(level.cells_in(None), max(min(int(gigabytes * _CELLS_PER_GB), _MOST_CELLS) // largest, 1))
        self.grids: WeakValueDictionary[int, Grid] = WeakValueDictionary()  # by the identity of their storages
        backend = backend_for(settings.options.arch)
        self.peak = self._named("peak", Storage(backend.reserve(I32.numpy, (1,), (4,), lambda: 0)))
        self.used, self.top, self.limit = (self._named(n, Storage.allocate(I32, ())) for n in ("used", "top", "limit"))
        self.state = self._named("state", self.rows_of(U8, 1))
        self.spare = self._named("spare", self.rows_of(I32, 1))
        self.origin = self._named("origin", self.rows_of(I32, len(level.axes)))

    def _named(self, name: str, storage: Storage) -> Storage:
        storage.name, storage.is_bookkeeping = f"{self.level}.{name}", True
        return storage

    def rows_of(self, dtype: DType, cells: int, element_shape: tuple[int, ...] = ()) -> Storage:
        """Within a row, each component's cells lie together."""
        inner = [cells * math.prod(element_shape[k:]) for k in range(len(element_shape) + 1)]
        shape, strides = (self.rows, cells, *element_shape), [inner[0], 1, *inner[1:]]
        peak, top, limit = self.peak.values, self.top.values, self.limit.values

        def rows() -> int:  # the top is ahead of the peak only after a failure
            return max(peak.item((0,)) + 1, 0 if memory.on_device(peak) else max(top.item() + 1, limit.item()))

        try:
            in_bytes = [stride * dtype.numpy.itemsize for stride in strides]
            storage = Storage(backend_for(settings.options.arch).reserve(dtype.numpy, shape, in_bytes, rows))
        except (MemoryError, OSError, OverflowError):
            message = f"there is no memory for {self.rows - 1:,} blocks of {cells:,} cells"
            raise error("too-large", message, "pass a smaller `device_memory_GB` to `ti.init`") from None
        storage.pool = self
        return storage

    def cell_at(self, storage: Storage, index: Sequence[int]) -> Sequence[int]:
        if (grid := self.grids.get(id(storage))) is None:
            return index
        origin = dict(zip(self.level.axes, self.origin.values[index[0]], strict=True))
        extents = grid.level.extents_in(self.level)
        parts = zip(grid.level.axes, extents, np.unravel_index(index[1], extents), grid.offset, strict=True)
        return [*(int(origin.get(axis, 0) * n + digit + start) for axis, n, digit, start in parts), *index[2:]]

    @contextmanager
    def narrowed(self, storages: Iterable[Storage]) -> Iterator[None]:
        """With room for what a small change of the inputs may activate."""
        if self.limit.values.item():  # it is narrowed already
            yield
            return
        storages, peak = list(storages), self.peak.values.item(0)
        self.limit.values[...] = rows = min(2 * peak + 16, self.rows)
        for storage in storages:
            _show_rows(storage, rows)
        try:
            yield
        finally:
            # Replays overwrite the peak, and may leave values in rows that the program never used.
            self.peak.values[0] = peak = max(peak, self.peak.values.item(0))
            self.limit.values[...] = 0
            for storage in storages:
                _show_rows(storage, None)
                for array in storage.channels:
                    if array is not None and memory.reservation(array):
                        array[peak + 1 : rows] = 0


def _show_rows(storage: Storage, rows: int | None) -> None:
    for channel, array in enumerate(storage.channels):
        if array is not None and (reserved := memory.reservation(array)):
            storage.channels[channel] = reserved.whole()[:rows]
    storage.values, storage.dirty = storage.channel(0), None
