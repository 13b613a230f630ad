"""Structs, their types, and fields of them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from adcc.ir.nodes import Buffer, Value
from adcc.lang.container import fill_in_kernel
from adcc.lang.dtypes import ArgumentError, resolve
from adcc.lang.fields import Field, field, place
from adcc.lang.layout import SNode
from adcc.lang.matrix import Matrix
from adcc.lang.ndarrays import ndarray
from adcc.parse.annotations import CompoundType
from adcc.parse.cells import Cell, assign, load
from adcc.parse.memory import ArrayView, IndexSpace, element_at
from adcc.parse.source import defining_locals
from adcc.parse.text import show
from adcc.parse.trace import Trace, active, error, suggest
from adcc.parse.values import Record, convert, describe, flatten, leaves, members_of


def make_struct(members: MutableMapping[str, Any], methods: Mapping[str, Any]) -> Struct:
    made = object.__new__(Struct)
    vars(made).update(_members=members, _methods=methods)
    return made


def _exactly(value: Any, names: Sequence[str]) -> Mapping[str, Any]:
    members = members_of(value)
    if not isinstance(members, Mapping) or set(members) != set(names):
        message = f"expected a struct ({', '.join(names)}), but this is {describe(value)}"
        raise error("type-mismatch", message, "give exactly those members", ArgumentError)
    return members


class Struct(Record):
    """Named members: `Struct(mass=1.0, velocity=v)`, or the same from a dict."""

    _methods: Mapping[str, Any]

    def __init__(self, members: Any = (), /, **named: Any) -> None:
        given = dict(getattr(members, "_members", members), **named)
        vars(self).update(_members={name: _as_member(value) for name, value in given.items()}, _methods={})

    def _like(self, members: dict[str, Any]) -> Struct:
        return make_struct(members, self._methods)

    def __getattribute__(self, name: str) -> Any:
        """Members come first, so that one can be called `field` or `keys`."""
        members = object.__getattribute__(self, "__dict__").get("_members", ())
        if name in members:
            return members[name]
        if name in ("fill", "methods") and name in vars(self).get("_methods", ()):
            return self.__getattr__(name)
        return object.__getattribute__(self, name)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_methods", ()):
            raise AttributeError(f"the struct has no member {name!r}")
        method = self._methods[name]
        return method.__get__(self, Struct) if hasattr(type(method), "__get__") else method

    def __dir__(self) -> list[str]:
        return [*self._members, *self._methods]

    def __getitem__(self, name: str) -> Any:
        return self._members[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if name not in self._members:
            remedy = suggest(name, self._members, "check the name")
            raise error("unknown-attribute", f"{describe(self)} has no `{name}`", remedy, ArgumentError)
        if active.trace and any(isinstance(leaf, Cell) for leaf in leaves(self._members[name])):
            assign(self._members[name], value)
        else:
            self._members[name] = _as_member(value)

    __setattr__ = __setitem__

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._members.values())

    def __repr__(self) -> str:
        return show(self) if active.trace else str(self.to_dict())

    @property
    def keys(self) -> list[str]:
        return list(self._members)

    @property
    def entries(self) -> dict[str, Any]:
        return dict(self._members)

    @property
    def items(self) -> Any:
        return dict(self._members).items()

    @property
    def methods(self) -> Mapping[str, Any]:
        return self._methods

    def fill(self, val: Any) -> None:
        """Sets every number in it."""
        for name, part in self._members.items():
            if isinstance(part, Struct | Matrix):
                part.fill(val)
            else:
                self[name] = val

    def to_dict(self) -> dict[str, Any]:
        return {
            name: part.to_dict() if isinstance(part, Struct) else part.to_list() if isinstance(part, Matrix) else part
            for name, part in self._members.items()
        }

    @staticmethod
    def field(members: Mapping[str, Any], methods: Any = None, shape: Any = None, **options: Any) -> StructField:
        """A field of structs, from each member's type; see `ti.field`."""
        return StructType(members, methods).field(shape, **options)


def _as_member(value: Any) -> Any:
    if isinstance(value, dict):
        return Struct(value)
    return Matrix(value) if isinstance(value, (list, tuple, Matrix)) else value


