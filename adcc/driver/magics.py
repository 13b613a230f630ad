"""Turns a notebook's cell into plain Python, line for line."""

import ast
import re
import warnings

_TIMERS = frozenset({"time", "timeit", "prun", "capture"})  # their code runs, once
_CARRIED_OUT = frozenset({"cd", "env", "set_env", "run"})  # by the stand-in for IPython's shell
_WRITERS = frozenset({"writefile", "file"})
# These change only how a notebook looks, or install what must be there already.
_HARMLESS = frozenset(
    {"matplotlib", "config", "load_ext", "reload_ext", "autoreload", "aimport", "precision", "xmode", "pdb"}
    | {"pip", "pip3", "conda", "mamba", "uv", "pwd", "ls", "who", "whos", "pinfo", "pinfo2"}
    | {"html", "HTML", "markdown", "latex", "svg", "javascript", "js"}
)

_CELL_MAGIC = re.compile(r"\s*%%(\w+)\s*(.*)")
_ESCAPE = re.compile(r"(?P<target>[\w.,()\[\] ]+=\s*)?(?P<sign>%(?=\w)|!+(?!=))\s*(?P<name>\S*)\s*(?P<rest>.*)")
_WITHOUT_PERCENT = re.compile(r"(pip|conda|cd|ls) +[^\s=(]")
_HELP = re.compile(r"\?\??[\w.*%]*|[%\w.*\[\]]+\?\??")
_OPTIONS = re.compile(r"(-[nrplsTD] *[^\s-]\S*\s*|--?[a-z][a-z-]*(\s+|$))*")


def as_python(source: list[str]) -> tuple[list[str], dict[int, str]]:
    """As many lines as were given, and by index those whose omission the user should hear of, with what they are."""
    indent = next((_indent(line) for line in source if line.strip()), "")
    lines, skipped = [line.removeprefix(indent) for line in source], dict[int, str]()
    for index, line in enumerate(lines):
        if magic := _CELL_MAGIC.fullmatch(line):
            name, rest = magic.groups()
            if name not in _TIMERS:
                python = [f"# {line}" for line in lines]
                if name in _WRITERS:
                    body = "".join(f"{line}\n" for line in source[index + 1 :])
                    python[index] = f"get_ipython().run_cell_magic('writefile', {rest!r}, {body!r})"
                return python, {} if name in _HARMLESS | _WRITERS else {index: f"this `%%{name}` cell"}
            operand = _without_options(rest)
            if name == "capture" and operand.isidentifier():
                lines[index] = f"{operand} = get_ipython().captured"
            else:
                lines[index] = operand if name == "timeit" else f"# {line}"
        elif line.strip() and not line.lstrip().startswith("#"):
            break
    # Only what Python refuses is IPython's, so a `%` or a `!` in a string or between brackets is left alone.
    while (refused := _first_refused(lines)) is not None and _rewrite(lines, refused, skipped):
        pass
    return lines, skipped


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


def _without_options(text: str) -> str:
    return _OPTIONS.sub("", text, count=1)


def _first_refused(lines: list[str]) -> int | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse("\n".join(lines))
    except SyntaxError as failure:
        return min(failure.lineno, len(lines)) - 1 if failure.lineno else None
    except ValueError:  # not text; compiling the cell reports it
        pass
    return None


def _rewrite(lines: list[str], index: int, skipped: dict[int, str]) -> bool:
    """Whether the line was IPython's."""
    first = last = index
    while first and lines[first - 1].endswith("\\"):
        first -= 1
    while last + 1 < len(lines) and lines[last].endswith("\\"):
        last += 1
    text = " ".join(line.removesuffix("\\").strip() for line in lines[first : last + 1])
    if escape := _ESCAPE.fullmatch("%" * bool(_WITHOUT_PERCENT.match(text)) + text):
        target, sign, name, rest = escape.groups("")
        if sign == "%" and name in _TIMERS:
            python = target + (_without_options(rest) or "None")
        elif sign == "%" and name in _CARRIED_OUT:
            python = f"{target}get_ipython().run_line_magic({name!r}, {rest!r})"
        else:
            python = f"{target}[]  # {text}" if target else f"pass  # {text}"
            if target or not (name in _HARMLESS or _HELP.fullmatch(text)):
                skipped[first] = f"`%{name}`" if sign == "%" else "this shell command"
    elif _HELP.fullmatch(text):
        python = f"pass  # {text}"
    else:
        return False
    lines[first : last + 1] = [_indent(lines[first]) + python, *[""] * (last - first)]
    return True
