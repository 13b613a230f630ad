"""Finds the kernels whose derived adjoints a custom gradient replaces, and which C therefore must not get."""

import ast
import functools
import inspect
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from adcc.driver.failures import is_users_file
from adcc.driver.inventory import is_users
from adcc.driver.selection import Selection, global_names
from adcc.ir.diagnostics import Diagnostic, warn
from adcc.lang import registry
from adcc.lang.ad.custom import has_backward_function
from adcc.lang.kernel import Kernel
from adcc.parse.source import syntax_tree
from adcc.tape.steps import definition

_REMEDY = "export the whole simulation, custom gradients included, with `adcc compile --tape`"


def withheld_adjoints(selection: Selection) -> set[object]:
    """The sources of those that such a function may launch, unless the program itself calls their `.grad`."""
    kernels = {compiled.kernel._source: compiled.kernel for compiled in selection.compiled}
    seen_in_custom = {one.kernel._source for one in selection.compiled if one.program in selection.in_custom}
    things = [thing for thing in selection.inventory.variables().values() if is_users(thing)]
    owners, withheld = [thing for thing in things if not isinstance(thing, ModuleType)], set[object]()
    for function in registry.replaced_functions():
        inner, span = function.__wrapped__, definition(function.__wrapped__)
        reached = kernels.keys() & set(_reached(inner, owners, set()))
        if isinstance(inner, Kernel):
            lost, span = reached, inner._source.definition
        else:
            lost = {source for source in reached if not _has_own_use(kernels[source], span and span.file)}
        # One that takes its kernels as arguments reaches none by name.
        if reached or (span and is_users_file(span.file) and has_backward_function(function)):
            names = ", ".join(sorted(f"`{kernels[source].__name__}`" for source in lost))
            message = f"the gradient of `{function.__name__}` is Python's, and is not exported"
            message += f"; nor is the adjoint that it replaces, of {names}" * bool(lost)
            warn(Diagnostic("custom-gradient", message, span, _REMEDY, "warning"))
        withheld |= lost
    for source in seen_in_custom - withheld:
        if not _has_own_use(kernels[source], None):
            message = f"a custom gradient replaces the adjoint of `{kernels[source].__name__}`, so neither is exported"
            warn(Diagnostic("custom-gradient", message, source.definition, _REMEDY, "warning"))
            withheld.add(source)
    return withheld


def _reached(thing: Any, owners: list[Any], seen: set[int]) -> Iterator[object]:
    """By the names in its code. An attribute may be that of any of the `owners`."""
    if id(thing) in seen:
        return
    seen.add(id(thing))
    if isinstance(thing, Kernel):
        yield thing._source
    elif isinstance(thing, (list, tuple, dict)):
        items = thing.values() if isinstance(thing, dict) else thing
        yield from (source for item in items if callable(item) for source in _reached(item, owners, seen))
    elif isinstance(thing, FunctionType) and is_users_file(thing.__code__.co_filename):
        names = set(global_names(thing.__code__))
        values = [*(thing.__globals__.get(name) for name in names), *_enclosed(thing), *(thing.__defaults__ or ())]
        places = [*owners, *(value for value in values if isinstance(value, ModuleType) and is_users(value))]
        values += [inspect.getattr_static(place, name, None) for place in places for name in names]
        yield from (source for value in values for source in _reached(value, owners, seen))
    else:
        for link in ("__wrapped__", "__func__", "func"):
            if inspect.getattr_static(thing, link, None) is not None and not isinstance(thing, type):
                yield from _reached(getattr(thing, link, None), owners, seen)


def _enclosed(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not set yet
            continue


def _has_own_use(kernel: Kernel, other_file: str | None) -> bool:
    return any(kernel.__name__ in _names_before_grad(file) for file in (kernel._source.file, other_file) if file)


@functools.cache
def _names_before_grad(file: str) -> set[str]:
    nodes = ast.walk(syntax_tree(file))
    owners = (node.value for node in nodes if isinstance(node, ast.Attribute) and node.attr == "grad")
    return {getattr(owner, "attr", getattr(owner, "id", "")) for owner in owners}