class StructType(CompoundType):
    def __init__(self, members: Mapping[str, Any], methods: Mapping[str, Any] | None = None) -> None:
        self.members = {name: StructType(t) if isinstance(t, dict) else t for name, t in members.items()}
        self.methods = dict(methods or {})
        self._defaults = {name: self.methods.pop(name) for name in members if name in self.methods}
        for kind in self.members.values():
            if not isinstance(kind, CompoundType):
                resolve(kind)

    def __repr__(self) -> str:
        return f"struct({', '.join(self.members)})"

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("methods", ()):
            raise AttributeError(f"the struct type has no attribute {name!r}")
        method = self.methods[name]
        return method.__get__(None, self) if hasattr(type(method), "__get__") else method

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type, ...]:
        """Lets a `@ti.dataclass` derive from another."""
        namespace = {"__annotations__": self.members, **self.methods, **self._defaults}
        return (vars(self).get("_class") or type("Struct", (), namespace),)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A dataclass goes by its name, like any class."""
        return self._class.__qualname__ if "_class" in vars(self) else super().__reduce_ex__(protocol)

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, Struct) and value._methods is self.methods

    def __call__(self, /, *args: Any, **kwargs: Any) -> Struct:
        """A struct from its members, in order or by name. The rest are zero."""
        given = dict(zip(self.members, args, strict=False))
        for name in kwargs:
            if name in given or name not in self.members:
                problem = "is given twice" if name in given else "is not a member of this struct"
                remedy = suggest(name, set(self.members) - set(given), f"its members are {', '.join(self.members)}")
                raise error("bad-arguments", f"`{name}` {problem}", remedy, ArgumentError)
        if len(args) > len(given):
            message = f"this struct has {len(given)} members, but is given {len(args)} values"
            raise error("bad-arguments", message, f"its members are {', '.join(self.members)}", ArgumentError)
        return self._convert(dict.fromkeys(self.members, 0) | self._defaults | given | kwargs)

    def _convert(self, value: Any) -> Struct:
        if not isinstance(value, (Record, dict)) and not flatten(value)[0]:
            value = dict.fromkeys(self.members, value)
        given, members = _exactly(value, list(self.members)), {}
        for name, kind in self.members.items():
            if isinstance(kind, CompoundType):
                members[name] = kind._convert(given[name])
            elif flatten(given[name])[0]:
                message = f"`{name}` is a scalar, but is given {describe(given[name])}"
                raise error("type-mismatch", message, "give it one number", ArgumentError)
            else:
                members[name] = convert(given[name], resolve(kind))
        return make_struct(members, self.methods)

    def _check(self, value: Any) -> Struct:
        return self._convert(_exactly(value, list(self.members)))

    cast = filled_with_scalar = _convert

    def field(
        self,
        shape: Any = None,
        name: str = "",
        offset: Any = None,
        needs_grad: bool | None = None,
        needs_dual: bool = False,
        layout: Any = None,
    ) -> StructField:
        """A field of these structs. `needs_grad` and `needs_dual` apply to its float members."""
        members = {}
        for key, kind in self.members.items():
            wants = {"needs_grad": needs_grad and _is_real(kind), "needs_dual": needs_dual and _is_real(kind)}
            members[key] = field(kind, name=name and f"{name}.{key}", **wants)  # type: ignore[arg-type]
        made = StructField(members, self.methods)
        place(made, shape, offset)
        return made

    def ndarray(self, shape: Any, needs_grad: bool | None = None) -> StructNdarray:
        """`needs_grad` applies to its float members."""
        members = {key: ndarray(kind, shape, needs_grad and _is_real(kind)) for key, kind in self.members.items()}
        return StructNdarray(members, self.methods)


def _is_real(kind: Any) -> bool:
    return isinstance(kind, StructType) or resolve(getattr(kind, "dtype", kind)).is_float


def struct(**members: Any) -> StructType:
    """A struct type, from each member's type."""
    methods = members.pop("__struct_methods", None)  # as libraries pass them to Taichi
    return StructType(members, methods)


def dataclass(cls: type) -> StructType:
    """Makes a struct type of a class with annotated members. Its methods come along."""
    members: dict[str, Any] = {}
    methods: dict[str, Any] = {}
    for base in reversed(cls.__mro__[:-1]):
        methods |= {name: value for name, value in vars(base).items() if not name.startswith("__")}
        for name, kind in base.__annotations__.items():
            members[name] = _evaluate(kind, base) if isinstance(kind, str) else kind
    made = StructType(members, methods)
    vars(made).update(__name__=cls.__name__, __doc__=cls.__doc__, __module__=cls.__module__, _class=cls)
    return made


def _evaluate(annotation: str, cls: type) -> Any:
    frame = sys._getframe(2)
    try:
        return eval(annotation, frame.f_globals | defining_locals())
    except Exception as failure:
        message = f"cannot evaluate the annotation `{annotation}` in `{cls.__name__}`: {failure}"
        raise error("bad-annotation", message, "correct it") from None


