"""The C header of one file's exported functions."""

import os
import re
import textwrap
from collections.abc import Iterable, Sequence

from adcc._version import __version__
from adcc.driver.export.interface import Argument, Field, Function, Interface
from adcc.ir.nodes import Buffer, Const
from adcc.ir.types import DType

_WIDTH = 120
_C_TYPES = {"u1": "bool", "f16": "uint16_t", "f32": "float", "f64": "double"}

_ON_THE_CPU = """
Link with the object file and -lm. Every function returns 0 on success, 1 after an error such as an index out of
bounds, and 2 if adcc_interrupted was set."""
_ON_CUDA = """
Compile the .cu file with nvcc --fmad=false, and link with it. Functions only queue work on the context's stream. They
return 0, or 1 if CUDA refused some; errors in kernels come from the next wait. Fields and arrays lie on the GPU."""
_MEMORY = """
You own all memory. No two fields or arrays may overlap, arrays are in C order, and an f16 is passed as its bits."""

_CONTEXT = """\
/* A context serves one thread at a time, on the device that was current at its opening. The stream is a cudaStream_t.
   Waiting returns 1 if anything has failed since the last wait; the error is then CUDA's message, or JSON text with a
   kernel's message and line. Results that come through pointers are there after the wait. */
struct CUstream_st;
typedef struct {prefix}_context {prefix}_context;
{prefix}_context *{prefix}_open(struct CUstream_st *stream);
int32_t {prefix}_wait({prefix}_context *context);
const char *{prefix}_error(const {prefix}_context *context);
void {prefix}_close({prefix}_context *context);"""

_RUNTIME = """\
/* The object has weak, serial definitions of these. Define adcc_parallel to run chunks on threads: it returns the
   largest status, and results do not depend on the order. adcc_report gets each error, warning and print; `site` is
   JSON text with the message and the line, which the default keeps in adcc_last_report. */
int32_t adcc_parallel(int32_t (*task)(void *env, int64_t chunk), void *env, int64_t chunks);
void adcc_report(const void *args, const char *site, const void *values);
extern const char *adcc_last_report;
extern volatile int32_t adcc_interrupted;"""

_CONTRACTS = {
    "forward": "The kernel `{name}`, from {place}.",
    "adjoint": "The adjoint of `{name}`. Call it with the values that the kernel left. It adds to the gradients.",
    "adjoint-from-start": (
        "The adjoint of `{name}`, which overwrites values that this needs. Call it with the values from BEFORE the"
        " kernel ran: it runs the kernel again, carries the gradients back, and restores those values."
    ),
}


def c_type(dtype: DType) -> str:
    return _C_TYPES.get(dtype.name) or f"{'u' * (not dtype.is_signed)}int{dtype.bits}_t"


def header(interface: Interface, source: str, machine: str, more: Sequence[str] = ()) -> str:
    """With `more` declarations after those of the kernels."""
    guard = f"ADCC_{interface.prefix}_H"
    made = f"Made by adcc {__version__} from {os.path.basename(source)}, for {machine}."
    parts = [
        comment(made + (_ON_CUDA if interface.context else _ON_THE_CPU) + _MEMORY),
        f"#ifndef {guard}\n#define {guard}",
        "#include <stdbool.h>\n#include <stdint.h>",
        '#ifdef __cplusplus\nextern "C" {\n#endif',
        *map(_layout, interface.fields.values()),
        *([_struct(interface)] if interface.fields else []),
        *([_CONTEXT.format(prefix=interface.prefix)] if interface.context else []),
        *(_declaration(interface, function) for function in interface.functions),
        *more,
        *([] if interface.context else [_RUNTIME]),
        "#ifdef __cplusplus\n}\n#endif\n\n#endif",
    ]
    return "\n\n".join(parts) + "\n"


def prototype(interface: Interface, function: Function) -> str:
    return signature(interface, function.symbol, bool(function.fields), map(_parameter, function.arguments))


def signature(interface: Interface, symbol: str, takes_fields: bool, own: Iterable[str]) -> str:
    first = [f"{interface.context} *context"] * bool(interface.context)
    first += [f"const {interface.struct} *fields"] * takes_fields
    return f"int32_t {symbol}({', '.join([*first, *own]) or 'void'})"


def _parameter(argument: Argument) -> str:
    qualifier = "const " * (argument.is_pointer and not argument.is_written)
    return f"{qualifier}{c_type(argument.dtype)} {'*' * argument.is_pointer}{argument.name}"


def comment(text: str) -> str:
    """No name in it can end the comment, start another, or make a trigraph."""
    safe = re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", " ".join(text.split()))
    safe = safe.encode("ascii", "backslashreplace").decode()
    return (
        textwrap.fill(safe, _WIDTH - 3, initial_indent="/* ", subsequent_indent="   ", break_long_words=False) + " */"
    )


def _layout(field: Field) -> str:
    buffer = field.buffer
    text = f"`{field.name}`: {buffer.dtype}"
    if field.shape:
        text += f", shape {field.shape}, strides {list(field.strides)} in elements"
    if buffer.element_rank:
        text += f"; the last {'axis is' if buffer.element_rank == 1 else 'two axes are'} the component"
    if any(buffer.offset):
        text += f"; index 0 here is {list(buffer.offset)} in the kernels"
    lines = [comment(text + "."), f"#define {field.size_macro} {field.size}"]
    if field.shape:
        indices = ", ".join(f"int64_t i{axis}" for axis in range(len(field.shape)))
        position = " + ".join(f"i{axis}" + f" * {stride}" * (stride != 1) for axis, stride in enumerate(field.strides))
        lines.append(f"static inline int64_t {field.index_function}({indices}) {{ return {position}; }}")
    return "\n".join(lines)


def _struct(interface: Interface) -> str:
    members = [
        f"    {c_type(field.buffer.dtype)} *{member}; /* {field.size_macro} elements */"
        for field in interface.fields.values()
        for _, member in sorted(field.members.items())
    ]
    remark = comment("A gradient has the layout of its field. Only the members that a function uses need to be set.")
    return "\n".join([remark, f"typedef struct {interface.struct} {{", *members, f"}} {interface.struct};"])


def _declaration(interface: Interface, function: Function) -> str:
    span = function.compiled.kernel._source.definition
    place = f"{os.path.basename(span.file)}:{span.line}"
    sentences = [_CONTRACTS[function.direction].format(name=function.compiled.name, place=place)]
    if function.fields:
        sentences.append(f"Uses the fields {', '.join(function.fields.values())}.")
    for argument in function.arguments:
        source = argument.source
        if isinstance(source, Buffer) and source.element_rank and not source.channel:
            element = [axis.value for axis in source.shape[-source.element_rank :] if isinstance(axis, Const)]
            sentences.append(f"`{argument.name}` has the further axes {element}.")
        elif argument.kind == "seed":
            sentences.append(f"`{argument.name}` selects the random numbers; the kernel and its adjoint need the same.")
    text = prototype(interface, function)
    if len(text) >= _WIDTH:
        text = text.replace("(", "(\n    ").replace(", ", ",\n    ")
    return f"{comment(' '.join(sentences))}\n{text};"
