"""Factors that leave their decomposition's loop iteration: at a tie the derivative is NumPy's, or an error."""

import numpy as np
import pytest

import adcc as ti
from tests.lang.test_decompositions import gradient, near_ties, slope, spectral, weights

pytestmark = pytest.mark.filterwarnings("error::adcc.AdccWarning")


@ti.func
def rotation(u, s, v):
    return u @ v.transpose()


@ti.func
def stress(u, s, v):
    volume = s.determinant()
    return 3 * u @ v.transpose() + 50 * volume * (volume - 1) * ti.Matrix.identity(float, u.n)


def stress_twin(a):
    return 3 * spectral(a, np.ones_like) + 50 * np.linalg.det(a) * (np.linalg.det(a) - 1) * np.eye(len(a))


@ti.func
def stretches(u, s, v):
    total = ti.zero(u)
    for k in ti.static(range(u.n)):
        total += (s[k, k] - 1) ** 2
    return total


@ti.func
def rebuilt(u, s, v):
    return u @ s @ v.transpose()


@ti.func
def strain(u, s, v):
    for k in ti.static(range(u.n)):
        s[k, k] = ti.log(s[k, k])
    return u @ s @ v.transpose()


@ti.func
def left_stretch(u, s, v):
    total = ti.zero(u)
    for k in ti.static(range(u.n)):
        total += s[k, k] * u[:, k].outer_product(u[:, k])
    return total


HARMLESS = [
    (rotation, lambda a: spectral(a, np.ones_like)),
    (stress, stress_twin),
    (stretches, lambda a: ((np.linalg.svd(a)[1] - 1) ** 2).sum()),
]
PRODUCTS = [
    (rebuilt, lambda a: a),
    (strain, lambda a: spectral(a, np.log)),
    (left_stretch, lambda a: a @ spectral(a, np.ones_like).T),
]


@ti.func
def svd(a):
    return ti.svd(a)


@ti.func
def svd_with_signs_fixed(a):
    u, s, v = ti.svd(a)
    if u.determinant() < 0:
        u, v = -u, -v
    return u, s, v


class Stored:
    def __init__(self, use, points, dtype=ti.f64, decompose=svd):
        ti.init(default_fp=dtype)
        n = points.shape[1]
        a, u, s, v, w = (ti.Matrix.field(n, n, float, len(points), needs_grad=True) for _ in range(5))
        self.a, self.w, self.loss = a, w, ti.field(float, (), needs_grad=True)
        self.points, loss = points, self.loss
        a.from_numpy(points)
        self.weigh(weights(n))

        @ti.kernel
        def split():
            for i in a:
                u[i], s[i], v[i] = decompose(a[i])

        @ti.kernel
        def join():
            for i in a:
                loss[None] += (w[i] * use(u[i], s[i], v[i])).sum()

        self.split, self.join = split, join

    def weigh(self, w):
        self.w.from_numpy(np.broadcast_to(w, self.points.shape).copy())

    def run(self):
        self.split()
        self.join()

    def gradient(self):
        with ti.ad.Tape(self.loss):
            self.run()
        return self.a.grad.to_numpy()


def wanted(twin, points, w):
    return np.array([gradient(lambda a, w: (w * twin(a)).sum(), a, w) for a in points])


def one_entry(n):
    return np.outer(np.eye(n)[0], np.eye(n)[1])


@pytest.mark.parametrize("n", [2, 3])
@pytest.mark.parametrize(("dtype", "tolerance"), [(ti.f64, 1e-7), (ti.f32, 1e-3)])
@pytest.mark.parametrize(("use", "twin"), HARMLESS)
def test_the_rotation_and_symmetric_functions_are_right(n, dtype, tolerance, use, twin):
    gaps = 10.0 ** -np.arange(2, 16)[:, None, None]
    points = np.array([*near_ties(n), *(np.eye(n) + gaps * np.random.default_rng(0).normal(size=(len(gaps), n, n)))])
    problem = Stored(use, points, dtype)
    np.testing.assert_allclose(problem.gradient(), wanted(twin, points, weights(n)), rtol=tolerance, atol=tolerance)


def test_a_product_rebuilt_from_the_diagonal_is_refused_under_a_shear_alone():
    @ti.func
    def from_diagonal(u, s, v):
        return u @ ti.Matrix([[s[0, 0], 0], [0, s[1, 1]]]) @ v.transpose()

    problem = Stored(from_diagonal, np.eye(2)[None])
    problem.weigh(one_entry(2))
    with pytest.raises(ti.AdccError, match="tied-values"):
        problem.gradient()


def test_the_rotation_is_right_after_a_branch_on_the_signs():
    points = near_ties(3)
    got = Stored(rotation, points, decompose=svd_with_signs_fixed).gradient()
    np.testing.assert_allclose(got, wanted(HARMLESS[0][1], points, weights(3)), atol=1e-7)


@pytest.mark.parametrize("n", [2, 3])
@pytest.mark.parametrize(("dtype", "tolerance"), [(ti.f64, 1e-7), (ti.f32, 1e-3)])
@pytest.mark.parametrize(("use", "twin"), PRODUCTS)
def test_a_product_is_right_or_refused(n, dtype, tolerance, use, twin):
    points = near_ties(n)
    problem, refused = Stored(use, points, dtype), set()
    for w in (weights(n), one_entry(n)):
        for k, true in enumerate(wanted(twin, points, w)):
            problem.weigh((np.arange(len(points)) == k)[:, None, None] * w)  # the others have zero adjoints
            try:
                got = problem.gradient()
            except ti.AdccError as error:
                refused.add((k, error.diagnostic.code))
            else:
                np.testing.assert_allclose(got[k], true, atol=tolerance)
                assert not np.delete(got, k, 0).any()
    assert (0, "tied-values") in refused
    assert {k for k, _ in refused}.isdisjoint([1, 2, 6, 7])


