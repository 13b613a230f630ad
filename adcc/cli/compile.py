"""`adcc compile`."""

from __future__ import annotations

from pathlib import Path

import click

from adcc.cli.base import Command, Invocation
from adcc.cli.selecting import each_file, selection_options
from adcc.driver.outputs import check_writable
from adcc.driver.stages import kinds_named


@click.command("compile", cls=Command, short_help="Compile kernels and their adjoints for a C program.")
@click.option("--output", "-o", type=click.Path(), default="build/adcc", show_default=True, metavar="DIR")
@click.option("--emit", multiple=True, metavar="KINDS", help="Some of ll, o, h and s.  [default: ll,o,h]")
@click.option("--cpu", default="portable", show_default=True, metavar="NAME", help="Or native, or x86-64-v3, say.")
@selection_options
def compile_kernels(
    run: Invocation,
    output: str,
    emit: tuple[str, ...],
    cpu: str,
    kernels: tuple[str, ...],
    trace: bool,
    inputs: str | None,
    args: tuple[str, ...],
) -> None:
    """Compiles every kernel and its adjoint to an object file that needs no Python, with a C header and a manifest.

    The file is imported: its `__main__` block runs only with --trace.
    """
    from adcc.driver.export.bundle import MANIFEST, compile_file, prefixes, write_manifest
    from adcc.driver.given import read_given
    from adcc.driver.selection import Request
    from adcc.driver.targets import target_named

    folder, kinds, target, prefix = Path(output), kinds_named(emit), target_named(cpu), prefixes(run.files)
    request = Request(run.session, kernels, read_given(inputs, args), trace)
    check_writable(folder / MANIFEST)
    products = each_file(run, request, lambda file: compile_file(file, prefix[file], request, target, kinds))
    bundles = [bundle for bundle in products if bundle]
    written = [path for bundle in bundles for path in bundle.write(folder)]
    written += [write_manifest(folder, bundles, target)] if bundles else []
    for path in () if run.session.quiet else written:
        run.terminal.result(str(path))
