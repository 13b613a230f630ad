"""What a kernel knows of a `SparseMatrixBuilder`: three ndarrays, to which each `+=` appends a triplet."""

from __future__ import annotations

from typing import Any

from adcc.ir.nodes import Message, Value, const
from adcc.ir.types import I32, I64, DType
from adcc.lang.ndarrays import workspace
from adcc.parse.cells import Cell
from adcc.parse.memory import index_list, wrong_index_count
from adcc.parse.trace import current, error
from adcc.parse.values import to_index

_OUTSIDE = Message("error", "out-of-bounds", "the entry ({}, {}) lies outside a matrix of ({}, {})", "count from 0")
_FULL = Message("error", "out-of-room", "the builder is full: it has room for {} triplets", "raise `max_num_triplets`")


class TripletsType:
    """Annotates a parameter that takes a `ti.linalg.SparseMatrixBuilder`."""


class Triplets:
    _noun = "sparse matrix builder"

    def __init__(self, rows: int, columns: int, room: int, dtype: DType) -> None:
        self.num_rows, self.num_cols, self.max_num_triplets, self.dtype = int(rows), int(columns), int(room), dtype
        self.count, self.places, self.values = workspace(I32, 1), workspace(I32, (room, 2)), workspace(dtype, room)

    @property
    def parts(self) -> tuple[Any, ...]:
        return self.num_rows, self.num_cols, self.count, self.places, self.values


class TripletsView:
    """Made from what stands for the `parts`."""

    _noun = Triplets._noun

    def __init__(self, parts: tuple[Any, ...]) -> None:
        self._parts = parts

    def __getitem__(self, key: Any) -> _Entry:
        if len(indices := index_list(key)) != 2:
            raise wrong_index_count("the builder", 2, len(indices))
        return _Entry(self._parts, [to_index(index) for index in indices])


def _misuse() -> Exception:
    return error("unsupported", "a builder's entry can only be added to", "use `+=` or `-=`")


class _Entry(Cell):
    __slots__ = ("_parts", "_place")

    def __init__(self, parts: tuple[Any, ...], place: list[Value]) -> None:
        self._trace, self._dtype, self._parts, self._place = current(), parts[-1].dtype, parts, place

    @property
    def value(self) -> Value:
        raise _misuse()

    def store(self, value: Value) -> None:
        raise _misuse()

    def combine(self, op: str, value: Value, want_old: bool) -> None:
        if op not in ("add", "sub") or want_old:
            raise _misuse()
        b, shape = self._trace.builder, [size.value for size in self._parts[:2]]
        count, places, values = (array._buffer for array in self._parts[2:])
        for index, size in zip(self._place, shape, strict=True):
            is_inside = b.op("and", b.op("ge", index, 0), b.op("lt", b.cast(index, I64), b.cast(size, I64)))
            b.check(is_inside, _OUTSIDE, [*self._place, *shape])
        slot = b.exchange(count, [const(0)], const(1), "add")
        b.check(b.op("lt", slot, values.shape[0]), _FULL, values.shape)
        for axis, index in enumerate(self._place):
            b.store(places, [slot, const(axis)], b.cast(index, I32))
        b.store(values, [slot], value if op == "add" else b.op("neg", value))