@pytest.mark.parametrize("n", [2, 3])
def test_stored_eigenvectors_are_refused_only_if_used(n):
    @ti.func
    def decompose(a):
        values, q = ti.sym_eig(a)
        d = ti.zero(a)
        for k in ti.static(range(n)):
            d[k, k] = values[k]
        return q, d, q

    points = 2 * np.eye(n)[None]
    got = Stored(stretches, points, decompose=decompose).gradient()
    np.testing.assert_allclose(got[0], 2 * weights(n).sum() * np.eye(n))
    problem = Stored(left_stretch, points, decompose=decompose)
    problem.weigh(one_entry(n))
    with pytest.raises(ti.AdccError, match="eigenvalues tie"):
        problem.gradient()


def test_a_chain_by_hand_is_judged_like_a_tape():
    def by_hand(use):
        problem = Stored(use, np.eye(3)[None])
        problem.run()
        problem.loss.grad[None] = 1
        problem.join.grad()
        problem.split.grad()
        return problem.a.grad.to_numpy()[0]

    np.testing.assert_allclose(by_hand(rotation), (weights(3) - weights(3).T) / 2, atol=1e-14)
    with pytest.raises(ti.AdccError, match="tied-values"):
        by_hand(rebuilt)


def test_forward_mode_refuses_only_a_shear_of_tied_values():
    points, w = np.array([np.eye(2), near_ties(2)[2]]), weights(2)
    problem, direction = Stored(strain, points), np.array([[[1, 2], [-2, 3]], w])
    true = (wanted(PRODUCTS[1][1], points, w) * direction).sum()
    assert ti.ad.jvp(problem.run, problem.loss, problem.a, direction) == pytest.approx(true)
    with pytest.raises(ti.AdccError, match="tied-values"):
        ti.ad.jvp(problem.run, problem.loss, problem.a, np.array([w, w]))


def test_second_order_is_right_apart_and_refused_at_a_tie():
    points, w = near_ties(2)[[2]], weights(2)
    problem = Stored(strain, points)
    true = slope(lambda t: wanted(PRODUCTS[1][1], points + t * w, w))
    np.testing.assert_allclose(ti.ad.hvp(problem.run, problem.loss, problem.a, w[None]), true, atol=1e-6)
    problem.a[0] = np.diag([1 + 1e-7, 1])  # far enough apart for first order only
    with pytest.raises(ti.AdccError, match="tied-values"):
        ti.ad.hvp(problem.run, problem.loss, problem.a, w[None])
    problem.a[0] = np.eye(2)
    problem.weigh(0 * w)  # the first derivative is zero, and the factors stand still
    with pytest.raises(ti.AdccError, match="tied-values"):
        ti.ad.hvp(problem.run, problem.loss, (problem.a, problem.w), (0 * w[None], w[None]))


@pytest.mark.parametrize("crossing", ["stage", "loop", "array"])
def test_other_ways_out_of_the_iteration(crossing):
    ti.init(default_fp=ti.f64)
    a, loss = ti.Matrix.field(2, 2, float, (), needs_grad=True), ti.field(float, (), needs_grad=True)
    kept, w = ti.ndarray(ti.math.mat2, 3, needs_grad=True), weights(2)

    @ti.kernel
    def run(use: ti.template(), kept: ti.types.ndarray(), trips: int):
        u, s, v = ti.svd(a[None])
        if ti.static(crossing == "array"):
            kept[0], kept[1], kept[2] = u, s, v
        if ti.static(crossing == "loop"):
            if trips > 0:
                for _ in range(trips):
                    u, v = -u, -v
            loss[None] += (ti.Matrix(w) * use(u, s, v)).sum()
        else:
            for _ in range(trips):
                if ti.static(crossing == "array"):
                    loss[None] += (ti.Matrix(w) * use(kept[0], kept[1], kept[2])).sum()
                else:
                    loss[None] += (ti.Matrix(w) * use(u, s, v)).sum()

    a[None] = np.eye(2)
    np.testing.assert_allclose(ti.ad.vjp(lambda: run(rotation, kept, 1), loss, a, 1), (w - w.T) / 2, atol=1e-14)
    for use in (rebuilt, strain):
        with pytest.raises(ti.AdccError, match="tied-values"):
            ti.ad.vjp(lambda use=use: run(use, kept, 1), loss, a, 1)


def test_values_kept_as_a_vector_are_refused_in_a_product():
    ti.init(default_fp=ti.f64)
    a, u, v = (ti.Matrix.field(2, 2, float, (), needs_grad=True) for _ in range(3))
    values, loss = ti.Vector.field(2, float, (), needs_grad=True), ti.field(float, (), needs_grad=True)

    @ti.kernel
    def split():
        u[None], s, v[None] = ti.svd(a[None])
        values[None] = [s[0, 0], s[1, 1]]

    @ti.kernel
    def join():
        loss[None] = (u[None] @ ti.Matrix([[values[None].x, 0], [0, values[None].y]]) @ v[None].transpose())[0, 1]

    a[None] = np.diag([2, 1])
    np.testing.assert_allclose(ti.ad.vjp(lambda: (split(), join()), loss, a, 1), one_entry(2), atol=1e-14)
    a[None] = np.eye(2)
    with pytest.raises(ti.AdccError, match="tied-values"):
        ti.ad.vjp(lambda: (split(), join()), loss, a, 1)
