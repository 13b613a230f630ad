"""A file that holds a dump of the `ir` stage, held to all that the later passes assume of that stage."""

import codecs
import linecache
from collections.abc import Iterator
from pathlib import Path

from adcc.ir.diagnostics import CompileError, Diagnostic, Span
from adcc.ir.effects import STACK_ACCESSES
from adcc.ir.nodes import Block, Role, Stmt
from adcc.ir.ops import OPS
from adcc.ir.reader.kernels import HEADING, Listing, read_kernels
from adcc.ir.reader.lines import error, split_lines
from adcc.ir.rewrite import free_values
from adcc.ir.stages import parallel_loop
from adcc.ir.survey import Survey

_DUMP_AGAIN = "write the file with `adcc dump-ir FILE.py --stage ir`"
_LATER = STACK_ACCESSES | {"chunks", "lanes", "allocate", "atomic", "prefetch"}


def read_dump_file(path: Path) -> list[Listing]:
    try:
        data = path.read_bytes()
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell's `>` writes
        text = data.decode("utf-16" if is_wide else "utf-8")
    except OSError as failure:
        message = f"cannot read {path}: {failure.strerror}"
        raise CompileError(Diagnostic("bad-ir", message, None, "check its permissions")) from None
    except UnicodeDecodeError as failure:
        span = Span(str(path), data.count(b"\n", 0, failure.start) + 1)
        linecache.cache[span.file] = (0, None, [], span.file)
        raise error(span, "this file is not UTF-8", "save it as UTF-8") from None
    return read_dump(text, str(path))


def read_dump(text: str, file: str) -> list[Listing]:
    for number, line in enumerate(split_lines(text), 1):
        if (heading := HEADING.fullmatch(line)) and heading[1] not in ("ir", "multiversion"):
            message = f"this is a dump of `{heading[1]}`, and only one of the `ir` stage can be read"
            raise error(Span(file, number), message, _DUMP_AGAIN)
    listings = read_kernels(text, file)
    if not listings:
        raise error(Span(file, 1), "this file holds no kernel", _DUMP_AGAIN)
    for listing in listings:
        for stmt, message, remedy in (fault for stage in listing.kernel.stages for fault in _faults(stage)):
            raise error(listing.written_at[stmt], message, remedy)
    return listings


def _faults(stage: Block) -> Iterator[tuple[Stmt, str, str]]:
    for stmt in stage.walk():
        if stmt.op in _LATER or (stmt.buffer and stmt.buffer.role not in (Role.FIELD, Role.ARRAY, Role.SCRATCH)):
            yield stmt, f"this `{stmt.op}` belongs to a later stage than `ir`", _DUMP_AGAIN
        if stmt.apart.buffers:
            yield stmt, "`apart` belongs to a later stage than `ir`", _DUMP_AGAIN
        for inner in stmt.body.walk() if stmt.op == "custom" else ():
            if inner.op not in OPS and inner.op not in ("check", "custom"):
                yield inner, f"a derivative's rule cannot have a `{inner.op}`", "move it before the `custom`"
    for stmt in stage.stmts[:-1]:
        if stmt.op == "parallel":
            yield stmt, "a parallel loop must end its stage", "put what follows under a `stage N:` of its own"
    if loop := parallel_loop(stage):
        survey = Survey(stage)
        floats = {
            value.stmt for value in free_values(loop.body) if value.dtype.is_float and not survey.from_launch(value)
        }
        for stmt in stage.stmts[:-1]:
            if stmt in floats or (stmt.op not in OPS and stmt.op != "load"):
                remedy = "move it into the loop, or into a stage before this one"
                yield stmt, "only what the loop's ranges and conditions need may come before a parallel loop", remedy
