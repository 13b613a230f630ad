"""Scalar, vector and matrix fields."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from adcc.ir.diagnostics import AdccError, Span
from adcc.ir.nodes import CHANNEL_SUFFIXES, DUAL, GRAD, Buffer, Value
from adcc.ir.types import FROM_NUMPY, DType
from adcc.lang import registry
from adcc.lang.container import Container, MakeMatrix, allocate, as_numpy, compiled_in, integers
from adcc.lang.dtypes import ArgumentError, resolve
from adcc.lang.layout import SNode, root
from adcc.lang.sparse.functions import List
from adcc.lang.sparse.host import Host
from adcc.lang.sparse.levels import Grid
from adcc.lang.sparse.virtual import grid_buffer, space
from adcc.parse.annotations import CompoundType
from adcc.parse.memory import IndexSpace, Memory, element_cells
from adcc.parse.trace import Trace, caller_span, error
from adcc.runtime.storage import Storage
from adcc.tape.access import host_read, host_write
from adcc.tape.context import current


class _Home:
    """What a field shares with its `grad` and `dual`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._storage: Storage | None = None
        self.host: Host | None = None  # of a sparse field
        self.node: SNode | None = None
        self.bounds: list[tuple[int, int]] = []
        self.channels: set[int] = set()
        self.is_released = self.stops_gradient = False

    @property
    def storage(self) -> Storage | None:
        """A sparse field's is made on first use, when its tree is complete."""
        return self.host.grid.storage if self.host else self._storage

    @property
    def has_memory(self) -> bool:
        return "storage" in vars(self.host.grid) if self.host else self._storage is not None

    def place(self, node: SNode, offset: tuple[int, ...], dtype: DType, element_shape: tuple[int, ...]) -> None:
        self.node = SNode(node, node._level, self.channels)
        self.bounds = [(start, start + n) for start, n in zip(offset, node.shape, strict=True)]
        if node._level.sparse:
            grid = Grid(node._level, dtype, self.name, element_shape, is_field=True)
            grid.channels, grid.stops_gradient, grid.offset = self.channels, self.stops_gradient, offset
            self.host = Host(grid)
            if any("marks" in vars(level) for level in node._level.sparse):  # kernels that deactivate must clear it
                registry.forget_programs()
            return
        try:
            self._allocate(dtype, element_shape)
        except AdccError:
            self.node = None
            raise

    def _allocate(self, dtype: DType, element_shape: tuple[int, ...]) -> None:
        shape = tuple([stop - start for start, stop in self.bounds])
        storage = self._storage = allocate(dtype, shape, element_shape, planar=True)
        for channel in self.channels:
            storage.channel(channel)
        storage.name, storage.stops_gradient = self.name, self.stops_gradient

    def __reduce__(self) -> Any:
        """A sparse field's contents go with its grid."""
        storage, contents = self._storage, {}
        if storage is not None:  # on a tape, a derivative that was written would be a seed
            contents = {channel: host_read(storage, channel) for channel in (0, *(() if current() else self.channels))}
        skipped = {"_storage": None, "host": self.host and self.host.grid}
        form = storage and (FROM_NUMPY[storage.values.dtype], storage.values.shape[len(self.bounds) :])
        return _Home, (self.name,), (vars(self) | skipped, form, contents)

    def __setstate__(self, state: Any) -> None:
        attributes, form, contents = state
        vars(self).update(attributes, host=attributes["host"] and Host(attributes["host"]))
        if form:
            self._allocate(*form)
        for channel, values in contents.items():
            host_write(self.storage, channel, None, values)  # type: ignore[arg-type]

    def release(self) -> None:
        self._storage, self.host, self.is_released = None, None, True

    def add_channel(self, channel: int) -> None:
        self.channels.add(channel)
        if self.has_memory and (storage := self.storage) and storage.channels[channel] is None:
            storage.channel(channel)
            if storage.name or self.host:  # kernels may have been compiled for a field without it
                registry.forget_programs()


class Field(Memory):
    """Memory of a fixed shape, which kernels use by name."""


