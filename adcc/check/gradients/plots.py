"""A row of the report's table, and the numbers behind its charts."""

import math

import numpy as np

from adcc.check.gradients.coverage import Coverage
from adcc.check.gradients.explain import subject
from adcc.check.gradients.objective import Direction
from adcc.check.report import InputResult, Plots, counted

_MOST_CELLS, _WIDEST_FOLD = 128 * 128, 32


def summarise(coverage: Coverage, plotted_entries: int) -> InputResult:
    """The heat maps may probe this many entries around the worst. With none, there are no charts."""
    verdict, item = coverage.worst, coverage.input
    is_entry = len(verdict.direction.entries) == 1
    worst = subject(verdict) if is_entry else "a direction"
    return InputResult(
        item.name,
        item.size,
        _extent(coverage),
        coverage.outcome.value,
        worst,
        verdict.analytic,
        verdict.estimate.slope,
        verdict.estimate.step,
        1 if verdict.objective.probe is None else 2,
        _plots(coverage, worst, plotted_entries) if plotted_entries else Plots(),
    )


def _extent(coverage: Coverage) -> str:
    if coverage.directions:
        return counted(coverage.directions, "direction")
    return counted(len(coverage.verdicts), "entry", "entries") if coverage.is_sample else "every entry"


def _plots(coverage: Coverage, worst: str, affordable: int) -> Plots:
    verdict, item = coverage.worst, coverage.input
    verdict.differences.slopes(verdict.direction.levels)
    curve = [
        (step, abs(slope - verdict.analytic)) for step, slope in verdict.differences.curve() if math.isfinite(slope)
    ]
    shape = item.storage.values.shape
    rows, columns = _grid(shape)
    entry_at = np.full(rows * columns, -1)
    entry_at[item.positions] = np.arange(item.size)
    cells = affordable if coverage.directions else _MOST_CELLS
    width = min(columns, max(math.isqrt(cells), cells // rows))
    height = min(rows, cells // width)
    row, column = divmod(int(item.positions[verdict.direction.entries[0]]), columns)
    top, left = max(min(row - height // 2, rows - height), 0), max(min(column - width // 2, columns - width), 0)
    entries = entry_at.reshape(rows, columns)[top : top + height, left : left + width]
    if coverage.directions:
        _probe(coverage, entries[entries >= 0])
    label = f"shape {shape}" + f", in rows of {columns:,}" * (len(shape) != 2 and rows > 1)
    if entries.shape != (rows, columns):
        label += f"; {height} by {width} entries from row {top:,} and column {left:,}"
    maps = (
        np.where(entries < 0, math.nan, slopes[entries]).tolist() for slopes in (coverage.analytic, coverage.numerical)
    )
    return Plots(curve, worst, next(maps), next(maps), label)


def _probe(coverage: Coverage, entries: np.ndarray) -> None:
    objective, estimate = coverage.worst.objective, coverage.worst.estimate
    for entry in entries[np.isnan(coverage.numerical[entries])] if estimate.step > 0 else ():
        differences = objective.differences(
            Direction.of_entry(objective.replica, coverage.input, entry), coverage.analytic
        )
        coverage.numerical[entry] = differences.refined(estimate.step)


def _grid(shape: tuple[int, ...]) -> tuple[int, int]:
    """The last axis runs across. A long list is folded."""
    size = math.prod(shape)
    columns = min(size, _WIDEST_FOLD) if len(shape) < 2 else shape[-1]
    return -(-size // columns), columns
