"""The host's side of GPU kernels as C++, for programs without Python. `host.cuh` has what it calls."""

from collections.abc import Sequence

from adcc.emit.abi import SLOT, Layout, ReportSite
from adcc.emit.cuda.expressions import type_name
from adcc.emit.cuda.lines import Lines
from adcc.emit.cuda.module import Module, emit_cuda, source_file, support_text
from adcc.emit.cuda.names import Names, string
from adcc.emit.cuda.statements import Statements
from adcc.ir.nodes import const
from adcc.ir.types import I64
from adcc.offload.cuda.plans import plan
from adcc.offload.cuda.tasks import DeviceKernel, Task

CONTEXT_FUNCTIONS = ("open", "wait", "error", "close")

_CONTEXT = """\
struct {prefix}_context : Host {{}};

extern "C" {prefix}_context* {prefix}_open(cudaStream_t stream) {{
  auto context = ({prefix}_context*)calloc(1, sizeof({prefix}_context));
  if (context) context->open(stream, adcc_sites);
  return context;
}}
extern "C" int32_t {prefix}_wait({prefix}_context* context) {{ return context->wait(); }}
extern "C" const char* {prefix}_error(const {prefix}_context* context) {{ return context->error; }}
extern "C" void {prefix}_close({prefix}_context* context) {{
  if (context) context->close();
  free(context);
}}
"""


class Launchers:
    """One source file. Each stage of a kernel gets a function that takes a `Host` and the words of its block."""

    def __init__(self, prefix: str) -> None:
        self._prefix, self._names = prefix, Names()
        self._modules: list[Module] = []
        self._sites: list[ReportSite] = []
        self._out = Lines()

    def add(self, kernel: DeviceKernel, name: str) -> tuple[Module, list[str]]:
        """Returns the device's code, and the host's function for each stage."""
        symbol = f"adcc_{self._prefix}_{self._names.new(name)}"
        module, layout = emit_cuda(kernel, symbol), Layout(kernel.kernel)
        stages = [f"{symbol}_stage{number}" for number in range(len(kernel.stages))]
        for stage, tasks in zip(stages, kernel.stages, strict=True):
            with self._out.braces(f"static void {stage}(Host& host, Words block)"):
                self._stage(module, layout, tasks)
        self._modules.append(module)
        self._sites += [site for _, site in module.sites]
        return module, stages

    def text(self, functions: Sequence[str]) -> str:
        """With the lines of the exported `functions`, which NVRTC skips along with all else for the host."""
        sites = [f"  {{{string(site.encode().decode())}, {site.size // SLOT}}}," for site in self._sites]
        host = [
            "#ifndef __CUDACC_RTC__",
            '#line 1 "host code"',
            f"#define adcc_move adcc_{self._prefix}_move",
            support_text("move.cu"),
            support_text("host.cuh"),
            *["static const Site adcc_sites[] = {", *sites, "  {}};", ""],
            _CONTEXT.format(prefix=self._prefix),
            *self._out.lines,
            *functions,
            "#endif",
        ]
        return "\n".join([source_file(self._modules), *host, ""])

    def _stage(self, module: Module, layout: Layout, tasks: Sequence[Task]) -> None:
        out, names, planned = self._out, Names(), plan(tasks)
        for taken in ("host", "block", "temporaries"):
            names.new(taken)
        out.plain(f"{module.struct} args = {{}};")
        out.plain("memcpy((char*)&args + sizeof(Launch), block.begin(), sizeof(u64) * block.size());")
        arithmetic = Lines()
        values = Statements(Task(planned.arithmetic, const(1, I64), 1), arithmetic, names, [], set())
        for value in planned.inputs(layout.inputs):
            kind, slot = type_name(value.dtype), layout.input_offset(value) // SLOT
            out.plain(f"const {kind} {names[value]} = bit_cast<{kind}>(Bits<{kind}>(block.begin()[{slot}]));")
        values.block(planned.arithmetic)
        for line in (line for line in arithmetic.lines if not line.startswith("#")):
            out.plain(line)
        if any(step.offsets for step in planned.steps):
            out.plain(f"const u64 temporaries = host.reserve(host.temporaries, {values[planned.workspace]});")
        for step in planned.steps:
            with out.braces(f"if ({values[step.blocks]})"):
                for offset, size in step.cleared:
                    out.plain(f"host.clear(temporaries + ({values[offset]}), {values[size]});")
                if step.task.has_growing_stack:
                    out.plain("host.empty_arena();")
                for number, offset in enumerate(step.offsets):
                    out.plain(f"args.temporary[{number}] = (void*)(temporaries + ({values[offset]}));")
                grid = f"{values[step.blocks]}, {step.task.threads}"
                out.plain(f"host.launch({module.functions[step.task]}, {grid}, args, {len(self._sites)});")
