"""`adcc run`."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from adcc.check.ignoring import settle
from adcc.check.report import Check, Report
from adcc.cli.base import Command, Invocation, input_options
from adcc.cli.gradcheck_formats import FORMATS
from adcc.cli.gradcheck_terminal import show_check, summary
from adcc.cli.ignoring import ignore_option
from adcc.cli.terminal import table
from adcc.driver.failures import FOUND_ERROR, bad_input
from adcc.driver.isolation import Outcome, send_progress
from adcc.driver.outputs import check_writable

if TYPE_CHECKING:
    from adcc.driver.launch import Launched, LaunchRequest
    from adcc.driver.profile import Row

_PHASES = ("compile", "forward", "backward", "recompute")
_FOR_ONE_KERNEL = ("backward", "seed_grad", "output", "inputs", "args")


@click.command("run", cls=Command, short_help="Run a script, or one kernel forward and backward.")
@click.option("--profile", is_flag=True, help="Add a table of time and tape memory by kernel.")
@click.option("--sanitize", is_flag=True, help="Watch every launch for races, bad indices and the first NaN.")
@ignore_option
@click.option("--format", "form", type=click.Choice(["text", *FORMATS]), default="text", help="For --sanitize.")
@click.option("--kernel", "-k", metavar="K", help="Launch only this kernel.")
@click.option("--backward", is_flag=True, help="Run its adjoint too.")
@click.option("--seed-grad", multiple=True, metavar="NAME=VALUE", help="An output's gradient.  [default: 1]")
@click.option("--output", "-o", type=click.Path(), metavar="OUT.npz", help="Save NAME and NAME.grad.")
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="For generated inputs.  [default: 0]")
@input_options
def run_file(
    run: Invocation,
    profile: bool,
    sanitize: bool,
    ignore: tuple[str, ...],
    form: str,
    kernel: str | None,
    backward: bool,
    seed_grad: tuple[str, ...],
    output: str | None,
    seed: int,
    inputs: str | None,
    args: tuple[str, ...],
) -> None:
    """Runs a script to its end, and exits with its status. `import taichi` gives adcc.

    With --kernel, imports the file and launches that kernel on given or generated inputs.
    """
    source = click.get_current_context().get_parameter_source
    if kernel is None and all(source(name) is not ParameterSource.COMMANDLINE for name in _FOR_ONE_KERNEL):
        if sanitize:
            _sanitize_scripts(run, profile, ignore, form)
        else:
            _run_scripts(run, profile)
        return
    if sanitize and source("sanitize") is ParameterSource.COMMANDLINE:
        raise bad_input(
            "bad-usage", "`--sanitize` watches a whole script", "for one kernel, use `adcc gradcheck --kernel`"
        )
    from adcc.driver.given import parse_assignments, read_given
    from adcc.driver.launch import LaunchRequest

    if seed_grad and not backward:
        raise bad_input("bad-value", "`--seed-grad` sets where a backward pass starts", "add `--backward`")
    given, seeds = read_given(inputs, args, seed), parse_assignments(seed_grad, "--seed-grad")
    kernels = [] if kernel is None else [kernel]
    _run_kernel(
        run, LaunchRequest(run.session, kernels, given, backward=backward, seeds=seeds, profile=profile), output
    )


def _run_scripts(run: Invocation, profile: bool) -> None:
    from adcc.driver.execute import execute_file

    for file in run.files:
        if len(run.files) > 1:
            run.terminal.note(f"== {file}")
        job = functools.partial(execute_file, file, run.session, profile=profile)
        _conclude(run, file, run.isolated(file, job, stdout_to_stderr=False))


def _sanitize_scripts(run: Invocation, profile: bool, ignore: Sequence[str], form: str) -> None:
    from adcc.check.sanitize import sanitize_file

    if run.session.arch == "cuda":
        raise bad_input("bad-usage", "`--sanitize` watches launches on the CPU", "leave out `--arch cuda`")
    report, began = Report([]), time.perf_counter()
    for file in run.files:
        check = Check(str(file), "launches")
        job = functools.partial(sanitize_file, file, run.session, send_progress, profile=profile)
        outcome = run.isolated(file, job, on_progress=check.findings.append, stdout_to_stderr=form != "text")
        _conclude(run, file, outcome, shows_profile=form == "text")
        check.status = "error" if outcome.failure else "pass"
        report.checks.append(settle(check, ignore))
        if form == "text":
            show_check(check, quiet=run.session.quiet)
    run.terminal.result(summary(report, time.perf_counter() - began) if form == "text" else FORMATS[form](report))
    run.raise_status(FOUND_ERROR if any(found.level == "error" for found in report.findings) else 0)


def _conclude(run: Invocation, file: Path, outcome: Outcome[Any], *, shows_profile: bool = True) -> None:
    if failure := outcome.failure:
        if failure.diagnostic.code != "exited" or failure.script_status is None:
            run.terminal.failure(failure)
        run.raise_status(failure.status if failure.script_status is None else failure.script_status)
    elif executed := outcome.value:
        run.raise_status(executed.status)
        if executed.idle_kernels:
            run.terminal.note(f"note: {file} launched no kernel; `--kernel {executed.idle_kernels[0]}` launches one")
        if executed.profile is not None:
            (run.terminal.result if shows_profile else run.terminal.note)(_profile_table(executed.profile))


def _run_kernel(run: Invocation, request: LaunchRequest, output: str | None) -> None:
    from adcc.driver.launch import launch_in_file
    from adcc.driver.selection import Census

    if output is not None:
        check_writable(output)
    total, launches = Census(), list["Launched"]()
    for file in run.files:
        if result := run.value_of(run.isolated(file, functools.partial(launch_in_file, file, request))):
            total.add(result[0])
            launches += filter(None, [result[1]])
    if not launches and not run.status:
        total.refuse_unknown_kernels(request.kernels, "define it outside the `__main__` block")
        raise bad_input("nothing-to-do", "no kernels were found", "decorate a function with `@ti.kernel`")
    if output is not None and len(launches) > 1:
        files = " and ".join(str(launched.file) for launched in launches)
        raise bad_input("ambiguous", f"{files} each have such a kernel, and there is one output", "give one file")
    for launched in launches:
        run.terminal.result(_summary(launched, request.backward))
        if launched.profile is not None:
            run.terminal.result(_profile_table(launched.profile))
        if output is not None:
            launched.save(output)
            run.terminal.note(f"saved {output}")


def _summary(launched: Launched, backward: bool) -> str:
    scalars = ", ".join(f"{name}={value}" for name, value in launched.scalars.items())
    rows = [
        [one.name, one.dtype, "x".join(map(str, one.shape)) or "()", *([f"{x:.6g}" for x in one.statistics] or "---")]
        for one in launched.summaries()
    ]
    heading = f"{launched.file}: {launched.kernel}({scalars}) forward{' and backward' * backward}"
    return f"{heading}\n{table(['name', 'type', 'shape', 'min', 'mean', 'max'], rows, left=3)}"


def _profile_table(rows: Sequence[Row]) -> str:
    cells = [_profile_line(row.name, [row]) for row in rows] + [_profile_line("total", rows)]
    heading = ["kernel", "launches", "recomputed", *(f"{phase} ms" for phase in _PHASES), "tape memory"]
    return "\n" + table(heading, cells)


def _profile_line(name: str, rows: Sequence[Row]) -> list[str]:
    times = [sum(getattr(row, phase) for row in rows) for phase in _PHASES]
    launches, repeats = sum(row.launches for row in rows), sum(row.repeats for row in rows)
    size = sum(row.tape_bytes for row in rows)
    return [name, f"{launches:,}", f"{repeats:,}", *(f"{seconds * 1e3:,.2f}" for seconds in times), _size(size)]


def _size(count: float) -> str:
    power = sum(count >= 1000**power for power in (1, 2, 3))
    return f"{count / 1000**power:.{min(power, 1)}f} {('B', 'kB', 'MB', 'GB')[power]}"
