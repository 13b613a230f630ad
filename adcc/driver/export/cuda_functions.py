"""The exported functions as C++: each packs its arguments into a block, and calls the launchers of a kernel."""

import struct
from collections.abc import Sequence

from adcc.compiler.footprint import BoxOf
from adcc.compiler.stage_order import forward_sweep
from adcc.driver.export.header import prototype
from adcc.driver.export.interface import Function, Interface
from adcc.emit.abi import SLOT
from adcc.ir.nodes import Buffer, Const, Role
from adcc.runtime.memory import reach

_ALIGNMENT = 256


def definition(interface: Interface, function: Function, stages: Sequence[Sequence[str]]) -> list[str]:
    """`stages` has the launchers of each of the function's variants."""
    # Users' names could hide ours.
    arguments = [argument._replace(name=f"a{number}") for number, argument in enumerate(function.arguments)]
    function = Function(function.symbol, function.direction, function.compiled, arguments, function.fields)
    body = ["Host& host = *context;", *_Wrapper(function, interface.members, stages).lines(), "return host.has_failed;"]
    return ["", f'extern "C" {prototype(interface, function)} {{', *(f"  {line}" for line in body), "}"]


class _Wrapper:
    def __init__(self, function: Function, members: list[str], stages: Sequence[Sequence[str]]) -> None:
        self.function, self.stages, self.program = function, stages, function.compiled.program
        self.layout = layout = self.program.layout
        self.passed = {argument.source: argument.name for argument in function.arguments}
        self.block = ["0"] * (struct.calcsize(layout.format) // SLOT)
        for buffer, member in function.fields.items():
            self.block[layout.offset(buffer) // SLOT] = f"member(fields, {members.index(member)})"
        for source, name in self.passed.items():
            if not isinstance(source, Buffer):
                self.block[layout.input_offset(source) // SLOT] = f"word({name})"
            elif source.role is Role.ARRAY:
                self.block[layout.offset(source) // SLOT] = f"u64({name})"
        if layout.cells:
            self.block[layout.scratch_offset // SLOT] = "cells"
        self.work: list[str] = []
        self.places = ["const u64 save0 = 0;"]

    def lines(self) -> list[str]:
        size, arguments = self.layout.scratch_bytes, self.function.arguments
        start = [f"const u64 cells = host.reserve(host.cells, {size});", f"host.clear(cells, {size});"] * bool(size)
        start.append(f"const Words block = {{{', '.join(self.block)}}};")
        end = []
        for name, kind, source, _ in arguments:
            if kind == "result-grad" and isinstance(source, Buffer):
                start.append(f"host.move({self._address(source)}, 0, word({name}), sizeof {name}, {{}});")
            elif kind == "result" and isinstance(source, Buffer):
                end.append(f"host.copy(u64({name}), {self._address(source)}, sizeof *{name});")
        if self.function.direction != "adjoint-from-start":
            return [*start, *(f"{stage}(host, block);" for stage in self.stages[0]), *end]
        way_back = list(forward_sweep(self.program.footprint(frozenset()).stages, self))[::-1]
        room = [*self.places, f"const u64 saves = host.reserve(host.saves, save{len(self.places) - 1});"]
        return [*start, *(room if self.places[1:] else []), *self.work, *way_back]

    # A `Sweep`, with whole copies of the buffers that each stage writes

    def stage(self, number: int) -> list[str]:
        forward, adjoint = self.stages
        self.work.append(f"{forward[number]}(host, block);")
        return [f"{adjoint[-1 - number]}(host, block);"]

    def need(self, buffer: int, box_of: BoxOf) -> list[str]:
        return []

    def save(self, buffer: int, box_of: BoxOf) -> list[str]:
        saved, place = self.program.pipeline.staged.buffers[buffer], f"save{len(self.places) - 1}"
        address, size = self._address(saved), self._bytes(saved)
        self.places.append(f"const u64 save{len(self.places)} = {place} + ({size} / {_ALIGNMENT} + 1) * {_ALIGNMENT};")
        self.work.append(f"host.copy(saves + {place}, {address}, {size});")
        return [f"host.copy({address}, saves + {place}, {size});"]

    save_needed = save

    def _address(self, buffer: Buffer) -> str:
        offset = self.layout.offset(buffer)
        return f"cells + {offset}" if buffer.role is Role.SCRATCH else self.block[offset // SLOT]

    def _bytes(self, buffer: Buffer) -> str:
        if buffer.role is Role.FIELD:
            values = self.program.fields[buffer].values
            return f"{reach(values.shape, values.strides, values.itemsize)}ull"
        extents = (str(extent.value) if isinstance(extent, Const) else self.passed[extent] for extent in buffer.shape)
        return " * ".join([f"{buffer.dtype.numpy.itemsize}ull", *extents])
