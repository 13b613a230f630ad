"""The solvers' arithmetic, as kernels. Each takes fields and arrays alike, as `to_numpy` would show them."""

import math
from typing import Any

from adcc.ir.types import F64
from adcc.lang.intrinsics import grouped
from adcc.lang.kernel import kernel
from adcc.lang.library.indexing import Numbers
from adcc.lang.ops import cast
from adcc.lang.parameters import NdarrayType

Real: Any = F64


@kernel
def move(target: NdarrayType, source: NdarrayType) -> None:
    out: Any = Numbers(target)
    given: Any = Numbers(source)
    for at in grouped(out):
        out[at] = given[at]


@kernel
def blend(target: NdarrayType, first: NdarrayType, factor: Real, second: NdarrayType) -> None:
    """`target = first + factor * second`"""
    out: Any = Numbers(target)
    x: Any = Numbers(first)
    y: Any = Numbers(second)
    for at in grouped(out):
        out[at] = x[at] + cast(factor, out.dtype) * y[at]


@kernel
def dot(first: NdarrayType, second: NdarrayType) -> Real:
    x: Any = Numbers(first)
    y: Any = Numbers(second)
    total = cast(0, F64)
    for at in grouped(x):
        total += cast(x[at], F64) * cast(y[at], F64)
    return total


def norm(vector: Any) -> float:
    return math.sqrt(dot(vector, vector))


@kernel
def add_products(sums: NdarrayType, left: NdarrayType, right: NdarrayType, terms: NdarrayType) -> None:
    """`sums[i] += left[j] * right[k]` for each row (i, j, k) of the terms."""
    out: Any = sums
    at: Any = terms
    x: Any = left
    y: Any = right
    for k in range(at.shape[0]):
        out[at[k, 0]] += cast(x[at[k, 1]], out.dtype) * cast(y[at[k, 2]], out.dtype)
