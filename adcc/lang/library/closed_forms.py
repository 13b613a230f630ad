"""`solve` and `eig`. They take a fixed number of steps, so they are differentiated like any other code."""

from typing import Any

from adcc.ir.nodes import Message
from adcc.lang.dtypes import ArgumentError
from adcc.lang.elimination import LARGEST, solved
from adcc.lang.library.reals import (
    direction,
    epsilon,
    from_columns,
    from_rows,
    like,
    refuse_derivative,
    square_matrix,
    unit_scale,
    vector,
)
from adcc.lang.matrix import Matrix, make_matrix
from adcc.lang.ops import select, sqrt
from adcc.parse.trace import error
from adcc.parse.values import as_tensor, convert, describe

_REPEATED_ROOT = Message(
    "error",
    "tied-values",
    "the two eigenvalues are equal here, or nearly, so neither they nor the eigenvectors have a derivative",
    "use `ti.sym_eig` for a symmetric matrix, or write the formula in terms of the trace and the determinant",
)


def solve(A: Any, b: Any, dt: Any = None) -> Any:
    """The x for which `A @ x = b`, by elimination with row pivoting. A singular A gives infinities or NaN."""
    a, dtype = square_matrix("solve", A, dt, range(1, LARGEST + 1))
    size, right = a.n, as_tensor(b)
    if not isinstance(right, Matrix) or (right.n, right.m) != (size, 1):
        message = f"`ti.solve` cannot take {describe(a)} and {describe(right)}"
        raise error("shape-mismatch", message, f"pass a vector of {size}", ArgumentError)
    rows = [[*row, entry] for row, entry in zip(a, convert(right, a[0, 0].dtype)._entries, strict=True)]
    return convert(make_matrix((size,), [x for (x,) in solved(rows)]), dtype)


def eig(A: Any, dt: Any = None) -> tuple[Any, Any]:
    """The eigenvalues of a 2x2 matrix as rows of (real, imaginary), and its eigenvectors as the columns of a 4x2
    matrix, each (real, imaginary, real, imaginary). The larger real or imaginary part comes first.
    """
    matrix, dtype = square_matrix("eig", A, dt, (2,))
    scaled, power = unit_scale(matrix)
    a, b, c, d = scaled._entries
    mean, half, zero = (a + d) * like(a, 0.5), (a - d) * like(a, 0.5), like(a, 0)
    square = half * half + b * c
    is_real, repeats = square >= 0, square == 0
    root = select(repeats, 0, sqrt(select(repeats, 1, abs(square))))
    uneven, near = vector(half, b, c), like(a, epsilon(a) ** 0.5)
    (root,) = refuse_derivative(vector(root), uneven, repeats, _REPEATED_ROOT)
    real, imaginary = select(is_real, root, 0), select(is_real, 0, root)
    values = from_rows([[mean + real, imaginary], [mean - real, -imaginary]]) * power
    # With only one eigenvector the root's slope is infinite, so even a symmetric function of the values loses a term.
    values = refuse_derivative(values, uneven, root < near * abs(uneven).max(), _REPEATED_ROOT)
    length = sqrt(select(is_real, 1, half * half + root * root + c * c))
    vectors = []
    for sign in (1, -1):
        x, y = _real_eigenvector(half, b, c, root, sign)
        vectors.append(list(select(is_real, vector(x, zero, y, zero), vector(half, sign * root, c, zero) / length)))
    columns = refuse_derivative(from_columns(vectors), uneven, root <= near, _REPEATED_ROOT)
    return convert(values, dtype), convert(columns, dtype)


def _real_eigenvector(half: Any, b: Any, c: Any, root: Any, sign: int) -> tuple[Any, Any]:
    """Either column of A minus the other eigenvalue will do. This takes the longer, with the first one's sign."""
    first, second = vector(half + sign * root, c), vector(b, sign * root - half)
    second = select(sign * c < 0, -second, second)
    x, y, is_zero = direction(*select(first.norm_sqr() >= second.norm_sqr(), first, second))
    return (x, y) if sign > 0 else (select(is_zero, 0, x), select(is_zero, 1, y))
