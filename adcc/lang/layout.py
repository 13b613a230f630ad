"""`ti.root.dense(...).place(...)`. A layout gives a field its shape and its sparsity; adcc arranges the memory."""

from __future__ import annotations

import enum
import math
from collections.abc import Container
from typing import Any, NoReturn

from adcc.ir.nodes import DUAL, GRAD, MAX_EXTENT
from adcc.lang import registry
from adcc.lang.container import integers
from adcc.lang.dtypes import ArgumentError
from adcc.lang.sparse.levels import ROOT, Kind, Level
from adcc.lang.sparse.virtual import space
from adcc.lang.sparse.wiping import deactivate_all
from adcc.parse.memory import IndexSpace
from adcc.parse.trace import active, error
from adcc.parse.values import describe

i, j, k, l = (0,), (1,), (2,), (3,)
ij, ik, il, jk, jl, kl = i + j, i + k, i + l, j + k, j + l, k + l
ijk, ijl, ikl, jkl, ijkl = ij + k, ij + l, ik + l, jk + l, ij + kl


def axes(*numbers: int) -> tuple[int, ...]:
    """Axes by number: `axes(0, 1)` is `ij`."""
    return numbers


class Layout(enum.Enum):
    AOS = 0
    SOA = 1


class SNode:
    """One level of a layout."""

    _noun = "level of a layout"

    def __init__(self, parent: SNode | None = None, level: Level | None = None, channels: Container[int] = ()) -> None:
        """The node of a field has its parent's level, and the field's `channels`."""
        self._parent, self._level, self._channels = parent, level or Level(), channels

    def __reduce_ex__(self, protocol: Any) -> Any:
        return "root" if self is root else super().__reduce_ex__(protocol)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._level.shape

    @property
    def ptr(self) -> SNode:
        """Programs ask `x.snode.ptr.has_adjoint()`."""
        return self

    def has_adjoint(self) -> bool:
        return GRAD in self._channels

    def has_dual(self) -> bool:
        return DUAL in self._channels

    def parent(self, n: int = 1) -> SNode | None:
        return self if n == 0 else self._parent and self._parent.parent(n - 1)

    def dense(self, axes: Any, dimensions: Any) -> SNode:
        """A level that divides each cell of this one further."""
        return self._divided("dense", axes, dimensions)

    def pointer(self, axes: Any, dimensions: Any) -> SNode:
        """The same, but a cell has memory only once something is written under it."""
        return self._divided("pointer", axes, dimensions)

    def bitmasked(self, axes: Any, dimensions: Any) -> SNode:
        """The same, but loops visit a cell only once something is written under it."""
        return self._divided("bitmasked", axes, dimensions)

    def dynamic(self, axis: Any, dimension: Any, chunk_size: Any = None) -> SNode:
        """A list in each cell of this level, of up to `dimension` items. `chunk_size` changes nothing."""
        return self._divided("dynamic", axis, dimension)

    def _divided(self, kind: Kind, axes: Any, dimensions: Any) -> SNode:
        numbers, sizes, level = integers(axes, "axes"), integers(dimensions, "shape"), self._level
        sizes = sizes * len(numbers) if len(sizes) == 1 else sizes
        if len(sizes) != len(numbers):
            message = f"{len(numbers)} axes are given {len(sizes)} extents"
            raise error("bad-shape", message, "give one extent for each axis", ArgumentError)
        if min(sizes, default=1) < 1:
            raise error("bad-shape", f"a field cannot have the shape {sizes}", "use positive extents", ArgumentError)
        if kind == "dynamic" and (len(numbers) != 1 or numbers[0] in level.axes):
            message = "a dynamic level needs one axis, which no level above it uses"
            raise error("bad-shape", message, "write `dense(ti.i, n).dynamic(ti.j, length)`", ArgumentError)
        if kind != "dense" and any(outer.kind == "dynamic" for outer in level.path):
            raise error("bad-shape", f"a {kind} level cannot lie in a list", "put it above the list", ArgumentError)
        factors = {axis: math.prod(n for a, n in zip(numbers, sizes, strict=True) if a == axis) for axis in numbers}
        if (kind != "dense" or level.sparse) and any(
            level.extents.get(a, 1) * n > MAX_EXTENT for a, n in factors.items()
        ):
            raise error("too-large", f"an axis cannot have over {MAX_EXTENT:,} cells", "use a smaller grid")
        return SNode(self, level.divided(kind, factors))

    def place(self, *args: Any, offset: Any = None) -> SNode:
        """Gives the fields this level's shape. Their indices start at `offset`."""
        start = (0,) * len(self.shape) if offset is None else integers(offset, "offset")
        if len(start) != len(self.shape):
            message = f"the offset {start} does not match the shape {self.shape}"
            raise error("bad-shape", message, "give one offset for each axis", ArgumentError)
        for field in args:
            if isinstance(field, (list, tuple)):
                self.place(*field, offset=offset)
            elif hasattr(type(field), "_place"):
                field._place(self, start)
            else:
                message = f"cannot place {describe(field)}"
                raise error("type-mismatch", message, "pass fields; only floats have a `.grad`", ArgumentError)
        return self

    def lazy_grad(self) -> None:
        """Gives a gradient to every float field placed under this level."""
        self._add_channel(GRAD)

    def lazy_dual(self) -> None:
        """Gives a tangent to every float field placed under this level."""
        self._add_channel(DUAL)

    def deactivate_all(self) -> None:
        """Deactivates every cell of this level and of those under it."""
        if active.trace:
            raise error("python-only", "`deactivate_all` cannot be used in a kernel", "call it from Python")
        above = len(self._parent._level.path) if self._parent else 0
        for first in self._level.path[above : above + 1]:  # it may have been split; a field's own node has none
            deactivate_all(first)

    def _fields(self) -> list[Any]:
        return [field for field in registry.placed_fields() if self._level in field._home.node._level.path]

    def _add_channel(self, channel: int) -> None:
        for field in self._fields():
            if field.dtype.is_float:
                field._home.add_channel(channel)

    def _space(self) -> IndexSpace:
        return space(self._level, [0] * len(self.shape))

    def _out_of_scope(self, *args: Any, **kwargs: Any) -> NoReturn:
        remedy = "use `dense`, `pointer`, `bitmasked` and `dynamic` levels"
        raise error("unsupported", "hashed and quantised levels are out of adcc's scope", remedy)

    hash = quant_array = _out_of_scope


