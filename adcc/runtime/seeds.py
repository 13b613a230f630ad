"""Lets `kernel.grad()` draw the random numbers of the launch that it belongs to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from adcc.ir.diagnostics import Diagnostic, warn
from adcc.parse.trace import caller_span
from adcc.runtime.config import settings

_REMEMBERED = 1 << 16


@dataclass
class _Latest:
    seed: int = 0
    launches: int = 0  # in a row, with no adjoint between them
    adjoints: int = 0  # since then


class Seeds:
    """One kernel's latest seed for each set of scalar arguments."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._latest: dict[tuple[Any, ...], _Latest] = {}

    def for_launch(self, scalars: Sequence[Any]) -> int:
        earlier = self._latest.pop(tuple(scalars), _Latest())
        if len(self._latest) >= _REMEMBERED:
            del self._latest[next(iter(self._latest))]
        seed = settings.next_seed()
        self._latest[tuple(scalars)] = _Latest(seed, 1 if earlier.adjoints else earlier.launches + 1)
        return seed

    def adopt(self, other: Seeds, scalars: Sequence[Any]) -> None:
        """Lets a rewritten kernel's adjoint draw what the original's launch drew."""
        if latest := other._latest.get(tuple(scalars)):
            self._latest[tuple(scalars)] = _Latest(latest.seed, launches=1)

    def recall(self, scalars: Sequence[Any], seed: int, launches: int) -> None:
        """Makes an earlier launch the latest again."""
        self._latest[tuple(scalars)] = _Latest(seed, launches)

    def for_adjoint(self, scalars: Sequence[Any]) -> int:
        latest = self._latest.get(tuple(scalars), _Latest())
        latest.adjoints += 1
        if not latest.launches or (latest.launches > 1 and latest.adjoints == 2):
            found = "several launches" if latest.launches else "no launch"
            message = f"`{self._name}.grad()` may draw the wrong random numbers: it knows {found} with these arguments"
            warn(Diagnostic("random-replay", message, caller_span(), "launch it inside `ti.ad.Tape`", "warning"))
        return latest.seed
