"""An offloaded kernel as CUDA C++: a struct of arguments, and a `__global__` function for each task."""

import functools
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from adcc.emit.abi import SLOT, Layout, ReportSite
from adcc.emit.cuda.expressions import type_name
from adcc.emit.cuda.lines import Lines
from adcc.emit.cuda.names import Names, comment
from adcc.emit.cuda.statements import Statements
from adcc.ir.effects import WRITES
from adcc.ir.nodes import Buffer, Role
from adcc.ir.rewrite import free_values
from adcc.offload.cuda.tasks import DeviceKernel, Task

# These mirror prelude.cuh.
LAUNCH = struct.Struct("=5Q")  # the reports' address, the turn, the first site, the arena and its size
REPORT_HEADER_SLOTS, FAILURE_SLOTS, NOTE_SLOTS = 5, 1 << 16, 1 << 20
END_OF_LOG = 2**64 - 1

_CHANNELS = ("value", "grad", "dual", "grad_dual")


class Module(NamedTuple):
    """Each function takes one `struct`: `LAUNCH`, the kernel's block of arguments, then `temporaries` addresses."""

    definitions: str
    struct: str
    functions: dict[Task, str]
    sites: list[tuple[Task, ReportSite]]
    temporaries: int

    @property
    def text(self) -> str:
        return source_file([self])


def source_file(modules: Sequence[Module]) -> str:
    return "\n".join([support_text("prelude.cuh"), *(module.definitions for module in modules)])


@functools.cache
def support_text(name: str) -> str:
    return Path(__file__).with_name(name).read_text()


def emit_cuda(device_kernel: DeviceKernel, symbol: str) -> Module:
    """Every name at the top level starts with `symbol`, which must be an identifier."""
    writer = _Writer(device_kernel, symbol)
    writer.arguments()
    functions = {task: f"{symbol}_{number}" for number, task in enumerate(device_kernel.tasks())}
    sites: list[tuple[Task, ReportSite]] = []
    for task, name in functions.items():
        writer.function(task, name)
        sites += [(task, site) for site in writer.sites[len(sites) :]]
    legend = [comment(f"site {k}: {site.message.level}: {site.message.template}") for k, (_, site) in enumerate(sites)]
    text = "\n".join([comment(f"==== {device_kernel.kernel.name}"), *legend, "", *writer.lines, ""])
    return Module(text, writer.struct, functions, sites, writer.temporaries)


class _Writer:
    def __init__(self, device_kernel: DeviceKernel, symbol: str) -> None:
        self.kernel, self.layout = device_kernel.kernel, Layout(device_kernel.kernel)
        self.struct = f"{symbol}_Args"
        self.sums = {buffer for task in device_kernel.tasks() for buffer in task.sums}
        self.temporaries = max((len(task.temporaries) for task in device_kernel.tasks()), default=0)
        stmts = device_kernel.flattened.walk()
        memos = dict.fromkeys(stmt.target for stmt in stmts if stmt.buffer and stmt.buffer.role is Role.MEMO)
        self.memos = {memo: f"{symbol}_memo{number}" for number, memo in enumerate(memos)}
        self.members = Names()
        self.sites: list[ReportSite] = []
        self.lines: list[str] = []

    def arguments(self) -> None:
        layout, name, out = self.layout, self.members.__getitem__, Lines()
        with out.braces(f"struct {self.struct}", "};"):
            out.plain("Launch launch;")
            for buffer in layout.fields + layout.arrays:
                out.plain(f"Channels<{type_name(buffer.dtype)}> {name(buffer)};")
            if layout.cells:
                out.plain(f"u64* scratch;  // {layout.scratch_bytes} bytes")
            for value in layout.inputs:
                out.plain(f"alignas(8) {type_name(value.dtype)} {name(value)};")
            if self.temporaries:
                out.plain(f"void* temporary[{self.temporaries}];")
        size = LAUNCH.size + struct.calcsize(layout.format) + SLOT * self.temporaries
        out.plain(f'static_assert(sizeof({self.struct}) == {size}, "the host packs this many bytes");')
        for memo, symbol in self.memos.items():
            out.plain(f"__device__ {type_name(memo.dtype)} {symbol}[{memo.static_size}];")
        self.lines += out.lines

    def function(self, task: Task, symbol: str) -> None:
        out, names = Lines(), Names(self.members)
        out.plain("")
        out.span = next((stmt.span for stmt in reversed(task.body.stmts) if stmt.span), self.kernel.span)
        head = f'extern "C" __global__ void __launch_bounds__({task.threads}) {symbol}(const {self.struct} args)'
        with out.braces(head):
            self.unpack(task, out, names)
            out.plain("if (is_cancelled(args.launch)) return;")
            Statements(task, out, names, self.sites, self.sums).body()
        self.lines += out.lines

    def unpack(self, task: Task, out: Lines, names: Names) -> None:
        stmts = [stmt for stmt in task.walk() if stmt.buffer]
        written = {stmt.buffer for stmt in stmts if stmt.op in WRITES}
        written.update(reduction.partials for reduction in task.reductions)
        buffers = dict.fromkeys([*(stmt.target for stmt in stmts), *task.temporaries])
        for buffer in buffers:
            element = f"Sum<{buffer.dtype}>" if buffer in self.sums else type_name(buffer.dtype)
            pointer = f"{'const ' * (buffer not in written)}{element}*"
            if address := self.address(buffer, task, pointer):
                out.plain(f"{pointer} __restrict__ {names[buffer]} = {address};")
        extents = [extent for buffer in buffers for extent in buffer.shape[1:]]
        used = {*(value for part in (task.body, *task.epilogue) for value in free_values(part)), *extents}
        for value in self.layout.inputs:
            if value in used:
                out.plain(f"const {type_name(value.dtype)} {names[value]} = args.{names[value]};")

    def address(self, buffer: Buffer, task: Task, pointer: str) -> str | None:
        if buffer.role in (Role.FIELD, Role.ARRAY):
            return f"args.{self.members[buffer.root]}.{_CHANNELS[buffer.channel]}"
        if buffer.role is Role.SCRATCH:
            return f"({pointer})(args.scratch + {self.layout.offset(buffer) // SLOT})"
        if buffer.role is Role.TEMPORARY:
            return f"({pointer})args.temporary[{task.temporaries.index(buffer)}]"
        return self.memos.get(buffer)
