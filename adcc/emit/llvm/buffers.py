"""Where buffers live and how their elements are addressed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from adcc.emit.llvm.text import UNLIKELY, Term, constant, type_name
from adcc.emit.llvm.values import Values, memory_type
from adcc.ir.diagnostics import Span
from adcc.ir.nodes import Buffer, Const, Message, Role, Stmt, Value
from adcc.ir.ops import identity
from adcc.ir.types import BOOL, I32, I64
from adcc.offload.vectorise import element_strides, memory_stride

_LARGEST_ON_STACK = 64 << 10
_OUT_OF_MEMORY = Message(
    "error", "out-of-memory", "there is not enough memory for this loop's intermediate values", "make the loop shorter"
)


class Address(NamedTuple):
    """`pointer` alone if all lanes agree or are `contiguous`; otherwise each lane adds its element of `offsets`."""

    pointer: str
    contiguous: bool = False
    offsets: Term | None = None


class Buffers:
    def __init__(self, values: Values) -> None:
        self.v, self.f, self.op = values, values.f, values.op
        self.pointers: dict[Buffer, str] = {}
        self.per_lane: dict[Buffer, tuple[str, int]] = {}  # the operator and the width
        self._stacks: dict[tuple[Buffer, int], tuple[str, str]] = {}  # where the memory and the capacity are

    def base(self, buffer: Buffer) -> str:
        if buffer.role is Role.MEMO and buffer not in self.pointers:
            memory = f"[{buffer.static_size} x {type_name(memory_type(buffer.dtype))}]"
            self.pointers[buffer] = self.f.module.add_global("memo", f"internal global {memory} zeroinitializer")
        if buffer not in self.pointers:
            entry, layout = self.f.at_entry, self.v.layout
            in_scratch = buffer.role is Role.SCRATCH
            offset = layout.scratch_offset if in_scratch else layout.offset(buffer)
            pointer = entry(f"load ptr, ptr {entry(f'getelementptr i8, ptr {self.v.args}, i64 {offset}')}")
            self.pointers[buffer] = (
                entry(f"getelementptr i8, ptr {pointer}, i64 {layout.offset(buffer)}") if in_scratch else pointer
            )
        return self.pointers[buffer]

    def step(self, pointer: str, buffer: Buffer, offset: Term, width: int = 1) -> str:
        element = type_name(memory_type(buffer.dtype))
        unit = element if width == 1 else f"[{width} x {element}]"
        return self.f.pure(f"getelementptr {unit}, ptr {pointer}, {offset}")

    def address(self, access: Stmt, *, first_lane: bool = False) -> Address:
        """Constant parts of the indices are added last, so that neighbouring accesses share the rest."""
        v, op, buffer = self.v, self.op, access.target
        stride = 0 if v.uniformity is None else memory_stride(access, v.uniformity)
        width = self.per_lane[buffer][1] if buffer in self.per_lane else 1
        narrow = _reach(buffer) < 2**31
        pointer, fixed, offsets = self.base(buffer), 0, None
        for index, static, step in zip(access.indices, element_strides(buffer), self._steps(buffer), strict=True):
            moving, shift = self._split(index)
            fixed += shift * (static or 0)
            if static is None and shift:
                pointer = self.step(pointer, buffer, op("mul", step, shift))
            if moving is None:
                continue
            if first_lane or stride in (0, 1) or not v.varies(moving):
                pointer = self.step(pointer, buffer, op("mul", op.cast(v.scalar(moving), I64), step), width)
            else:
                lanes = op.cast(v.vector(moving), I32 if narrow else I64)
                term = op("mul", lanes, op.splat(step, v.width) if static is None else static)
                offsets = term if offsets is None else op("add", offsets, term)
        return Address(self.step(pointer, buffer, constant(fixed, I64), width), stride == 1, offsets)

    def _split(self, index: Value) -> tuple[Value | None, int]:
        if isinstance(index, Const):
            return None, index.value
        stmt = index.stmt
        if stmt is not None and stmt.op in ("add", "sub") and isinstance(stmt.args[1], Const):
            shift = stmt.args[1].value * (1 if stmt.op == "add" else -1)
            if abs(shift) < 2**16 and self.v.is_available(stmt.args[0]):
                return stmt.args[0], shift
        return index, 0

    def _steps(self, buffer: Buffer) -> Sequence[Term]:
        steps: list[Term] = []
        for axis, static in reversed(list(enumerate(element_strides(buffer)))):
            if static is None:
                extent = self.op.cast(self.v.scalar(buffer.shape[axis + 1]), I64)
            steps.insert(0, self.op("mul", steps[0], extent) if static is None else constant(static, I64))
        return steps

    # Memory that the kernel makes for itself

    def allocate(self, stmt: Stmt, width: int) -> None:
        """`width` is the number of lanes that will update a per-lane buffer."""
        buffer, f, op = stmt.target, self.f, self.op
        item, size = buffer.dtype.numpy.itemsize * width, buffer.static_size
        if size is not None and (size * item <= _LARGEST_ON_STACK or buffer.role is Role.PER_LANE):
            self.pointers[buffer] = f.stack_memory(size * item)
        else:
            total = constant(item, I64)
            for extent in buffer.shape:
                total = op("mul", total, op.cast(self.v.scalar(extent), I64))
            memory = self._reallocate(f.heap_slot(), op("add", total, 64), stmt.span)
            padding = op("and", op("neg", Term(f.get(f"ptrtoint ptr {memory} to i64"), I64)), 63)
            self.pointers[buffer] = f.get(f"getelementptr i8, ptr {memory}, {padding}")
        if buffer.role is Role.PER_LANE:
            self.per_lane[buffer] = (stmt.operator, width)
            self._fill(buffer, size or 0, constant(identity(stmt.operator, buffer.dtype), buffer.dtype, width))

    def _fill(self, buffer: Buffer, size: int, value: Term) -> None:
        def put(position: Term) -> None:
            self.v.write(self.step(self.pointers[buffer], buffer, position, value.width), value)

        def trip(state: list[Term]) -> list[Term]:
            put(state[0])
            return [self.op("add", state[0], 1)]

        if size > 16:
            self.f.loop([constant(0, I64)], lambda state: self.op("lt", state[0], size).name, trip)
        else:
            for position in range(size):
                put(constant(position, I64))

    def stack_slot(self, stmt: Stmt, width: int) -> str:
        """The address that a `save` or `fetch` means. A `save` grows the stack to hold it."""
        stack, f, op = stmt.target, self.f, self.op
        item = stack.dtype.numpy.itemsize * width
        position = op.cast(self.v.scalar(stmt.args[0]), I64)
        if (stack, width) not in self._stacks:
            fixed = stack.shape and (f.stack_memory((stack.static_size or 0) * item), "")
            self._stacks[stack, width] = fixed or (f.heap_slot(), f.stack_memory(8, "i64 0"))
        memory, capacity = self._stacks[stack, width]
        if stack.shape:
            return self.step(memory, stack, position, width)

        def grow() -> None:
            room = op("add", op("mul", position, 2), 64)
            self.v.write(capacity, room)
            self._reallocate(memory, op("mul", room, item), stmt.span)

        if stmt.op == "save":
            f.branch(op("ge", position, self.v.read(capacity, I64)).name, grow, weights=UNLIKELY)
        return self.step(f.get(f"load ptr, ptr {memory}"), stack, position, width)

    def _reallocate(self, slot: str, size: Term, span: Span | None) -> str:
        f = self.f
        memory = f.call("realloc", "ptr", f"ptr {f.get(f'load ptr, ptr {slot}')}", size)
        self.v.report_if(Term(f.get(f"icmp eq ptr {memory}, null"), BOOL), _OUT_OF_MEMORY, span)
        f.do(f"store ptr {memory}, ptr {slot}")
        return memory


def _reach(buffer: Buffer) -> float:
    """Twice a bound on any element's offset, which leaves room for the constant parts of indices."""
    extents = [extent.value if isinstance(extent, Const) else None for extent in buffer.shape]
    pairs = list(zip(extents, element_strides(buffer), strict=True))
    if any(extent is None or stride is None for extent, stride in pairs):
        return 2**31 - 1 if len(pairs) == 1 and buffer.role is Role.ARRAY else float("inf")
    return 2 * sum((extent or 0) * (stride or 0) for extent, stride in pairs)
