"""`adcc compile`."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from adcc.cli.base import Command, Invocation
from adcc.cli.selecting import each_file, selection_options, sm_option
from adcc.cli.terminal import table
from adcc.driver.outputs import check_writable
from adcc.driver.stages import kinds_named
from adcc.ir.diagnostics import Diagnostic

if TYPE_CHECKING:
    from adcc.driver.export.bundle import Bundle


@click.command("compile", cls=Command, short_help="Compile kernels and their adjoints for a C program or a GPU.")
@click.option("--output", "-o", type=click.Path(), default="build/adcc", show_default=True, metavar="DIR")
@click.option("--emit", multiple=True, metavar="KINDS", help="Some of ll,o,h,s,so; for CUDA, of cu,h,ptx,cubin,so.")
@click.option("--tape", is_flag=True, help="Export the whole simulation in the script's first tape, and its gradient.")
@click.option("--cpu", default="portable", show_default=True, metavar="NAME", help="Or native, or x86-64-v3, say.")
@sm_option
@selection_options
def compile_kernels(
    run: Invocation,
    output: str,
    emit: tuple[str, ...],
    tape: bool,
    cpu: str,
    sm: int,
    kernels: tuple[str, ...],
    trace: bool,
    inputs: str | None,
    args: tuple[str, ...],
) -> None:
    """Compiles every kernel and its adjoint to an object file that needs no Python, with a C header and a manifest.

    With `--arch cuda` it writes CUDA C++ with launchers, PTX and a cubin instead, and needs no GPU.

    The file is imported: its `__main__` block runs only with --trace or --tape.
    """
    from adcc.driver.export import bundle, cuda, libraries
    from adcc.driver.export.tape.bundle import compile_tape
    from adcc.driver.given import read_given
    from adcc.driver.selection import Request
    from adcc.driver.targets import target_named

    if tape and (kernels or inputs or args):
        raise click.UsageError("--tape takes all from the script: leave out --kernel, --arg and --inputs")
    folder, arch = Path(output), run.session.arch or "cpu"
    kinds, processor, prefix = kinds_named(emit, arch), target_named(cpu), bundle.prefixes(run.files)
    request = Request(run.session, kernels, read_given(inputs, args), trace)
    check_writable(folder / bundle.MANIFEST)
    if "so" in kinds:
        libraries.find_linker(arch)
    if arch == "cuda":
        kinds = _kinds_for_cuda(run, sm, kinds, insists=bool(emit))
    target: Any = sm if arch == "cuda" else processor
    if tape:
        job = partial(compile_tape, session=run.session, target=target, kinds=kinds, is_alone=len(run.files) == 1)
        products = [run.value_of(run.isolated(file, partial(job, file, prefix[file]))) for file in run.files]
    else:
        compile_file = cuda.compile_file if arch == "cuda" else bundle.compile_file
        products = list(each_file(run, request, lambda file: compile_file(file, prefix[file], request, target, kinds)))
    bundles = list(filter(None, products))
    for one in bundles if arch == "cuda" else ():
        if rows := cuda.usage_rows(one):
            run.terminal.note(f"{one.entry['source']}, for sm_{sm}:\n{table(cuda.USAGE_HEADINGS, rows, left=2)}\n")
    _write(run, folder, bundles, cuda.target(sm) if arch == "cuda" else bundle.described(processor))


def _kinds_for_cuda(run: Invocation, sm: int, kinds: list[str], *, insists: bool) -> list[str]:
    """Without NVRTC there is still the source. That is an error only if `--emit` `insists` on more."""
    from adcc.compiler import nvrtc

    if nvrtc.is_installed() or (insists and {"ptx", "cubin"} & set(kinds)):
        nvrtc.check_architecture(sm)
    elif not insists:
        message = "only CUDA source is written, since NVIDIA's compiler, NVRTC, is not installed"
        run.terminal.diagnostic(Diagnostic("no-nvrtc", message, None, nvrtc.INSTALL, "warning"))
        return ["cu", "h"]
    return kinds


def _write(run: Invocation, folder: Path, bundles: list[Bundle], machine: dict[str, Any]) -> None:
    from adcc.driver.export.bundle import write_manifest

    written = [path for bundle in bundles for path in bundle.write(folder)]
    written += [write_manifest(folder, bundles, run.session.arch or "cpu", machine)] if bundles else []
    for path in () if run.session.quiet else written:
        run.terminal.result(str(path))
