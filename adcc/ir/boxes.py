"""The index ranges, axis by axis, that a set of accesses stays within."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from adcc.ir.affine import Affine
from adcc.ir.ranges import Ranges
from adcc.ir.survey import Site
from adcc.ir.types import I64


class AxisRange(NamedTuple):
    """From the least of `lows` to the greatest of `highs`, inclusive. It may reach outside the axis."""

    lows: tuple[Affine, ...]
    highs: tuple[Affine, ...]

    @property
    def static_extent(self) -> int | None:
        span = (self.highs[0] - self.lows[0]).number if len(self.lows) == len(self.highs) == 1 else None
        return None if span is None else max(span + 1, 0)


def hull(ranges: Ranges, sites: Sequence[Site]) -> list[AxisRange]:
    """For accesses to one buffer. An index with no known bound takes the end of its axis."""
    form = ranges.survey.form
    axes = []
    for axis, extent in enumerate(sites[0].stmt.target.shape):
        whole = AxisRange((Affine(),), (form(extent) - 1,))
        bounds = [ranges.bounds(form(site.stmt.indices[axis]), site.guards) for site in sites]
        lows, highs = [low for low, _ in bounds if low], [high for _, high in bounds if high]
        found = AxisRange(
            _extremes(lows, min) if len(lows) == len(sites) else whole.lows,
            _extremes(highs, max) if len(highs) == len(sites) else whole.highs,
        )
        ends = (*found.lows, *(high + 1 for high in found.highs))
        is_computable = found.static_extent is not None or all(ranges.fits(end, I64) for end in ends)
        axes.append(found if is_computable else whole)
    return axes


def _extremes(forms: Iterable[Affine], pick: Callable[[int, int], int]) -> tuple[Affine, ...]:
    best: dict[Affine, int] = {}
    for form in forms:
        symbolic = form - form.constant
        best[symbolic] = pick(best.get(symbolic, form.constant), form.constant)
    return tuple(symbolic + constant for symbolic, constant in best.items())
