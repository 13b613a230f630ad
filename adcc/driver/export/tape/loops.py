"""Rolls a sequence into nested loops, and gives each of its words as a formula in their counters."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

_MOST_BENDS = 8
_NEIGHBOURS = 4  # a period is sought among the distances from an item to so many later ones that are equal


class Counter(NamedTuple):
    """Of the loop at this depth, from 0."""

    depth: int


class Table(NamedTuple):
    numbers: tuple[int, ...]
    position: Formula

    @property
    def bits(self) -> int:
        """That each number needs."""
        return 8 * np.min_scalar_type(max(self.numbers)).itemsize


class Binary(NamedTuple):
    """On unsigned 64-bit words: "add", "mul", "div", "rem", "equal", or "excess", which is `max(a - b, 0)`."""

    op: str
    a: Formula
    b: Formula


Formula = int | Counter | Table | Binary


class Item(NamedTuple):
    key: Any
    words: list[Formula]


class Loop(NamedTuple):
    trips: Formula
    body: list[Item | Loop]


class _Repeat(NamedTuple):
    trips: int
    body: tuple[int, ...]


def roll(keys: Sequence[Hashable], words: Sequence[Sequence[int]]) -> list[Item | Loop]:
    """Items with equal keys have equally many words."""
    numbers: dict[Hashable, int] = {}
    tokens = np.array([numbers.setdefault((key,), len(numbers)) for key in keys], np.int64)
    while rolled := next(filter(None, (_rolled(tokens, period, numbers) for period in _periods(tokens))), None):
        tokens = np.array(rolled)
    meanings, lengths = list(numbers), list[int]()
    for meaning in meanings:
        lengths.append(meaning.trips * sum(lengths[k] for k in meaning.body) if type(meaning) is _Repeat else 1)

    def nodes(body: Sequence[int], positions: np.ndarray) -> Iterator[Item | Loop]:
        for token in body:
            if type(meaning := meanings[token]) is _Repeat:
                trips = np.arange(meaning.trips) * (lengths[token] // meaning.trips)
                yield Loop(meaning.trips, list(nodes(meaning.body, positions[..., None] + trips)))
            else:
                columns = np.array([words[k] for k in positions.flat], np.uint64).T
                yield Item(keys[positions.flat[0]], [_fitted(column.reshape(positions.shape)) for column in columns])
            positions = np.asarray(positions + lengths[token])

    return list(nodes(tokens.tolist(), np.array(0)))


def _periods(tokens: np.ndarray) -> list[int]:
    order = np.argsort(tokens, kind="stable")
    gaps = [(order[k:] - order[:-k])[tokens[order[k:]] == tokens[order[:-k]]] for k in range(1, _NEIGHBOURS + 1)]
    return np.unique(np.concatenate(gaps)).tolist()


def _rolled(tokens: np.ndarray, period: int, numbers: dict[Hashable, int]) -> list[int]:
    """With one token for each run of repeats, or empty if there is none."""
    edges = np.flatnonzero(np.diff(tokens[period:] == tokens[:-period], prepend=False, append=False)).reshape(-1, 2)
    least = max(period, 2)  # two equal items are no loop
    rolled, done = list[int](), 0
    for first, stop in edges[edges[:, 1] - edges[:, 0] >= least].tolist():
        if stop - (start := max(first, done)) >= least:
            repeat = _Repeat((stop - start) // period + 1, tuple(tokens[start : start + period].tolist()))
            rolled += [*tokens[done:start].tolist(), numbers.setdefault(repeat, len(numbers))]
            done = start + repeat.trips * period
    return rolled + tokens[done:].tolist() if rolled else []


def _fitted(values: np.ndarray) -> Formula:
    """With an axis for each loop. A sum of one term for each if that fits, or else one for all trips in a row."""
    first, flat = values.flat[0], values.reshape(-1)
    if (flat == first).all():
        return int(first)
    axes = range(values.ndim)
    edges = [values[tuple(slice(None) if k == axis else slice(1) for k in axes)] - first for axis in axes]
    if (sum(edges, np.zeros_like(values)) == values - first).all():
        return _sum([int(first), *(_along(edge.reshape(-1), Counter(axis)) for axis, edge in enumerate(edges))])
    trip = _sum([_scaled(Counter(axis), math.prod(values.shape[axis + 1 :])) for axis in axes])
    return _sum([int(first), _along(flat - first, trip)])


def _along(values: np.ndarray, trip: Formula) -> Formula:
    """For values that start at 0: a line with a few bends, or a cycle that may climb."""
    steps = np.diff(values)
    bends = np.diff(steps, prepend=np.uint64(0))
    starts = np.flatnonzero(bends).tolist()
    if len(starts) > 1:
        period = _period(steps.tolist())
        if len(starts) > min(period, _MOST_BENDS):
            cycle = Table(tuple(values[:period].tolist()), Binary("rem", trip, period))
            return _sum([cycle, _scaled(Binary("div", trip, period), int(values[period]))])
    return _sum([_scaled(Binary("excess", trip, start) if start else trip, int(bends[start])) for start in starts])


def _period(items: Sequence[int]) -> int:
    """The least, by Knuth, Morris and Pratt's failure function."""
    borders = [0]
    for item in itertools.islice(items, 1, None):
        border = borders[-1]
        while border and items[border] != item:
            border = borders[border - 1]
        borders.append(border + (items[border] == item))
    return len(items) - borders[-1]


def _scaled(formula: Formula, factor: int) -> Formula:
    return 0 if not factor else formula if factor == 1 else Binary("mul", formula, factor)


def _sum(terms: Sequence[Formula]) -> Formula:
    total: Formula = 0
    for term in (term for term in terms if term != 0):
        total = term if total == 0 else Binary("add", total, term)
    return total
