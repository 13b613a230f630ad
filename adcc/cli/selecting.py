"""What `compile` and `dump-ir` share: the options that pick and specialise kernels, and the loop over files."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from adcc.cli.base import Invocation, input_options, kernel_option
from adcc.driver.failures import BAD_INPUT

if TYPE_CHECKING:
    from adcc.driver.selection import Census, Request

T = TypeVar("T")


def selection_options(callback: Callable[..., Any]) -> Callable[..., Any]:
    """Gives `kernels`, `inputs`, `args` and `trace`."""
    purpose = "Run the script to the end of its first tape, to learn templates and shapes."
    trace = click.option("--trace", is_flag=True, help=purpose)
    return kernel_option("Only this kernel; may be repeated.")(trace(input_options(callback)))


def sm_option(callback: Callable[..., Any]) -> Callable[..., Any]:
    """Gives `sm`, a number."""

    def read(ctx: click.Context, param: click.Parameter, text: str) -> int:
        match = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)", text, re.ASCII)
        if not match:
            raise click.BadParameter("give a compute capability, such as 80 or 90")
        return int(match[1] + match[2])

    purpose = "The GPU's compute capability, for CUDA."
    return click.option("--sm", default="80", callback=read, show_default=True, metavar="NN", help=purpose)(callback)


def each_file(run: Invocation, request: Request, job: Callable[[Path], tuple[Census, T]]) -> Iterator[T]:
    """Reports each file's errors as it comes, and at the end what none of them had."""
    from adcc.driver.selection import Census

    total = Census()
    for file in run.files:
        if result := run.value_of(run.isolated(file, functools.partial(job, file))):
            census, product = result
            for error in census.errors:
                run.terminal.diagnostic(error)
                run.raise_status(BAD_INPUT)
            total.add(census)
            yield product
    for warning in total.conclude(request) if not run.status else ():
        run.terminal.diagnostic(warning)
