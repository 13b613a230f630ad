"""What all commands share: options, defaults from pyproject.toml, running one job per file, and the exit status."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from adcc._version import __version__
from adcc.cli.defaults import defaults_for
from adcc.cli.terminal import Terminal
from adcc.driver.failures import FINE, INTERRUPTED, describe
from adcc.driver.isolation import Outcome, run_isolated
from adcc.driver.modules import find_module
from adcc.driver.notebook import is_notebook, read_notebook
from adcc.driver.project import Project, find_files, load_project
from adcc.driver.session import Session
from adcc.ir.diagnostics import AdccError
from adcc.runtime.sizes import parse_size

T = TypeVar("T")


class Invocation:
    """One run of a command. It exits with the highest status that it was given."""

    def __init__(self, session: Session, paths: Sequence[str], project: Project) -> None:
        self.session = session
        self.terminal = Terminal(quiet=session.quiet, verbose=session.verbose)
        self.status = FINE
        self._paths, self._project = paths, project

    @functools.cached_property
    def files(self) -> list[Path]:
        if self.session.module is not None:
            return [find_module(self.session.module)]
        return find_files(self._paths, self._project)

    def raise_status(self, status: int) -> None:
        self.status = max(self.status, status)

    def isolated(
        self,
        file: Path,
        job: Callable[[], T],
        *,
        on_progress: Callable[[Any], None] | None = None,
        stdout_to_stderr: bool = True,
    ) -> Outcome[T]:
        """Runs the job in a child process and shows its warnings. A failure is the caller's to report."""
        self.terminal.detail(f"loading {file}")
        if is_notebook(file):
            with contextlib.suppress(AdccError):  # the job reports it
                read_notebook(file)  # since this process shows the job's messages, with their cells and lines
        return run_isolated(
            job,
            label=str(file),
            on_warning=self.terminal.diagnostic,
            on_progress=on_progress,
            stdout_to_stderr=stdout_to_stderr,
            timeout=self.session.timeout,
        )

    def value_of(self, outcome: Outcome[T]) -> T | None:
        """Reports a failure, and counts it towards the exit status."""
        if outcome.failure:
            self.terminal.failure(outcome.failure)
            self.raise_status(outcome.failure.status)
        return outcome.value


class Group(click.Group):
    """Turns whatever a command raises into a message and an exit status."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        except KeyboardInterrupt:
            Terminal().note("interrupted")
            ctx.exit(INTERRUPTED)
        except Exception as error:
            failure = describe(error)
            Terminal().failure(failure)
            ctx.exit(failure.status)


class Command(click.Command):
    """Adds PATH, `-- ARGS` and the shared options. The callback gets an `Invocation`, then its own options."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params += _shared_parameters()
        click.version_option(__version__, "--version", message="adcc %(version)s")(self)

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- ARGS]"]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta["script_args"], args = tuple(args[end + 1 :]), args[:end]
        if not {*ctx.help_option_names, "--version"} & set(args):
            ctx.meta["project"] = load_project()
            ctx.default_map = defaults_for(ctx, ctx.meta["project"])
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> None:
        assert self.callback is not None
        own = dict(ctx.params, script_args=ctx.meta["script_args"])
        if own["paths"]:
            if ctx.get_parameter_source("module") is ParameterSource.COMMANDLINE:
                raise click.UsageError("give either PATH or -m; the module's own arguments go after `--`", ctx)
            own["module"] = None  # a path wins over `[tool.adcc]`
        session = Session(**{field.name: own.pop(field.name) for field in dataclasses.fields(Session)})
        invocation = Invocation(session, own.pop("paths"), ctx.meta["project"])
        self.callback(invocation, **own)
        ctx.exit(invocation.status)


def _shared_parameters() -> list[click.Parameter]:
    option, seconds = click.Option, click.FloatRange(0, min_open=True)
    return [
        click.Argument(["paths"], nargs=-1, type=click.Path(readable=False), metavar="[PATH]..."),
        option(["--module", "-m"], metavar="MODULE", help="In place of PATH: a module or package, as for python -m."),
        option(["--arch"], type=click.Choice(["cpu", "cuda"]), help="Overrides the file's ti.init."),
        option(["--threads"], type=click.IntRange(1), metavar="N", help="CPU threads.  [default: one per core]"),
        option(["--deterministic/--no-deterministic"], default=None, help="Same bits on every run, or float atomics."),
        option(["--bounds"], type=click.Choice(["error", "warn"]), help="What an index outside its axis does."),
        option(["--memory-limit"], type=parse_size, metavar="SIZE", help="What a tape may hold, such as 64MB."),
        option(["--timeout"], type=seconds, metavar="SECONDS", help="Give up on a file after this long."),
        option(["--quiet", "-q"], is_flag=True, help="Show only results and errors."),
        option(["--verbose", "-v"], is_flag=True, help="Say what is being done."),
    ]


def kernel_option(help: str) -> Callable[[T], T]:
    """Gives `kernels`, a tuple of names."""
    return click.option("--kernel", "-k", "kernels", multiple=True, metavar="K", help=help)  # type: ignore[return-value]


def input_options(callback: Callable[..., Any]) -> Callable[..., Any]:
    """Gives `inputs` and `args`, for `driver.given.read_given`."""
    forms = "a Python literal, @file.npy, shape:64x64, or a variable of the file"
    value = click.option("--arg", "args", multiple=True, metavar="NAME=VALUE", help=f"A parameter or field: {forms}.")
    file = click.option("--inputs", type=click.Path(), metavar="FILE.npz", help="Parameters and fields, by name.")
    return file(value(callback))
