"""The exported functions as one LLVM module: typed wrappers, the kernels behind them, and a serial runtime."""

from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import Path

import llvmlite.binding as llvm

from adcc.compiler.footprint import BoxOf
from adcc.compiler.passes import Variant
from adcc.compiler.stage_order import forward_sweep
from adcc.driver.export.interface import Argument, Function, Interface
from adcc.emit.abi import FAILED, SLOT
from adcc.emit.llvm import text
from adcc.emit.llvm.module import stage_symbol
from adcc.emit.llvm.target import Target
from adcc.ir.nodes import Buffer, Const, Role
from adcc.ir.types import DType
from adcc.runtime.memory import reach

_RUNTIME = Path(__file__).with_name("runtime.ll")


def linked_module(interface: Interface, target: Target) -> str:
    wrappers = text.Module()
    for function in interface.functions:
        _Wrapper(wrappers, function, interface.members).write()
    return linked([wrappers.text(), *_kernels(interface, target)], {one.symbol for one in interface.functions})


def linked(parts: Sequence[str], exported: Container[str]) -> str:
    """Only those functions and the weak runtime are visible from outside."""
    with llvm.create_context() as context, llvm.parse_assembly(parts[0], context) as module:
        for part in parts[1:]:
            module.link_in(llvm.parse_assembly(part, context))
        for definition in (*module.functions, *module.global_variables):
            if not definition.is_declaration and definition.name not in exported:
                definition.linkage = "internal"
        module.link_in(llvm.parse_assembly(_RUNTIME.read_text(), context))
        return str(module)


def _kernels(interface: Interface, target: Target) -> Iterator[str]:
    wanted = {
        _inner_symbol(function, direction): (function.compiled.program.pipeline, Variant(direction))
        for function in interface.functions
        for direction in function.variants
    }
    for symbol, (pipeline, variant) in wanted.items():
        yield pipeline.llvm(variant, target, symbol)


def _inner_symbol(function: Function, direction: str) -> str:
    """The dots keep it apart from every C name, and the hexadecimal from that of another kernel."""
    name = function.compiled.name
    return f"adcc.{name if name.isascii() and name.isidentifier() else '.' + name.encode().hex()}.{direction}"


def _passed_as(dtype: DType) -> str:
    """C passes a boolean as a byte, and here an f16 as its bits."""
    return text.type_name(dtype) if dtype.is_float and dtype.bits > 16 else f"i{max(dtype.bits, 8)}"


class _Wrapper:
    """Packs C arguments into the block that a kernel takes."""

    def __init__(self, module: text.Module, function: Function, members: list[str]) -> None:
        self.function, self.members = function, members
        self.program = function.compiled.program
        self.layout = self.program.layout
        self.passed = {argument.source: self._typed(argument) for argument in function.arguments}
        self.f = text.Function(
            module, function.symbol, ", ".join([*["ptr %fields"] * bool(function.fields), *self.passed.values()])
        )
        self.block = self._zeroed(self.layout.header_bytes + SLOT * len(self.layout.inputs))
        self.scratch = self._zeroed(self.layout.scratch_bytes)

    def write(self) -> None:
        self._pack()
        if self.function.direction == "adjoint-from-start":
            for emit in reversed(list(forward_sweep(self.program.footprint(frozenset()).stages, self))):
                emit()
        else:
            self._call(_inner_symbol(self.function, *self.function.variants))
        for argument in self.function.arguments:
            if argument.kind == "result" and isinstance(argument.source, Buffer):
                self._copy(f"%arg.{argument.name}", self._address(argument.source), str(argument.dtype.numpy.itemsize))
        self.f.close()

    def _typed(self, argument: Argument) -> str:
        return f"{'ptr' if argument.is_pointer else _passed_as(argument.dtype)} %arg.{argument.name}"

    def _zeroed(self, size: int) -> str:
        return self.f.stack_memory(size + SLOT, f"[{size // SLOT + 1} x i64] zeroinitializer")

    def _at(self, base: str, offset: int | str) -> str:
        return self.f.get(f"getelementptr i8, ptr {base}, i64 {offset}")

    def _store(self, value: str, base: str, offset: int) -> None:
        self.f.do(f"store {value}, ptr {self._at(base, offset)}")

    def _pack(self) -> None:
        layout = self.layout
        for buffer, member in self.function.fields.items():
            pointer = self.f.get(f"load ptr, ptr {self._at('%fields', SLOT * self.members.index(member))}")
            self._store(f"ptr {pointer}", self.block, layout.offset(buffer))
        if layout.cells:
            self._store(f"ptr {self.scratch}", self.block, layout.scratch_offset)
        for argument in self.function.arguments:
            source = argument.source
            if not isinstance(source, Buffer):
                self._store(self.passed[source], self.block, layout.input_offset(source))
            elif argument.kind != "result":
                self._store(
                    self.passed[source], self.block if argument.is_pointer else self.scratch, layout.offset(source)
                )

    def _call(self, symbol: str) -> None:
        status = self.f.call(symbol, "i32", f"ptr {self.block}")
        self.f.leave_if(self.f.get(f"icmp ne i32 {status}, 0"), status)

    # A `Sweep`: what a tape does for one launch, but with whole copies of the buffers that each stage writes

    def stage(self, number: int) -> list[Callable[[], None]]:
        count = len(self.program.footprint(frozenset()).stages)
        self._call(stage_symbol(_inner_symbol(self.function, "forward"), number, count))
        return [lambda: self._call(stage_symbol(_inner_symbol(self.function, "adjoint"), count - 1 - number, count))]

    def need(self, buffer: int, box_of: BoxOf) -> list[Callable[[], None]]:
        return []

    def save(self, buffer: int, box_of: BoxOf) -> list[Callable[[], None]]:
        saved = self.program.pipeline.staged.buffers[buffer]
        f, address, size = self.f, self._address(saved), self._bytes(saved)
        copy = f.call("realloc", "ptr", "ptr null", f"i64 {f.get(f'add i64 {size}, 1')}")
        f.do(f"store ptr {copy}, ptr {f.heap_slot()}")
        f.leave_if(f.get(f"icmp eq ptr {copy}, null"), str(FAILED))
        self._copy(copy, address, size)
        return [lambda: self._copy(address, copy, size)]

    save_needed = save

    def _address(self, buffer: Buffer) -> str:
        if buffer.role is Role.SCRATCH:
            return self._at(self.scratch, self.layout.offset(buffer))
        return self.f.get(f"load ptr, ptr {self._at(self.block, self.layout.offset(buffer))}")

    def _bytes(self, buffer: Buffer) -> str:
        if buffer.role is Role.FIELD:
            values = self.program.fields[buffer].values
            return str(reach(values.shape, values.strides, values.itemsize))
        size = str(buffer.dtype.numpy.itemsize)
        for extent in buffer.shape:
            factor = extent.value if isinstance(extent, Const) else self.f.get(f"sext {self.passed[extent]} to i64")
            size = self.f.get(f"mul i64 {size}, {factor}")
        return size

    def _copy(self, to: str, source: str, size: str) -> None:
        self.f.call("llvm.memcpy.p0.p0.i64", "void", f"ptr {to}", f"ptr {source}", f"i64 {size}", "i1 false")
