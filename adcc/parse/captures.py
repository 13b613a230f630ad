"""Notes how a kernel's translation got each value from Python, so that a launch can get it again.

A value starts out pinned: it is compiled in, and a launch that finds another compiles again. A number that has changed
is late from then on: the kernel takes it as a parameter, and what Python would have computed from it while compiling
is computed at each launch. Wherever a late number is needed as a constant after all, just that much is pinned.
"""

from __future__ import annotations

import inspect
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import MethodType
from typing import Any

import numpy as np

from adcc.ir.nodes import Value
from adcc.ir.types import DType
from adcc.parse.helpers import Place, dependencies
from adcc.parse.snapshots import (
    FLOATS,
    INTEGERS,
    has_attributes,
    holds_taped,
    is_array_like,
    is_container,
    is_taped,
    snapshot,
)
from adcc.parse.source import MISSING
from adcc.parse.trace import Dialect, error
from adcc.parse.values import Late, Record, Scalar, Tensor, leaves, map_leaves

_CHANGES_OF_AN_INTEGER = 2  # before it is late; as a constant it gives much better code
_MOST_LATE_ENTRIES = 1024


@dataclass(eq=False)
class Read:
    """`function(*operands)` gave `value`. An operand may be an earlier Read. `site` outlasts the translation."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]
    value: Any
    site: int
    name: str
    is_variable: bool = False  # a name or an attribute, rather than an item or a result
    pinned: Hashable = MISSING  # the snapshot that a launch must find
    kept: list[Any] = field(default_factory=list)  # the objects whose ids that holds
    taken: Any = MISSING  # what stands for it in the kernel
    dependencies: Sequence[Place] = ()  # of a helper that every launch calls

    def again(self) -> Any:
        return self.function(*[operand.value if isinstance(operand, Read) else operand for operand in self.operands])


class History:
    """What one kernel's translations have read. The numbers at `refused` sites turned out to be needed as constants."""

    def __init__(self) -> None:
        self.refused: set[int] = set()
        self.recursive: set[object] = set()  # the functions that need a stack
        self.latest: dict[int, Hashable] = {}
        self._sites: dict[Hashable, int] = {}
        self._changes: Counter[int] = Counter()

    def site(self, function: Callable[..., Any], operands: Sequence[Any]) -> int:
        def key(operand: Any) -> Hashable:
            if isinstance(operand, Read):
                return operand.site
            return snapshot(operand) if isinstance(operand, (str, tuple, *FLOATS, *INTEGERS)) else (id(operand),)

        return self._sites.setdefault((function, *map(key, operands)), len(self._sites))

    def changes(self, read: Read) -> int:
        now = snapshot(read.value)
        self._changes[read.site] += self.latest.setdefault(read.site, now) != now
        self.latest[read.site] = now
        return self._changes[read.site]


