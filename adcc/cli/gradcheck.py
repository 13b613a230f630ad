"""`adcc gradcheck`."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click
from click.core import ParameterSource

from adcc.check.ignoring import settle
from adcc.check.report import Check, Report, from_diagnostic
from adcc.cli.base import Command, Invocation, input_options, kernel_option
from adcc.cli.gradcheck_formats import FORMATS
from adcc.cli.gradcheck_terminal import ProgressBar, show_check, summary
from adcc.cli.ignoring import ignore_option
from adcc.driver.failures import BAD_INPUT, FOUND_ERROR, bad_input
from adcc.driver.isolation import send_progress
from adcc.driver.outputs import check_writable, write_atomically
from adcc.driver.project import imports_adcc

if TYPE_CHECKING:
    from adcc.check.script import Request

_PROGRESS_SECONDS = 0.1


class _Number(click.FloatRange):
    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        return number if math.isfinite(number) else self.fail(f"{value} is not a finite number", param, ctx)


def _read_tapes(ctx: click.Context, param: click.Parameter, text: str) -> int | None:
    if not re.fullmatch(r"all|[1-9]\d*", text, re.ASCII):
        raise click.BadParameter("give a positive number, or `all`")
    return None if text == "all" else int(text)


def _read_shard(ctx: click.Context, param: click.Parameter, text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text, re.ASCII)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter("give I/N, where I counts from 1 to N, as in `2/4`")
    return int(match[1]), int(match[2])


@click.command(cls=Command, short_help="Verify gradients, and name the line at fault.")
@kernel_option("Check this kernel by itself, not the file's tape.")
@click.option("--wrt", multiple=True, metavar="NAME", help="Check only this input.")
@click.option(
    "--tapes", default="1", callback=_read_tapes, metavar="N|all", help="How many gradients to check.  [default: 1]"
)
@click.option("--eps", type=_Number(0, min_open=True), default=1e-6, show_default=True, help="The first step to try.")
@click.option("--atol", type=_Number(0), help="Absolute tolerance.  [default: follows scale and noise]")
@click.option("--rtol", type=_Number(0), help="Relative tolerance.  [default: follows scale and noise]")
@click.option("--nondet-tol", type=_Number(0), default=0.0, show_default=True, help="How far results may vary.")
@click.option("--repeats", type=click.IntRange(1), default=3, show_default=True, help="Backward runs to compare.")
@click.option(
    "--seed", type=click.IntRange(0), default=0, show_default=True, help="For directions and generated inputs."
)
@click.option("--order", type=click.IntRange(1, 2), default=1, help="2 also checks Hessian-vector products.")
@click.option("--full", is_flag=True, help="Check every entry, however large the input.")
@click.option("--target", type=click.Choice(["taichi"]), help="Also report what Taichi 1.7 would get wrong.")
@ignore_option
@click.option("--strict", is_flag=True, help="Fail on a warning or an inconclusive check too.")
@click.option("--format", "form", type=click.Choice(["text", *FORMATS]), default="text", help="What goes to stdout.")
@click.option("--report", type=click.Path(), metavar="FILE.html", help="Also write a page with charts.")
@click.option("--shard", default="1/1", callback=_read_shard, metavar="I/N", help="Check every Nth file, from the Ith.")
@click.option("--if-present", is_flag=True, help="Run only files that import adcc or taichi; having none is fine.")
@input_options
def gradcheck(
    run: Invocation,
    kernels: Sequence[str],
    wrt: Sequence[str],
    tapes: int | None,
    strict: bool,
    form: str,
    report: str | None,
    shard: tuple[int, int],
    if_present: bool,
    inputs: str | None,
    args: Sequence[str],
    **numerics: Any,
) -> None:
    """Verify gradients, and name the line at fault.

    Runs each file, and checks the first gradient of its Tape, hand-made chain, torch.autograd.Function or bridged
    function. With none, or with --kernel, checks single kernels, on their first launch's arguments or generated ones.
    """
    files = [file for file in run.files if not if_present or imports_adcc(file)][shard[0] - 1 :: shard[1]]
    if report:
        check_writable(report)
    from adcc.check.options import CheckOptions
    from adcc.check.script import Request
    from adcc.driver.given import read_given

    options = CheckOptions(plots=bool(report), on_gpu=run.session.arch == "cuda", **numerics)
    request = Request(options, read_given(inputs, args, options.seed), kernels, wrt, tapes)
    if options.target and click.get_current_context().get_parameter_source("tapes") is ParameterSource.DEFAULT:
        # In Taichi, captured values and leftovers go wrong only the second time round.
        request = replace(request, tapes=2, stops_at_failure=True)
    result, began = Report([], strict), time.perf_counter()
    for file in files:
        result.checks += _check_file(run, file, request, shows=form == "text")
    if not if_present:
        _refuse_nothing_to_do(run, result, kernels, is_sharded=shard[1] > 1)
    run.terminal.result(summary(result, time.perf_counter() - began) if form == "text" else FORMATS[form](result))
    if report:
        from adcc.cli.gradcheck_html import page

        write_atomically(report, page(result))
        run.terminal.note(f"wrote {report}")
    run.raise_status(0 if result.ok else FOUND_ERROR)


def _check_file(run: Invocation, file: Path, request: Request, *, shows: bool) -> list[Check]:
    from adcc.check.script import FileChecker

    checks: list[Check] = []
    unfinished: list[_Stage] = []
    with ProgressBar(str(file), enabled=not run.session.quiet) as bar:

        def receive(message: Check | _Stage) -> None:
            unfinished[:] = [message] if isinstance(message, _Stage) else []
            if isinstance(message, _Stage):
                if bar.enabled:
                    bar.update(f"{message.check.target}: {message.label}", message.done, message.total)
                return
            bar.close()
            checks.append(message)
            run.raise_status(BAD_INPUT if message.status == "error" else 0)
            if shows:
                show_check(message, quiet=run.session.quiet)

        def job() -> None:
            FileChecker(file, run.session, request, send_progress, _Throttle()).run()

        outcome = run.isolated(file, job, on_progress=receive)
        for check, label, *_ in unfinished[:]:
            check.give_up(f"it was stopped at this stage: {label}")
            receive(settle(check, request.options.ignore))
    run.value_of(outcome)
    if outcome.failure:
        checks.append(Check(str(file), "script", "error", [from_diagnostic(outcome.failure.diagnostic)]))
    elif not checks:
        run.terminal.detail(f"{file} has nothing to check")
    return checks


def _refuse_nothing_to_do(run: Invocation, result: Report, kernels: Sequence[str], *, is_sharded: bool) -> None:
    """A shard may have nothing to do, since its files are not the user's choice."""
    if is_sharded or any(check.target == "script" for check in result.checks):
        return
    checked = [check.target.removeprefix("kernel ") for check in result.checks]
    missing = [name for name in kernels if not any(_may_be(name, target) for target in checked)]
    unguessed = [found for found in result.findings if found.kind == "needs-input"]
    if missing:
        failure = bad_input("unknown-name", f"there is no kernel `{missing[0]}`", "check the name after `--kernel`")
    elif len(unguessed) == len(result.checks):
        remedy = unguessed[0].help if unguessed else "give a file that opens a Tape or defines a kernel"
        failure = bad_input("nothing-to-do", "there is nothing to check", remedy)
    else:
        return
    run.terminal.diagnostic(failure.diagnostic)
    run.raise_status(BAD_INPUT)
    result.checks.append(Check(str(run.files[0]), "script", "error", [from_diagnostic(failure.diagnostic)]))


def _may_be(name: str, target: str) -> bool:
    return name.rpartition(".")[2] == target.partition("#")[0].rpartition(".")[2] or name == target


class _Stage(NamedTuple):
    """How far a check has got, with what it has found so far."""

    check: Check
    label: str
    done: int
    total: int


class _Throttle:
    def __init__(self) -> None:
        self._due, self._sent = 0.0, (0, 0)

    def __call__(self, check: Check, label: str, done: int, total: int) -> None:
        now, found = time.monotonic(), (len(check.findings), len(check.inputs))
        if now >= self._due or found != self._sent or not done:
            self._due, self._sent = now + _PROGRESS_SECONDS, found
            send_progress(_Stage(check, label, done, total))
