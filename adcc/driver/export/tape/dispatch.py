"""Makes one loop of a sequence that has no period, as a schedule of checkpoints has none.

Nodes that differ only in their numbers share their code. Tables say which comes when, and with which numbers.
"""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

from adcc.driver.export.tape.loops import Binary, Counter, Formula, Item, Loop, Table

_LEAST_NODES = 48
_ADDED_DEPTH = 2  # the loop over all nodes, and one of no or one trip


def dispatched(nodes: list[Item | Loop]) -> list[Item | Loop]:
    groups: dict[Hashable, list[Item | Loop]] = {}
    numbers: dict[Hashable, int] = {}
    choices, turns = [], []
    for node in nodes:
        group = groups.setdefault(shape := _shape(node), [])
        choices.append(numbers.setdefault(shape, len(numbers)))
        turns.append(len(group))
        group.append(node)
    if len(nodes) < max(_LEAST_NODES, 1.5 * len(groups)):
        return nodes
    choice, turn = Table(tuple(choices), Counter(0)), Table(tuple(turns), Counter(0))
    cases = (Loop(Binary("equal", choice, k), [_merged(group, turn)]) for k, group in enumerate(groups.values()))
    return [Loop(len(nodes), list(cases))]


def _shape(tree: Any) -> Hashable:
    match tree:
        case Loop(_, body):
            return Loop, *map(_shape, body)
        case Item(key, words):
            return Item, key, *map(_shape, words)
        case Binary(op, a, b):
            return op, _shape(a), _shape(b)
        case Table(_, position):
            return Table, _shape(position)
    return tree if isinstance(tree, Counter) else None


def _merged(trees: Sequence[Any], turn: Formula) -> Any:
    """What stands for each of these trees of one shape in its `turn`."""

    def parts(lists: Sequence[Sequence[Any]]) -> list[Any]:
        return [_merged(column, turn) for column in zip(*lists, strict=True)]

    match first := trees[0]:
        case Loop():
            return Loop(_merged([loop.trips for loop in trees], turn), parts([loop.body for loop in trees]))
        case Item():
            return Item(first.key, parts([item.words for item in trees]))
        case Binary():
            return Binary(first.op, *parts([binary[1:] for binary in trees]))
        case Counter():
            return Counter(first.depth + _ADDED_DEPTH)
        case Table():
            distinct = list(dict.fromkeys(table.numbers for table in trees))
            starts = dict(zip(distinct, itertools.accumulate(map(len, distinct), initial=0), strict=False))
            start, position = parts([(starts[table.numbers], table.position) for table in trees])
            return Table(tuple(itertools.chain(*distinct)), Binary("add", start, position))
    return first if len(set(trees)) == 1 else Table(tuple(trees), turn)
