"""The marks that `adjoint/spectral` and `adjoint/curvature.py` read on `custom` statements."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Spectrum(NamedTuple):
    """The results are `size` values, a shear for each pair of them, and `factors` orthogonal matrices, row by row.

    A shear is zero. Its tangent is the symmetric part of the matrix's, in the basis of that pair's vectors.
    """

    size: int
    factors: int

    @property
    def pairs(self) -> list[tuple[int, int]]:
        return list(itertools.combinations(range(self.size), 2))

    def split(self, results: Sequence[T]) -> tuple[Sequence[T], Sequence[T], list[Sequence[T]]]:
        """The values, the shears, and the rows of one factor after another."""
        size, first = self.size, self.size + len(self.pairs)
        return results[:size], results[size:first], [results[k : k + size] for k in range(first, len(results), size)]


@dataclass(frozen=True)
class Turned:
    """The result has the derivative that comes from turning a decomposition's vectors."""


@dataclass(frozen=True)
class Rising:
    """A zero whose tangent is the one-sided slope of its first input's square root. The rule is not linear."""


@dataclass(frozen=True)
class Limit:
    """Forward mode takes what the rule gives as the result itself, which then has no tangent."""


Mark = Spectrum | Turned | Rising | Limit
