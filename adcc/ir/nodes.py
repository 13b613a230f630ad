"""The IR: typed, structured SSA over scalars.

A statement is one of the pure operations in `ops.py`, or one of these:

    op          args                     results    attr        blocks (params -> yields)
    load        indices                  value      [Origin]
    store       indices, value
    accumulate  indices, value           [old]      Operator
    save        position, value                                 (on an iteration's private, growing stack)
    fetch       position                 value
    check       ok, values                          Message     (reported when `ok` is false)
    print       values                              Message
    if          condition                merged                 then and else: () -> merged
    for         start, stop, carried     carried    Order       (index, carried) -> carried
    while       go, carried              carried                (trip, carried) -> go, carried
    parallel    start, stop per axis                [Apart]     (indices) -> ()
    custom      values, inputs           values     [Mark]      (values, input tangents) -> value tangents

`custom` gives `values` a hand-written derivative by `inputs`; its block must be linear in the tangents.
`effects.py` says what each statement does. Offload adds these:

    chunks      count                                           (chunk) -> (), on threads
    lanes       start, stop                         Lanes       (index) -> (), in vector lanes
    allocate    [extents]                           [Operator]  (its buffer, at the operator's identity, for this block)
    atomic      indices, value           [old]      Operator    (an `accumulate` that other threads may race with)
    prefetch    indices                                         (brings an element, if there is one, into the cache)
"""

from __future__ import annotations

import copy
import enum
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from adcc.ir.diagnostics import Span
from adcc.ir.effects import READS_ONLY
from adcc.ir.spectrum import Mark, Spectrum
from adcc.ir.types import BOOL, I32, DType


class Value:
    """Defined once: by a statement, or as a parameter of a block or a kernel. `name` is only a hint for dumps."""

    __slots__ = ("dtype", "name", "stmt")

    def __init__(self, dtype: DType, name: str = "") -> None:
        self.dtype = dtype
        self.name = name
        self.stmt: Stmt | None = None

    def __repr__(self) -> str:
        return f"<{self.name or (self.stmt.op if self.stmt else 'param')}: {self.dtype}>"


class Const(Value):
    """Belongs to no block. Make one with `const`, so that equal constants are one object."""

    __slots__ = ("__weakref__", "value")
    value: Any

    def __repr__(self) -> str:
        return f"<{self.value}: {self.dtype}>"


_CONSTANTS: WeakValueDictionary[tuple[DType, object], Const] = WeakValueDictionary()


def const(number: float, dtype: DType = I32) -> Const:
    value = dtype.convert(number)
    key = (dtype, value.hex() if isinstance(value, float) else value)
    found = _CONSTANTS.get(key)
    if found is None:
        found = _CONSTANTS[key] = Const(dtype)
        found.value = value
    return found


TRUE, FALSE = const(1, BOOL), const(0, BOOL)


class Role(enum.Enum):
    FIELD = "field"
    ARRAY = "array"
    SCRATCH = "scratch"  # a scalar that lives for one launch
    STACK = "stack"  # private to an iteration; see `save` and `fetch`
    TEMPORARY = "temporary"  # made by `allocate`, or shared by the tasks of a stage
    MEMO = "memo"  # starts at zero, and lasts as long as the compiled code
    PER_LANE = "per_lane"  # made by `allocate`; each lane accumulates in its own copy, and a load combines them
    PER_BLOCK = "per_block"  # made by `allocate`, in the shared memory of a GPU's block of threads


# Short of 2**31, so that an index plus a stencil's offset provably does not wrap.
MAX_EXTENT = 2**31 - 2**16

GRAD, DUAL = 1, 2
CHANNEL_SUFFIXES = ("", ".grad", ".dual", ".grad.dual")


class Buffer:
    """Memory with one index per axis; the components of vector and matrix elements are the last `element_rank` axes.

    Distinct buffers never overlap. Indices start at 0: `offset` only restores the user's numbering in messages.
    `strides` count elements; without them the buffer is in C order. A buffer has four channels of the same
    layout (value, gradient, tangent, tangent of the gradient), each a Buffer whose `root` is the first.
    """

    def __init__(
        self,
        name: str,
        dtype: DType,
        shape: Sequence[Value],
        role: Role,
        *,
        needs_grad: bool = False,
        strides: Sequence[int] | None = None,
        element_rank: int = 0,
        offset: Sequence[int] = (),
    ) -> None:
        self.name = name
        self.dtype = dtype
        self.shape = tuple(shape)
        self.role = role
        self.needs_grad = needs_grad
        self.strides = None if strides is None else tuple(strides)
        self.element_rank = element_rank
        self.offset = tuple(offset)
        self.root = self
        self.channel = 0
        self._channels = {0: self}

    def __repr__(self) -> str:
        return f"<{self.role.value} {self.name}>"

    def in_channel(self, channel: int) -> Buffer:
        if channel not in self._channels:
            twin = self._channels[channel] = copy.copy(self.root)
            twin.name += CHANNEL_SUFFIXES[channel]
            twin.channel, twin.needs_grad = channel, False
        return self._channels[channel]

    @property
    def grad(self) -> Buffer:
        return self.in_channel(self.channel | GRAD)

    @property
    def dual(self) -> Buffer:
        return self.in_channel(self.channel | DUAL)

    @property
    def static_size(self) -> int | None:
        """The number of elements, if it is known at compile time."""
        extents = [extent.value for extent in self.shape if isinstance(extent, Const)]
        return math.prod(extents) if len(extents) == len(self.shape) else None


def scratch(name: str, dtype: DType) -> Buffer:
    """A scalar cell that lives for one launch. It must be stored to, outside any branch, before any other use."""
    return Buffer(name, dtype, (), Role.SCRATCH, needs_grad=dtype.is_float)


