"""`ti.root.dense(...).place(...)`. A layout decides a field's shape; adcc chooses how its memory is arranged."""

from __future__ import annotations

import enum
from typing import Any, NoReturn

from adcc.ir.nodes import DUAL, GRAD
from adcc.lang import registry
from adcc.lang.container import integers
from adcc.lang.dtypes import ArgumentError
from adcc.parse.trace import error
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

    def __init__(self, parent: SNode | None = None, extents: dict[int, int] | None = None) -> None:
        self._parent = parent
        self._extents = extents or {}

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple([extent for _, extent in sorted(self._extents.items())])

    def parent(self, n: int = 1) -> SNode | None:
        return self if n == 0 else self._parent and self._parent.parent(n - 1)

    def dense(self, axes: Any, dimensions: Any) -> SNode:
        """A level that divides each cell of this one further."""
        numbers, sizes = integers(axes, "axes"), integers(dimensions, "shape")
        sizes = sizes * len(numbers) if len(sizes) == 1 else sizes
        if len(sizes) != len(numbers):
            message = f"{len(numbers)} axes are given {len(sizes)} extents"
            raise error("bad-shape", message, "give one extent for each axis", ArgumentError)
        if min(sizes, default=1) < 1:
            raise error("bad-shape", f"a field cannot have the shape {sizes}", "use positive extents", ArgumentError)
        extents = dict(self._extents)
        for axis, size in zip(numbers, sizes, strict=True):
            extents[axis] = extents.get(axis, 1) * size
        return SNode(self, extents)

    def place(self, *args: Any, offset: Any = None) -> SNode:
        """Gives the fields this level's shape. Their indices start at `offset`."""
        start = (0,) * len(self._extents) if offset is None else integers(offset, "offset")
        if len(start) != len(self._extents):
            message = f"the offset {start} does not match the shape {self.shape}"
            raise error("bad-shape", message, "give one offset for each axis", ArgumentError)
        for field in args:
            if isinstance(field, (list, tuple)):
                self.place(*field, offset=offset)
            elif hasattr(type(field), "_place"):
                field._place(SNode(self, self._extents), start)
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

    def _add_channel(self, channel: int) -> None:
        for field in registry.live_fields():
            node = field._home.node
            while node is not None and node is not self:
                node = node._parent
            if node is self and field.dtype.is_float:
                field._home.add_channel(channel)

    def _sparse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise error("unsupported", "sparse and quantised layouts are out of adcc's scope", "use `dense` levels")

    pointer = bitmasked = dynamic = hash = quant_array = deactivate_all = _sparse


root = SNode()


class _Tree:
    def __init__(self, top: SNode) -> None:
        self._top = top

    def destroy(self) -> None:
        """Frees the fields of this tree."""
        for field in registry.live_fields():
            node = field._home.node
            while node._parent is not None:
                node = node._parent
            if node is self._top:
                field._release()
        registry.forget_programs()


class FieldsBuilder(SNode):
    """A root of its own, whose fields can be freed together."""

    def finalize(self, raise_warning: bool = True) -> _Tree:
        return _Tree(self)
