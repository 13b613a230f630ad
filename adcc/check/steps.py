"""The things that can happen on a tape, recorded so that they can happen again."""

from __future__ import annotations

import functools
import inspect
import linecache
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from adcc.ir.diagnostics import Span
from adcc.ir.nodes import Buffer, Role
from adcc.runtime.config import settings
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage


@dataclass(eq=False)
class Launch:
    """`draws` is the number of random launches before it, from which its own seed follows."""

    program: Program
    scalars: Sequence[Any]
    arrays: Sequence[Storage]
    draws: int
    caller: Span | None
    in_custom: bool

    @property
    def storages(self) -> dict[Buffer, Storage]:
        return bound_storages(self.program, self.arrays)


@dataclass(eq=False)
class Write:
    """The host set one element, or with no index the elements in `mask`, or all of them.

    With a `slope`, it was an update such as `+=` of what held `old`. An `unseen` write went straight to the memory
    of a NumPy array or a tensor.
    """

    storage: Storage
    index: tuple[int, ...] | None
    value: Any
    caller: Span | None
    mask: np.ndarray | None = None
    slope: float | None = None
    old: Any = None
    unseen: bool = False

    def outcome(self, values: np.ndarray) -> Any:
        """What to store at the index, given what the storage holds now."""
        now = values if self.index is None else values[self.index]
        value = self.value if self.slope is None else self.value + self.slope * (now - self.old)
        return value if self.mask is None else np.where(self.mask, value, now)


class RandomState:
    """Where adcc's, Python's and NumPy's global generators stand."""

    def __init__(self, *, of_host: bool) -> None:
        self._draws = settings.launches_with_random
        self._host = (random.getstate(), np.random.get_state()) if of_host else None

    def restore(self) -> None:
        settings.launches_with_random = self._draws
        if self._host:
            random.setstate(self._host[0])
            np.random.set_state(self._host[1])


@dataclass(eq=False)
class Custom:
    """A call under `grad_replaced`. If it `is_live`, Python takes part in its result, so a replay calls it again."""

    forward: Callable[[], Any]
    backward: Callable[[], object]
    caller: Span | None
    draws: RandomState
    steps: list[Launch | Write] = field(default_factory=list)
    is_live: bool = False

    @property
    def name(self) -> str:
        return getattr(_function(self.forward), "__name__", "custom gradient")

    @property
    def backward_name(self) -> str:
        return getattr(_function(self.backward), "__name__", "the backward function")

    @property
    def span(self) -> Span | None:
        """The definition of the backward function."""
        return _definition(self.backward) or _definition(self.forward) or self.caller

    @property
    def forward_span(self) -> Span | None:
        return _definition(self.forward)


Step = Launch | Write | Custom


def flattened(steps: Iterable[Step]) -> Iterator[Launch | Write]:
    for step in steps:
        yield from step.steps if isinstance(step, Custom) else [step]


def bound_storages(program: Program, arrays: Sequence[Storage]) -> dict[Buffer, Storage]:
    buffers = [buffer for buffer in program.kernel.buffers if buffer.role is Role.ARRAY]
    return program.fields | dict(zip(buffers, arrays, strict=True))


def _function(call: Any) -> Any:
    while isinstance(call := inspect.unwrap(call), functools.partial):
        call = call.func
    return call


def _definition(call: Any) -> Span | None:
    code = getattr(_function(call), "__code__", None)
    if code is None:
        return None
    file, first = code.co_filename, code.co_firstlineno
    below_decorators = (n for n in range(first, first + 10) if linecache.getline(file, n).lstrip().startswith("def "))
    return Span(file, first if code.co_name == "<lambda>" else next(below_decorators, first))
