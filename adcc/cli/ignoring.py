"""The `--ignore` option, which `gradcheck` and `run --sanitize` share."""

import click

from adcc.check.ignoring import KINDS

ignore_option = click.option(
    "--ignore", multiple=True, type=click.Choice(KINDS), metavar="KIND", help="Turn findings of this kind into notes."
)
