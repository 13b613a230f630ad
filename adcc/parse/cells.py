"""Assignable places. A variable or an element is a value of the usual structure whose leaves are Cells."""

from collections.abc import Iterator, Sequence
from typing import Any

from adcc.ir.builder import Variable
from adcc.ir.nodes import FALSE, TRUE, Buffer, Const, Message, Value, const
from adcc.ir.types import BOOL, DType
from adcc.parse.scalars import NUMBERS, lower, promote
from adcc.parse.trace import Trace, current, error
from adcc.parse.values import (
    Record,
    Scalar,
    Tensor,
    as_tensor,
    describe,
    layout,
    leaves,
    map_leaves,
    members_of,
    select,
    to_index,
    to_value,
)

ACCUMULATORS = frozenset({"add", "sub", "mul", "min", "max", "and", "or", "xor"})
_KEEP_WHOLE = frozenset({"add", "sub", "mul", "neg", "abs", "min", "max", "rem", "select", "cast", "detach"})


class Cell(Scalar):
    """Each use of `value` reads the place anew. `store` and `combine` take values of the cell's own type."""

    __slots__ = ("_dtype", "_trace")
    _dtype: DType
    _trace: Trace

    @property
    def dtype(self) -> DType:
        return self._dtype

    def store(self, value: Value) -> None:
        raise NotImplementedError

    def combine(self, op: str, value: Value, want_old: bool) -> Value | None:
        """Replaces the contents with `contents op value`, atomically where iterations share the place."""
        old = self.value
        self.store(self._trace.builder.cast(lower(self._trace, op, [old, value]), self._dtype))
        return old


class Element(Cell):
    __slots__ = ("buffer", "indices")

    def __init__(self, trace: Trace, buffer: Buffer, indices: tuple[Value, ...]) -> None:
        self._trace, self._dtype = trace, buffer.dtype
        self.buffer, self.indices = buffer, indices

    @property
    def value(self) -> Value:
        trace = self._trace
        trace.spend()
        return self._as_read(trace.builder.load(self.buffer, self.indices))

    def _as_read(self, value: Value) -> Value:
        builder = self._trace.builder
        return builder.op("detach", value) if builder.is_stopped(self.buffer) else value

    def store(self, value: Value) -> None:
        self._trace.spend()
        self._trace.builder.store(self.buffer, self.indices, value)

    def combine(self, op: str, value: Value, want_old: bool) -> Value | None:
        builder = self._trace.builder
        self._trace.spend()
        if self._dtype is BOOL:
            op = {"add": "or", "max": "or", "mul": "and", "min": "and", "sub": "xor"}.get(op, op)
        elif op == "sub":
            op, value = "add", builder.op("neg", value)
        if want_old:
            return self._as_read(builder.exchange(self.buffer, self.indices, value, op))
        builder.accumulate(self.buffer, self.indices, value, op)
        return None


class DetachedElement(Element):
    """What is read from it passes no gradient back."""

    __slots__ = ()

    def _as_read(self, value: Value) -> Value:
        return self._trace.builder.op("detach", value) if self._dtype.is_float else value


class Local(Cell):
    """A variable. One from the top level lives in a scratch cell during a parallel loop that assigns it."""

    __slots__ = ("_variable",)

    def __init__(self, trace: Trace, initial: Value, name: str) -> None:
        self._trace, self._dtype = trace, initial.dtype
        self._variable = trace.builder.variable(initial, name)

    @property
    def value(self) -> Value:
        loop, variable = self._trace.loop, self._variable
        if loop and variable.depth == 0:
            if variable in loop.shared:
                return self._trace.builder.load(loop.shared[variable], ())
            loop.copied.add(variable)
        return self._trace.builder.read(variable)

    def _shared(self) -> Element | None:
        trace, variable = self._trace, self._variable
        if not trace.loop or variable.depth:
            return None
        if variable not in trace.loop.shared:
            trace.loop.shared[variable] = trace.scratch(variable.name or "shared", self._dtype)
        return Element(trace, trace.loop.shared[variable], ())

    def store(self, value: Value) -> None:
        if (shared := self._shared()) is not None:
            shared.store(value)
        else:
            self._trace.builder.write(self._variable, value)

    def combine(self, op: str, value: Value, want_old: bool) -> Value | None:
        shared = self._shared()
        return super().combine(op, value, want_old) if shared is None else shared.combine(op, value, want_old)


