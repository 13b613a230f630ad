"""The values of the 2x2 and 3x3 decompositions, by plane rotations. Nothing here is differentiated.

Each function takes a matrix with entries of at most about 1, and is free of branches, so that it runs in vector
lanes. Orders and signs are Taichi's.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from adcc.ir.types import F32, F64
from adcc.lang.library.reals import direction, epsilon, from_columns, from_rows, iterate, like, vector
from adcc.lang.matrix import Matrix
from adcc.lang.ops import max, min, select, sqrt

_SWEEPS = {F32: 4, F64: 5}  # convergence is quadratic
_PLANES = ((0, 1), (1, 2), (2, 0))


def _rotation(pp: Any, qq: Any, pq: Any) -> tuple[Any, Any, Any]:
    """The cosine, sine and tangent of the smaller angle that makes [[pp, pq], [pq, qq]] diagonal.

    It is zero if `pq` is mere rounding, or too small to square.
    """
    half = (pp - qq) * like(pp, 0.5)
    least = like(pq, np.finfo(pq.dtype.numpy).tiny / epsilon(pq))
    smaller = min(abs(pp), abs(qq))  # tested by adding, which stays apt when gradcheck widens the floats
    skip = (smaller + abs(pq) * like(pq, 0.25) == smaller) | (pq * pq <= least)
    pq = select(skip, 0, pq)
    run = select(skip, 1, abs(half) + sqrt(half * half + pq * pq))
    tangent = select(half < 0, -pq, pq) / run
    cosine = like(pq, 1) / sqrt(1 + tangent * tangent)
    return cosine, cosine * tangent, tangent


def _turn(vectors: list[Any], p: int, q: int, cosine: Any, sine: Any) -> None:
    vectors[p], vectors[q] = cosine * vectors[p] + sine * vectors[q], cosine * vectors[q] - sine * vectors[p]


def _swap(swapped: Any, items: list[Any], p: int, q: int, negated: int | None = None) -> None:
    new = {p: items[q], q: items[p]}
    for k, item in new.items():
        items[k] = select(swapped, -item if k == negated else item, items[k])


def _axes(model: Any) -> list[Any]:
    return list(Matrix.identity(model.dtype, 3))


def polar_2x2(a: Any) -> tuple[Any, Any]:
    """The nearest orthogonal matrix, in closed form, and whether `a` is zero."""
    flips = a.determinant() < 0
    x, y, is_zero = direction(a[0, 0] + select(flips, -a[1, 1], a[1, 1]), a[1, 0] - select(flips, -a[0, 1], a[0, 1]))
    return from_rows([[x, select(flips, y, -y)], [y, select(flips, -x, x)]]), is_zero


def _principal_axis(pp: Any, qq: Any, pq: Any) -> tuple[Any, Any, Any, Any]:
    """The larger and the smaller eigenvalue of [[pp, pq], [pq, qq]], and the vector of the larger."""
    cosine, sine, tangent = _rotation(pp, qq, pq)
    first, second = pp + tangent * pq, qq - tangent * pq
    swapped = (pp < qq) | ((pp == qq) & (sine != 0))
    x = select(swapped, select(pp == qq, -sine, sine), cosine)
    return max(first, second), min(first, second), x, select(swapped, -cosine, sine)


def svd_2x2(a: Any) -> tuple[list[Any], Any, Any]:
    turn = polar_2x2(a)[0]
    stretch = turn.transpose() @ a
    large, small, x, y = _principal_axis(stretch[0, 0], stretch[1, 1], stretch[0, 1])
    v = from_rows([[x, -y], [y, x]])
    return [large, abs(small)], turn @ v, v


def sym_eig_2x2(a: Any) -> tuple[list[Any], Any]:
    large, small, x, y = _principal_axis(a[0, 0], a[1, 1], a[0, 1])
    first = select((x < 0) | ((x == 0) & (y < 0)), vector(-x, -y), vector(x, y))
    second = select(first[1] < 0, vector(first[1], -first[0]), vector(-first[1], first[0]))
    isotropic = (a[0, 0] == a[1, 1]) & (a[0, 1] == 0)
    return [large, small], select(isotropic, from_columns([second, first]), from_columns([first, second]))


def svd_3x3(a: Any) -> tuple[list[Any], Any, Any]:
    """Turns the columns of `a` until they are orthogonal, sorts them by length, and takes a QR decomposition."""
    model = a[0, 0]

    def sweep(*state: Any) -> list[Any]:
        columns, v = list(state[:3]), list(state[3:])
        for p, q in _PLANES:
            pp, qq = columns[p].norm_sqr(), columns[q].norm_sqr()
            cosine, sine, _ = _rotation(pp, qq, columns[p].dot(columns[q]))
            _turn(columns, p, q, cosine, sine)
            _turn(v, p, q, cosine, sine)
        return columns + v

    state = iterate(_SWEEPS[model.dtype], [*a.transpose(), *_axes(model)], sweep)
    columns, v = state[:3], state[3:]
    lengths = [column.norm_sqr() for column in columns]
    for p, q, negated in ((0, 1, 1), (0, 2, 0), (1, 2, 2)):
        swapped = lengths[p] < lengths[q]
        _swap(swapped, lengths, p, q)
        _swap(swapped, columns, p, q, negated)
        _swap(swapped, v, p, q, negated)
    rows, u = list(from_columns(columns)), _axes(model)
    for p, q in ((0, 1), (0, 2), (1, 2)):
        cosine, sine, _ = direction(rows[p][p], rows[q][p])
        _turn(rows, p, q, cosine, sine)
        _turn(u, p, q, cosine, sine)
    large, middle, small = map(sqrt, lengths)
    return [large, middle, select(rows[2][2] < 0, -small, small)], from_columns(u), from_columns(v)


def sym_eig_3x3(a: Any) -> tuple[list[Any], Any]:
    model = a[0, 0]

    def sweep(diagonal: Any, opposite: Any, *state: Any) -> list[Any]:
        """`opposite[k]` is the entry in neither row k nor column k."""
        d, off, vectors = list(diagonal), list(opposite), list(state)
        for p, q in _PLANES:
            other = 3 - p - q
            cosine, sine, tangent = _rotation(d[p], d[q], off[other])
            d[p], d[q], off[other] = d[p] + tangent * off[other], d[q] - tangent * off[other], like(model, 0)
            _turn(off, q, p, cosine, sine)
            _turn(vectors, p, q, cosine, sine)
        return [vector(*d), vector(*off), *vectors]

    start = [vector(a[0, 0], a[1, 1], a[2, 2]), vector(a[1, 2], a[0, 2], a[0, 1]), *_axes(model)]
    diagonal, _, *vectors = iterate(_SWEEPS[model.dtype], start, sweep)
    values = list(diagonal)
    for p, q in ((0, 1), (0, 2), (1, 2)):
        swapped = values[p] > values[q]
        _swap(swapped, values, p, q)
        _swap(swapped, vectors, p, q)
    flips = vectors[0][2] < 0, vectors[1][2] > 0, vectors[2][2] < 0
    return values, from_columns([select(flip, -v, v) for flip, v in zip(flips, vectors, strict=True)])
