"""The C functions that one file exports. The header, the manifest and the code are all written from this."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from adcc.driver.inventory import Inventory
from adcc.driver.selection import Compiled
from adcc.emit.cuda.launchers import CONTEXT_FUNCTIONS
from adcc.ir.effects import ACCESSES, WRITES
from adcc.ir.nodes import CHANNEL_SUFFIXES, GRAD, Buffer, Const, Kernel, Role, Value
from adcc.ir.types import DType
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage

_CPU_RUNTIME = ("adcc_parallel", "adcc_report", "adcc_interrupted", "adcc_last_report", "adcc_threads")
_VARIANTS = {"forward": ["forward"], "adjoint": ["standalone"], "adjoint-from-start": ["forward", "adjoint"]}
# Keywords of C and C++, and macros that compilers or standard headers define.
_RESERVED = """
    alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char class compl complex concept const
    const_cast consteval constexpr constinit continue decltype default delete do double dynamic_cast else enum errno
    explicit export extern false float for friend goto I if imaginary inline int linux long mutable namespace new
    noexcept noreturn not not_eq NULL nullptr operator or or_eq private protected public register requires restrict
    return short signed sizeof static static_assert static_cast stderr stdin stdout struct switch template this
    thread_local throw true try typedef typeid typename typeof union unix unsigned using virtual void volatile while xor
    xor_eq EOF NAN INFINITY int8_t int16_t int32_t int64_t uint8_t uint16_t uint32_t uint64_t size_t
"""


def identifier(name: str) -> str:
    """Letters outside ASCII are spelled by their code points."""
    spelled = re.sub(r"(?![\x00-\x7f])\w", lambda letter: f"u{ord(letter[0]):04x}", name)
    plain = "_".join(re.findall(r"[A-Za-z0-9]+", spelled))
    return plain if plain[:1].isalpha() else f"k{plain}"


class Names:
    """Hands out C identifiers that are new in one scope."""

    def __init__(self, *taken: str) -> None:
        self._taken = {*_RESERVED.split(), *taken}

    def new(self, name: str) -> str:
        stem = candidate = identifier(name)
        number = 1
        while candidate in self._taken:
            number += 1
            candidate = f"{stem}_{number}"
        self._taken.add(candidate)
        return candidate


class Argument(NamedTuple):
    """`kind` is "scalar", "extent", "seed", "array", "result" (written through a pointer) or "result-grad"."""

    name: str
    kind: str
    source: Value | Buffer
    is_written: bool = False

    @property
    def dtype(self) -> DType:
        return self.source.dtype

    @property
    def is_pointer(self) -> bool:
        return self.kind in ("array", "result")


@dataclass
class Field:
    """`members` names the pointer to each channel, in the struct of all fields."""

    name: str
    buffer: Buffer
    members: dict[int, str]
    size_macro: str
    index_function: str

    @property
    def shape(self) -> list[int]:
        return [extent.value for extent in self.buffer.shape if isinstance(extent, Const)]

    @property
    def strides(self) -> tuple[int, ...]:
        return self.buffer.strides or ()

    @property
    def size(self) -> int:
        """In elements, padding included."""
        return 1 + sum(max(extent - 1, 0) * stride for extent, stride in zip(self.shape, self.strides, strict=True))


@dataclass
class Function:
    """`direction` is "forward", "adjoint" (from the values that a launch left) or "adjoint-from-start"."""

    symbol: str
    direction: str
    compiled: Compiled
    arguments: list[Argument]
    fields: dict[Buffer, str]  # the member that points to each channel in use

    @property
    def role(self) -> str:
        """Its key in the manifest."""
        return "forward" if self.direction == "forward" else "adjoint"

    @property
    def variants(self) -> list[str]:
        """The directions of the code that it runs."""
        return _VARIANTS[self.direction]


class Interface:
    """On CUDA every function first takes a `context`."""

    def __init__(self, prefix: str, inventory: Inventory, arch: str) -> None:
        self.prefix, self.struct = prefix, f"{prefix}_fields"
        self.context = f"{prefix}_context" if arch == "cuda" else None
        self.fields: dict[Storage, Field] = {}
        self.functions: list[Function] = []
        self._inventory = inventory
        runtime = [f"{prefix}_{name}" for name in ("context", *CONTEXT_FUNCTIONS)] if self.context else []
        self._symbols = Names(self.struct, *runtime, *_CPU_RUNTIME)
        self._members = Names()

    @property
    def members(self) -> list[str]:
        return [member for field in self.fields.values() for _, member in sorted(field.members.items())]

    def symbol(self, name: str) -> str:
        return self._symbols.new(f"{self.prefix}_{identifier(name)}")

    def add(self, compiled: Compiled, *, with_adjoint: bool) -> None:
        directions = [("", "forward")]
        if with_adjoint:
            needs_start = _needs_start(compiled.program)
            directions.append(("_grad_from_start", "adjoint-from-start") if needs_start else ("_grad", "adjoint"))
        for suffix, direction in directions:
            used, storages = _channels_in_use(compiled.program, direction), compiled.program.fields
            fields = {b: self.member(storages[b.root], b) for b in used if b.role is Role.FIELD}
            arguments = _arguments(compiled, used, direction, ["fields", *["context"] * bool(self.context)])
            symbol = self.symbol(identifier(compiled.name) + suffix)
            self.functions.append(Function(symbol, direction, compiled, arguments, fields))

    def member(self, storage: Storage, buffer: Buffer) -> str:
        """The pointer to the buffer's channel."""
        if storage not in self.fields:
            name = self._inventory.name_of(storage)
            size, index = (self.symbol(f"{identifier(name)}_{what}") for what in ("SIZE", "index"))
            self.fields[storage] = Field(name, buffer.root, {}, size, index)
        field = self.fields[storage]
        if buffer.channel not in field.members:
            field.members[buffer.channel] = self._members.new(field.name + CHANNEL_SUFFIXES[buffer.channel])
        return field.members[buffer.channel]


