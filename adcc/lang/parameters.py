"""The kinds of kernel parameter. Each checks an argument at launch, and stands for it while compiling."""

from __future__ import annotations

import inspect
import math
import numbers
import sys
import weakref
from collections.abc import Hashable, Iterable
from ctypes import c_float
from typing import Any

import numpy as np

from adcc.ir.diagnostics import shown
from adcc.ir.nodes import Buffer, Role, Value, const
from adcc.ir.types import BOOL, F32, F64, FROM_NUMPY, I32, DType
from adcc.lang.argpacks import ArgPackType
from adcc.lang.arrays import Foreign, foreign_storage, is_array, memory_of
from adcc.lang.container import as_numpy, has_grad, taped_number
from adcc.lang.dtypes import ArgumentError, defaults, resolve
from adcc.lang.matrix_types import MatrixType
from adcc.lang.ndarrays import Ndarray
from adcc.lang.structs import StructField, StructNdarray, StructType, make_struct
from adcc.lang.tensors import LentTensor, is_tensor
from adcc.lang.triplets import Triplets, TripletsType, TripletsView
from adcc.parse.annotations import is_template, scalar_type, tuple_items
from adcc.parse.cells import Local
from adcc.parse.memory import Annotated, ArrayView, Memory
from adcc.parse.source import defining_locals
from adcc.parse.trace import Trace, error
from adcc.parse.values import Record, Tensor, describe, describe_shape, flatten, layout, leaves, map_leaves
from adcc.runtime.memory import is_direct
from adcc.runtime.storage import Storage
from adcc.tape.context import current
from adcc.tape.taped_numbers import TapedArray, node_of

ANNOTATION_HELP = "use a scalar, vector or struct type, `ti.types.ndarray()`, `ti.template()` or a `tuple[...]` of them"


class NdarrayType:
    """Annotates an array parameter. What is left out is taken from the argument."""

    def __init__(
        self,
        dtype: Any = None,
        ndim: int | None = None,
        element_dim: int | None = None,
        element_shape: tuple[int, ...] | None = None,
        field_dim: int | None = None,
        needs_grad: bool | None = None,
        boundary: str = "unsafe",
    ) -> None:
        if boundary not in ("unsafe", "clamp"):
            raise error(
                "bad-annotation", f"{shown(boundary)} is not a boundary", 'use "unsafe" or "clamp"', ArgumentError
            )
        if not isinstance(dtype, MatrixType | StructType):
            if dtype is not None:
                resolve(dtype)
            if element_shape or element_dim:
                dtype = MatrixType(tuple(element_shape or [None] * (element_dim or 0)), dtype)
        self.dtype = dtype
        self.ndim = field_dim if ndim is None else ndim
        self.needs_grad = needs_grad
        self.boundary = boundary


class Arguments:
    """One launch's arguments, flattened. `tensors` pairs a position in `arrays` with a tensor that lies there."""

    __slots__ = ("arrays", "extents", "gradients", "has_foreign", "scalars", "tensors")

    def __init__(self) -> None:
        self.scalars: list[Any] = []
        self.extents: list[int] = []
        self.arrays: list[Storage] = []
        self.tensors: list[tuple[int, LentTensor]] = []
        self.gradients: list[tuple[Storage, Storage]] = []  # those passed as arrays, with their owners
        self.has_foreign = False

    def storage_for(self, given: Foreign) -> Storage:
        """Kernels get a copy of what is not contiguous."""
        self.has_foreign, values = True, given.values
        if is_direct(values):
            return foreign_storage(*given)
        for known in self.arrays:
            if known.original is not None and known.original.__array_interface__ == values.__array_interface__:
                return known
        contents = np.array(values, values.dtype.newbyteorder("="), order="C")
        copy = Storage(contents, None if given.grad is None else np.zeros_like(contents), foreign=True)
        copy.original = values
        if values.dtype.isnative and values.flags.aligned and current() is not None:
            copy.source = foreign_storage(*given)
        return copy

    def position(self, storage: Storage, rank: int) -> int:
        if storage not in self.arrays:
            self.arrays.append(storage)
            self.extents += storage.values.shape[:rank]
        return self.arrays.index(storage)


