"""What fields and ndarrays share: elements, and whole contents, as Python sees them."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from adcc.ir.builder import Builder
from adcc.ir.diagnostics import shown
from adcc.ir.nodes import GRAD, MAX_EXTENT, Buffer, Kernel, Value, const
from adcc.ir.types import FROM_NUMPY, DType
from adcc.lang import registry
from adcc.lang.dtypes import ArgumentError, BoundsError, resolve
from adcc.lang.tensors import host_view, is_tensor, on_gpu, released, unwatched
from adcc.parse.annotations import Template
from adcc.parse.cells import assign, load
from adcc.parse.functions import Function
from adcc.parse.memory import IndexSpace, Memory, element_at, index_list, wrong_index_count
from adcc.parse.trace import active, caller_span, current, error
from adcc.parse.values import Tensor, describe, describe_shape, flatten, leaves
from adcc.runtime.config import settings
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.runtime.watchers import watchers
from adcc.tape import context
from adcc.tape.access import host_read, host_write
from adcc.tape.taped_numbers import TapedArray, TapedFloat, node_of, plain, stacked

MAX_BYTES = 2**39
MAX_AXES = 12

MakeMatrix = Callable[[tuple[int, ...], Any], Any]


def integers(values: Any, what: str) -> tuple[int, ...]:
    """A shape or an offset, given as one integer or as several."""
    try:
        return tuple([operator.index(v) for v in (values if np.iterable(values) else [values])])
    except TypeError:
        message = f"the {what} must be an integer or a tuple of integers, not {shown(values)}"
        raise error("bad-shape", message, "convert with `int(...)`, or divide with `//`", ArgumentError) from None


def allocate(dtype: DType, shape: tuple[int, ...], element_shape: tuple[int, ...], *, planar: bool) -> Storage:
    size = math.prod((*shape, *element_shape)) * dtype.numpy.itemsize
    if min(shape, default=0) < 0:
        raise error("bad-shape", f"the shape {shape} has a negative extent", "use positive extents", ArgumentError)
    if size > MAX_BYTES or max(shape, default=0) > MAX_EXTENT or len(shape) > MAX_AXES:
        limits = f"the limits are {MAX_BYTES >> 30} GiB, {MAX_AXES} axes and {MAX_EXTENT:,} elements on an axis"
        raise error("too-large", f"the shape {shape} is too large ({size / 2**30:,.1f} GiB)", limits)
    try:
        return Storage.allocate(dtype, shape, element_shape, planar=planar)
    except MemoryError:
        message = f"there is no memory for the shape {shape} ({size / 2**30:,.1f} GiB)"
        raise error("too-large", message, "use a smaller shape or a narrower type") from None


def as_numpy(data: Any) -> np.ndarray:
    """With any derivative that it has on this thread's tape."""
    if is_tensor(data):
        array = _from_tensor(data)
    elif isinstance(data, list | tuple | Tensor | TapedFloat) and any(map(node_of, leaves(data))):
        shape, numbers = flatten(data)
        array = stacked(numbers, np.array(numbers).reshape(shape))
    else:
        array = data if type(data) is TapedArray else np.asarray(data)
        if (tape := context.current()) is not None and array is data:
            array = tape.recall(array)
    if array.dtype.kind not in "biuf":
        message = f"expected an array of real numbers, but this holds {array.dtype}"
        raise error("bad-type", message, "convert it with `.astype(...)`", ArgumentError)
    return array


def _from_tensor(tensor: Any) -> np.ndarray:
    tape = context.current()
    if tape is None or not tape.follows_host:
        return host_view(tensor.cpu())
    tensor = released(tensor)
    with unwatched():
        for part in (tensor, tensor._base):
            if hasattr(part, "_access"):  # a launch wrote it, so only a copy has its derivative
                tensor = part._access.read(tensor)
                break
        if not tensor.requires_grad:
            return host_view(tensor.cpu())
        return tape.from_tensor(tensor, tensor.numpy(force=True))  # which is quicker, and this one cannot be resized