class PlainField(Field, Container):
    """A field of scalars, vectors or matrices, with a storage of its own."""

    def __init__(
        self, dtype: DType, element_shape: tuple[int, ...] = (), matrix: MakeMatrix | None = None, name: str = ""
    ) -> None:
        super().__init__(dtype, element_shape, matrix, 0)
        self._home = _Home(name)
        self._twins: dict[int, PlainField] = {}
        self._span: Span | None = caller_span()
        registry.add_field(self)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_copiers": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not self._channel:
            registry.add_field(self)

    def _declare(self, shape: Any, offset: Any, needs_grad: bool | None, needs_dual: bool) -> Any:
        self._home.stops_gradient = needs_grad is not None and not needs_grad
        for channel, wanted in ((GRAD, needs_grad), (DUAL, needs_dual)):
            if wanted and not self.dtype.is_float:
                message = f"a field of {self.dtype} cannot have a derivative"
                raise error("bad-type", message, "use a float type, or drop `needs_grad`", ArgumentError)
            if wanted:
                self._home.add_channel(channel)
        place(self, shape, offset)
        return self

    def _place(self, node: SNode, offset: tuple[int, ...]) -> None:
        home = self._home
        if home.is_released:
            raise self._unusable()
        if self._channel:
            if home.node is not None and home.node.shape != node.shape:
                message = f"a derivative must have its field's shape {home.node.shape}, not {node.shape}"
                raise error("bad-shape", message, "place both at one level", ArgumentError)
            home.add_channel(self._channel)
            return
        if home.node is not None:
            raise error("placed-twice", "this field already has a shape", "give it `shape=` or place it, not both")
        home.place(node, offset, self.dtype, self._element_shape)

    def _release(self) -> None:
        self._home.release()
        for field in (self, *self._twins.values()):
            field._copiers = None

    @property
    def _storage(self) -> Storage:
        storage = self._home.storage
        if storage is None or storage.channels[self._channel] is None:
            raise self._unusable()
        return storage

    def _unusable(self) -> Exception:
        label = self._label(None)
        if self._home.is_released:
            message = f"{label} no longer exists: it was made before the last `ti.init()` or `ti.reset()`, or destroyed"
            return error("stale-field", message, "make fields after calling `ti.init()`")
        if self._home.node is None:
            remedy = "give it a `shape=`, or place it with `ti.root.dense(...).place(...)`"
            return error("unplaced-field", f"{label} has no shape yet", remedy)
        kind = "grad" if self._channel == GRAD else "dual"
        return error("no-gradient", f"{label} has no memory", f"make the field with `needs_{kind}=True`")

    def _label(self, trace: Trace | None) -> str:
        name = (self._home.has_memory and self._home.storage and self._home.storage.name) or self._home.name
        suffix = CHANNEL_SUFFIXES[self._channel]
        return f"`{name}{suffix}`" if name else f"this field's `{suffix}`" if suffix else "this field"

    def _bounds(self) -> Sequence[tuple[int, int]]:
        if self._home.node is None or self._home.is_released:
            raise self._unusable()
        return self._home.bounds

    # If it is sparse

    @property
    def _host(self) -> Host | None:
        return self._home.host

    @property
    def _whole_shape(self) -> tuple[int, ...]:
        return (*self.shape, *self._element_shape)

    def _read(self, index: tuple[int, ...]) -> Any:
        storage, host = self._storage, self._home.host
        return host.read(self._channel, index) if host else host_read(storage, self._channel, index)

    def _write(self, index: tuple[int, ...], value: Any) -> None:
        storage, host = self._storage, self._home.host
        if host:
            host.write(self._channel, index, self._number(value))
        else:
            host_write(storage, self._channel, index, self._number(value))

    def _read_all(self) -> Any:
        if not self._host:
            return super()._read_all()
        self._host.export(self._channel, array := allocate(self.dtype, self._whole_shape, (), planar=False))
        return host_read(array, 0)

    def _write_all(self, value: Any) -> None:
        if not (self._storage and self._host):
            return super()._write_all(value)
        shape = self._whole_shape if np.shape(value) == self._whole_shape else self._element_shape
        host_write(array := allocate(self.dtype, shape, (), planar=False), 0, None, value)
        return self._host.take(self._channel, array)

    def _twin(self, channel: int) -> Any:
        if self._channel or not self.dtype.is_float:
            return None
        if channel not in self._twins:
            twin = self._twins[channel] = copy.copy(self)
            twin._channel, twin._twins, twin._copiers = channel, {}, None
            vars(twin).pop("_parts", None)
        return self._twins[channel]

    @property
    def grad(self) -> Any:
        """The field of gradients. A field of integers has None."""
        return self._twin(GRAD)

    @property
    def dual(self) -> Any:
        """The field of forward-mode tangents. A field of integers has None."""
        return self._twin(DUAL)

    @property
    def snode(self) -> SNode:
        self._bounds()
        assert self._home.node is not None
        return self._home.node

    def parent(self, n: int = 1) -> SNode | None:
        return self.snode.parent(n)

    def __repr__(self) -> str:
        return "<ti.field>"

    # In kernels

    def _introduce(self, trace: Trace, name: str) -> None:
        super()._introduce(trace, name)
        self._home.name = self._home.name or name.removesuffix(CHANNEL_SUFFIXES[self._channel])

    def _space(self) -> IndexSpace:
        return space(self.snode._level, [start for start, _ in self._home.bounds])

    def _list(self, indices: list[Any]) -> List | None:
        if self.snode._level.kind != "dynamic":
            return None
        return List(
            self.parent(), [index - start for index, (start, _) in zip(indices, self._home.bounds, strict=False)]
        )

    def _buffers(self, trace: Trace) -> Sequence[Buffer]:
        storage, home = self._storage, self._home
        storage.name, offset = storage.name or home.name or "field", [start for start, _ in home.bounds]
        if home.host:
            return [grid_buffer(trace.buffers, home.host.grid).in_channel(self._channel)]
        return [compiled_in(trace.buffers, storage, len(self._element_shape), offset).in_channel(self._channel)]

    def _element(self, trace: Trace, indices: Sequence[Value]) -> Any:
        (buffer,) = self._buffers(trace)
        indices = [trace.builder.op("sub", i, start) for i, (start, _) in zip(indices, self._home.bounds, strict=True)]
        return element_cells(trace, buffer, indices, self._element_shape)


