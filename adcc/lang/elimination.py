"""Gaussian elimination with row pivoting, in a fixed number of steps, so that it differentiates like any other code."""

from collections.abc import Sequence
from typing import Any

from adcc.parse.values import apply

LARGEST = 24  # rows of a matrix; the code grows with their cube


def triangular(given: Sequence[Sequence[Any]]) -> tuple[list[list[Any]], Any]:
    """The rows, right sides included, of which only the upper triangle means anything; and the swaps' sign."""
    rows, sign = [list(row) for row in given], 1
    for k, pivot in enumerate(rows):
        for below in rows[k + 1 :]:
            swapped = abs(below[k]) > abs(pivot[k])
            sign = apply("select", swapped, -sign, sign)
            for j in range(k, len(pivot)):
                pivot[j], below[j] = (
                    apply("select", swapped, *pair) for pair in ((below[j], pivot[j]), (pivot[j], below[j]))
                )
        for below in rows[k + 1 :]:
            # Under a zero pivot there are only zeros, and a determinant must not come to NaN.
            ratio = apply("div", below[k], apply("select", pivot[k] == 0, 1, pivot[k]))
            for j in range(k + 1, len(pivot)):
                below[j] = below[j] - ratio * pivot[j]
    return rows, sign


def solved(given: Sequence[Sequence[Any]]) -> list[list[Any]]:
    """For the rows of [A B], those of the X with `A @ X = B`. A singular A gives infinities or NaN."""
    rows, size, found = triangular(given)[0], len(given), dict[int, list[Any]]()
    for k in reversed(range(size)):
        found[k] = [
            apply("div", right - sum(rows[k][j] * known[column] for j, known in found.items()), rows[k][k])
            for column, right in enumerate(rows[k][size:])
        ]
    return [found[k] for k in range(size)]
