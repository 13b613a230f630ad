"""A program that runs an exported simulation on the recorded inputs, in C or for CUDA."""

import itertools
import textwrap
from collections.abc import Iterator

import numpy as np

from adcc.driver.export.header import c_type, comment
from adcc.driver.export.interface import Field
from adcc.driver.export.tape.simulation import Simulation
from adcc.emit.cuda.names import string
from adcc.ir.nodes import GRAD
from adcc.ir.types import F16

_LEAST_GAP = 16  # zeros between two stretches of listed values

_SHARED = """\
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
{includes}
#include "{prefix}.h"

static void require(bool holds, const char *what) {{
    if (holds) return;
    fprintf(stderr, "error: %s\\n", what ? what : "the simulation failed");
    exit(1);
}}
{memory}
/* Each run is a start and a count of the listed values. All other elements are zero. */
static inline void put_runs(void *field, size_t item, const void *values, const size_t *runs) {{
    for (const char *next = (const char *)values; runs[1]; next += item * runs[1], runs += 2)
        copy((char *)field + item * runs[0], next, item * runs[1]);
}}

static inline double number(const char *at, size_t item) {{
    union {{ double f64; float f32; uint16_t f16; }} as;
    memcpy(&as, at, item);
    if (item != 2) return item == 8 ? as.f64 : as.f32;
    const int exponent = as.f16 >> 10 & 31, fraction = as.f16 & 1023;
    const double size = ldexp(fraction | (exponent ? 1024 : 0), (exponent ? exponent : 1) - 25);
    return (as.f16 >> 15 ? -1 : 1) * (exponent < 31 ? size : fraction ? NAN : INFINITY);
}}

/* Of a field's floats, its one element or else its norm. Padding stays zero. */
static inline double measure(const void *field, size_t item, size_t count, bool is_norm) {{
    char *contents = (char *)malloc(item * count);
    require(contents, "out of memory");
    copy(contents, field, item * count);
    double result = is_norm ? 0 : number(contents, item);
    for (size_t k = 0; is_norm && k < count; k++) result = hypot(result, number(contents + item * k, item));
    free(contents);
    return result;
}}
"""
_HOST_MEMORY = """
static void *zeros(size_t bytes) {
    void *memory = calloc(bytes + 1, 1);
    require(memory, "out of memory");
    return memory;
}

static void copy(void *to, const void *from, size_t bytes) { memcpy(to, from, bytes); }
"""
_DEVICE_MEMORY = """
static void check(cudaError_t outcome) { require(outcome == cudaSuccess, cudaGetErrorString(outcome)); }

static void *zeros(size_t bytes) {
    void *memory;
    check(cudaMalloc(&memory, bytes + 8));
    check(cudaMemset(memory, 0, bytes));
    return memory;
}

static void copy(void *to, const void *from, size_t bytes) { check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault)); }
"""


def example(simulation: Simulation, name: str) -> str:
    interface = simulation.interface
    prefix, on_cuda = interface.prefix, bool(interface.context)
    build = f"nvcc --fmad=false {name} {prefix}.cu" if on_cuda else f"cc {name} {prefix}.o -lm"
    parts = {"includes": "#include <cuda_runtime.h>\n" * on_cuda, "memory": _DEVICE_MEMORY if on_cuda else _HOST_MEMORY}
    lines = [comment(f"Runs the simulation on the values that the script had. Build it with: {build}")]
    lines.append(_SHARED.format(prefix=prefix, **parts))
    main = [f"{interface.struct} fields;"]
    for field in interface.fields.values():
        kind = c_type(field.buffer.dtype)
        for member in field.members.values():
            main.append(f"fields.{member} = ({kind} *)zeros(sizeof({kind}) * {field.size_macro});")
            if (values := simulation.starts.get(member)) is not None and (runs := _runs(values)):
                numbers = (text for start, stop in runs for text in _literals(values[start:stop]))
                counts = (str(number) for start, stop in [*runs, (0, 0)] for number in (start, stop - start))
                lines += [_array(kind, f"values_of_{member}", numbers), _array("size_t", f"runs_of_{member}", counts)]
                main.append(f"put_runs(fields.{member}, sizeof({kind}), values_of_{member}, runs_of_{member});")
    main += [f"void *workspace = zeros({simulation.gradient.workspace_macro});", "", *_calls(simulation), ""]
    if loss := interface.fields.get(simulation.loss):
        main.append(f'printf("loss: %.17g\\n", {_measure(loss, 0)});' if 0 in loss.members else 'puts("loss: 0");')
    for field in map(interface.fields.__getitem__, simulation.inputs):
        main.append(f'printf("norm of %s.grad: %.17g\\n", {string(field.name)}, {_measure(field, GRAD)});')
    return "\n".join([*lines, "int main(void) {", textwrap.indent("\n".join([*main, "return 0;"]), "    "), "}", ""])


def _calls(simulation: Simulation) -> list[str]:
    prefix, gradient = simulation.interface.prefix, simulation.gradient.symbol
    if not simulation.interface.context:
        return [f"const int32_t status = {gradient}(&fields, workspace);", "require(!status, adcc_last_report);"]
    return [
        "cudaStream_t stream;",
        "check(cudaStreamCreate(&stream));",
        f"{prefix}_context *context = {prefix}_open(stream);",
        'require(context, "out of memory");',
        f"{gradient}(context, &fields, workspace);",
        f"const int32_t status = {prefix}_wait(context);",
        f"require(!status, {prefix}_error(context));",
        f"{prefix}_close(context);",
    ]


def _measure(field: Field, channel: int) -> str:
    member = f"fields.{field.members[channel]}"
    return f"measure({member}, sizeof *{member}, {field.size_macro}, {'true' if channel else 'false'})"


def _runs(values: np.ndarray) -> list[tuple[int, int]]:
    listed = np.flatnonzero(values.view(f"u{values.itemsize}"))
    stretches = np.split(listed, np.flatnonzero(np.diff(listed) > _LEAST_GAP) + 1)
    return [(int(stretch[0]), int(stretch[-1]) + 1) for stretch in stretches if stretch.size]


def _literals(values: np.ndarray) -> Iterator[str]:
    if values.dtype.kind == "f" and values.dtype != F16.numpy:
        words = {"nan": "NAN", "inf": "INFINITY", "-inf": "-INFINITY"}
        return (words.get(text) or text + "f" * (values.itemsize == 4) for text in map(str, values))
    integers = (values.view(np.uint16) if values.dtype.kind == "f" else values).tolist()
    return ("INT64_MIN" if n == -(2**63) else str(int(n)) + "u" * (n >= 2**63) for n in integers)


def _array(kind: str, name: str, items: Iterator[str]) -> str:
    rows = iter(lambda: ", ".join(itertools.islice(items, 5)), "")
    return f"static const {kind} {name}[] = {{\n" + "".join(f"    {row},\n" for row in rows) + "};\n"