class Inputs:
    """The run-time parameters of the kernel being compiled, in the order of `Arguments`."""

    def __init__(self, trace: Trace, visible: dict[str, Any]) -> None:
        self.trace = trace
        self.scalars: list[Value] = []
        self.extents: list[Value] = []
        self.arrays: list[Buffer] = []
        self.differentiated: set[Buffer] = set()  # the arrays that some parameter does not mark `needs_grad=False`
        self.templates: list[Any] = []
        self._visible = visible

    def scalar(self, name: str, dtype: DType) -> Local:
        self.scalars.append(Value(dtype, name))
        return Local(self.trace, self.scalars[-1], name)

    def name_of(self, value: Any, otherwise: str) -> str:
        """The variable or attribute that holds an argument, where the kernel is defined or called."""
        names = self._visible | defining_locals()
        names |= {f"self.{name}": part for name, part in getattr(names.get("self"), "__dict__", {}).items()}
        return next((name for name, other in names.items() if other is value and name.strip("_")), otherwise)


class Parameter:
    """`kind` is "scalar", "compound", "template", "array" or "tuple"."""

    kind = ""
    default: Any = inspect.Parameter.empty

    def __init__(self, name: str, annotation: Any) -> None:
        self.name = name
        self.annotation = annotation

    def collect(self, argument: Any, into: Arguments) -> Hashable:
        """Checks and flattens the argument. Arguments that give equal results share a compilation."""
        raise NotImplementedError

    def stand_in(self, argument: Any, key: Any, inputs: Inputs) -> Any:
        """What the parameter's name means in the kernel. `key` is what `collect` gave."""
        raise NotImplementedError

    def _refuse(self, expected: str, given: str, remedy: str = "change the argument or the annotation") -> Exception:
        return error("bad-argument", f"`{self.name}` must be {expected}, but is {given}", remedy, ArgumentError)


class ScalarParameter(Parameter):
    kind = "scalar"

    def __init__(self, name: str, annotation: Any) -> None:
        super().__init__(name, annotation)
        self.dtype = resolve(annotation)

    def collect(self, argument: Any, into: Arguments) -> None:
        into.scalars.append(self.convert(argument))

    def convert(self, argument: Any) -> Any:
        """The very number that the kernel will see. The tape, the seeds and the checker see only this."""
        dtype = self.dtype
        if dtype is F32 and type(argument) is float:
            return c_float(argument).value
        if dtype.is_float and type(argument) is not float and (taped := taped_number(argument)) is not None:
            return taped.rounded(dtype.convert(float(taped)))
        if not isinstance(argument, (int, float)):
            if not isinstance(argument, (numbers.Real, np.bool_)) and not (is_array(argument) and not argument.ndim):
                raise self._refuse(f"a number ({dtype})", describe(argument))
            argument = argument.item() if hasattr(argument, "item") else float(argument)
            if not isinstance(argument, (int, float, np.floating)):
                raise self._refuse(f"a number ({dtype})", describe(argument))
        if dtype is BOOL:
            return bool(argument)
        if dtype.is_float:
            is_vast = isinstance(argument, int) and abs(argument) > sys.float_info.max
            return (math.inf if argument > 0 else -math.inf) if is_vast else dtype.convert(argument)
        if not isinstance(argument, int):
            raise self._refuse(f"an integer ({dtype})", f"the float {argument}", "convert it with `int(...)`")
        if not dtype.limits[0] <= argument <= dtype.limits[1]:
            raise self._refuse(f"an integer ({dtype})", f"{argument}, which does not fit", "annotate a wider type")
        return int(argument)

    def needs_converting(self, variable: str) -> str:
        """As Python source: a quick test that is false only if `convert` would give the argument back."""
        if self.dtype.is_float or self.dtype is BOOL:
            return f"type({variable}) is not float" if self.dtype is F64 else "True"
        least, greatest = max(self.dtype.limits[0], 1 - 2**30), min(self.dtype.limits[1], 2**30 - 1)  # quick to compare
        return f"type({variable}) is not int or {variable} < {least} or {variable} > {greatest}"

    def stand_in(self, argument: Any, key: Any, inputs: Inputs) -> Any:
        return inputs.scalar(self.name, self.dtype)


