"""Makes up a kernel's arguments, and the contents of its fields, where the user gave none."""

from __future__ import annotations

import inspect
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from adcc.driver.failures import bad_input, nearest
from adcc.driver.given import Given, Reference, Shape, as_array, fitted
from adcc.driver.inventory import Entry, Inventory
from adcc.ir.diagnostics import AdccError, CompileError, Diagnostic
from adcc.ir.effects import ACCESSES
from adcc.ir.nodes import Buffer, Const
from adcc.ir.rewrite import loop_bounds
from adcc.ir.types import BOOL, FROM_NUMPY, DType
from adcc.lang.container import Container
from adcc.lang.dtypes import defaults
from adcc.lang.fields import field
from adcc.lang.kernel import Kernel
from adcc.lang.ndarrays import ScalarNdarray
from adcc.lang.parameters import parameter
from adcc.lang.structs import StructType
from adcc.parse.annotations import tuple_items
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage

EXTENT = 8
_RANKS = (1, 2, 3, 0, 4)  # to try, in this order, for arrays whose annotation leaves it open


class CannotGuess(AdccError):
    """A kernel needs a value that only the user, or the script, can give."""


@dataclass
class Call:
    """A kernel with its arguments. `program.launch(scalars, arrays)` does what `kernel(*args)` does."""

    kernel: Kernel
    args: list[Any]
    program: Program
    scalars: list[Any]
    arrays: list[Storage]
    memory: dict[str, Storage]  # every array and field that it uses, by name
    guessed: dict[str, Any]  # the scalar arguments that were made up

    @property
    def storages(self) -> dict[Buffer, Storage]:
        return self.program.storages(self.arrays)


def known_names(entries: Sequence[Entry], inventory: Inventory) -> list[str]:
    """What `--arg` may name."""
    parameters = [name for entry in entries for name in entry.kernel._signature.parameters]
    return list(dict.fromkeys([*parameters, *inventory.containers]))


def specialise(entry: Entry, inventory: Inventory, given: Given) -> Program:
    """Compiles the kernel without touching any field. Types and ranks are never guessed."""
    args = _Maker(entry, inventory, given, None).arguments()
    return _specialise(entry.kernel, args)[0]


def generate_call(entry: Entry, inventory: Inventory, given: Given) -> Call:
    """Makes the arguments, and fills the fields and arrays that the kernel reads. Does not launch it."""
    maker, args = _first_that_compiles(entry, inventory, given)
    program = _specialise(entry.kernel, args)[0]
    for position, name in enumerate(entry.kernel._signature.parameters):
        if type(maker.guessed.get(name)) is int and _is_trip_count(program, name):
            args[position] = maker.guessed[name] = _smallest_extent(program)
    program, scalars, arrays = _specialise(entry.kernel, args)
    call = Call(entry.kernel, args, program, scalars, arrays, {}, maker.guessed)
    read = _read_buffers(program)
    for buffer, storage in call.storages.items():
        if storage.is_bookkeeping:
            continue
        name = maker.made.get(storage) or inventory.name_of(storage)
        call.memory[name if name not in call.memory else f"{name}#2"] = storage
        _fill(name, storage, maker, is_read=buffer in read)
    return call


def _first_that_compiles(entry: Entry, inventory: Inventory, given: Given) -> tuple[_Maker, list[Any]]:
    failures = []
    for rank in _RANKS:
        maker = _Maker(entry, inventory, given, rank)
        args = maker.arguments()
        try:
            _specialise(entry.kernel, args)
        except CompileError as failure:
            if not maker.open_arrays:
                raise
            failures.append(failure.diagnostic)
        else:
            return maker, args
    options = " ".join(f"--arg {name}=@{name}.npy" for name in maker.open_arrays)
    remedy = f"adcc had to guess the type or rank of an array; if the guess is at fault, pass `{options}`"
    raise CannotGuess(replace(failures[0], help=remedy))


def _specialise(kernel: Kernel, args: Sequence[Any]) -> tuple[Program, list[Any], list[Storage]]:
    try:
        return kernel._specialise(*args)
    except CompileError:
        raise
    except AdccError as failure:
        remedy = "correct what `--arg` or `--inputs` gives for it"
        raise AdccError(replace(failure.diagnostic, span=kernel._source.definition, help=remedy)) from None


