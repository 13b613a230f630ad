"""What `to_torch` and `to_jax` return: a function that can be copied and pickled with the solver that it runs."""

from __future__ import annotations

import copy
import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

from adcc.lang.kernel import Kernel
from adcc.lang.trees import leaves, map_tree
from adcc.parse.trace import error


@dataclass
class _Global:
    """Unpickles as the variable itself."""

    module: str
    name: str

    def __reduce__(self) -> Any:
        return _variable, (self.module, self.name)


def _variable(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


class Bridged:
    """`make(run, inputs, outputs)` gave it."""

    def __init__(self, call: Callable[..., Any], make: Callable[..., Any], run: Any, inputs: Any, outputs: Any) -> None:
        self._call, self._make, self._run, self._fields = call, make, run, (inputs, outputs)
        self.__name__ = self.__qualname__ = call.__name__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Bridged:
        """Calls leave no trace, so one that must run on the original's fields can simply be shared."""
        if self._globals() or not self._brings_its_fields:
            return self
        return self._make(*copy.deepcopy((self._run, *self._fields), memo))

    def __reduce__(self) -> Any:
        named = self._globals()
        if not (self._brings_its_fields or named.keys() >= self._identities):
            message = f"`{self.__name__}` would not reach the copies of its fields that pickling makes"
            raise error("unsupported", message, "bridge a method of the object that holds them, or use globals")
        return self._make, (self._run, *map_tree(lambda leaf: named.get(id(leaf), leaf), self._fields))

    @property
    def _identities(self) -> set[int]:
        """Of its fields."""
        return {id(leaf) for leaf in leaves(self._fields) if not (leaf is None or isinstance(leaf, str))}

    @property
    def _brings_its_fields(self) -> bool:
        run = self._run
        return run._owner is not None if isinstance(run, Kernel) else isinstance(run, MethodType | functools.partial)

    def _globals(self) -> dict[int, _Global]:
        """Those of its fields that are variables of the module which defines `run`, by identity."""
        function = getattr(self._run, "func", self._run)
        names = getattr(getattr(function, "__wrapped__", function), "__globals__", {})
        wanted = self._identities
        return {id(value): _Global(names["__name__"], name) for name, value in names.items() if id(value) in wanted}