class Picked(Cell):
    """One of several places or values, chosen by a run-time index. Out of range, it reads 0 and drops writes."""

    __slots__ = ("_index", "_options")

    def __init__(self, trace: Trace, options: Sequence[Any], index: Value) -> None:
        self._trace, self._options, self._index = trace, options, index
        self._dtype = options[0].dtype

    def _cases(self) -> Iterator[tuple[Value, Any]]:
        for position, option in enumerate(self._options):
            yield self._trace.builder.op("eq", self._index, position), option

    @property
    def value(self) -> Value:
        builder = self._trace.builder
        self._trace.spend(len(self._options))
        value: Value = const(0, self._dtype)
        for hit, option in self._cases():
            if isinstance(option, Element):
                value = builder.choose(hit, lambda option=option: option.value, value)  # type: ignore[misc]
            else:
                value = builder.op("select", hit, option.value, value)
        return value

    def store(self, value: Value) -> None:
        self._trace.spend(len(self._options))
        for hit, option in self._cases():
            self._trace.builder.branch(hit, lambda option=option: _writable(option).store(value))  # type: ignore[misc]

    def combine(self, op: str, value: Value, want_old: bool) -> Value | None:
        if not self._is_shared():
            return super().combine(op, value, want_old)
        builder = self._trace.builder
        old: Value = const(0, self._dtype)
        for hit, option in self._cases():
            old = builder.choose(hit, lambda o=option, v=old: _writable(o).combine(op, value, want_old) or v, old)  # type: ignore[misc]
        return old

    def _is_shared(self) -> bool:
        return any(
            isinstance(option, Element)
            or (isinstance(option, Local) and self._trace.loop and option._variable.depth == 0)
            or (isinstance(option, Picked) and option._is_shared())
            for option in self._options
        )


def pick(options: Sequence[Any], index: Any, what: str) -> Any:
    """`options[index]` for a run-time index. The options have one structure; `what` names their container."""
    trace, position = current(), to_index(index)
    builder = trace.builder
    if isinstance(position, Const) and 0 <= position.value < len(options):
        return options[position.value]
    if len({layout(option) for option in options}) != 1:
        raise error(
            "not-constant",
            f"{what} cannot take a run-time index, since its items are not numbers of one shape",
            "loop over it with `for k in ti.static(range(...))`",
        )
    columns = list(zip(*[leaves(option) for option in options], strict=True))
    picked = [_along_axis(trace, column, position) for column in columns]
    if any(cell is None for cell in picked):
        inside = builder.op("and", builder.op("ge", position, 0), builder.op("lt", position, len(options)))
        level = "error" if trace.dialect.bounds == "error" else "warning"
        template = f"index {{}} is out of bounds for {what}"
        builder.check(inside, Message(level, "out-of-bounds", template, "guard or clamp the index"), [position])
        picked = [_among(trace, column, position) for column in columns]
    cells = iter(picked)
    return map_leaves(lambda _: next(cells), options[0])


def _along_axis(trace: Trace, options: Sequence[Any], position: Value) -> Element | None:
    """The element at a run-time position, if the options are one whole axis of a buffer."""
    first = options[0]
    if not isinstance(first, Element) or not all(type(x) is type(first) and x.buffer is first.buffer for x in options):
        return None
    for axis, extent in enumerate(first.buffer.shape):
        before, after = first.indices[:axis], first.indices[axis + 1 :]
        if extent is const(len(options)) and all(
            option.indices == (*before, const(k), *after) for k, option in enumerate(options)
        ):
            return type(first)(trace, first.buffer, (*before, position, *after))
    return None