class CompoundParameter(Parameter):
    """A vector, a matrix or a struct, passed as its numbers."""

    kind = "compound"

    def __init__(self, name: str, annotation: Any) -> None:
        super().__init__(name, annotation)
        self._parts: list[Any]  # scalars and compounds
        if isinstance(annotation, StructType):
            self._parts = [parameter(f"{name}.{key}", kind) for key, kind in annotation.members.items()]
        else:
            self._shape = annotation.get_shape()
            self._parts = [ScalarParameter(f"{name}.{k}", annotation.dtype) for k in range(math.prod(self._shape))]

    def _split(self, argument: Any) -> list[Any]:
        if isinstance(self.annotation, StructType):
            members = argument._members if isinstance(argument, Record) else argument
            if not isinstance(argument, (Record, dict)) or set(members) != set(self.annotation.members):
                raise self._refuse(f"a struct ({', '.join(self.annotation.members)})", describe(argument))
            return [members[key] for key in self.annotation.members]
        if isinstance(argument, (Tensor, list, tuple, np.ndarray)) or is_tensor(argument):
            shape, entries = flatten(as_numpy(argument) if is_tensor(argument) else argument)
            if shape == self._shape or [n for n in shape if n != 1] == [n for n in self._shape if n != 1]:
                return entries
        raise self._refuse(describe_shape(self._shape), describe(argument))

    def collect(self, argument: Any, into: Arguments) -> None:
        into.scalars += self.convert(argument)

    def convert(self, argument: Any) -> list[Any]:
        """The very numbers that the kernel will see."""
        parts = self._parts
        if isinstance(self.annotation, StructType):
            converted = [part.convert(value) for part, value in zip(parts, self._split(argument), strict=True)]
            return [number for some in converted for number in (some if type(some) is list else [some])]
        is_usual = isinstance(argument, Tensor) and argument._shape == self._shape and type(argument._entries) is list
        entries = argument._entries if is_usual else self._split(argument)
        return [part.convert(value) for part, value in zip(parts, entries, strict=True)]

    def stand_in(self, argument: Any, key: Any, inputs: Inputs) -> Any:
        if isinstance(self.annotation, StructType):
            inputs.trace.note("struct-argument")
        cells = leaves([part.stand_in(None, None, inputs) for part in self._parts])
        return map_leaves(lambda _: next(cells), self.annotation())


class TemplateParameter(Parameter):
    kind = "template"

    def collect(self, argument: Any, into: Arguments) -> Hashable:
        if (context := current()) and context.follows_host and any(map(node_of, leaves(argument))):
            message = f"the gradient cannot follow this value into `{self.name}`, since a template is compiled in"
            raise error("cut-gradient", message, "annotate it with its type; for a constant, pass `float(...)`")
        return _template_key(argument)

    def stand_in(self, argument: Any, key: Any, inputs: Inputs) -> Any:
        inputs.templates.append([leaf for leaf in leaves(argument) if not isinstance(leaf, Memory)])  # keyed by id
        if isinstance(argument, Memory):
            argument._introduce(inputs.trace, inputs.name_of(argument, self.name))
        return argument


def _template_key(value: Any) -> Any:
    if isinstance(value, (float, np.floating)):
        return float, repr(float(value))  # tells the zeros apart, and makes NaN equal to itself
    if isinstance(value, Memory):
        return weakref.ref(value)
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    if isinstance(value, (Tensor, Record, tuple, list)) or type(value) is dict:
        shape = layout(map_leaves(lambda _: 0, value))
        return type(value), shape, id(getattr(value, "_methods", None) or None), *map(_template_key, leaves(value))
    try:
        hash(value)
    except TypeError:
        return id(value)
    return id(value) if is_array(value) else (type(value), value)


