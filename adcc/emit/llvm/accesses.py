"""Loads, stores and accumulations, in the cheapest form that the lanes' addresses allow."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from adcc.emit.llvm.buffers import Address, Buffers
from adcc.emit.llvm.rows import neighbouring_gathers, transposed
from adcc.emit.llvm.text import Term, constant, type_name
from adcc.emit.llvm.values import Values, memory_type
from adcc.ir.nodes import Block, Buffer, Role, Stmt
from adcc.ir.ops import identity
from adcc.ir.types import BOOL, I64
from adcc.offload.vectorise import memory_stride

_INTERLEAVED_STRIDES = (2, 3, 4)
_MOST_UNROLLED_LOADS = 700


class _Scatter(NamedTuple):
    """A write that waits to be made one lane at a time. Its value and offsets are in stack memory."""

    stmt: Stmt
    pointer: str
    value: str
    offsets: Term | None


class Accesses:
    def __init__(self, values: Values, buffers: Buffers) -> None:
        self.v, self.f, self.op = values, values.f, values.op
        self.buffers = buffers
        self.unrolls_gathers = False
        self._neighbours: dict[Stmt, list[Stmt]] = {}
        self._loaded_early: dict[Stmt, Term] = {}
        self._waiting: list[_Scatter] = []
        self._behind: set[Buffer] = set()  # those that they write
        self._spilled_offsets: dict[Term, str] = {}

    def enter_lanes(self, body: Block) -> None:
        """Most processors' gather instructions are slower than a load for each lane, but quicker to compile."""
        uniformity, loads = self.v.uniformity, (stmt for stmt in body.walk() if stmt.op == "load")
        gathers = sum(memory_stride(load, uniformity, usual=True) not in (0, 1) for load in loads) if uniformity else 0
        groups = list(neighbouring_gathers(body, uniformity, self.v.width)) if uniformity and gathers > 1 else []
        self._neighbours = {load: group for group in groups for load in group}
        gathers -= len(self._neighbours) - len(groups)
        self.unrolls_gathers = gathers * self.v.width <= _MOST_UNROLLED_LOADS

    def load(self, stmt: Stmt) -> Term:
        if stmt in self._loaded_early:
            return self._loaded_early.pop(stmt)
        buffer = stmt.target
        self._catch_up(buffer)
        stride = (self.v.uniformity and memory_stride(stmt, self.v.uniformity)) or 0
        has_masked_loads = buffer.dtype.bits >= 32 and buffer.dtype.bits * self.v.width >= 256
        if stride in _INTERLEAVED_STRIDES and has_masked_loads:
            return self._load_interleaved(buffer, self.buffers.address(stmt, first_lane=True).pointer, stride)
        address = self.buffers.address(stmt)
        if buffer.role is Role.PER_LANE:
            operator, width = self.buffers.per_lane[buffer]
            return self.op.reduce(operator, self.v.read(address.pointer, buffer.dtype, width))
        if address.offsets and stmt in self._neighbours:
            return self._load_with_neighbours(stmt, address.pointer, address.offsets)
        if address.offsets and self.unrolls_gathers and not self._is_usually_contiguous(stmt):
            return self._load_one_by_one(buffer, address.pointer, address.offsets)
        if address.contiguous or address.offsets:
            return self._by_contiguity(stmt, address, lambda at: [self._load_lanes(buffer, at)])[0]
        term = self.v.read(address.pointer, buffer.dtype)
        return self.op.splat(term, self.v.width) if self.v.varies(stmt.result) else term

    def prefetch(self, stmt: Stmt) -> None:
        pointer, _, offsets = self.buffers.address(stmt)
        lanes = [self.op.lane(offsets, constant(k, I64)) for k in range(offsets.width)] if offsets else []
        for place in [self.buffers.step(pointer, stmt.target, offset) for offset in lanes] or [pointer]:
            self.f.call(
                "llvm.prefetch.p0",
                "void",
                f"ptr {place}",
                "i32 0",
                "i32 3",
                "i32 1",
            )

    def write(self, stmt: Stmt) -> Term | None:
        """A store, an accumulation or an atomic. Returns the old contents, if it reads them."""
        v, buffer, value = self.v, stmt.target, stmt.args[-1]
        address = self.buffers.address(stmt)
        if v.width == 1:
            return self._write_one(stmt, address.pointer, v.scalar(value))
        if stmt.results:
            return self._take_slots(stmt, address.pointer)
        if stmt.op == "atomic" or (address.offsets and not self._is_usually_contiguous(stmt)):
            self._postpone(stmt, address)
            return None
        if address.contiguous or address.offsets:
            if address.offsets:
                self.flush()
            self._catch_up(buffer)
            self._by_contiguity(stmt, address, partial(self._write_lanes, stmt))
            return None
        self._catch_up(buffer)
        if stmt.op == "store":
            last = self.op("sub", 63, self.op("clz", self._running_lanes()))
            return self._write_one(stmt, address.pointer, self.op.lane(v.shaped(value, value), last))
        lanes = v.masked(v.vector(value), identity(stmt.operator, buffer.dtype))
        copies = self.buffers.per_lane[buffer][1] if buffer.role is Role.PER_LANE else 1
        return self._write_one(stmt, address.pointer, self.op.reduce(stmt.operator, lanes, copies))

    def _take_slots(self, stmt: Stmt, pointer: str) -> Term:
        """Every running lane adds to one counter, and gets what it held after the lanes before it."""
        v, op = self.v, self.op
        assert stmt.operator == "add"
        assert not v.varies(*stmt.indices)
        own = upto = v.masked(v.vector(stmt.args[-1]), 0)
        for step in (1 << k for k in range(v.width.bit_length() - 1)):
            upto = op("add", upto, op.shuffle(upto, [k - step if k >= step else v.width for k in range(v.width)]))
        old = self._write_one(stmt, pointer, op.lane(upto, constant(v.width - 1, I64)))
        assert old is not None
        return op("add", op.splat(old, v.width), op("sub", upto, own))

    def _is_usually_contiguous(self, stmt: Stmt) -> bool:
        return self.v.uniformity is not None and memory_stride(stmt, self.v.uniformity, usual=True) == 1

    def _by_contiguity(self, stmt: Stmt, address: Address, access: Callable[[Address], list[Term]]) -> list[Term]:
        """Clamped and periodic indices are contiguous but at the edges, which is worth a test at run time."""
        v, op, offsets = self.v, self.op, address.offsets
        if offsets is None or not self._is_usually_contiguous(stmt):
            return access(address)
        first = op.lane(offsets, constant(0, I64))
        expected = op("add", op.splat(first, v.width), op.cast(v.lane_numbers(), offsets.dtype))
        contiguous = Address(self.buffers.step(address.pointer, stmt.target, first), contiguous=True)
        strays = op.any(v.within_mask(op("ne", offsets, expected)))
        return self.f.branch(strays, partial(access, address), partial(access, contiguous))

    def _write_lanes(self, stmt: Stmt, address: Address) -> list[Term]:
        if address.offsets:
            self._postpone(stmt, address)
            self.flush()
            return []
        new = self.v.vector(stmt.args[-1])
        if stmt.op == "accumulate":
            new = self.op(stmt.operator, self._load_lanes(stmt.target, address), new)
        self._store_lanes(address.pointer, new)
        return []

    def _write_one(self, stmt: Stmt, pointer: str, value: Term) -> Term | None:
        old = None
        if stmt.op == "atomic":
            dtype = value.dtype
            prefix = "f" if dtype.is_float else "u" * (stmt.operator in ("min", "max") and not dtype.is_signed)
            self.f.get(f"atomicrmw {prefix}{stmt.operator} ptr {pointer}, {self.v.to_memory(value)} monotonic")
            return None
        if stmt.op == "accumulate":
            old = self.v.read(pointer, value.dtype, value.width)
            value = self.op(stmt.operator, old, value)
        self.v.write(pointer, value)
        return old

    def _load_lanes(self, buffer: Buffer, address: Address) -> Term:
        v = self.v
        if address.offsets:
            pointers = self.buffers.step(address.pointer, buffer, address.offsets)
            return self._masked_load(buffer, pointers, v.mask or constant(1, BOOL, v.width), gather=True)
        if v.mask is None:
            return v.read(address.pointer, buffer.dtype, v.width)
        return self._masked_load(buffer, address.pointer, v.mask)

    def _lane_pointers(self, buffer: Buffer, pointer: str, offsets: Term) -> list[str]:
        """Lanes that are not running repeat the first that is."""
        v, op = self.v, self.op
        if v.mask is not None:
            offsets = op("select", v.mask, offsets, op.splat(op.lane(offsets, op.first_bit(op.bits(v.mask))), v.width))
        return [self.buffers.step(pointer, buffer, op.lane(offsets, constant(lane, I64))) for lane in range(v.width)]

    def _load_one_by_one(self, buffer: Buffer, pointer: str, offsets: Term) -> Term:
        loaded = constant(0, memory_type(buffer.dtype), self.v.width)
        for lane, place in enumerate(self._lane_pointers(buffer, pointer, offsets)):
            element = self.v.read(place, loaded.dtype)
            loaded = loaded._replace(name=self.f.get(f"insertelement {loaded}, {element}, i64 {lane}"))
        return self.op.cast(loaded, buffer.dtype)

    def _load_with_neighbours(self, stmt: Stmt, pointer: str, offsets: Term) -> Term:
        buffer, group = stmt.target, self._neighbours[stmt]
        first = self.buffers.step(pointer, buffer, constant(-group.index(stmt), I64))
        rows = [self.v.read(place, buffer.dtype, len(group)) for place in self._lane_pointers(buffer, first, offsets)]
        self._loaded_early.update(zip(group, transposed(self.f, rows), strict=True))
        return self._loaded_early.pop(stmt)

    def _load_interleaved(self, buffer: Buffer, pointer: str, stride: int) -> Term:
        """One component of an array of small vectors: a wide load and a shuffle beat a gather."""
        width, op = self.v.width, self.op
        running = self.v.mask or constant(1, BOOL, width)
        wanted = op.shuffle(running, [width if k % stride else k // stride for k in range(width * stride)])
        return op.shuffle(self._masked_load(buffer, pointer, wanted), range(0, width * stride, stride))

    def _masked_load(self, buffer: Buffer, source: str, mask: Term, *, gather: bool = False) -> Term:
        zeros = constant(0, memory_type(buffer.dtype), mask.width)
        kind = f"gather.{zeros.suffix}.v{mask.width}p0" if gather else f"load.{zeros.suffix}.p0"
        pointer = f"{f'<{mask.width} x ptr>' if gather else 'ptr'} align {zeros.dtype.bits // 8} {source}"
        loaded = self.f.call(f"llvm.masked.{kind}", zeros.type, pointer, mask, zeros)
        return self.op.cast(zeros._replace(name=loaded), buffer.dtype)

    def _store_lanes(self, pointer: str, value: Term) -> None:
        if self.v.mask is None:
            self.v.write(pointer, value)
            return
        value = self.v.to_memory(value)
        destination = f"ptr align {value.dtype.bits // 8} {pointer}"
        self.f.call(f"llvm.masked.store.{value.suffix}.p0", "void", value, destination, self.v.mask)

    # Scatters. Lanes may name the same element, so they take turns; one loop over the lanes serves many scatters.

    def _running_lanes(self) -> Term:
        return constant(2**self.v.width - 1, I64) if self.v.mask is None else self.op.bits(self.v.mask)

    def _spill(self, term: Term) -> str:
        memory = self.f.stack_memory(term.dtype.numpy.itemsize * term.width)
        self.v.write(memory, term)
        return memory

    def _postpone(self, stmt: Stmt, address: Address) -> None:
        offsets = address.offsets
        if address.contiguous:
            offsets = self.v.lane_numbers()
        if offsets and offsets not in self._spilled_offsets:
            self._spilled_offsets[offsets] = self._spill(offsets)
        self._behind.add(stmt.target)
        self._waiting.append(_Scatter(stmt, address.pointer, self._spill(self.v.vector(stmt.args[-1])), offsets))

    def _catch_up(self, buffer: Buffer) -> None:
        if buffer in self._behind:
            self.flush()

    def flush(self) -> None:
        """Makes the waiting writes. Call it before the mask changes and before any branch that may rejoin."""
        if not self._waiting:
            return
        op, waiting, spilled = self.op, self._waiting, self._spilled_offsets
        self._waiting, self._behind, self._spilled_offsets = [], set(), {}

        def one_lane(lane: Term) -> None:
            def element(memory: str, like: Term | Buffer) -> Term:
                held = type_name(memory_type(like.dtype))
                return self.v.read(self.f.get(f"getelementptr {held}, ptr {memory}, {lane}"), like.dtype)

            offsets = {vector: element(memory, vector) for vector, memory in spilled.items()}
            for stmt, pointer, value, vector in waiting:
                target = self.buffers.step(pointer, stmt.target, offsets[vector]) if vector else pointer
                self._write_one(stmt, target, element(value, stmt.target))

        def next_lane(state: list[Term]) -> list[Term]:
            one_lane(state[0])
            return [op("add", state[0], 1)]

        def next_bit(state: list[Term]) -> list[Term]:
            one_lane(op.first_bit(state[0]))
            return [op("and", state[0], op("sub", state[0], 1))]

        if self.v.mask is None:
            self.f.loop([constant(0, I64)], lambda state: op("lt", state[0], self.v.width).name, next_lane)
        else:
            self.f.loop([self._running_lanes()], lambda state: op("ne", state[0], 0).name, next_bit)