def _needs_start(program: Program) -> bool:
    """Whether a launch may destroy values that its adjoint needs. C has no tape to save them, nor to notice."""
    hazards = program.pipeline.standalone[1]
    if not hazards or program.kernel.inputs:
        return bool(hazards)
    return bool(program.accesses.overwritten(()))


def _channels_in_use(program: Program, direction: str) -> dict[Buffer, bool]:
    """Of fields and arrays, each with whether it is written."""
    pipeline, is_forward = program.pipeline, direction == "forward"
    kernels: list[Kernel] = {
        "forward": lambda: [pipeline.staged],
        "adjoint": lambda: [pipeline.standalone[0]],
        "adjoint-from-start": lambda: [pipeline.staged, pipeline.adjoint],
    }[direction]()
    used = {}
    for buffer in pipeline.staged.buffers:
        used[buffer] = False
        if buffer.needs_grad and not is_forward:
            used[buffer.in_channel(GRAD)] = True
    return accessed(kernels, used)


def accessed(kernels: Iterable[Kernel], known: Mapping[Buffer, bool] = {}) -> dict[Buffer, bool]:
    """The channels of fields and arrays that these touch, and those known, each with whether it is written."""
    used = dict(known)
    for stmt in (stmt for kernel in kernels for stmt in kernel.walk() if stmt.op in ACCESSES):
        used[stmt.target] = used.get(stmt.target, False) or stmt.op in WRITES
    return {buffer: is_written for buffer, is_written in used.items() if buffer.role in (Role.FIELD, Role.ARRAY)}


def _arguments(compiled: Compiled, used: dict[Buffer, bool], direction: str, taken: list[str]) -> list[Argument]:
    """In the order of the kernel's own parameters, each array with its gradient and extents; then seed and results."""
    kernel, declared = compiled.program.kernel, list(compiled.kernel._signature.parameters)

    def position(argument: Argument) -> int:
        name = re.split(r"[.\[]", argument.name)[0]
        return declared.index(name) if name in declared else len(declared)

    arguments = sorted(_parameters(kernel, used), key=position)
    arguments += [Argument("seed", "seed", kernel.seed)] if kernel.seed else []
    for number, cell in enumerate(kernel.results):
        name = "result" + str(number) * (len(kernel.results) > 1)
        if direction == "forward":
            arguments.append(Argument(name, "result", cell, True))
        elif cell.needs_grad:
            arguments.append(Argument(f"{name}_grad", "result-grad", cell.grad))
    names = Names(*taken)
    return [argument._replace(name=names.new(argument.name)) for argument in arguments]


def _parameters(kernel: Kernel, used: dict[Buffer, bool]) -> Iterator[Argument]:
    extents: set[Value] = set()
    for array in (buffer for buffer in kernel.buffers if buffer.role is Role.ARRAY):
        channels = sorted((buffer for buffer in used if buffer.root is array), key=lambda buffer: buffer.channel)
        yield from (Argument(buffer.name, "array", buffer, used[buffer]) for buffer in channels)
        yield from (Argument(extent.name, "extent", extent) for extent in array.shape if extent in kernel.params)
        extents.update(array.shape)
    yield from (Argument(param.name, "scalar", param) for param in kernel.params if param not in extents)