def taped_number(value: Any) -> TapedFloat | None:
    """If the value is one number with a derivative on this thread's tape."""
    if (type(value) is TapedArray or (is_tensor(value) and context.current())) and math.prod(value.shape) == 1:
        value = as_numpy(value).reshape(())[()]
    return value if type(value) is TapedFloat and value.is_taped else None


def compiled_in(
    buffers: dict[Any, Buffer], storage: Storage, element_rank: int = 0, offset: Sequence[int] = ()
) -> Buffer:
    """The buffer by which a kernel reaches memory that is no argument. `buffers` are the kernel's, by storage."""
    if storage not in buffers:
        buffers[storage] = storage.field_buffer(
            storage.name or "field",
            FROM_NUMPY[storage.values.dtype],
            needs_grad=has_grad(storage),
            element_rank=element_rank,
            offset=offset if any(offset) else (),
        )
    return buffers[storage]


def _points(memory: Any) -> IndexSpace:
    space = memory._space()
    space._vector = current().dialect.matrix
    return space


@Function
def fill_in_kernel(memory: Template, value: Template) -> None:
    for point in _points(memory):
        memory[point] = value  # type: ignore[index]


class _Components:
    """The entries of one vector or matrix element, which read and write its memory."""

    def __init__(self, container: Container, index: tuple[int, ...]) -> None:
        self._container = container
        self._indices = [(*index, *component) for component in container._components]

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, position: int) -> Any:
        return self._container._read(self._indices[position])

    def __setitem__(self, position: int, value: Any) -> None:
        self._container._write(self._indices[position], value)

    def __iter__(self) -> Iterator[Any]:
        return map(self._container._read, self._indices)


