"""The marks that `adjoint/spectral` reads on `custom` statements."""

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


Mark = Spectrum | Turned