def _among(trace: Trace, options: Sequence[Any], position: Value) -> Any:
    if not isinstance(options[0], (Scalar, *NUMBERS)):
        return options[0]
    scalars = [option if isinstance(option, Scalar) else Scalar(to_value(option)) for option in options]
    return Picked(trace, scalars if len({s.dtype for s in scalars}) == 1 else unify(scalars), position)


def unify(entries: Sequence[Any]) -> list[Scalar]:
    """The numbers, read and promoted to one type."""
    values = [to_value(entry) for entry in entries]
    dtype = BOOL
    for value in values:
        dtype = promote(dtype, value.dtype)
    builder = current().builder
    return [Scalar(builder.cast(value, dtype)) for value in values]


def load(place: Any) -> Any:
    """The present value. Anything that holds no Cell is returned as it is."""
    if isinstance(place, Cell):
        return Scalar(place.value)
    if isinstance(place, (Tensor, Record, tuple, list, dict)) and any(isinstance(x, Cell) for x in leaves(place)):
        return map_leaves(lambda leaf: Scalar(leaf.value) if isinstance(leaf, Cell) else leaf, place)
    return place


class LocalList(list[Any]):
    """A list that a kernel made. It changes length at compile time, so never under a run-time condition."""

    nesting: int


def declare(trace: Trace, value: Any, name: str) -> Any:
    """New variables that hold a copy of the value. What is not made of numbers is merely given the name."""
    if isinstance(value, (Scalar, *NUMBERS)):
        return Local(trace, to_value(value), name)
    if isinstance(value, Tensor):
        trace.spend(len(value._entries))
        width = value._shape[-1]
        labels = [f"{k}" if len(value._shape) == 1 else f"{k // width}{k % width}" for k in range(len(value._entries))]
        entries = zip(unify(value._entries), labels, strict=True)
        return value._like(value._shape, [Local(trace, entry.value, f"{name}.{label}") for entry, label in entries])
    if isinstance(value, Record):
        return value._like({key: declare(trace, part, f"{name}.{key}") for key, part in value._members.items()})
    if isinstance(value, (tuple, list)):
        trace.spend(len(value))
        parts = LocalList(declare(trace, part, f"{name}.{k}") for k, part in enumerate(value))
        parts.nesting = trace.nesting
        return parts if isinstance(value, list) else getattr(value, "_make", tuple)(parts)
    if type(value) is dict:
        return {key: declare(trace, part, f"{name}.{key}") for key, part in value.items()}
    return value


def _writable(place: Any) -> Cell:
    if isinstance(place, Cell):
        return place
    raise error(
        "not-assignable",
        "this is a constant or a temporary value, so it cannot be changed",
        "copy it to a local variable first, or keep it in a field",
    )


def _pairs(place: Any, value: Any) -> Iterator[tuple[Cell, Value]]:
    """Each cell of the place with its part of the value. A scalar fills a vector or a matrix."""
    if isinstance(place, Tensor):
        value = as_tensor(value)
        if isinstance(value, (Scalar, *NUMBERS)):
            parts = [(cell, value) for cell in place._entries]
        elif isinstance(value, Tensor) and _squeezed(value._shape) == _squeezed(place._shape):
            parts = list(zip(place._entries, value._entries, strict=True))
        else:
            raise _mismatch(place, value)
    elif isinstance(place, Record) or type(place) is dict:
        members, given = members_of(place), members_of(value)
        if not isinstance(value, (Record, dict)) or set(members) != set(given):
            raise _mismatch(place, value)
        parts = [(members[key], given[key]) for key in members]
    elif isinstance(place, (tuple, list)):
        if not isinstance(value, (tuple, list, Tensor)) or len(place) != len(value):
            raise _mismatch(place, value)
        parts = list(zip(place, value, strict=True))
    else:
        if isinstance(place, Cell) and isinstance(value, (Tensor, Record, tuple, list)):
            raise _mismatch(place, value)
        if isinstance(place, Cell) or place is not value:
            yield _writable(place), to_value(value)
        return
    for part in parts:
        yield from _pairs(*part)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [extent for extent in shape if extent != 1]


def _mismatch(place: Any, value: Any) -> Exception:
    message = f"cannot assign {describe(value)} to {describe(place)}"
    return error("shape-mismatch", message, "a variable or an element keeps the shape it was made with")