class ArrayParameter(Parameter):
    """An ndarray, a NumPy array or a tensor. A field may stand in for one, at the price of a compilation."""

    kind = "array"

    def __init__(self, name: str, annotation: NdarrayType) -> None:
        super().__init__(name, annotation)
        element = annotation.dtype
        self.element_shape: tuple[Any, ...] = element._sizes if isinstance(element, MatrixType) else ()
        scalar = element._dtype if isinstance(element, MatrixType) else element
        self.dtype = None if scalar is None or isinstance(scalar, StructType) else resolve(scalar)
        self._members: dict[str, ArrayParameter] = {}
        self.ndim = annotation.ndim
        self._accepted: set[Hashable] = set()

    def collect(self, argument: Any, into: Arguments) -> Hashable:
        tensor, element = None, self.annotation.dtype
        if isinstance(element, StructType) and getattr(argument, "keys", None) != [*element.members]:
            raise self._refuse(f"an ndarray of {element}", describe(argument))
        if isinstance(argument, StructNdarray):
            return tuple([(name, self._member(name).collect(part, into)) for name, part in argument.field_dict.items()])
        if isinstance(argument, Ndarray):
            storage, element_rank = argument._memory, len(argument.element_shape) or len(self.element_shape)
            into.has_foreign |= storage.foreign  # it was lent through DLPack
            if argument._channel:
                storage = foreign_storage(storage.channel(argument._channel), None)
                storage.is_gradient = True
                into.gradients.append((storage, argument._memory))
        elif is_array(argument):
            given = memory_of(argument, f"`{self.name}`")
            storage, element_rank, tensor = into.storage_for(given), len(self.element_shape), given.tensor
            for named in (storage, storage.source or storage):
                named.name = named.name or self.name
            if type(argument) is TapedArray and (context := current()):
                context.lend(storage, argument)
        elif isinstance(argument, Memory):
            self._check_field(argument)
            return weakref.ref(argument)
        else:
            raise self._refuse("an array", describe(argument), "pass a `ti.ndarray`, a NumPy array or a tensor")
        shape = storage.values.shape
        rank = len(shape) - element_rank
        kind = (storage.values.dtype, rank, shape[max(rank, 0) :], has_grad(storage))
        if kind not in self._accepted:
            self._check(FROM_NUMPY[kind[0]], *kind[1:])
            self._accepted.add(kind)
        position = into.position(storage, rank)
        if tensor is not None:
            into.tensors.append((position, tensor))
        return position, kind

    def _member(self, name: str) -> ArrayParameter:
        """For one of the ndarrays that make up an ndarray of structs."""
        if name not in self._members:
            kind = NdarrayType(ndim=self.ndim, boundary=self.annotation.boundary)
            kind.needs_grad = False if self.annotation.needs_grad is False else None
            self._members[name] = ArrayParameter(f"{self.name}.{name}", kind)
        return self._members[name]

    def _check_field(self, field: Any) -> None:
        if not hasattr(field, "_element_shape"):
            raise self._refuse("an array", describe(field), "annotate it with `ti.template()`")
        self._check(field.dtype, len(field.shape), field._element_shape, has_grad(field._storage))

    def _check(self, dtype: DType, rank: int, element: tuple[int, ...], with_grad: bool) -> None:
        if self.dtype not in (None, dtype):
            raise self._refuse(f"an array of {self.dtype}", f"one of {dtype}", "convert it, or change the annotation")
        wanted = self.element_shape
        if wanted and (
            len(wanted) != len(element) or any(a not in (None, b) for a, b in zip(wanted, element, strict=True))
        ):
            raise self._refuse(f"an array whose last axes are {wanted}", f"one whose last axes are {element}")
        if self.ndim not in (None, rank):
            raise self._refuse(f"an array with ndim={self.ndim}", f"one with ndim={rank}")
        if self.annotation.needs_grad and not with_grad:
            remedy = "make it with `needs_grad=True`, or pass a tensor with `requires_grad`"
            raise self._refuse("an array with a gradient", "one without", remedy)

    def stand_in(self, argument: Any, key: Any, inputs: Inputs) -> Any:
        if isinstance(argument, StructNdarray):
            members = zip(argument.field_dict.items(), key, strict=True)
            views = {name: self._member(name).stand_in(part, own, inputs) for (name, part), (_, own) in members}
            return StructField(views, argument._methods)
        if type(key) is weakref.ref:
            inputs.trace.note("field-as-array")
            argument._introduce(inputs.trace, inputs.name_of(argument, self.name))
            return self._annotated(argument)
        position, (numpy_type, rank, element, with_grad) = key
        if position == len(inputs.arrays):
            extents = [Value(I32, f"{self.name}.shape{axis}") for axis in range(rank)]
            shape = [*extents, *map(const, element)]
            buffer = Buffer(self.name, FROM_NUMPY[numpy_type], shape, Role.ARRAY, element_rank=len(element))
            inputs.extents += extents
            inputs.arrays.append(buffer)
            inputs.trace.buffers[buffer] = buffer
            if isinstance(argument, Ndarray):
                argument._memory.name = argument._memory.name or inputs.name_of(argument, self.name)
        buffer = inputs.arrays[position]
        buffer.needs_grad = with_grad
        if self.annotation.needs_grad is not False:
            inputs.differentiated.add(buffer)
        return self._annotated(ArrayView(buffer, element, has_grad=with_grad))

    def _annotated(self, memory: Memory) -> Memory:
        clamps, detaches = self.annotation.boundary == "clamp", self.annotation.needs_grad is False
        return Annotated(memory, clamps=clamps, detaches=detaches) if clamps or detaches else memory


