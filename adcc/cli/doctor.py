"""adcc doctor"""

import click


@click.command("doctor", short_help="Show versions, the CPU, CUDA's status and the cache.")
def doctor() -> None:
    """Shows what adcc finds on this machine. Include it when you report a bug."""
    from adcc.driver.health import examine

    for subject, finding in examine():
        click.echo(f"{subject:12}{finding}")
