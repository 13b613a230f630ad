"""`[tool.adcc]` as defaults for click's options."""

from typing import Any

import click

from adcc.driver.failures import nearest
from adcc.driver.project import Project
from adcc.ir.diagnostics import shown


def defaults_for(ctx: click.Context, project: Project) -> dict[str, Any]:
    """A key applies to every command that has that option; in `[tool.adcc.COMMAND]`, to that command alone."""
    group, name = ctx.find_root().command, ctx.command.name
    commands = group.commands if isinstance(group, click.Group) else {str(name): ctx.command}
    options = {key: _options(command) for key, command in commands.items()}
    _refuse_unknown(project, project.table, [*(key for own in options.values() for key in own), *commands, "paths"])
    for key in commands.keys() & project.table.keys():
        if not isinstance(project.table[key], dict):
            raise project.error(key, f"`{key}` must be a table", f"write `[tool.adcc.{key}]`")
        _refuse_unknown(project, project.table[key], list(options[key]))
    own = options[str(name)]
    values = project.table | project.table.get(str(name), {})
    return {str(own[key].name): _checked(ctx, project, key, own[key], values[key]) for key in values if key in own}


def _options(command: click.Command) -> dict[str, click.Option]:
    options = [param for param in command.params if isinstance(param, click.Option) and param.expose_value]
    return {flag[2:]: option for option in options for flag in option.opts if flag.startswith("--")}


def _refuse_unknown(project: Project, table: dict[str, Any], known: list[str]) -> None:
    for key in table:
        if key not in known:
            raise project.error(key, f"adcc has no option `{key}`", nearest(key, known, "remove it"))


def _checked(ctx: click.Context, project: Project, key: str, option: click.Option, value: Any) -> Any:
    """The value as it would be typed, so that it passes the very same checks."""
    items = value if option.multiple and isinstance(value, list) else [value]
    remedy = f"give what `--{key}` takes; see `adcc {ctx.command.name} --help`"
    if option.is_flag and not isinstance(value, bool):
        raise project.error(key, f"`{key}` cannot be {shown(value)}", "write `true` or `false`")
    if any(isinstance(item, (list, dict)) or (isinstance(item, bool) and not option.is_flag) for item in items):
        raise project.error(key, f"`{key}` cannot be {shown(value)}", remedy)
    if option.is_flag:
        return value
    texts = [project.locate(str(item)) if isinstance(option.type, click.Path) else str(item) for item in items]
    try:
        for text in texts:
            option.type.convert(text, option, ctx)
    except click.BadParameter as failure:
        raise project.error(key, f"bad `{key}`: {failure.message}", remedy) from None
    return texts if option.multiple else texts[0]