class Message(NamedTuple):
    """What a `check` or `print` says. `template.format(*values)` gives the text, so literal braces are doubled.

    Level "error" stops the launch, "warning" is shown once, and "print" goes to stdout as it is.
    """

    level: str
    code: str
    template: str
    help: str = ""


class Lanes(NamedTuple):
    """`whole` promises that the trip count is a multiple of `width`."""

    width: int
    whole: bool


class Operator(enum.StrEnum):
    """How an accumulation combines an element with a value: by the operation of that name."""

    ADD, MUL, MIN, MAX, AND, OR, XOR = "add", "mul", "min", "max", "and", "or", "xor"


class Cause(enum.Enum):
    DEPENDENCE = "iterations may depend on each other through {buffer} (line {lines})"
    COUNTER = "the value that an atomic on {buffer} returns is used"
    SLICES = "the slices coincide"
    WRAPPING = "an index may wrap"
    PRODUCT = "{buffer}: a product has no form that is independent of the order"


class Conflict(NamedTuple):
    """Why a parallel loop's iterations may not be independent. `lines` are those of the accesses that meet."""

    cause: Cause
    buffer: Buffer | None = None
    lines: tuple[int, ...] = ()

    def __str__(self) -> str:
        return self.cause.value.format(
            buffer=self.buffer and self.buffer.name, lines=" and ".join(map(str, self.lines))
        )


class Order(NamedTuple):
    """Of a `for` loop's trips. One with `conflicts` is the outermost of the `axes` of a parallel loop.

    Its result is that of index order, and a target may schedule it in any way that gives the same.
    """

    reverse: bool = False
    axes: int = 0
    conflicts: tuple[Conflict, ...] = ()


class Apart(NamedTuple):
    """Of a parallel loop: its iterations do not conflict on these buffers, nor on their tangents, proved or not."""

    buffers: tuple[Buffer, ...]

    def covers(self, buffer: Buffer) -> bool:
        return buffer in self.buffers or buffer.in_channel(buffer.channel & ~DUAL) in self.buffers


class Origin(NamedTuple):
    """The access of a primal stage whose element this load reads."""

    load: Stmt


ASCENDING = Order()
Attribute = Operator | Message | Order | Apart | Lanes | Mark | Origin | None


class Block:
    __slots__ = ("params", "stmts", "yields")

    def __init__(self, params: Iterable[Value] = (), stmts: Iterable[Stmt] = (), yields: Iterable[Value] = ()) -> None:
        self.params = tuple(params)
        self.stmts = list(stmts)
        self.yields = tuple(yields)

    def walk(self) -> Iterator[Stmt]:
        """Every statement at any depth, each before the ones inside it."""
        levels = [iter(self.stmts)]  # nested generators would cost their depth for each statement
        while levels:
            for stmt in levels[-1]:
                yield stmt
                if stmt.blocks:
                    levels += [iter(block.stmts) for block in reversed(stmt.blocks)]
                    break
            else:
                levels.pop()


class Stmt:
    """`note` is a remark for dumps, such as why offload chose a strategy. No pass decides anything by it."""

    __slots__ = ("args", "attr", "blocks", "buffer", "note", "op", "results", "span")

    def __init__(
        self,
        op: str,
        args: tuple[Value, ...],
        results: tuple[Value, ...] = (),
        blocks: tuple[Block, ...] = (),
        buffer: Buffer | None = None,
        attr: Attribute = None,
        span: Span | None = None,
    ) -> None:
        self.op = op
        self.args = args
        self.results = results
        self.blocks = blocks
        self.buffer = buffer
        self.attr = attr
        self.span = span
        self.note = ""
        for result in results:
            result.stmt = self

    def __repr__(self) -> str:
        return f"<{self.op} at {self.span}>"

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def body(self) -> Block:
        return self.blocks[0]

    @property
    def target(self) -> Buffer:
        """The buffer of a statement that is known to have one."""
        assert self.buffer is not None
        return self.buffer

    @property
    def indices(self) -> tuple[Value, ...]:
        return self.args if self.op in READS_ONLY or self.op == "prefetch" else self.args[:-1]

    @property
    def operator(self) -> Operator:
        assert isinstance(self.attr, Operator)
        return self.attr

    @property
    def message(self) -> Message:
        assert isinstance(self.attr, Message)
        return self.attr

    @property
    def order(self) -> Order:
        """Any loop but a `for` counts up."""
        return self.attr if isinstance(self.attr, Order) else ASCENDING

    @property
    def apart(self) -> Apart:
        return self.attr if isinstance(self.attr, Apart) else Apart(())

    @property
    def lanes(self) -> Lanes:
        assert isinstance(self.attr, Lanes)
        return self.attr

    @property
    def spectrum(self) -> Spectrum:
        assert isinstance(self.attr, Spectrum)
        return self.attr

    @property
    def remarks(self) -> list[str]:
        return [f"serial: {conflict}" for conflict in self.order.conflicts[:1]] + self.note.splitlines()


@dataclass(frozen=True, eq=False)
class Kernel:
    """Stages run one after another and share no values but `params`. The front end makes a single stage.

    `buffers` holds the root of every field, array and scratch cell in use. The extents of arrays are among
    `params`. `seed`, if the kernel draws random numbers, is one more parameter, which the runtime supplies.
    `results` are the scratch cells that hold the return value when the kernel ends.
    """

    name: str
    params: tuple[Value, ...]
    buffers: tuple[Buffer, ...]
    stages: tuple[Block, ...]
    span: Span | None = None
    results: tuple[Buffer, ...] = ()
    seed: Value | None = None

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.params if self.seed is None else (*self.params, self.seed)

    def walk(self) -> Iterator[Stmt]:
        for stage in self.stages:
            yield from stage.walk()
