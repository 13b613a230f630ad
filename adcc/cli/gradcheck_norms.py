"""The report page's chart of the gradient's norm over the steps of a tape, as SVG."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from itertools import groupby, pairwise

from adcc.check.report import Flow
from adcc.cli.gradcheck_charts import LogAxis, figure, label, shortened, svg

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 720, 290, 56, 700, 12, 254
_MARGIN_ROW = 22  # for zeros below the axis, and for NaN and infinity above it
_COLOURS = 8

Points = Sequence[tuple[int, float]]


def norm_chart(flow: Flow) -> str:
    """What has no gradient is left out, unless nothing has."""
    series = {name: kept for name, points in flow.norms.items() if (kept := _telling(points))} or flow.norms
    if not (series and flow.steps):
        return ""
    frame = _Frame(flow.steps, [norm for points in series.values() for _, norm in points])
    ranked = sorted(series, key=lambda name: (-min(len(series[name]), 2), -_swing(series[name]), series[name][0][0]))
    named = ranked if len(ranked) <= _COLOURS else [name for name in ranked if len(series[name]) > 1][:_COLOURS]
    colours = dict.fromkeys(ranked, "other") | {name: f"hue{k}" for k, name in enumerate(named)}
    parts = [*frame.grid(), *_chain(frame, series)]
    parts += [frame.series(name, series[name], colours[name]) for name in reversed(ranked)]
    keys = [(colours[name], shortened(name)) for name in named]
    others = ranked[len(named) :]
    keys += [("other", ", ".join(map(shortened, others[:4])) + f" and {len(others) - 4} more" * (len(others) > 4))]
    legend = "".join(f'<span class="key"><i class="{hue}"></i>{escape(text)}</span> ' for hue, text in keys if text)
    caption = (
        "The norm of the gradient by what each step writes; step 0 has the inputs. The backward pass runs from right"
        " to left, so a line that climbs to the left explodes, and one that falls vanishes."
    )
    return figure(svg(_WIDTH, _HEIGHT, parts) + f"<p>{legend}</p>", caption, "norms")


def _telling(points: Points) -> list[tuple[int, float]]:
    """Scratch memory may have a gradient as an input and none later, or the other way round."""
    parts = (list(part) for _, part in groupby(points, lambda point: point[0] == 0))
    return [point for part in parts if any(norm for _, norm in part) for point in part]


def _swing(points: Points) -> float:
    """Those that change most deserve the colours."""
    exponents = [math.log10(norm) for _, norm in points if 0 < norm < math.inf]
    return max(exponents, default=0) - min(exponents, default=0)


def _chain(frame: "_Frame", series: Mapping[str, Points]) -> list[str]:
    """Joins fields that are written once, as a network's layers are, where nothing comes between them."""
    once = sorted(points[0] for points in series.values() if len(points) == 1)
    largest = [max(points) for _, points in groupby(once, lambda point: point[0])]
    sampled = sorted({step for points in series.values() for step, _ in points})
    adjacent = set(pairwise(sampled))
    pairs = [pair for pair in pairwise(largest) if (pair[0][0], pair[1][0]) in adjacent]
    return [f'<g class="other">{frame.line(pair)}</g>' for pair in pairs]


class _Frame:
    def __init__(self, steps: int, norms: Sequence[float]) -> None:
        self._steps = steps
        self._has_zero, self._has_overflow = 0 in norms, not all(map(math.isfinite, norms))
        bottom, top = _BOTTOM - _MARGIN_ROW * self._has_zero, _TOP + _MARGIN_ROW * self._has_overflow
        self._axis = LogAxis([norm for norm in norms if 0 < norm < math.inf] or [1], bottom, top)

    def _x(self, step: int) -> float:
        return round(_LEFT + 8 + (_RIGHT - _LEFT - 16) * step / self._steps, 1)

    def _y(self, norm: float) -> float:
        return _BOTTOM if norm == 0 else self._axis.place(math.log10(norm)) if math.isfinite(norm) else _TOP

    def grid(self) -> list[str]:
        rows = [(self._axis.place(tick), f"1e{tick}") for tick in self._axis.ticks()]
        rows += [(_BOTTOM, "0")] * self._has_zero + [(_TOP, "inf, NaN")] * self._has_overflow
        parts = [f'<path class="grid" d="M{_LEFT} {y}H{_RIGHT}"/>{label(_LEFT - 5, y + 4, t, "end")}' for y, t in rows]
        gaps = (digit * 10**power for power in range(len(str(self._steps)) + 1) for digit in (1, 2, 5))
        for step in range(0, self._steps + 1, next(gap for gap in gaps if 8 * gap >= self._steps)):
            x = self._x(step)
            parts += [f'<path class="grid" d="M{x} {_TOP}V{_BOTTOM}"/>', label(x, _BOTTOM + 16, f"{step:,}", "middle")]
        return [*parts, label((_LEFT + _RIGHT) / 2, _HEIGHT - 3, "step of the tape, in launches", "middle")]

    def line(self, points: Points) -> str:
        return f'<polyline points="{" ".join(f"{self._x(step)},{self._y(norm)}" for step, norm in points)}"/>'

    def series(self, name: str, points: Points, colour: str) -> str:
        radius = 3.5 if len(points) == 1 else 2.5 if len(points) < 40 else 1.3
        dots = (
            f'<circle cx="{self._x(step)}" cy="{self._y(norm)}" r="{radius}">'
            f"<title>{escape(name)}: {norm:.2e} at step {step:,}</title></circle>"
            for step, norm in points
        )
        return f'<g class="{colour}"><title>{escape(name)}</title>{self.line(points)}{"".join(dots)}</g>'