class Container(Memory):
    """One channel of a Storage. `_storage` raises if that channel cannot be used."""

    def __init__(self, dtype: DType, element_shape: tuple[int, ...], matrix: MakeMatrix | None, channel: int) -> None:
        self.dtype = dtype
        self._element_shape = element_shape
        self._matrix = matrix
        self._channel = channel
        self._components = list(itertools.product(*map(range, element_shape)))
        self._copiers: WeakKeyDictionary[Container, Program] | None = None
        if element_shape:
            self.n, self.m = (*element_shape, 1)[:2]

    @property
    def _storage(self) -> Storage:
        raise NotImplementedError

    @property
    def _host(self) -> Any:
        """How Python reaches it, if it is a sparse field."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple([stop - start for start, stop in self._bounds()])

    def __str__(self) -> str:
        return repr(self) if active.trace else str(self.to_numpy())

    def __copy__(self) -> Any:
        """Another handle on the same memory."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __iter__(self) -> Iterator[Any]:
        message = f"Python cannot loop over {describe(self)}"
        raise error("not-iterable", message, "loop in a kernel, or use `to_numpy()`", ArgumentError)

    # Elements

    def _locate(self, key: Any) -> tuple[int, ...]:
        bounds, indices = self._bounds(), [key] if type(key) is int else index_list(key)
        if len(indices) != len(bounds):
            raise wrong_index_count(self._label(None), len(bounds), len(indices))
        located = []
        for axis, (index, (start, stop)) in enumerate(zip(indices, bounds, strict=True)):
            if not hasattr(index, "__index__"):
                message = f"an index must be an integer, not {describe(index)}"
                raise error("bad-index", message, "convert it with `int(...)`, or use `//`", ArgumentError)
            if not start <= index < stop:
                message = f"index {index} is out of bounds for axis {axis} of {self._label(None)}"
                remedy = f"the indices of that axis run from {start} to {stop - 1}"
                raise error("out-of-bounds", f"{message}, whose shape is {self.shape}", remedy, BoundsError)
            located.append(operator.index(index) - start)
        return tuple(located)

    def _read(self, index: tuple[int, ...]) -> Any:
        return host_read(self._storage, self._channel, index)

    def _write(self, index: tuple[int, ...], value: Any) -> None:
        host_write(self._storage, self._channel, index, self._number(value))

    def _number(self, value: Any) -> Any:
        """The value in a form that NumPy can store. A float stays the object it is: a tape may have marked it."""
        if isinstance(value, float) and self.dtype.is_float:
            return value
        if self.dtype.is_float and (taped := taped_number(value)) is not None:
            return taped
        try:
            number = value.item() if hasattr(value, "item") else value
            if isinstance(number, (str, bytes)):
                raise TypeError
            return float(number) if self.dtype.is_float else self.dtype.convert(number)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            what = value if isinstance(value, float) else describe(value)
            message = f"cannot store {what} as one {self.dtype} of {self._label(None)}"
            raise error("type-mismatch", message, "store a number of that type", ArgumentError) from None

    def _entries_of(self, value: Any) -> list[Any]:
        """One number for each component, from an element's value or from one number for all."""
        shape, entries = flatten(as_numpy(value) if hasattr(value, "detach") else value)
        if shape and [n for n in shape if n != 1] != [n for n in self._element_shape if n != 1]:
            message = f"cannot assign {describe_shape(shape)} to {describe_shape(self._element_shape)}"
            raise error("shape-mismatch", message, "give a value of the element's shape", ArgumentError)
        return entries if shape else entries * len(self._components)

    def __getitem__(self, key: Any) -> Any:
        if trace := active.trace:
            return load(element_at(trace, self, key))
        index = self._locate(key)
        return self._matrix(self._element_shape, _Components(self, index)) if self._matrix else self._read(index)

    def __setitem__(self, key: Any, value: Any) -> None:
        if trace := active.trace:
            assign(element_at(trace, self, key), value)
        elif self._matrix:
            index = self._locate(key)
            for component, entry in zip(self._components, self._entries_of(value), strict=True):
                self._write((*index, *component), entry)
        else:
            self._write(self._locate(key), value)

    # Whole contents

    def _from_python(self, method: str) -> Storage:
        if active.trace:
            raise error("python-only", f"`{method}` cannot be used in a kernel", "call it from Python")
        return self._storage

    def fill(self, val: Any) -> None:
        """Sets every element to `val`."""
        if active.trace:
            fill_in_kernel(self, val)
            return
        for observer in registry.fill_observers:
            observer(self)
        entries = [self._number(entry) for entry in self._entries_of(val)]
        uniform = all(entry is entries[0] for entry in entries)
        value = (
            entries[0]
            if uniform
            else stacked(entries, np.array(entries, self.dtype.numpy).reshape(self._element_shape))
        )
        self._write_all(value)

    def _read_all(self) -> Any:
        return host_read(self._storage, self._channel)

    def _write_all(self, value: Any) -> None:
        """It has the shape of the whole, or of an element."""
        host_write(self._storage, self._channel, None, value)

    @property
    def _whole_shape(self) -> tuple[int, ...]:
        return self._storage.values.shape

    def to_numpy(self, dtype: Any = None) -> np.ndarray:
        """A copy, with the axes of vector and matrix elements last."""
        self._from_python("to_numpy")
        values = self._read_all()
        if dtype is None:
            return values
        return values.astype(resolve(dtype).numpy if isinstance(dtype, DType) else dtype, copy=False)

    def from_numpy(self, arr: Any) -> None:
        """Copies in an array of the same shape, converting its type."""
        self._from_python("from_numpy")
        values, shape = as_numpy(arr), self._whole_shape
        if values.shape != shape and not (self._matrix and (*values.shape, 1) in (shape, (*shape, 1, 1))):
            message = f"{self._label(None)} has the shape {shape}, but the array has {values.shape}"
            raise error("shape-mismatch", message, "reshape the array", ArgumentError)
        self._write_all(values if values.shape == shape else values.reshape(shape))

    def to_torch(self, device: Any = None) -> Any:
        import torch

        tape, storage = context.current(), self._from_python("to_torch")
        if self._host:
            return _as_tensor(Container.to_numpy(self)).to(device)
        if device is not None and torch.device(device).type == "cuda" and _can_stay_on_gpu(storage, tape):
            if tape is not None:
                return tape.read_on_device(storage, self._channel).to(device)
            return torch.from_dlpack(host_read(storage, self._channel, None, context.copy_on_device)).to(device)
        if tape is None or self._channel or (tensor := tape.read_tensor(storage)) is None:
            tensor = _as_tensor(Container.to_numpy(self))
        return tensor if device is None else tensor.to(device)

    def from_torch(self, arr: Any) -> None:
        tape, storage = context.current(), self._from_python("from_torch")
        if self._host:
            return self.from_numpy(arr)
        shape, values = storage.values.shape, None
        if _can_stay_on_gpu(storage, tape) and is_tensor(arr) and _is_plain_on_gpu(arr, storage):
            values = on_gpu(arr, storage.values.dtype)
        if tape is not None and not self._channel and (returned := tape.return_tensor(arr, shape, values)):
            host_write(storage, 0, None, returned)
        elif values is not None and (tape is None or self._channel or not (tape.follows_host and arr.requires_grad)):
            host_write(storage, self._channel, None, values)
        else:
            self.from_numpy(arr)
        return None

    def copy_from(self, other: Any) -> None:
        """Copies another field or ndarray of the same shape. On a tape, the gradient flows back through the copy."""
        self._from_python("copy_from")
        if not isinstance(other, Container):
            message = f"cannot copy from {describe(other)}"
            raise error("type-mismatch", message, "pass a field, or use `from_numpy`", ArgumentError)
        if other._whole_shape != self._whole_shape:
            message = f"cannot copy the shape {other._whole_shape} to the shape {self._whole_shape}"
            raise error("shape-mismatch", message, "copy between equal shapes", ArgumentError)
        if hosts := [end._host for end in (self, other) if end._host]:
            ends = [(end._host.grid if end._host else end._storage, end._channel) for end in (self, other)]
            hosts[0].copy(*ends)
            return
        self._copiers = self._copiers or WeakKeyDictionary()
        program = self._copiers.get(other)
        if program is None or any(b.needs_grad != has_grad(s) for b, s in program.fields.items()):
            program = self._copiers[other] = _copier(other, self)
        program.launch(())


