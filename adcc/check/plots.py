"""A row of the report's table, and the numbers behind its charts."""

from __future__ import annotations

import math

import numpy as np

from adcc.check.coverage import Coverage
from adcc.check.explain import subject
from adcc.check.report import InputResult, Plots, counted

_MOST_ROWS, _MOST_COLUMNS = 64, 64


def summarise(coverage: Coverage, *, with_plots: bool) -> InputResult:
    verdict, item = coverage.worst, coverage.input
    is_entry = len(verdict.direction.entries) == 1
    worst = subject(verdict) if is_entry else "a direction"
    return InputResult(
        item.name,
        len(item.positions),
        counted(coverage.directions, "direction") if coverage.directions else "every entry",
        coverage.outcome.value,
        worst,
        verdict.analytic,
        verdict.estimate.slope,
        verdict.estimate.step,
        1 if verdict.objective.probe is None else 2,
        _plots(coverage, worst) if with_plots else Plots(),
    )


def _plots(coverage: Coverage, worst: str) -> Plots:
    verdict, item = coverage.worst, coverage.input
    verdict.ladder.slopes(verdict.direction.rungs)
    curve = [(step, abs(slope - verdict.analytic)) for step, slope in verdict.ladder.curve() if math.isfinite(slope)]
    shape = item.storage.values.shape
    rows, columns = _grid(shape)
    centre = divmod(int(item.positions[verdict.direction.entries[0]]), columns)
    top, left = (
        max(min(middle - most // 2, extent - most), 0)
        for middle, extent, most in zip(centre, (rows, columns), (_MOST_ROWS, _MOST_COLUMNS), strict=True)
    )

    def window(entries: np.ndarray) -> list[list[float]]:
        cells = np.full(rows * columns, math.nan)
        cells[item.positions] = entries
        return cells.reshape(rows, columns)[top : top + _MOST_ROWS, left : left + _MOST_COLUMNS].tolist()

    label = f"shape {shape}, in rows of {columns:,}"
    if rows > _MOST_ROWS or columns > _MOST_COLUMNS:
        label += f"; from row {top:,} and column {left:,}"
    return Plots(curve, worst, window(coverage.analytic), window(coverage.numerical), label)


def _grid(shape: tuple[int, ...]) -> tuple[int, int]:
    """The last axis runs across. A long list is folded."""
    size = math.prod(shape)
    columns = min(size, _MOST_COLUMNS) if len(shape) < 2 else shape[-1]
    return -(-size // columns), columns
