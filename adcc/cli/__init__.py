"""The `adcc` command: options in, text out. Commands import the heavy modules only when they run."""

import click

from adcc._version import __version__
from adcc.cli.base import Group
from adcc.cli.compile import compile_kernels
from adcc.cli.doctor import doctor
from adcc.cli.dump_ir import dump_ir
from adcc.cli.gradcheck import gradcheck
from adcc.cli.run import run_file

main = Group(
    "adcc",
    help="A compiler and gradient verifier for differentiable kernels.\n\nLoading a kernel file runs it.",
    epilog="Exit status: 0 fine, 1 a check found an error, 2 bad usage or input, 3 a bug in adcc.",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    commands=[compile_kernels, doctor, dump_ir, gradcheck, run_file],
)
click.version_option(__version__, "--version", message="adcc %(version)s")(main)
