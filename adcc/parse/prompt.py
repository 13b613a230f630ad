"""The source of a function that was typed at Python's prompt, which keeps it only in readline's history."""

import itertools
import linecache
import sys
from collections.abc import Iterator
from types import CodeType

_MOST_LINES = 2000
_numbers = itertools.count(1)


def typed_file(code: CodeType) -> str | None:
    """The name under which `linecache` now has the statement that defined it, if that can be found."""
    readline = sys.modules.get("readline")
    end = readline.get_current_history_length() if readline else 0
    lines = [f"{readline.get_history_item(k + 1)}\n" for k in range(max(end - _MOST_LINES, 0), end) if readline]
    starts = [k for k, line in enumerate(lines) if line[0] not in " \t\n"]
    for start in reversed(starts):
        first = lines[start + code.co_firstlineno - 1 :][:1]
        if not (first and first[0].lstrip().startswith(("@", "def "))):
            continue
        for stop in [*(k for k in starts if k > start), len(lines)]:
            if (found := _compiled(lines[start:stop])) and any(_is_same(code, other) for other in _within(found)):
                name = f"<prompt {next(_numbers)}>"
                linecache.cache[name] = 0, None, lines[start:stop], name
                return name
    return None


def _compiled(lines: list[str]) -> CodeType | None:
    try:
        return compile("".join(lines), "<stdin>", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return None


def _within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _within(inner)


def _is_same(code: CodeType, other: CodeType) -> bool:
    """The history leaves out a line that repeats the one before, so the text alone cannot be trusted."""

    def facts(one: CodeType) -> list[object]:
        constants = [[repr(c) for c in part.co_consts if not isinstance(c, CodeType)] for part in _within(one)]
        return [
            one.co_firstlineno,
            constants,
            *((p.co_name, p.co_names, p.co_varnames, len(p.co_code)) for p in _within(one)),
        ]

    return facts(code) == facts(other)