def _read_buffers(program: Program) -> set[Buffer]:
    """Leaves out a sum that the kernel builds and then reads, which is meant to start at zero."""
    first: dict[Buffer, str] = {}
    loaded = set()
    for stmt in program.kernel.walk():
        if stmt.op in ACCESSES:
            first.setdefault(stmt.target, stmt.op)
            if stmt.op == "load" or (stmt.op == "accumulate" and stmt.operator == "mul"):
                loaded.add(stmt.target)
                first[stmt.target] = "load" if stmt.op == "accumulate" else first[stmt.target]
    return {buffer for buffer in loaded if first[buffer] != "accumulate"}


def _is_trip_count(program: Program, name: str) -> bool:
    loops = [stmt for stmt in program.kernel.walk() if stmt.op in ("for", "parallel")]
    return any(stop.name == name and stop.stmt is None for loop in loops for _, _, stop in loop_bounds(loop))


def _smallest_extent(program: Program) -> int:
    axes = [axis for buffer in program.fields for axis in buffer.shape[: len(buffer.shape) - buffer.element_rank]]
    return min([EXTENT, *(axis.value for axis in axes if isinstance(axis, Const))])


def _fill(name: str, storage: Storage, maker: _Maker, *, is_read: bool) -> None:
    values, value = storage.values, maker.given.values.get(name)
    dtype, is_made = FROM_NUMPY[values.dtype], storage in maker.made
    is_shadowed = not is_made and name in maker.kernel._signature.parameters
    if storage.pool:  # only the file can say which of its cells are active
        if value is not None and not is_shadowed:
            raise bad_input("bad-value", f"`{name}` is a sparse field", "write its cells in the file")
        return
    if isinstance(value, Shape) and not is_made and not is_shadowed:
        remedy = "change the shape in the file, or give values"
        raise bad_input("bad-value", f"the field `{name}` has the fixed shape {values.shape}", remedy)
    if not (value is None or isinstance(value, Shape) or is_shadowed):
        if not is_made:
            values[...] = fitted(name, value, dtype, values.shape)
    elif is_read and (is_made or dtype.is_float) and storage not in maker.filled and not values.any():
        values[...] = maker.numbers(name, dtype, values.shape)