root = SNode(level=ROOT)


def allocate_sparse_fields() -> None:
    """With all that holds their state, which otherwise gets its memory on first use."""
    for grid in [field._host.grid for field in registry.placed_fields() if field._host]:
        for part in (grid, *(level.marks for level in grid.level.sparse)):
            _ = part.storage


def deactivate_all_snodes() -> None:
    """In every tree."""
    for top in dict.fromkeys(field._home.node._level.path[0] for field in registry.placed_fields()):
        deactivate_all(top)


class SNodeTree:
    def __init__(self, top: SNode) -> None:
        self._top, self.destroyed = top, False

    def destroy(self) -> None:
        """Frees the fields of this tree."""
        fields, self.destroyed = self._top._fields(), True
        registry.forget_programs({field._home.storage for field in fields if field._home.has_memory})
        for field in fields:
            field._release()


class FieldsBuilder(SNode):
    """A root of its own, whose fields can be freed together."""

    def __init__(self) -> None:
        super().__init__()
        self.finalized, self.root = False, self

    # Taichi has other names for these parameters here than on a level.

    def dense(self, indices: Any, dimensions: Any) -> SNode:
        return super().dense(indices, dimensions)

    def pointer(self, indices: Any, dimensions: Any) -> SNode:
        return super().pointer(indices, dimensions)

    def bitmasked(self, indices: Any, dimensions: Any) -> SNode:
        return super().bitmasked(indices, dimensions)

    def dynamic(self, index: Any, dimension: Any, chunk_size: Any = None) -> SNode:
        return super().dynamic(index, dimension)

    @property
    def empty(self) -> bool:
        return not self._fields()

    def finalize(self, raise_warning: bool = True) -> SNodeTree:
        self.finalized = True
        return SNodeTree(self)
