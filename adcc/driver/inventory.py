"""A file's kernels and fields, each under the name of the variable or attribute that holds it."""

import inspect
import itertools
import sys
import traceback
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from adcc.driver.failures import is_users_file
from adcc.driver.script import Compilation, Script
from adcc.lang import registry
from adcc.lang.arrays import is_array
from adcc.lang.container import Container
from adcc.lang.fields import PlainField
from adcc.lang.kernel import Kernel
from adcc.lang.structs import StructField
from adcc.runtime.storage import Storage

_MOST_ITEMS = 2000  # of one list or dictionary; longer ones hold data
_MOST_OBJECTS = 200_000
_PLAIN = (int, float, complex, str, bytes, type(None), np.generic)


class Entry(NamedTuple):
    """A kernel, bound to its object if it is a method that has one, and the compilations that the script made."""

    name: str
    kernel: Kernel
    compilations: Sequence[Compilation]

    def is_called(self, name: str) -> bool:
        return name in (self.name, self.kernel.__name__, _qualified(self.kernel))


class Inventory:
    """Taken when it is made. If the script is running or was stopped, its functions' local names count too."""

    def __init__(self, script: Script) -> None:
        self._script = script
        self.containers: dict[str, Container] = {}  # the placed fields and the ndarrays
        self._storages: dict[Storage, str] = {}
        self._addresses: dict[int, str] = {}
        self._objects: dict[int, tuple[str, Any]] = {}
        for roots in self._roots():
            self._explore(roots)
        for field in registry.live_fields():
            self._add_container(field._storage.name or field._home.name or "field", field)

    def name_of(self, storage: Storage) -> str:
        return self._storages.get(storage) or self._addresses.get(storage.addresses[0]) or storage.name or "array"

    def variables(self) -> dict[str, Any]:
        return self._script.namespace | dict(self._objects.values()) | self.containers

    def kernels(self, wanted: Sequence[str] = ()) -> list[Entry]:
        """Those that the file defines, imports by name or launches; with `wanted`, only those of these names."""
        found = dict.fromkeys(self._candidates())
        compilations: dict[Kernel, list[Compilation]] = {}
        for compilation in self._script.compilations:
            compilations.setdefault(compilation.kernel, []).append(compilation)
        found.update(dict.fromkeys(kernel for kernel in compilations if not kernel._source.is_library))
        bound = {kernel._source for kernel in found if kernel._owner is not None}
        entries: dict[str, Entry] = {}
        for kernel in found:
            if kernel._owner is not None or kernel._source not in bound or kernel in compilations:
                name = _unused(self._kernel_name(kernel), entries)
                entries[name] = Entry(name, kernel, compilations.get(kernel, []))
        return [entry for entry in entries.values() if not wanted or any(map(entry.is_called, wanted))]

    def _candidates(self) -> Iterator[Kernel]:
        imported = {id(value) for value in self._script.namespace.values()}
        owners: dict[Kernel, list[Any]] = {}
        for _, thing in self._objects.values():
            for method in _kernel_methods(type(thing)):
                owners.setdefault(method, []).append(thing)
        for kernel in registry.defined_kernels():
            if not kernel._source.is_library:
                yield from (kernel.__get__(owner) for owner in owners.get(kernel, ()))
                if kernel._source.file == self._script.file or id(kernel) in imported:
                    yield kernel

    def _kernel_name(self, kernel: Kernel) -> str:
        if kernel._owner is not None and id(kernel._owner) in self._objects:
            return f"{self._objects[id(kernel._owner)][0]}.{kernel.__name__}"
        return self._objects[id(kernel)][0] if id(kernel) in self._objects else _qualified(kernel)

    def _roots(self) -> Iterator[Iterable[tuple[str, Any]]]:
        """In order of preference: the file's globals, locals from the outermost call in, and what kernels see."""
        yield list(self._script.namespace.items())
        for frame in self._frames():
            if is_users_file(frame.f_code.co_filename) and frame.f_locals is not frame.f_globals:
                yield list(frame.f_locals.items())
        for kernel in dict.fromkeys([*registry.defined_kernels(), *(c.kernel for c in self._script.compilations)]):
            if not kernel._source.is_library:
                yield [*kernel._source.visible().items(), (type(kernel._owner).__name__, kernel._owner)]

    def _frames(self) -> list[FrameType]:
        if self._script.stopped_by:
            return [frame for frame, _ in traceback.walk_tb(self._script.stopped_by.__traceback__)]
        return [frame for frame, _ in traceback.walk_stack(sys._getframe())][::-1]

    def _explore(self, roots: Iterable[tuple[str, Any]]) -> None:
        """Breadth first, so that each thing gets its shortest name."""
        pending = deque((name, value) for name, value in roots if not name.startswith("__"))
        while pending and len(self._objects) < _MOST_OBJECTS:
            name, value = pending.popleft()
            if issubclass(type(value), _PLAIN) or id(value) in self._objects:
                continue
            self._objects[id(value)] = name, value
            if issubclass(type(value), Container):
                self._add_container(name, value)
            elif is_array(value):
                self._addresses.setdefault(_address(value), name)
            else:
                pending += _parts(name, value)

    def _add_container(self, name: str, container: Container) -> None:
        is_unplaced = isinstance(container, PlainField) and not container._home.has_memory
        if not (container._channel or is_unplaced or container._storage in self._storages):
            name = self._storages[container._storage] = _unused(name, self.containers)
            self.containers[name] = container


