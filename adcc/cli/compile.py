"""`adcc compile`."""

from __future__ import annotations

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
    from adcc.driver.selection import Request


@click.command("compile", cls=Command, short_help="Compile kernels and their adjoints for a C program or a GPU.")
@click.option("--output", "-o", type=click.Path(), default="build/adcc", show_default=True, metavar="DIR")
@click.option("--emit", multiple=True, metavar="KINDS", help="Some of ll,o,h (the default) and s; or cu,ptx,cubin.")
@click.option("--cpu", default="portable", show_default=True, metavar="NAME", help="Or native, or x86-64-v3, say.")
@sm_option
@selection_options
def compile_kernels(
    run: Invocation,
    output: str,
    emit: tuple[str, ...],
    cpu: str,
    sm: int,
    kernels: tuple[str, ...],
    trace: bool,
    inputs: str | None,
    args: tuple[str, ...],
) -> None:
    """Compiles every kernel and its adjoint to an object file that needs no Python, with a C header and a manifest.

    With `--arch cuda` it writes CUDA C++, PTX and a cubin instead, and needs no GPU.

    The file is imported: its `__main__` block runs only with --trace.
    """
    from adcc.driver.export import bundle
    from adcc.driver.given import read_given
    from adcc.driver.selection import Request
    from adcc.driver.targets import target_named

    folder, arch = Path(output), run.session.arch or "cpu"
    kinds, target, prefix = kinds_named(emit, arch), target_named(cpu), bundle.prefixes(run.files)
    request = Request(run.session, kernels, read_given(inputs, args), trace)
    check_writable(folder / bundle.MANIFEST)
    if arch == "cuda":
        _compile_for_cuda(run, request, folder, prefix, sm, kinds, insists=bool(emit))
        return
    products = each_file(run, request, lambda file: bundle.compile_file(file, prefix[file], request, target, kinds))
    _write(run, folder, list(filter(None, products)), bundle.described(target))


def _compile_for_cuda(
    run: Invocation,
    request: Request,
    folder: Path,
    prefix: dict[Path, str],
    sm: int,
    kinds: list[str],
    *,
    insists: bool,
) -> None:
    """Without NVRTC there is still the source. That is an error only if `--emit` `insists` on more."""
    from adcc.compiler import nvrtc
    from adcc.driver.export import cuda

    if nvrtc.is_installed() or (insists and kinds != ["cu"]):
        nvrtc.check_architecture(sm)
    elif not insists:
        message, kinds = "only CUDA source is written, since NVIDIA's compiler, NVRTC, is not installed", ["cu"]
        run.terminal.diagnostic(Diagnostic("no-nvrtc", message, None, nvrtc.INSTALL, "warning"))
    products = each_file(run, request, lambda file: cuda.compile_file(file, prefix[file], request, sm, kinds))
    bundles = list(filter(None, products))
    for bundle in bundles:
        if rows := cuda.usage_rows(bundle):
            run.terminal.note(f"{bundle.entry['source']}, for sm_{sm}:\n{table(cuda.USAGE_HEADINGS, rows, left=2)}\n")
    _write(run, folder, bundles, cuda.target(sm))


def _write(run: Invocation, folder: Path, bundles: list[Bundle], machine: dict[str, Any]) -> None:
    from adcc.driver.export.bundle import write_manifest

    written = [path for bundle in bundles for path in bundle.write(folder)]
    written += [write_manifest(folder, bundles, run.session.arch or "cpu", machine)] if bundles else []
    for path in () if run.session.quiet else written:
        run.terminal.result(str(path))
