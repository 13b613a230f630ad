"""The elements that accesses touch, as far as a launch's arguments tell: evenly spaced along each axis."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from adcc.compiler.footprint import host_function
from adcc.ir.nodes import Kernel, Value
from adcc.ir.rewrite import loop_bounds
from adcc.ir.survey import Site, Survey

_NO_WRAP = 2**31
_UNKNOWN = slice(None)

_Terms = tuple[tuple[int, int], ...]  # the numbers of values or of loops, each with its factor


class _Axis(NamedTuple):
    constant: int
    values: _Terms
    loops: _Terms


class _Pattern(NamedTuple):
    """In terms of numbered values that the host can compute. An axis is None where data decides the index."""

    guards: tuple[tuple[int, bool], ...]
    loops: tuple[tuple[int, int], ...]
    axes: tuple[_Axis | None, ...]
    is_exact: bool


class Lattices:
    """For some accesses to one buffer."""

    def __init__(self, kernel: Kernel, survey: Survey, sites: Sequence[Site]) -> None:
        self._numbers: dict[Value, int] = {}
        self._patterns = list(dict.fromkeys(self._pattern(survey, site) for site in sites))
        self.values_of = host_function(kernel, list(self._numbers))

    @property
    def fill_their_box(self) -> bool:
        """Roughly: data decides nothing, and no loop takes long steps."""
        steps = [abs(step) for p in self._patterns for axis in p.axes if axis for _, step in axis.loops]
        return all(pattern.is_exact for pattern in self._patterns) and max(steps, default=1) <= len(self._patterns)

    def at(self, values: Sequence[Any], shape: Sequence[int]) -> Iterator[tuple[tuple[slice, ...], bool]]:
        """From `values_of(*inputs)`: subscripts that cover the accesses, and whether each is touched in full."""
        for guards, loops, axes, is_exact in self._patterns:
            if guards and any(bool(values[test]) != holds for test, holds in guards):
                continue
            spans = [(values[start], values[stop] - 1) for start, stop in loops] if loops else ()
            if spans and any(first > last for first, last in spans):
                continue
            parts = [_slice(axis, values, spans, shape[k]) if axis else _UNKNOWN for k, axis in enumerate(axes)]
            yield tuple(parts), is_exact and _UNKNOWN not in parts

    def _number(self, value: Value) -> int:
        return self._numbers.setdefault(value, len(self._numbers))

    def _pattern(self, survey: Survey, site: Site) -> _Pattern:
        knows, number = survey.host_knows, self._number
        counted = [bounds for loop in site.loops if loop.op != "while" for bounds in loop_bounds(loop)]
        loops = {index: (number(a), number(b)) for index, a, b in counted if knows(a) and knows(b)}
        guards = tuple([(number(test), holds) for test, holds in site.guards if knows(test)])
        places = {index: place for place, index in enumerate(loops)}

        def axis(index: Value) -> _Axis | None:
            form = survey.form(index)
            if not all(atom in places or knows(atom) for atom in form.terms):
                return None
            values = [(number(atom), factor) for atom, factor in form.terms.items() if atom not in places]
            moving = [(places[atom], factor) for atom, factor in form.terms.items() if atom in places]
            return _Axis(form.constant, tuple(values), tuple(moving))

        axes = tuple(map(axis, site.stmt.indices))
        moving = [place for found in axes if found for place, _ in found.loops]
        is_exact = (
            len(guards) == len(site.guards)
            and len(loops) == len(counted)
            and all(loop.op != "while" for loop in site.loops)
            and all(found and len(found.loops) <= 1 for found in axes)
            and len(moving) == len(set(moving))
        )
        return _Pattern(guards, tuple(loops.values()), axes, is_exact)


def _slice(axis: _Axis, values: Sequence[Any], spans: Sequence[tuple[int, int]], extent: int) -> slice:
    low = axis.constant
    for number, factor in axis.values:
        low += values[number] * factor
    high = low
    for place, factor in axis.loops:
        low, high = low + factor * spans[place][factor < 0], high + factor * spans[place][factor > 0]
    if low < -_NO_WRAP or high >= _NO_WRAP:
        return _UNKNOWN
    step = abs(axis.loops[0][1]) if len(axis.loops) == 1 else 1
    return slice(low if low >= 0 else low % step, min(max(high + 1, 0), extent), step)