class _Maker:
    """With no `rank`, refuses an array whose annotation leaves its rank or type open."""

    def __init__(self, entry: Entry, inventory: Inventory, given: Given, rank: int | None) -> None:
        self.kernel, self.given = entry.kernel, given
        self._name, self._inventory, self._rank = entry.name, inventory, rank
        self.made: dict[Storage, str] = {}
        self.filled: set[Storage] = set()
        self.guessed: dict[str, Any] = {}
        self.open_arrays: list[str] = []

    def arguments(self) -> list[Any]:
        return [self._argument(part, self.given.values.get(part.name)) for part in self.kernel._parameters]

    def numbers(self, name: str, dtype: DType, shape: tuple[int, ...]) -> np.ndarray:
        """The same for one name and seed, whatever else is generated. Integers can index any generated axis."""
        generator = np.random.default_rng([self.given.seed % 2**64, zlib.crc32(name.encode(errors="replace"))])
        if dtype.is_float:
            return np.asarray(generator.uniform(0.1, 0.9, shape), dtype.numpy)
        return np.asarray(generator.integers(2 if dtype is BOOL else EXTENT, size=shape), dtype.numpy)

    def _argument(self, part: Any, value: Any) -> Any:
        if isinstance(value, Reference):
            return self._referred_to(part.name, value.name)
        if value is None and part.default is not inspect.Parameter.empty:
            return part.default
        return getattr(self, f"_{part.kind}")(part, value)

    def _referred_to(self, name: str, variable: str) -> Any:
        holders = self._inventory.variables()
        if variable not in holders:
            remedy = nearest(variable, holders, "name a field of the file, or quote a string")
            raise bad_input("unknown-name", f"`--arg {name}={variable}`: the file has no `{variable}`", remedy)
        return holders[variable]

    def _scalar(self, part: Any, value: Any) -> Any:
        if value is not None:
            return fitted(part.name, value, part.dtype, ()).item()
        dtype = part.dtype
        self.guessed[part.name] = self.numbers(part.name, dtype, ()).item() if dtype.is_float else dtype is BOOL or 1
        return self.guessed[part.name]

    def _compound(self, part: Any, value: Any) -> Any:
        kind = part.annotation
        if not isinstance(kind, StructType):
            shape = kind.get_shape()
            values = self.numbers(part.name, kind.dtype, shape) if value is None else value
            return fitted(part.name, values, kind.dtype, shape)
        if value is not None:
            return value
        return {key: self._argument(parameter(f"{part.name}.{key}", one), None) for key, one in kind.members.items()}

    def _tuple(self, part: Any, value: Any) -> Any:
        values = value if type(value) in (tuple, list) else None
        annotations = tuple_items(part.annotation, len(values or ())) or []
        if value is not None and (values is None or len(values) != len(annotations) or Any in annotations):
            return value
        if not annotations or Any in annotations:
            raise self._cannot_guess(f"the items of `{part.name}`", f"'{part.name}=(1.0, 2)'")
        pairs = enumerate(zip(annotations, values or [None] * len(annotations), strict=True))
        return tuple(self._argument(parameter(f"{part.name}[{k}]", kind), item) for k, (kind, item) in pairs)

    def _template(self, part: Any, value: Any) -> Any:
        if value is None and part.annotation is None:
            message = f"`{self._name}` is a method, and the file makes no object of its class when it is imported"
            raise CannotGuess(Diagnostic("needs-input", message, self.kernel._source.definition, "make one there"))
        if value is None:
            raise self._cannot_guess(f"the template `{part.name}`", f"{part.name}=shape:8` or `--arg {part.name}=NAME")
        if isinstance(value, Shape):
            return self._keep(part.name, field(defaults.fp, value.extents, name=part.name, needs_grad=True), None)
        if not isinstance(value, np.ndarray):
            return value
        dtype = _dtype_of(part.name, value)
        return self._keep(part.name, field(dtype, value.shape, name=part.name, needs_grad=dtype.is_float), value)

    def _array(self, part: Any, value: Any) -> Container:
        values = None if value is None or isinstance(value, Shape) else as_array(part.name, value)
        if values is not None and values.ndim == 0 and part.ndim != 0 and not isinstance(value, np.ndarray):
            shape = self._shape(part, None)
        else:
            shape = self._shape(part, value) if values is None else values.shape
        dtype = part.dtype
        if dtype is None and isinstance(value, np.ndarray):
            dtype = _dtype_of(part.name, value)
        elif dtype is None:
            if value is None:
                self._leave_open(part, "type")
            dtype = defaults.ip if values is not None and values.dtype.kind in "iu" else defaults.fp
        needs_grad = dtype.is_float and part.annotation.needs_grad is not False
        return self._keep(part.name, ScalarNdarray(dtype, shape, needs_grad=needs_grad), values)

    def _shape(self, part: Any, value: Shape | None) -> tuple[int, ...]:
        element = part.element_shape
        if value and part.ndim is not None and len(value.extents) == part.ndim + len(element):
            return value.extents
        if None in element:
            raise self._cannot_guess(f"the size of the elements of `{part.name}`", f"{part.name}=@{part.name}.npy")
        if value:
            return (*value.extents, *element)
        return (EXTENT,) * (self._leave_open(part, "rank") if part.ndim is None else part.ndim) + element

    def _leave_open(self, part: Any, what: str) -> int:
        if self._rank is None:
            raise self._cannot_guess(f"the {what} of `{part.name}`", f"{part.name}=shape:8x8")
        self.open_arrays += [part.name] * (part.name not in self.open_arrays)
        return self._rank

    def _keep(self, name: str, container: Container, values: np.ndarray | None) -> Container:
        storage = container._storage
        self.made[storage] = name
        if values is not None:
            storage.values[...] = as_array(name, values, container.dtype)
            self.filled.add(storage)
        return container

    def _cannot_guess(self, what: str, example: str) -> CannotGuess:
        message = f"cannot guess {what} for `{self._name}`"
        return CannotGuess(
            Diagnostic("needs-input", message, self.kernel._source.definition, f"pass `--arg {example}`")
        )


def _dtype_of(name: str, array: np.ndarray) -> DType:
    dtype = FROM_NUMPY.get(array.dtype.newbyteorder("="))
    if dtype is None:
        raise bad_input("bad-value", f"`{name}` was given {array.dtype}", "save it with at most 64 bits a number")
    return dtype