def converted(value: Value, dtype: DType) -> Value:
    """As storing it converts it."""
    trace = current()
    if value.dtype.is_float and not dtype.is_float and not _is_whole(value):
        trace.warn(
            "lost-fraction",
            f"this {value.dtype} loses its fraction and its gradient when stored as {dtype}",
            "a variable keeps the type of its first value: start it with `0.0`, or convert with `int(...)`",
        )
    return trace.builder.cast(value, dtype)


def _is_whole(value: Value) -> bool:
    """Whether it is sure to have no fraction."""
    pending, seen = [value], set[Value]()
    while pending:
        if (value := pending.pop()) in seen or not value.dtype.is_float:
            continue
        seen.add(value)
        if isinstance(value, Const):
            if value.value % 1:
                return False
        elif (stmt := value.stmt) is not None and stmt.op in _KEEP_WHOLE:
            pending += stmt.args
        elif stmt is not None and stmt.op == "if":
            pending += [side.yields[stmt.results.index(value)] for side in stmt.blocks]
        elif stmt is None or stmt.op not in ("floor", "ceil", "round"):
            return False
    return True


def assign(place: Any, value: Any) -> None:
    for cell, part in list(_pairs(place, value)):
        cell.store(converted(part, cell.dtype))


def update(place: Any, op: str, value: Any, want_old: bool = False) -> Any:
    """`place op= value`. With `want_old` it is an atomic operation, and returns the old contents."""
    if isinstance(place, (Record, tuple, list, dict)):
        raise error("bad-operand", f"there is no arithmetic on {describe(place)}", "update its parts one by one")
    olds = []
    _writable(next(leaves(place), None))
    for cell, part in list(_pairs(place, value)):
        trace = cell._trace
        if op in ("and", "or", "xor") and (cell.dtype.is_float or part.dtype.is_float):
            raise error("bad-operand", "bitwise operations need integers, not floats", "convert with `int(...)`")
        scales_integer = op == "mul" and part.dtype.is_float and not cell.dtype.is_float
        if op in ACCUMULATORS and (want_old or not scales_integer):
            olds.append(cell.combine(op, converted(part, cell.dtype), want_old))
        else:
            cell.store(converted(lower(trace, op, [cell.value, part]), cell.dtype))
    remaining = iter(olds)
    return map_leaves(lambda _: Scalar(next(remaining)), place) if want_old else None  # type: ignore[arg-type]


class Outcomes:
    """Brings values from several run-time paths back to the block where it was made, promoted to one type."""

    def __init__(self, trace: Trace) -> None:
        self._builder = trace.builder
        self._depth = trace.builder.depth
        self._kinds: dict[Any, tuple[Variable, list[Variable], Any]] = {}

    def __bool__(self) -> bool:
        return bool(self._kinds)

    def add(self, value: Any) -> None:
        builder = self._builder
        numbers = [to_value(leaf) for leaf in leaves(value) if isinstance(leaf, (Scalar, *NUMBERS))]
        kind = (layout(value), *[number.dtype for number in numbers])
        if kind not in self._kinds:
            variables = [builder.variable(const(0, number.dtype), depth=self._depth) for number in numbers]
            self._kinds[kind] = (builder.variable(FALSE, depth=self._depth), variables, value)
        taken, variables, _ = self._kinds[kind]
        if len(self._kinds) > 1 and kind != next(iter(self._kinds)):
            builder.write(taken, TRUE)
        for variable, number in zip(variables, numbers, strict=True):
            builder.write(variable, number)

    def result(self) -> Any:
        first, *others = self._kinds.values()
        merged = self._read(first[1], first[2])
        for taken, variables, model in others:
            merged = select(self._builder.read(taken), self._read(variables, model), merged)
        return merged

    def _read(self, variables: list[Variable], model: Any) -> Any:
        values = (Scalar(self._builder.read(variable)) for variable in variables)
        return map_leaves(lambda leaf: next(values) if isinstance(leaf, (Scalar, *NUMBERS)) else leaf, model)
