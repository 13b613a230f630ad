"""Finds the variables that a plain Python function, called while compiling, may read.

It goes by the names in the function's code: the globals and closure cells among them, and the attributes of those names
on every object that it can reach, through the user's other functions too.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

from adcc.parse.snapshots import has_attributes, is_array_like, is_library
from adcc.parse.source import MISSING
from adcc.parse.trace import is_internal
from adcc.parse.values import Operand, Record, leaves

_MOST_OBJECTS = 1000


class Place(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[Any, str]
    name: str


def dependencies(function: Any, arguments: Any) -> tuple[list[Place], bool]:
    """Also says whether it can reach adcc itself or a field, and so may be adding code to the kernel."""
    search = _Search()
    search.visit(function)
    if search.names:
        search.visit(arguments)
        search.follow_attributes()
    return list(search.places.values()), search.uses_language


class _Search:
    def __init__(self) -> None:
        self.places: dict[tuple[int, str], Place] = {}
        self.names: dict[str, None] = {}
        self.uses_language = False
        self._seen: dict[int, Any] = {}

    def visit(self, tree: Any) -> None:
        for thing in leaves(tree):
            if id(thing) not in self._seen and len(self._seen) < _MOST_OBJECTS:
                self._visit_one(thing)

    def _visit_one(self, thing: Any) -> None:
        module = thing.__name__ if isinstance(thing, ModuleType) else type(thing).__module__
        module = thing.__module__ if isinstance(thing, (FunctionType, type)) else module
        if is_internal(module):
            self.uses_language |= not (isinstance(thing, (Operand, Record, float)) or is_array_like(thing))
        elif isinstance(thing, FunctionType):
            self._seen[id(thing)] = thing
            self._visit_function(thing)
        elif isinstance(thing, MethodType):
            self.visit([thing.__func__, thing.__self__])
        elif isinstance(thing, functools.partial):
            self.visit([thing.func, thing.args, thing.keywords])
        elif has_attributes(thing):
            self._seen[id(thing)] = thing
            called = ("__call__", "__wrapped__", *["__init__"] * isinstance(thing, type))
            self.visit([inspect.getattr_static(thing, name, None) for name in called])

    def _visit_function(self, function: FunctionType) -> None:
        if is_library(function.__module__):
            return
        names = list(_names(function.__code__))
        self.names |= dict.fromkeys([*names, "__call__"])
        for name in filter(function.__globals__.__contains__, names):
            self._add(Place(operator.getitem, (function.__globals__, name), name), function.__globals__[name])
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            try:
                self._add(Place(getattr, (cell, "cell_contents"), name), cell.cell_contents)
            except ValueError:
                continue  # not assigned yet

    def follow_attributes(self) -> None:
        """Until neither new objects nor new names turn up."""
        size = None
        while size != (size := (len(self._seen), len(self.names))):
            for thing in [thing for thing in self._seen.values() if not isinstance(thing, FunctionType)]:
                for name in list(self.names):
                    self._visit_attribute(thing, name)

    def _visit_attribute(self, thing: Any, name: str) -> None:
        found = inspect.getattr_static(thing, name, MISSING)
        if isinstance(found, MemberDescriptorType) and not isinstance(thing, type):  # a slot
            found = getattr(thing, name, MISSING)
        if isinstance(found, (FunctionType, property, staticmethod, classmethod)):
            self.visit(getattr(found, "fget", None) or getattr(found, "__func__", found))
        elif found is not MISSING and not name.startswith("__") and not hasattr(type(found), "__get__"):
            self._add(Place(getattr, (thing, name), name), found)
        elif is_internal(type(found).__module__):
            self.uses_language = True

    def _add(self, place: Place, value: Any) -> None:
        key = (id(place.operands[0]), place.name)
        if key not in self.places:
            self.places[key] = place
            self.visit(value)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
        elif isinstance(constant, str) and constant.isidentifier():  # as in `getattr(self, "dt")`
            yield constant
