"""What a user can ask of a check."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from adcc.check.ignoring import KINDS
from adcc.ir.diagnostics import shown
from adcc.lang.dtypes import ArgumentError
from adcc.parse.trace import error

# Hears what is being done, how many of its steps are finished, and how many there are.
Progress = Callable[[str, int, int], None]


@dataclass(frozen=True)
class CheckOptions:
    """A tolerance of None follows the scale of the problem and its measured noise."""

    eps: float = 1e-6
    atol: float | None = None
    rtol: float | None = None
    nondet_tol: float = 0.0
    repeats: int = 3
    seed: int = 0
    order: int = 1
    full: bool = False
    plots: bool = False
    on_gpu: bool = False
    target: str | None = None
    ignore: tuple[str, ...] = ()
    is_brief: bool = False  # whether to check the inputs together, however small the program

    def __post_init__(self) -> None:
        self._require("eps", "a positive number", lambda value: 0 < value < math.inf)
        for name in ("atol", "rtol", "nondet_tol"):
            if getattr(self, name) is not None or name == "nondet_tol":
                self._require(name, "a number that is not negative", lambda value: value >= 0)
        self._require("repeats", "a positive integer", lambda value: value.__index__() >= 1)
        self._require("seed", "an integer from 0 up", lambda value: value.__index__() >= 0)
        self._require("order", "1 or 2", lambda value: value in (1, 2))
        self._require("target", 'None or "taichi"', lambda value: value in (None, "taichi"))
        self._require("ignore", f"some of {', '.join(KINDS)}", lambda kinds: set(kinds) <= set(KINDS))

    def _require(self, name: str, wanted: str, holds: Callable[..., bool]) -> None:
        value = getattr(self, name)
        try:
            is_valid = holds(value)
        except (TypeError, AttributeError):
            is_valid = False
        if not is_valid:
            raise error("bad-option", f"`{name}` cannot be {shown(value)}", f"pass {wanted}", ArgumentError)
