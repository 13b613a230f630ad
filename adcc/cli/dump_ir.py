"""`adcc dump-ir`."""

from __future__ import annotations

import click

from adcc.cli.base import Command, Invocation
from adcc.cli.selecting import each_file, selection_options, sm_option
from adcc.driver.stages import STAGES, stages_named


@click.command("dump-ir", cls=Command, short_help="Print kernels at one stage of the compiler.")
@click.option("--stage", type=click.Choice([*STAGES, "all"]), default="ir", show_default=True)
@click.option("--cpu", default="native", show_default=True, metavar="NAME", help="Or portable, or x86-64-v3, say.")
@sm_option
@selection_options
def dump_ir(
    run: Invocation,
    stage: str,
    cpu: str,
    sm: int,
    kernels: tuple[str, ...],
    trace: bool,
    inputs: str | None,
    args: tuple[str, ...],
) -> None:
    """Prints each kernel as it is after one stage of the compiler, with your names and line numbers.

    The file is imported: its `__main__` block runs only with --trace.
    """
    from adcc.compiler import nvrtc
    from adcc.driver.dump import dump_file
    from adcc.driver.given import read_given
    from adcc.driver.selection import Request
    from adcc.driver.targets import target_named

    stages, arch = stages_named(stage, run.session.arch)
    target = sm if arch == "cuda" else target_named(cpu)
    if "ptx" in stages:
        nvrtc.check_architecture(sm)
    request = Request(run.session, kernels, read_given(inputs, args), trace)
    for sections in each_file(run, request, lambda file: dump_file(file, request, stages, target)):
        for section in sections:
            run.terminal.result(section)
