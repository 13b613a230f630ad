"""The report page's charts of each input, and the pieces of SVG that all its figures use."""

import math
from collections.abc import Sequence
from html import escape
from itertools import groupby

from adcc.check.report import Plots

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 360, 216, 44, 34, 10
_MAP_SIZE, _LARGEST_CELL = 216, 36
_NEGATIVE, _ZERO, _POSITIVE = (33, 102, 172), (247, 247, 247), (178, 24, 43)
_SHADES = 32
_LONGEST_NAME = 28

Grid = Sequence[Sequence[float]]


class LogAxis:
    def __init__(self, numbers: Sequence[float], start: float, end: float) -> None:
        self.low = math.floor(math.log10(min(numbers)))
        self.high = max(math.ceil(math.log10(max(numbers))), self.low + 1)
        self._start, self._length = start, end - start

    def place(self, exponent: float) -> float:
        return round(self._start + self._length * (exponent - self.low) / (self.high - self.low), 1)

    def ticks(self) -> range:
        return range(self.low, self.high + 1, -(-(self.high - self.low) // 5))


def error_curve(plots: Plots, chosen: float) -> str:
    """A right gradient gives a V, with rounding on the left and truncation on the right. A wrong one gives a floor."""
    if not plots.curve:
        return ""
    least = min((error for _, error in plots.curve if error), default=1e-15) / 10  # where an error of 0 is drawn
    steps, errors = [step for step, _ in plots.curve], [max(error, least, 1e-300) for _, error in plots.curve]
    bottom, right = _HEIGHT - _BOTTOM, _WIDTH - 2 * _MARGIN
    across, up = LogAxis(steps, _LEFT, right), LogAxis(errors, bottom, _MARGIN)
    parts = []
    for tick in across.ticks():
        x = across.place(tick)
        parts.append(f'<path class="grid" d="M{x} {_MARGIN}V{bottom}"/>{label(x, bottom + 14, f"1e{tick}", "middle")}')
    for tick in up.ticks():
        y = up.place(tick)
        parts.append(f'<path class="grid" d="M{_LEFT} {y}H{right}"/>{label(_LEFT - 5, y + 4, f"1e{tick}", "end")}')
    if chosen > 0:
        parts.append(f'<path class="chosen" d="M{across.place(math.log10(chosen))} {_MARGIN}V{bottom}"/>')
    points = [(across.place(math.log10(x)), up.place(math.log10(y))) for x, y in zip(steps, errors, strict=True)]
    parts.append(f'<polyline class="series" points="{" ".join(f"{x},{y}" for x, y in points)}"/>')
    for (x, y), (step, error) in zip(points, plots.curve, strict=True):
        parts.append(
            f'<circle class="point" cx="{x}" cy="{y}" r="2.5"><title>{error:.2e} at {step:.1e}</title></circle>'
        )
    parts.append(label((_LEFT + right) / 2, _HEIGHT - 3, "step size", "middle"))
    caption = f"Error against step size, for {escape(plots.curve_label)}. The dashed step decided."
    return figure(svg(_WIDTH, _HEIGHT, parts), caption, "curve")


def heat_maps(plots: Plots) -> str:
    """The first two share a scale. The difference has its own, or it would seldom show."""
    if not plots.analytic:
        return ""
    rows = zip(plots.analytic, plots.numerical, strict=True)
    difference = [[a - n for a, n in zip(*pair, strict=True)] for pair in rows]
    shared = max(_largest(plots.analytic), _largest(plots.numerical))
    # Rounding is drawn pale, so that it does not look like a fault.
    own = max(_largest(difference), 1e-6 * shared)
    return "".join(
        _heat_map(*chart)
        for chart in (
            ("Analytic", plots.analytic, shared),
            ("Numerical", plots.numerical, shared),
            ("Difference", difference, own),
        )
    )


def _largest(grid: Grid) -> float:
    return max((abs(cell) for row in grid for cell in row if math.isfinite(cell)), default=0.0)


def _heat_map(title: str, grid: Grid, scale: float) -> str:
    rows, columns = len(grid), len(grid[0])
    width, height = (min(_MAP_SIZE / count, _LARGEST_CELL) for count in (columns, rows))
    cells = [f'<rect class="blank" width="{columns}" height="{rows}"/>']
    for y, row in enumerate(grid):
        x = 0
        for colour, run in groupby(_colour(cell, scale) for cell in row):
            length = len(list(run))
            cells += [f'<rect x="{x}" y="{y}" width="{length}" height="1" fill="{colour}"/>'] * bool(colour)
            x += length
    body = f'<g transform="scale({width:.4f} {height:.4f})" shape-rendering="crispEdges">{"".join(cells)}</g>'
    has_gaps = any(math.isnan(cell) for row in grid for cell in row)
    legend = f"blue is {-scale:.3g}, red is {scale:.3g}" if scale else "all zero"
    caption = f"{title}: {legend}." + " Grey is not checked." * has_gaps
    return figure(svg(math.ceil(width * columns), math.ceil(height * rows), [body]), caption)


def _colour(value: float, scale: float) -> str:
    if not math.isfinite(value):
        return ""
    share = round(_SHADES * abs(value) / scale) / _SHADES if scale else 0
    ends = zip(_ZERO, _POSITIVE if value > 0 else _NEGATIVE, strict=True)
    return "#" + "".join(f"{round(zero + share * (end - zero)):02x}" for zero, end in ends)


def shortened(name: str) -> str:
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[:half]}\N{HORIZONTAL ELLIPSIS}{name[1 - half :]}"


def label(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{text}</text>'


def svg(width: int, height: int, parts: Sequence[str]) -> str:
    return f'<svg role="img" width="{width}" height="{height}" viewBox="0 0 {width} {height}">{"".join(parts)}</svg>'


def figure(picture: str, caption: str, kind: str = "map") -> str:
    return f'<figure class="{kind}">{picture}<figcaption>{caption}</figcaption></figure>'
