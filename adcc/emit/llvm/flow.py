"""Reads the control flow of a function's lines. Each is a label, or an instruction indented by two spaces."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

NAME = re.compile(r"%[\w.]+")
RETURN = "  ret i32 "
BRANCHES = ("  br ", "  switch ")
_TARGET = re.compile(r"label %([\w.]+)")

# Two places in the same run have code between them that is entered only at its start, and left only at its end or
# by returning.
Run = tuple[int, int]


def blocks_of(lines: Sequence[str]) -> list[str]:
    """For each line, the label of its block."""
    label = ""
    return [label := label if line[0] == " " else line[:-1] for line in lines]


def is_phi(line: str) -> bool:
    return " = phi " in line


def defined_by(line: str) -> str | None:
    return line[2 : line.index(" ", 2)] if line.startswith("  %") else None


def jumps(lines: Sequence[str]) -> Iterator[tuple[int, int]]:
    """The line of each branch, and that of a label which it may go to."""
    labels = {line[:-1]: number for number, line in enumerate(lines) if line[0] != " "}
    for number, line in enumerate(lines):
        if line.startswith(BRANCHES):
            yield from ((number, labels[target]) for target in _TARGET.findall(line))


def runs(lines: Sequence[str]) -> list[Run | None]:
    """For the place before each line, its run: the same jumps pass over all of a run. None where no call may go."""
    opening, closing = defaultdict(list), defaultdict(list)
    for jump, ends in enumerate(jumps(lines)):
        opening[min(ends)].append(jump)
        closing[max(ends)].append(jump)
    found: list[Run | None] = []
    begun, ended, count = [-1], set[int](), 0
    for number, line in enumerate(lines):
        found.append(None if line[0] != " " or is_phi(line) else (count, begun[-1]))
        if number in opening or number in closing:
            begun += opening[number]
            ended.update(closing[number])
            count += len(opening[number]) - len(closing[number])
            while begun[-1] in ended:
                begun.pop()
    return found


def innermost_loops(lines: Sequence[str]) -> list[int]:
    """For each line, the first line of the innermost loop around it, or -1."""
    back = [(head, source) for source, head in jumps(lines) if head < source]
    heads, ends = Counter(head for head, _ in back), Counter(source for _, source in back)
    found, inside = [], [-1]
    for number in range(len(lines)):
        inside += [number] * heads[number]
        found.append(inside[-1])
        del inside[len(inside) - ends[number] :]
    return found
