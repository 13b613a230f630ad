"""`svd`, `polar_decompose` and `sym_eig`: values from rotations of a detached copy, derivatives from formulas."""

from __future__ import annotations

from typing import Any

from adcc.ir.nodes import Message
from adcc.ir.spectrum import Spectrum
from adcc.lang.library import jacobi
from adcc.lang.library.reals import (
    epsilon,
    from_rows,
    like,
    refuse_derivative,
    square_matrix,
    unit_scale,
    vector,
    with_rule,
)
from adcc.lang.matrix import make_matrix
from adcc.lang.ops import select
from adcc.parse.values import apply, convert

_NO_NEAREST_ROTATION = Message(
    "error",
    "tied-values",
    "this matrix has no single nearest rotation, so the derivative of its polar decomposition is undefined",
    "keep the sum of its two smallest singular values, with their signs, away from zero",
)


def svd(A: Any, dt: Any = None) -> tuple[Any, Any, Any]:
    """U, S and V such that `A = U @ S @ V.transpose()`, with the largest singular value first on the diagonal of S.

    For a 3x3 matrix U and V are rotations, and the last value has the determinant's sign. For 2x2, none is negative.
    """
    a, dtype = square_matrix("svd", A, dt, (2, 3))
    scaled, power = unit_scale(apply("detach", a))
    values, u, v = (jacobi.svd_2x2 if a.n == 2 else jacobi.svd_3x3)(scaled)
    values, (u, v) = _differentiable(a, [value * power for value in values], [u, v])
    sigma = from_rows([[value if i == j else like(value, 0) for j in range(a.n)] for i, value in enumerate(values)])
    return convert(u, dtype), convert(sigma, dtype), convert(v, dtype)


def sym_eig(A: Any, dt: Any = None) -> tuple[Any, Any]:
    """The eigenvalues of the symmetric part of A, and a matrix with the eigenvectors as its columns.

    The values descend for a 2x2 matrix and ascend for a 3x3 one.
    """
    a, dtype = square_matrix("sym_eig", A, dt, (2, 3))
    a = _symmetric_part(a)
    scaled, power = unit_scale(apply("detach", a))
    values, vectors = (jacobi.sym_eig_2x2 if a.n == 2 else jacobi.sym_eig_3x3)(scaled)
    values, (vectors,) = _differentiable(a, [value * power for value in values], [vectors])
    return convert(vector(*values), dtype), convert(vectors, dtype)


def polar_decompose(A: Any, dt: Any = None) -> tuple[Any, Any]:
    """An orthogonal R and a symmetric S such that `A = R @ S`. A 3x3 R is always a rotation."""
    a, dtype = square_matrix("polar_decompose", A, dt, (2, 3))
    scaled = unit_scale(a)[0]
    turn, is_singular = jacobi.polar_2x2(scaled) if a.n == 2 else _polar_3x3(scaled)
    turn = refuse_derivative(turn, a, is_singular, _NO_NEAREST_ROTATION)
    return convert(turn, dtype), convert(_symmetric_part(turn.transpose() @ a), dtype)


def _symmetric_part(a: Any) -> Any:
    def entry(i: int, j: int) -> Any:
        return a[i, i] if i == j else a[i, j] + (a[j, i] - a[i, j]) * like(a[i, j], 0.5)

    return from_rows([[entry(min(i, j), max(i, j)) for j in range(a.n)] for i in range(a.n)])


def _differentiable(a: Any, values: list[Any], factors: list[Any]) -> tuple[list[Any], list[Any]]:
    """With P = U^T dA V, the values move by P's diagonal, and U and V turn apart by its antisymmetric part.

    The symmetric part turns them together; `adjoint.spectral` adds that where they are used.
    """
    size, zero, half = a.n, like(values[0], 0), like(values[0], 0.5)
    spectrum = Spectrum(size, len(factors))

    def unpack(results: list[Any]) -> tuple[list[Any], list[Any]]:
        values, _, rows = spectrum.split(results)
        return list(values), [from_rows(rows[start : start + size]) for start in range(0, len(rows), size)]

    def rule(results: list[Any], tangent: Any) -> list[Any]:
        values, factors = unpack(results)
        p = factors[0].transpose() @ tangent @ factors[-1]
        dots = [[[zero] * size for _ in range(size)] for _ in factors]
        for i, j in spectrum.pairs if len(factors) == 2 else ():
            total = values[i] + values[j]
            cancels = total <= values[0] * like(total, epsilon(total))
            angle = (p[i, j] - p[j, i]) * select(cancels, 0, half / select(cancels, 1, total))
            for factor, rows, turn in zip(factors, dots, (angle, -angle), strict=True):
                for k, row in enumerate(rows):
                    row[i], row[j] = row[i] - turn * factor[k, j], row[j] + turn * factor[k, i]
        shears = [(p[i, j] + p[j, i]) * half for i, j in spectrum.pairs]
        return [*(p[i, i] for i in range(size)), *shears, *(dot for rows in dots for row in rows for dot in row)]

    results = [*values, *[zero] * len(spectrum.pairs), *(entry for factor in factors for entry in factor._entries)]
    return unpack(with_rule(results, a, rule, spectrum))


def _polar_3x3(a: Any) -> tuple[Any, Any]:
    """R turns about the w for which (trace(S) - S) w is the axis of R^T dA - dA^T R, where S = R^T A."""
    values, u, v = jacobi.svd_3x3(apply("detach", a))
    is_singular = values[1] + values[2] <= values[0] * like(values[0], 16 * epsilon(values[0]))

    def rule(results: list[Any], tangent: Any) -> list[Any]:
        turn = make_matrix((3, 3), results)
        s, p = _symmetric_part(turn.transpose() @ a), turn.transpose() @ tangent
        lift = select(is_singular, like(s[0, 0], 1), 0)  # keeps the system solvable
        diagonal = [s[1, 1] + s[2, 2] + lift, s[0, 0] + s[2, 2] + lift, s[0, 0] + s[1, 1] + lift]
        rows = [vector(*[diagonal[i] if i == j else -s[i, j] for j in range(3)]) for i in range(3)]
        cofactors = from_rows([list(rows[i].cross(rows[j])) for i, j in ((1, 2), (2, 0), (0, 1))])
        inverse = cofactors * (like(lift, 1) / rows[0].dot(cofactors[0, :]))
        axis = inverse @ vector(p[2, 1] - p[1, 2], p[0, 2] - p[2, 0], p[1, 0] - p[0, 1])
        return [entry for row in turn for entry in row.cross(axis)]

    return make_matrix((3, 3), with_rule((u @ v.transpose())._entries, a, rule)), is_singular