class Captures:
    """One translation's reads, each after its operands. `params` are the late ones that the kernel uses.

    Lookups give a Read for a container or an object, so that only the parts that are used need to stay the same.
    `take` turns it into a value. `candidates` are the sites that were made late for having changed.
    """

    def __init__(self, dialect: Dialect, history: History) -> None:
        self.reads: dict[int, Read] = {}
        self.params: dict[tuple[Read, DType], Value] = {}
        self.candidates: set[int] = set()
        self.dialect, self.history = dialect, history
        self._dependencies: list[Read] = []

    def _read(self, function: Callable[..., Any], operands: Sequence[Any], name: str, value: Any = MISSING) -> Read:
        site = self.history.site(function, operands)
        if site not in self.reads:
            read = Read(function, tuple(operands), value, site, name)
            read.value = read.again() if value is MISSING else value
            self.reads[site] = read
        return self.reads[site]

    # Lookups

    def variable(self, holder: Any, name: str) -> Any:
        """From a dictionary of globals, or a closure's cell."""
        if isinstance(holder, dict):
            read = self._read(operator.getitem, (holder, name), name)
        else:
            read = self._read(getattr, (holder, "cell_contents"), name)
        read.is_variable = True
        return self._found(read)

    def attribute(self, owner: Any, name: str) -> Any:
        """MISSING if there is none."""
        thing = self.peek(owner)
        value = getattr(thing, name, MISSING)
        if value is MISSING or not (isinstance(owner, Read) or has_attributes(owner)):
            return value
        if (isinstance(value, MethodType) or inspect.isbuiltin(value)) and value.__self__ is thing:
            return getattr(self.take(owner), name)
        read = self._read(getattr, (owner, name), f"{owner.name}.{name}" if isinstance(owner, Read) else name, value)
        read.is_variable = True
        return self._found(read)

    def item(self, owner: Any, key: Any) -> Any:
        """For a key that is a constant, or late."""
        is_late = isinstance(key, _Late) and isinstance(owner, Read)
        key = key.read if is_late else constants(key)
        if not (isinstance(owner, Read) or has_attributes(owner)):
            return owner[key]
        read = self._read(operator.getitem, (owner, key), f"{getattr(owner, 'name', 'item')}.item")
        return self._late(read, integers=True) if is_late and _is_number(read.value) else self._found(read)

    def inquire(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Calls a function such as `len`, whose answer does not depend on all that its arguments hold."""
        if function is getattr and (found := self.attribute(*args[:2])) is not MISSING:
            return found
        subject = args[0].read if isinstance(args[0], _Late) else args[0]
        if not (isinstance(subject, Read) or has_attributes(subject)):
            return function(*map(self.take, args))
        return self._found(self._read(function, (subject, *args[1:]), function.__name__))

    def _found(self, read: Read) -> Any:
        value = read.value
        is_followed = isinstance(value, (list, dict)) or is_array_like(value) or has_attributes(value)
        return read if is_followed else self.take(read)

    # Pinned or late

    def peek(self, thing: Any) -> Any:
        """The value, for a message or a test of its type."""
        return thing.value if isinstance(thing, Read) else thing

    def take(self, thing: Any) -> Any:
        if not isinstance(thing, Read):
            return thing
        if thing.taken is MISSING:
            is_steady = snapshot(thing.again()) == snapshot(thing.value)  # a property may make something new each time
            changes = self._changes(thing) if is_steady else _CHANGES_OF_AN_INTEGER
            integers = changes >= _CHANGES_OF_AN_INTEGER
            if changes and thing.site not in self.history.refused and self._can_be_late(thing.value, integers):
                self.candidates.add(thing.site)
                return self._late(thing, integers=integers)
            thing.taken = thing.value
            if is_steady:
                self.pin(thing)
            else:
                self.take(thing.operands[0])
        return thing.taken

    def _changes(self, read: Read) -> int:
        """A value with a derivative counts as changed, since only a parameter can carry that."""
        return self.history.changes(read) or holds_taped(self.history.latest[read.site])

    def pin(self, read: Read) -> Any:
        if read.pinned is MISSING:
            read.pinned = snapshot(read.value, read.kept)
            if holds_taped(read.pinned):
                message = f"the gradient cannot follow `{read.name}`, which the kernel needs as a constant here"
                raise error("cut-gradient", message, "pass it as an argument; for a constant, make it a `float(...)`")
        return read.value

    def _can_be_late(self, value: Any, integers: bool) -> bool:
        if is_array_like(value):
            is_tensor = is_taped(value) and not isinstance(value, np.ndarray)  # whose entries would be plain
            entries = _entries(value) if np.prod(value.shape) <= _MOST_LATE_ENTRIES and not is_tensor else []
        elif isinstance(value, (list, tuple, Tensor, Record)) or type(value) is dict:
            entries = _entries(value)
        else:
            least, greatest = self.dialect.default_ip.limits
            return isinstance(value, FLOATS) or (integers and _is_number(value) and least <= value <= greatest)
        return len(entries) <= _MOST_LATE_ENTRIES and any(self._can_be_late(entry, integers) for entry in entries)

    def _late(self, read: Read, *, integers: bool) -> Any:
        """What the read gave, with its numbers late as far as they can be, and the rest pinned."""
        value = read.value
        if not self._can_be_late(value, integers):
            read.taken = self.pin(read)
        elif not is_container(value):
            read.taken = _Late(self, read)
        else:
            self.pin(self._read(_outline, (read,), read.name))
            flat = self._read(_entries, (read,), read.name)
            parts = [self._read(operator.getitem, (flat, k), f"{read.name}.{k}") for k in range(len(flat.value))]
            read.taken = _with_entries(value, [self._late(part, integers=integers) for part in parts])
        return read.taken

    # Calls

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Calls plain Python. If its result can change and is mere data, every launch calls it again."""
        arguments = list(args), kwargs
        found, uses_language = dependencies(function, arguments)
        watched = [self._read(*place) for place in found]
        site = self.history.site(_call_with, [snapshot(function)])
        has_changed = any([self._changes(read) for read in watched])  # noqa: C419
        late = [leaf.read for leaf in _all_leaves(arguments) if isinstance(leaf, _Late)]
        is_constant = not any(isinstance(x, Scalar) and not isinstance(x, Late) for x in _all_leaves(arguments))
        if is_constant and not uses_language and (late or (has_changed and site not in self.history.refused)):
            read = self._read(partial(_call_with, function, arguments), late, getattr(function, "__name__", "call"))
            if all(_is_number(leaf) or isinstance(leaf, (str, bool, np.bool_)) for leaf in _all_leaves(read.value)):
                self.candidates.update([site] * has_changed)
                read.dependencies = found
                return self._late(read, integers=True)
        self._dependencies += watched
        return function(*args, **kwargs)

    def compute(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """A function of numbers, some of which are late."""
        reads = [operand.read if isinstance(operand, _Late) else operand for operand in operands]
        name = next(read.name for read in reads if isinstance(read, Read))
        return self._late(self._read(function, reads, name), integers=True)

    def depend_on(self, function: Callable[[], Any]) -> Any:
        """What it gives now. A launch for which it gives something else compiles again."""
        return self.pin(self._read(function, (), function.__name__))

    def finish(self) -> None:
        """Pins what helpers depend on, as they left it."""
        for read in self._dependencies:
            if read.pinned is MISSING:
                read.value, read.is_variable = read.again(), True
                self.pin(read)
                self.history.latest[read.site] = read.pinned


class _Late(Late):
    __slots__ = ("_captures", "read")

    def __init__(self, captures: Captures, read: Read) -> None:
        self._captures, self.read = captures, read

    @property
    def dtype(self) -> DType:
        dialect = self._captures.dialect
        return dialect.default_fp if isinstance(self.read.value, FLOATS) else dialect.default_ip

    def as_type(self, dtype: DType) -> Value:
        return self._captures.params.setdefault((self.read, dtype), Value(dtype, self.read.name))

    def pin(self) -> Any:
        return self._captures.pin(self.read)

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        return self._captures.compute(function, operands)


def constants(tree: Any) -> Any:
    """The tree with its late numbers pinned."""
    if not any(isinstance(leaf, Late) for leaf in leaves(tree)):
        return tree
    return map_leaves(lambda leaf: leaf.pin() if isinstance(leaf, Late) else leaf, tree)


def _is_number(value: Any) -> bool:
    return isinstance(value, (*FLOATS, *INTEGERS)) and not isinstance(value, bool)


def _entries(container: Any) -> list[Any]:
    if isinstance(container, np.ndarray):
        return list(container.reshape(-1))
    return list(leaves(container.tolist() if is_array_like(container) else container))


def _outline(container: Any) -> Any:
    return tuple(container.shape) if is_array_like(container) else map_leaves(lambda _: 0, container)


def _with_entries(container: Any, entries: Sequence[Any]) -> Any:
    if not is_array_like(container):
        remaining = iter(entries)
        return map_leaves(lambda _: next(remaining), container)
    array = np.empty(len(entries), object)
    for position, entry in enumerate(entries):
        array[position] = entry
    return array.reshape(container.shape)[()]


def _all_leaves(tree: Any) -> Iterator[Any]:
    """Those in arrays too. An array of plain numbers is represented by its first."""
    for leaf in leaves(tree):
        if isinstance(leaf, np.ndarray):
            yield from leaf.flat if leaf.dtype == object else leaf.flat[:1]
        else:
            yield leaf


def _call_with(function: Callable[..., Any], arguments: tuple[list[Any], dict[str, Any]], *numbers: Any) -> Any:
    """Calls it with these numbers in place of the late ones."""
    remaining = iter(numbers)

    def present(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.dtype == object:
            return np.array([present(entry) for entry in leaf.flat]).reshape(leaf.shape)
        return next(remaining) if isinstance(leaf, Late) else leaf

    args, kwargs = map_leaves(present, arguments)
    return function(*args, **kwargs)
