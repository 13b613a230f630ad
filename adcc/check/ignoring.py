"""`--ignore KIND` and `# adcc: ignore[KIND]`, which turn findings into notes. Nothing here imports the compiler."""

import linecache
import re
from collections.abc import Collection
from dataclasses import replace

from adcc.check.report import Check, Finding

KINDS = (
    "wrong-gradient", "not-reentrant", "nondeterministic", "race", "out-of-bounds", "non-finite", "cut-gradient",
    "nonsmooth", "ill-conditioned", "zero-gradient", "not-portable",
)  # fmt: skip
_COMMENT = re.compile(r"#.*\badcc:\s*ignore\[([^\]]*)\]")
_LEVELS = ("error", "warning", "note")


def is_ignored(found: Finding, kinds: Collection[str]) -> bool:
    """A comment counts on the finding's line, and on the comments and decorators just above it."""
    if found.kind in kinds or found._span is None:
        return found.kind in kinds
    file, number = found._span.file, found._span.line
    lines = [linecache.getline(file, number)]
    while (above := linecache.getline(file, number := number - 1)).lstrip().startswith(("#", "@")):
        lines.append(above)
    return any(found.kind in re.split(r"[\s,]+", match[1]) for match in map(_COMMENT.search, lines) if match)


def settle(check: Check, kinds: Collection[str]) -> Check:
    """Keeps one finding of a kind for each line, the gravest first, and gives the check its status."""
    distinct: dict[object, Finding] = {}
    for found in check.findings:
        marked = replace(found, level="note") if is_ignored(found, kinds) else found
        distinct.setdefault((marked._key, marked.level), marked)
    check.findings = sorted(distinct.values(), key=lambda found: _LEVELS.index(found.level))
    if check.status != "error" and any(found.level == "error" for found in check.findings):
        check.status = "fail"
    return check