def _parts(name: str, value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, StructField):
        return [(f"{name}.{key}", member) for key, member in value.field_dict.items()]
    if issubclass(kind, dict):
        items = itertools.islice(dict.items(value), _MOST_ITEMS)
        return [(f"{name}[{key!r}]", item) for key, item in items if isinstance(key, (str, int))]
    if issubclass(kind, (list, tuple)):
        labels = [f".{label}" for label in getattr(kind, "_fields", ())] or map("[{}]".format, range(_MOST_ITEMS))
        return [(name + label, item) for label, item in zip(labels, value, strict=False)]
    if not is_users(value):
        return []
    attributes = dict((inspect.getattr_static(value, "__dict__", None) and vars(value)) or {})
    for slot in (key for base in kind.__mro__ for key, one in vars(base).items() if inspect.ismemberdescriptor(one)):
        attributes[slot] = None if slot.startswith("__") else getattr(value, slot, None)
    return [(f"{name}.{key}", part) for key, part in attributes.items() if not key.startswith(("__", "_adcc"))]


def is_users(value: Any) -> bool:
    """Whether this module, class or object may hold the user's fields. Libraries' own are not searched."""
    if issubclass(type(value), ModuleType):
        return is_users_file(vars(value).get("__file__") or "<built in>")
    kind = value if issubclass(type(value), type) else type(value)
    if kind.__name__ in ("SimpleNamespace", "Namespace") or any(_kernel_methods(kind)):
        return True
    return is_users(sys.modules[kind.__module__]) if kind.__module__ in sys.modules else False


def _kernel_methods(kind: type) -> Iterator[Kernel]:
    members = {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}
    return (member for member in members.values() if type(member) is Kernel)


def _address(array: Any) -> int:
    if isinstance(array, np.ndarray):
        return int(array.ctypes.data)
    try:
        return int(array.data_ptr() if hasattr(array, "data_ptr") else array.__cuda_array_interface__["data"][0])
    except (RuntimeError, AttributeError):  # a sparse tensor, or JAX's array on the CPU
        return -1


def _qualified(kernel: Kernel) -> str:
    return kernel._source.function.__qualname__.rpartition("<locals>.")[2]


def _unused(name: str, taken: dict[str, Any]) -> str:
    return next(one for one in itertools.chain([name], (f"{name}#{n}" for n in itertools.count(2))) if one not in taken)