class _LiveMembers(MutableMapping[str, Any]):
    """The members of one element of a struct field, which read and write its memory."""

    def __init__(self, fields: Mapping[str, Any], key: Any) -> None:
        self._fields, self._key = fields, key

    def __getitem__(self, name: str) -> Any:
        return self._fields[name][self._key]

    def __setitem__(self, name: str, value: Any) -> None:
        self._fields[name][self._key] = value

    def __delitem__(self, name: str) -> None:
        raise TypeError("a struct cannot lose a member")

    def __contains__(self, name: object) -> bool:
        return name in self._fields

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)


def _twin_of(member: Any, which: str) -> Any:
    return None if isinstance(member, ArrayView) and not member._has_grad else getattr(member, which, None)


class StructField(Field):
    """One field for each member, which is also an attribute."""

    def __init__(self, members: dict[str, Any], methods: Mapping[str, Any]) -> None:
        if not members:
            raise error("bad-type", "a field of structs needs at least one member", "add one", ArgumentError)
        self.field_dict = members
        self._methods = methods
        self._first = next(iter(members.values()))

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("field_dict", ()):
            raise AttributeError(f"the struct field has no member {name!r}")
        return self.field_dict[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.field_dict]

    def __repr__(self) -> str:
        return "<ti.Struct.field>"

    def __str__(self) -> str:
        return repr(self) if active.trace else str(self.to_numpy())

    @property
    def keys(self) -> list[str]:
        return list(self.field_dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._first.shape

    @property
    def snode(self) -> SNode:
        return self._first.snode

    def parent(self, n: int = 1) -> SNode | None:
        return self._first.parent(n)

    def get_member_field(self, key: str) -> Any:
        return self.field_dict[key]

    def _derivative(self, which: str) -> StructField | None:
        twins = {name: twin for name, part in self.field_dict.items() if (twin := _twin_of(part, which)) is not None}
        return type(self)(twins, self._methods) if twins else None

    @functools.cached_property
    def grad(self) -> StructField | None:
        """The gradients of the float members."""
        return self._derivative("grad")

    @functools.cached_property
    def dual(self) -> StructField | None:
        return self._derivative("dual")

    def _locate(self, key: Any) -> tuple[int, ...]:
        return self._first._locate(key)

    def __getitem__(self, key: Any) -> Struct:
        if trace := active.trace:
            return load(element_at(trace, self, key))
        self._locate(key)
        return make_struct(_LiveMembers(self.field_dict, key), self._methods)

    def __setitem__(self, key: Any, value: Any) -> None:
        for name, part in dict(_exactly(value, self.keys)).items():
            self.field_dict[name][key] = part

    def __iter__(self) -> Iterator[Any]:
        return iter(self._first)

    def fill(self, val: Any) -> None:
        """Sets every member to one number, or every element to one struct."""
        if active.trace and isinstance(val, Record):
            fill_in_kernel(self, val)
            return
        parts = _exactly(val, self.keys) if isinstance(val, (Record, dict)) else dict.fromkeys(self.keys, val)
        for name, member in self.field_dict.items():
            member.fill(parts[name])

    def copy_from(self, other: Any) -> None:
        self._each("copy_from", other.field_dict if isinstance(other, StructField) else other)

    def from_numpy(self, array_dict: Mapping[str, Any]) -> None:
        self._each("from_numpy", array_dict)

    from_torch = from_numpy

    def _each(self, method: str, parts: Any) -> None:
        for name, part in _exactly(parts, self.keys).items():
            getattr(self.field_dict[name], method)(part)

    def to_numpy(self) -> dict[str, Any]:
        return {name: member.to_numpy() for name, member in self.field_dict.items()}

    def to_torch(self, device: Any = None) -> dict[str, Any]:
        return {name: member.to_torch(device) for name, member in self.field_dict.items()}

    def _place(self, node: SNode, offset: tuple[int, ...]) -> None:
        for member in self.field_dict.values():
            member._place(node, offset)

    def _bounds(self) -> Sequence[tuple[int, int]]:
        return self._first._bounds()

    def _space(self) -> IndexSpace:
        return self._first._space()

    def _list(self, indices: list[Any]) -> Any:
        return self._first._list(indices)

    def _introduce(self, trace: Trace, name: str) -> None:
        super()._introduce(trace, name)
        for key, member in self.field_dict.items():
            member._introduce(trace, f"{name.removesuffix('.grad').removesuffix('.dual')}.{key}")

    def _buffers(self, trace: Trace) -> Sequence[Buffer]:
        return [buffer for member in self.field_dict.values() for buffer in member._buffers(trace)]

    def _element(self, trace: Trace, indices: Sequence[Value]) -> Struct:
        cells = {name: member._element(trace, indices) for name, member in self.field_dict.items()}
        return make_struct(cells, self._methods)


class StructNdarray(StructField):
    """One ndarray for each member."""

    _noun = "ndarray"

    def __repr__(self) -> str:
        return "<ti.ndarray>"