def _as_tensor(values: Any) -> Any:
    import torch

    return values.owner.to_tensor(values) if node_of(values) else torch.from_numpy(plain(values))


def _can_stay_on_gpu(storage: Storage, tape: context.Context | None) -> bool:
    is_on_gpu = storage.on_device and settings.options.arch == "cuda"
    return is_on_gpu and not watchers and (tape is None or tape.takes_device_arrays)


def _is_plain_on_gpu(tensor: Any, storage: Storage) -> bool:
    """Any other goes through the host, which also says what is wrong with it. So does one that a launch wrote."""
    with unwatched():
        if not (tensor.is_cuda and tensor.shape == storage.values.shape) or tensor.is_complex() or tensor.is_sparse:
            return False
        is_here = (tensor.device.index or 0) == storage.values.__dlpack_device__()[1]
        return is_here and not any(hasattr(part, "_access") for part in (tensor, tensor._base))


def has_grad(storage: Storage) -> bool:
    return storage.channels[GRAD] is not None


def _copier(source: Container, target: Container) -> Program:
    builder = Builder()
    builder.span = caller_span()
    buffers = {
        end._storage: end._storage.field_buffer(
            end._storage.name or name,
            end.dtype,
            needs_grad=has_grad(end._storage),
            element_rank=len(end._element_shape),
        )
        for name, end in (("source", source), ("target", target))
    }
    reads, writes = (buffers[end._storage].in_channel(end._channel) for end in (source, target))

    def copy(*indices: Value) -> None:
        for component in target._components:
            at: Sequence[Value] = (*indices, *map(const, component))
            builder.store(writes, at, builder.cast(builder.load(reads, at), target.dtype))

    if target.shape:
        builder.parallel([(const(0), const(extent)) for extent in target.shape], copy)
    else:
        copy()
    kernel = Kernel("copy_from", (), tuple(buffers.values()), (builder.finish(),), builder.span)
    return Program(kernel, {buffer: storage for storage, buffer in buffers.items()})
