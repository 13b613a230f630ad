import copy
import pickle

import numpy as np
import pytest

import adcc as ti

A = np.array([[2.5, 2.0, -0.5], [1.0, 3.0, 2.5], [0.25, -1.0, 4.0]])
U, V = np.array([1.0, -2.5, 3.0]), np.array([0.5, 4.0, -1.0])
LENGTH = np.linalg.norm(U)

CASES = {
    "products": (lambda a, u, v: (a @ a, a @ u, u @ a, a * a), (A @ A, A @ U, U @ A, A * A)),
    "vectors": (
        lambda a, u, v: (u.dot(v), u.cross(v), u.xy.cross(v.xy), u.outer_product(v.xy)),
        (U @ V, np.cross(U, V), np.cross(U, V)[2], np.outer(U, V[:2])),
    ),
    "square": (
        lambda a, u, v: (a.determinant(), a.inverse(), a.trace(), a.transpose(), a[:2, :2].inverse()),
        (np.linalg.det(A), np.linalg.inv(A), np.trace(A), A.T, np.linalg.inv(A[:2, :2])),
    ),
    "norms": (
        lambda a, u, v: (u.norm(), u.norm_sqr(), u.norm(2), u.norm_inv(), u.normalized(2), a.norm()),
        (LENGTH, U @ U, np.sqrt(U @ U + 2), 1 / LENGTH, U / (LENGTH + 2), np.linalg.norm(A)),
    ),
    "reductions": (
        lambda a, u, v: (a.sum(), a.min(), a.max(), (u > 0).any(), (u > 0).all(), (u > 0).sum()),
        (A.sum(), A.min(), A.max(), True, False, 2),
    ),
    "operators": (
        lambda a, u, v: (2 - u, 3 / u, u // 2, u % 2, u**2, -u, abs(u), u + [1, 2, 3], np.float64(2) * u, u * V),  # noqa: RUF005
        (2 - U, 3 / U, U // 2, U % 2, U**2, -U, abs(U), U + np.arange(1, 4), 2 * U, U * V),
    ),
    "functions": (
        lambda a, u, v: (
            ti.sin(a),
            ti.max(u, v, 1),
            ti.select(u > v, u, 0),
            ti.atan2(u, v),
            u.cast(int),
            ti.rsqrt(a * a),
        ),
        (np.sin(A), np.maximum(np.maximum(U, V), 1), np.where(U > V, U, 0), np.arctan2(U, V), np.trunc(U), 1 / abs(A)),
    ),
    "parts": (
        lambda a, u, v: (u.zyx, u.rg, u[1:], a[1, :], a[:, 2], a[::2, 1:], a[2, 0], a[1][2]),
        (U[::-1], U[:2], U[1:], A[1], A[:, 2], A[::2, 1:], A[2, 0], A[1, 2]),
    ),
    "constructors": (
        lambda a, u, v: (
            ti.Matrix.rows([u, v]),
            ti.Matrix.cols([u, v]),
            ti.Matrix.diag(2, u[1]),
            ti.Matrix.identity(float, 2) + ti.Matrix.one(int, 2, 2),
            ti.Vector.unit(3, 1) + ti.zero(u),
            ti.math.vec4(u.xy, 1, v.z),
            ti.math.mat2(3),
        ),
        ([U, V], np.transpose([U, V]), np.eye(2) * U[1], np.eye(2) + 1, [0, 1, 0], [*U[:2], 1, V[2]], [[3, 3]] * 2),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_methods_agree_with_numpy_in_kernels_and_in_python(case):
    ti.init(default_fp=ti.f64)
    formula, wanted = CASES[case]

    @ti.kernel
    def in_kernel(a: ti.math.mat3, u: ti.math.vec3, v: ti.math.vec3):
        return formula(a, u, v)

    for results in (in_kernel(A, U, V), formula(ti.Matrix(A), ti.Vector(U), ti.Vector(V))):
        for got, want in zip(results, wanted, strict=True):
            np.testing.assert_allclose(np.array(got, float), np.array(want, float), rtol=1e-13, strict=True)


def test_four_by_four_inverse():
    values = np.random.default_rng(0).normal(size=(4, 4))
    np.testing.assert_allclose(ti.Matrix(values).inverse().to_numpy(), np.linalg.inv(values), rtol=1e-10)


def test_assigning_parts():
    @ti.pyfunc
    def edit(m, i, j):
        v = m[0, :]
        v.xy = v.yx
        v[i] += 10
        m[i, j] = v[j]
        m[2, :] = v
        m[:, i] *= 2
        m[j][0] = -1
        return m

    @ti.kernel
    def in_kernel(m: ti.math.mat3, i: int, j: int):
        return edit(m, i, j)

    for i, j in ((0, 1), (1, 2), (2, 2)):
        want, row = A.copy(), A[0, [1, 0, 2]]
        row[i] += 10
        want[i, j], want[2] = row[j], row
        want[:, i] *= 2
        want[j, 0] = -1
        assert in_kernel(A, i, j).to_list() == edit(ti.Matrix(A), i, j).to_list() == want.tolist()
    with pytest.raises(ti.KernelError, match="index 3 is out of bounds for a vector of 3"):
        in_kernel(A, 3, 0)


def test_a_bad_component_reads_zero_when_bounds_only_warn():
    ti.init(bounds="warn")

    @ti.kernel
    def read(v: ti.math.vec3, i: int) -> float:
        return v[i]

    with pytest.warns(ti.AdccWarning, match="out of bounds"):
        assert read(U, -1) == 0


def test_a_python_vector_is_an_ordinary_value():
    v = ti.Vector([1, 2.5])
    assert pickle.loads(pickle.dumps(v)).to_list() == copy.deepcopy(v).to_list() == [1.0, 2.5]
    assert (str(v), len(v), v[-1], v.n, v.m) == ("[1.  2.5]", 2, 2.5, 2, 1)
    array = np.ones(2)
    view = array[:]
    array += v
    assert view.tolist() == [2.0, 3.5]
    assert np.isnan(ti.Vector([0.0, 0.0]).normalized().to_numpy()).all()
    with pytest.raises(IndexError):
        v[2]
