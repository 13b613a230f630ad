"""The fields and kernels that the program has defined. Nothing here keeps them alive."""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any
from weakref import WeakValueDictionary

_numbers = itertools.count()
_fields: WeakValueDictionary[int, Any] = WeakValueDictionary()
_kernels: WeakValueDictionary[int, Any] = WeakValueDictionary()
_replaced: WeakValueDictionary[int, Any] = WeakValueDictionary()

# Each is told of every compilation, before its first launch: the kernel, the arguments in order, and the Program.
compile_observers: list[Callable[[Any, Sequence[Any], Any], None]] = []
# Each is told of a launch's kernel and arguments, at least where one is a vector or a struct.
argument_observers: list[Callable[[Any, Sequence[Any]], None]] = []
fill_observers: list[Callable[[Any], None]] = []  # each is told of every field or ndarray that Python fills
init_options: dict[str, Any] = {}  # the keywords of the last `ti.init`, those that change nothing included


def add_field(field: Any) -> None:
    _fields[next(_numbers)] = field


def add_kernel(kernel: Any) -> None:
    _kernels[next(_numbers)] = kernel


def add_replaced(function: Any) -> None:
    _replaced[next(_numbers)] = function


def replaced_functions() -> list[Any]:
    """Those under `grad_replaced` or `no_grad`."""
    return list(_replaced.values())


def placed_fields() -> list[Any]:
    """The scalar and matrix fields, struct members included, in the order of their declaration."""
    return [field for field in list(_fields.values()) if field._home.node is not None and not field._home.is_released]


def live_fields() -> list[Any]:
    """Those of them that have memory, which a sparse one gets on first use."""
    return [field for field in list(_fields.values()) if field._home.has_memory]


def defined_kernels() -> list[Any]:
    """In the order of their definition. A method appears once, unbound."""
    return [kernel for kernel in list(_kernels.values()) if kernel._owner is None]


def forget_programs(storages: Collection[Any] | None = None) -> None:
    """Makes every kernel, or those that use one of the storages, compile anew at its next launch."""
    for kernel in list(_kernels.values()):
        if storages is None or kernel._uses(storages):
            kernel._forget()


def clear() -> None:
    """Ends every field's life."""
    for field in list(_fields.values()):
        field._release()
    _fields.clear()
    forget_programs()
