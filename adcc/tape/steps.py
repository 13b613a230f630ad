"""What can happen on a tape. A journal is a list of these, in the order in which they took effect."""

from __future__ import annotations

import functools
import inspect
import linecache
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from adcc.compiler.passes import Variant
from adcc.ir.diagnostics import Span
from adcc.ir.nodes import Buffer, Role
from adcc.runtime.binding import Binding
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.tape.host_graph import HostGraph, Node, Reads
from adcc.tape.snapshot import RandomState, Saved


class Prepared:
    """What launches of a program share. In a custom gradient or forward mode, none `reverses`.

    If gradients may pass through `followed` buffers, which declare none, the `adjoint` is chosen only at the end.
    """

    def __init__(self, bound: Binding, followed: frozenset[Buffer], *, reverses: bool, in_custom: bool) -> None:
        self.bound, self.followed, self.reverses, self.in_custom = bound, followed, reverses, in_custom
        self.program = program = bound.program
        is_known = reverses and not followed
        self.adjoint = program.executable(bound.variant._replace(direction="adjoint")) if is_known else None
        self.footprint = program.footprint(followed if reverses else None)
        self.buffers = program.build.interface.buffers  # footprints name them by their positions here
        self.array_numbers = [number for number, buffer in enumerate(self.buffers) if buffer.role is Role.ARRAY]
        self.spare_plans: list[Any] = []  # what one tape leaves for the next
        self.pack = bound.pack_plain  # quicker to reach
        stages = range(program.build.stages)
        self.stage_addresses = [bound.executable.stage_address(stage) for stage in stages]
        functions = map(self.adjoint.stage_address, reversed(stages)) if self.adjoint else ()
        self.adjoint_commands: tuple[Any, ...] = tuple([part for function in functions for part in (function, program)])
        self.takes_floats = any(param.dtype.is_float for param in program.kernel.params)

    @classmethod
    def of(cls, program: Program, followed: frozenset[Buffer], *, reverses: bool, in_custom: bool) -> Prepared:
        """With no tangents. An earlier tape's serves for as long as no memory has moved."""
        known = program.for_tapes.get(key := (followed, reverses, in_custom))
        if known is None or known.bound.moves != Storage.moves:
            bound = Binding(program, Variant())
            known = program.for_tapes[key] = cls(bound, followed, reverses=reverses, in_custom=in_custom)
        return known


@dataclass(eq=False, slots=True)
class Launch:
    """`inputs` are the scalars, and then the seed if the kernel draws random numbers. `block` has all of it, packed."""

    prepared: Prepared
    inputs: Sequence[Any]
    arrays: Sequence[Storage]
    block: bytes
    scratch: Any
    given: Sequence[Saved] = ()  # what the host had put in foreign arrays
    caller: Span | None = None

    @property
    def program(self) -> Program:
        return self.prepared.program

    @property
    def in_custom(self) -> bool:
        return self.prepared.in_custom

    @property
    def storages(self) -> dict[Buffer, Storage]:
        return self.program.storages(self.arrays)

    @property
    def is_linalg(self) -> bool:
        """Whether it works on a solver's or a sparse matrix's own arrays."""
        return any(array.is_bookkeeping for array in self.arrays)


@dataclass(eq=False, slots=True)
class HostWrite:
    """Python set the element at `index` or, with none, those in `mask` or all. With no `value`, they are set already.

    - An overwrite `hides` the old values (an index or a mask), so their derivatives end here.
    - One that `may_be_input` is settled by `inputs.py`. For a new input, the backward pass calls `set_aside` first, or
      else it hides nothing. Under forward mode and second order, a new input gets a `tangent`.
    - An addition of a constant to what held `old` leaves all derivatives alone.

    The value may have a `source`, which gets its gradient. An `unseen` write went straight to the memory of a NumPy
    array or a tensor.
    """

    storage: Storage
    index: tuple[int, ...] | None
    value: Any
    hides: Any
    source: Node | None = None
    old: Any = None
    in_custom: bool = False
    mask: np.ndarray | None = None
    unseen: bool = False
    may_be_input: bool = False
    set_aside: Callable[[], None] | None = None
    tangent: Any = None
    given: Sequence[Saved] = ()
    caller: Span | None = None

    @property
    def where(self) -> Any:
        """The elements that it sets, as a subscript."""
        return self.index if self.index is not None else ... if self.mask is None else self.mask

    def outcome(self, values: np.ndarray, graph: HostGraph) -> Any:
        """What to store at the index in a replay whose inputs have moved."""
        now, value = values if self.index is None else values[self.index], self.value
        if self.old is not None:
            value = value + (now - self.old)
        elif self.source is not None and (state := graph.evaluate(self.source)) and graph.has_moved([self.source]):
            value = state.value
        return value if self.mask is None else np.where(self.mask, value, now)


@dataclass(eq=False)
class Custom:
    """A call under `grad_replaced`. In a journal it follows its `steps`, whose adjoints `backward` stands in for.

    `arrays` are the foreign ones that they used. If it `is_live`, Python takes part in its result. `cuts` marks what
    it changed in undeclared memory, where gradients therefore end. After a replay of the steps, `set_tangents` supplies
    those that Python had computed.
    """

    forward: Callable[[], Any]
    backward: Callable[[], object]
    random: RandomState  # as `forward` found it
    steps: Sequence[Step] = ()
    arrays: Sequence[Storage] = ()
    is_live: bool = False
    cuts: Sequence[tuple[Storage, np.ndarray]] = ()
    set_tangents: Callable[[], object] | None = None
    given: Sequence[Saved] = ()
    caller: Span | None = None

    @property
    def name(self) -> str:
        return getattr(_function(self.forward), "__name__", "custom gradient")

    @property
    def backward_name(self) -> str:
        return getattr(_function(self.backward), "__name__", "the backward function")

    @property
    def span(self) -> Span | None:
        """The definition of the backward function."""
        return definition(self.backward) or definition(self.forward) or self.caller

    @property
    def forward_span(self) -> Span | None:
        return definition(self.forward)


Step = Launch | HostWrite | Reads | Custom


class Steps(Sequence[Step]):
    """A journal. Native code appends just a launch's block to its `entries`, which `step_of` makes a step on demand."""

    def __init__(self, step_of: Callable[[bytes], Launch]) -> None:
        self.entries: list[Any] = []
        self.append: Callable[[Step], None] = self.entries.append
        self._step_of = step_of

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[Step]:
        return iter(self[:])

    def __getitem__(self, where: Any) -> Any:
        found = self.entries[where]
        if type(found) is bytes:
            found = self.entries[where] = self._step_of(found)
        elif type(found) is list and bytes in map(type, found):
            found = self.entries[where] = [self._step_of(entry) if type(entry) is bytes else entry for entry in found]
        return found


def launches(steps: Iterable[Step]) -> Iterator[Launch]:
    return (step for step in steps if isinstance(step, Launch))


def flattened(steps: Iterable[Step]) -> Iterator[Step]:
    """For steps among which a custom gradient stands for its own."""
    for step in steps:
        yield from step.steps if isinstance(step, Custom) else [step]


def _function(call: Any) -> Any:
    while isinstance(call := inspect.unwrap(call), functools.partial):
        call = call.func
    return call


def definition(call: Any) -> Span | None:
    code = getattr(_function(call), "__code__", None)
    if code is None:
        return None
    file, first = code.co_filename, code.co_firstlineno
    below_decorators = (n for n in range(first, first + 10) if linecache.getline(file, n).lstrip().startswith("def "))
    return Span(file, first if code.co_name == "<lambda>" else next(below_decorators, first))
