"""`adcc dump-ir`."""

import click

from adcc.cli.base import Command, Invocation
from adcc.cli.selecting import each_file, selection_options, sm_option
from adcc.driver.stages import STAGES, stages_named


@click.command("dump-ir", cls=Command, short_help="Print kernels at one stage of the compiler.")
@click.option("--stage", type=click.Choice([*STAGES, "all"]), default="ir", show_default=True)
@click.option("--after", metavar="PASS", help="Print the IR after this pass, in place of a stage.")
@click.option("--list-passes", is_flag=True, help="Print the names of the passes for --arch, in order.")
@click.option("--cpu", default="native", show_default=True, metavar="NAME", help="Or portable, or x86-64-v3, say.")
@sm_option
@selection_options
def dump_ir(
    run: Invocation,
    stage: str,
    after: str | None,
    list_passes: bool,
    cpu: str,
    sm: int,
    kernels: tuple[str, ...],
    trace: bool,
    inputs: str | None,
    args: tuple[str, ...],
) -> None:
    """Prints each kernel as it is after one stage of the compiler, with your names and line numbers.

    The file is imported: its `__main__` block runs only with --trace. A FILE.ir is read as a dump of the `ir`
    stage, from which the compiler goes on.
    """
    from adcc.compiler import nvrtc
    from adcc.compiler.passes import PASSES
    from adcc.driver.dump import arch_with_pass, dump_file
    from adcc.driver.given import read_given
    from adcc.driver.selection import Request
    from adcc.driver.targets import target_named

    if list_passes:
        run.terminal.result("\n".join(PASSES[run.session.arch or "cpu"]))
        return
    source_of = click.get_current_context().get_parameter_source
    is_stage_typed = source_of("stage") is click.core.ParameterSource.COMMANDLINE
    if is_stage_typed and source_of("after") is source_of("stage"):
        raise click.UsageError("give either --stage or --after")
    if after is None or is_stage_typed:
        stages, arch = stages_named(stage, run.session.arch)
    else:
        stages, arch = [after], arch_with_pass(after, run.session.arch)
    target = sm if arch == "cuda" else target_named(cpu)
    if "ptx" in stages:
        nvrtc.check_architecture(sm)
    request = Request(run.session, kernels, read_given(inputs, args), trace)
    for sections in each_file(run, request, lambda file: dump_file(file, request, stages, target)):
        for section in sections:
            run.terminal.result(section)