class _ScalarFields(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, Component) or super().__instancecheck__(value)


class ScalarField(PlainField, metaclass=_ScalarFields):
    """To `isinstance`, so is one component of a field of vectors or matrices."""


class MatrixField(PlainField):
    """A field of vectors or of matrices."""

    @property
    def ndim(self) -> int:
        """1 for vectors and 2 for matrices."""
        return len(self._element_shape)

    def __repr__(self) -> str:
        return f"<{self.n}x{self.m} ti.Matrix.field>"

    def to_numpy(self, keep_dims: bool = False, dtype: Any = None) -> np.ndarray:  # type: ignore[override]
        """A copy. An element with one column takes one axis, or two with `keep_dims`."""
        return self._shaped(super().to_numpy(dtype), keep_dims)

    def to_torch(self, device: Any = None, keep_dims: bool = False) -> Any:
        return self._shaped(super().to_torch(device), keep_dims)

    def _shaped(self, values: Any, keep_dims: bool) -> Any:
        element = (self.n,) if self.m == 1 and not keep_dims else (self.n, self.m)
        return values if element == self._element_shape else values.reshape(*self.shape, *element)

    def get_scalar_field(self, *indices: int) -> Component:
        """One component of every element, as a scalar field on the same memory."""
        component = indices[:1] if self.ndim == 1 and indices[1:] == (0,) else indices
        if component not in self._components:
            message = f"an element of shape {self._element_shape} has no component {indices}"
            raise error("out-of-bounds", message, "count from 0", ArgumentError)
        return self._parts.setdefault(component, Component(self, component))

    @functools.cached_property
    def _parts(self) -> dict[tuple[int, ...], Component]:
        """So that a kernel which takes one as a template is compiled once."""
        return {}


class Component(Field):
    """What `get_scalar_field` gives."""

    def __init__(self, whole: MatrixField, component: tuple[int, ...]) -> None:
        self._whole, self._component = whole, component
        self.dtype = whole.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._whole.shape

    @property
    def snode(self) -> SNode:
        return self._whole.snode

    def parent(self, n: int = 1) -> SNode | None:
        return self._whole.parent(n)

    @property
    def grad(self) -> Component | None:
        return None if self._whole.grad is None else Component(self._whole.grad, self._component)

    @property
    def dual(self) -> Component | None:
        return None if self._whole.dual is None else Component(self._whole.dual, self._component)

    def _bounds(self) -> Sequence[tuple[int, int]]:
        return self._whole._bounds()

    def _buffers(self, trace: Trace) -> Sequence[Buffer]:
        return self._whole._buffers(trace)

    def _space(self) -> IndexSpace:
        return self._whole._space()

    def _element(self, trace: Trace, indices: Sequence[Value]) -> Any:
        return self._whole._element(trace, indices)[self._component]

    def _place(self, node: SNode, offset: tuple[int, ...]) -> None:
        if self._whole._home.node is None or self._whole._channel:
            self._whole._place(node, offset)

    def __getitem__(self, key: Any) -> Any:
        return self._whole[key][self._component]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._whole[key][self._component] = value

    def to_numpy(self, dtype: Any = None) -> np.ndarray:
        where: Any = (..., *self._component)
        return Container.to_numpy(self._whole, dtype)[where].copy()

    def from_numpy(self, arr: Any) -> None:
        values = np.broadcast_to(as_numpy(arr), self.shape)
        for index in np.ndindex(self.shape):
            self._whole._write((*index, *self._component), values[index])

    fill = from_numpy


def place(field: Any, shape: Any, offset: Any) -> None:
    """Gives a new field the shape from its constructor, if there is one."""
    if shape is not None:
        extents = integers(shape, "shape")
        (root.dense(range(len(extents)), extents) if extents else root).place(field, offset=offset)
    elif offset is not None:
        raise error("bad-shape", "an offset needs a shape", "pass `shape=`, or give `place` the offset", ArgumentError)


def field(
    dtype: Any,
    shape: Any = None,
    order: str | None = None,
    name: str = "",
    offset: Any = None,
    needs_grad: bool | None = None,
    needs_dual: bool = False,
    layout: Any = None,
) -> Any:
    """A field of zeros. Without a `shape` it must be placed before use. `order` and `layout` change nothing.

    With `needs_grad` it has a `grad`. Gradients pass through it unless `needs_grad` is False.
    """
    if isinstance(dtype, CompoundType):
        options = {"name": name, "offset": offset, "needs_grad": needs_grad, "needs_dual": needs_dual}
        return dtype.field(shape=shape, **options)  # type: ignore[attr-defined]
    return ScalarField(resolve(dtype), name=name)._declare(shape, offset, needs_grad, needs_dual)
