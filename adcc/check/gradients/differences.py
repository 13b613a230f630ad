"""Slopes of a function of one number, by central differences at many steps, each with a measured error.

The step at level k is RATIO ** k. Richardson extrapolation of neighbouring levels cancels the leading error term. How
much the result still changes from level to level is its error, and whatever roughness shows at a small step is taken
to be noise at all larger ones.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# Not a power of two, or rounding errors would repeat from level to level and hide.
RATIO = 4.1
WINDOW = 5


class Estimate(NamedTuple):
    slope: float
    error: float
    step: float

    @property
    def noise(self) -> float:
        return self.error * self.step

    def is_sharp(self, relative: float) -> bool:
        return self.error <= relative * abs(self.slope)


UNKNOWN = Estimate(math.nan, math.inf, math.nan)


def level_near(step: float) -> int:
    return round(math.log(step, RATIO))


def window_at(step: float) -> range:
    """The few levels that give estimates at this step and the one below."""
    return range(level_near(step) - 2, level_near(step) - 2 + WINDOW)


def sharpest(estimates: list[Estimate]) -> Estimate:
    return min(estimates, key=lambda estimate: estimate.error, default=UNKNOWN)


class Differences:
    """`rise(t)` is f(t) - f(0), or NaN. No value of it is known better than to `rounding`.

    A function that stays exactly flat up to a step of `plateau` is believed to be flat there. Below that, flatness
    only means that the step was too small to move it.
    """

    def __init__(self, rise: Callable[[float], float], rounding: float, plateau: float) -> None:
        self._rise, self.rounding, self._plateau = rise, rounding, plateau
        self._known: dict[float, tuple[float, float]] = {}

    def rises(self, step: float) -> tuple[float, float]:
        if step not in self._known:
            self._known[step] = self._rise(step), self._rise(-step)
        return self._known[step]

    def central(self, step: float) -> float:
        up, down = self.rises(step)
        return (up - down) / (2 * step)

    def refined(self, step: float) -> float:
        """The estimate at one level, without its error."""
        return (RATIO**2 * self.central(step) - self.central(RATIO * step)) / (RATIO**2 - 1)

    def bend(self, step: float) -> float:
        """The slope on the right less the slope on the left."""
        return sum(self.rises(step)) / step

    def is_flat(self, step: float) -> bool:
        return self.rises(step) == (0, 0)

    def slopes(self, levels: range) -> list[Estimate]:
        return self._estimates(levels, self.central, 2)

    def kink(self, levels: range) -> Estimate:
        """What is left of the bend as the step goes to zero."""
        return sharpest(self._estimates(levels, self.bend, 1))

    def curve(self) -> list[tuple[float, float]]:
        """Each step that was tried, with its plain central difference."""
        return [(step, self.central(step)) for step in sorted(self._known)]

    def _estimates(self, levels: range, quotient: Callable[[float], float], order: int) -> list[Estimate]:
        steps = RATIO ** np.array(levels, float)
        raw, weight = np.array([quotient(step) for step in steps.tolist()]), RATIO**order
        refined = (weight * raw[:-1] - raw[1:]) / (weight - 1)
        roughness = abs(np.diff(refined)) * steps[:-2]
        errors = np.maximum(np.fmax.accumulate(roughness), self.rounding) / steps[:-2]
        flat = np.array([self.is_flat(step) for step in steps.tolist()])
        usable = np.isfinite(roughness) & (~flat[:-2] | (flat.all() or steps[flat].max(initial=0) >= self._plateau))
        # The lowest levels have seen too little of the noise to be trusted.
        usable[np.flatnonzero(usable)[: 1 if len(levels) <= WINDOW else 2]] = False
        return [Estimate(float(refined[k]), float(errors[k]), float(steps[k])) for k in np.flatnonzero(usable)]