class TupleParameter(Parameter):
    """A nested tuple. An item whose annotation is left open is taken as what it is."""

    kind = "tuple"

    def __init__(self, name: str, annotation: Any) -> None:
        super().__init__(name, annotation)
        self._known: dict[Hashable, Parameter] = {}

    def _label(self, position: int) -> str:
        return f"{self.name}[{position}]"

    def _items(self, argument: Any) -> list[Parameter]:
        length = len(argument) if isinstance(argument, (tuple, list)) else -1
        annotations = tuple_items(self.annotation, max(length, 0)) or []
        if len(annotations) != length:
            raise self._refuse(f"a tuple of {len(annotations)}" if annotations else "a tuple", describe(argument))
        items = []
        for position, (annotation, value) in enumerate(zip(annotations, argument, strict=True)):
            annotation, key = _infer(value) if annotation is Any else (annotation, None)
            if (position, key) not in self._known:
                self._known[position, key] = parameter(self._label(position), annotation)
            items.append(self._known[position, key])
        return items

    def collect(self, argument: Any, into: Arguments) -> Hashable:
        pairs = zip(self._items(argument), argument, strict=True)
        return type(argument), *[(item, item.collect(value, into)) for item, value in pairs]

    def stand_in(self, argument: Any, key: Any, inputs: Inputs) -> Any:
        inputs.trace.note("tuple-argument")
        return getattr(argument, "_make", tuple)(self._stand_ins(argument, key, inputs))

    def _stand_ins(self, values: Iterable[Any], key: Any, inputs: Inputs) -> tuple[Any, ...]:
        return tuple([item.stand_in(value, part, inputs) for value, (item, part) in zip(values, key[1:], strict=True)])


class PackParameter(TupleParameter):
    def __init__(self, name: str, pack: ArgPackType) -> None:
        super().__init__(name, tuple(pack.members.values()))
        self._names = list(pack.members)

    def _label(self, position: int) -> str:
        return f"{self.name}.{self._names[position]}"

    def collect(self, argument: Any, into: Arguments) -> Hashable:
        if not isinstance(argument, Record) or list(argument._members) != self._names:
            raise self._refuse(f"an argpack ({', '.join(self._names)})", describe(argument))
        return super().collect(tuple(argument._members.values()), into)

    def stand_in(self, argument: Any, key: Any, inputs: Inputs) -> Any:
        parts = self._stand_ins(argument._members.values(), key, inputs)
        return make_struct(dict(zip(self._names, parts, strict=True)), {})


class TripletsParameter(TupleParameter):
    def __init__(self, name: str) -> None:
        super().__init__(name, (I32, I32, NdarrayType, NdarrayType, NdarrayType))

    def collect(self, argument: Any, into: Arguments) -> Hashable:
        if not isinstance(argument, Triplets):
            raise self._refuse("a `ti.linalg.SparseMatrixBuilder`", describe(argument))
        return super().collect(argument.parts, into)

    def stand_in(self, argument: Any, key: Any, inputs: Inputs) -> Any:
        return TripletsView(self._stand_ins(argument.parts, key, inputs))


def _infer(value: Any) -> tuple[Any, Hashable]:
    """An annotation that suits the value, and a key that is equal when the annotations are."""
    if isinstance(value, Ndarray | StructNdarray) or is_array(value):
        return NdarrayType, NdarrayType
    if isinstance(value, Tensor):
        dtype = float if any(isinstance(entry, float) for entry in value._entries) else int
        return MatrixType(value._shape, dtype), (value._shape, dtype)
    for kinds, annotation in (
        ((tuple, list), tuple),
        ((bool, np.bool_), bool),
        (numbers.Integral, int),
        (numbers.Real, float),
    ):
        if isinstance(value, kinds):
            return annotation, annotation
    return None, "template"


def parameter(name: str, annotation: Any) -> Parameter:
    """The parameter that an annotation describes. None makes a template."""
    if annotation is None or is_template(annotation):
        return TemplateParameter(name, annotation)
    if annotation is NdarrayType or isinstance(annotation, NdarrayType):
        return ArrayParameter(name, annotation if isinstance(annotation, NdarrayType) else NdarrayType())
    if isinstance(annotation, ArgPackType):
        return PackParameter(name, annotation)
    if annotation is TripletsType or isinstance(annotation, TripletsType):
        return TripletsParameter(name)
    if isinstance(annotation, (MatrixType, StructType)):
        return CompoundParameter(name, annotation)
    if scalar_type(annotation, defaults.fp, defaults.ip):
        return ScalarParameter(name, annotation)
    if tuple_items(annotation, 0) is not None:
        return TupleParameter(name, annotation)
    message = f"`{getattr(annotation, '__name__', annotation)}` cannot annotate the kernel parameter `{name}`"
    raise error("bad-annotation", message, ANNOTATION_HELP)
