"""Second derivatives of functions that are smooth at zero, although they pass through a square root there."""

import numpy as np
import pytest

import adcc as ti
from tests.lang.test_decompositions import Problem, gradient, near_ties, slope, weights

pytestmark = pytest.mark.filterwarnings("error::adcc.AdccWarning")


@pytest.mark.parametrize("dtype", [ti.f32, ti.f64])
@pytest.mark.parametrize("route", ["field", "two fields", "branch", "loop", "stage"])
def test_a_root_keeps_its_curvature_wherever_it_is_squared(route, dtype):
    ti.init(default_fp=dtype)
    p = ti.Vector.field(2, float, 2, needs_grad=True)
    square, root = (ti.field(float, 2, needs_grad=True) for _ in range(2))
    loss = ti.field(float, (), needs_grad=True)

    @ti.kernel
    def measure():
        for i in p:
            square[i] = p[i].norm_sqr()
        for i in p:
            root[i] = 3 * (ti.sqrt(square[i]) if ti.static(route == "two fields") else p[i].norm())

    @ti.kernel
    def total(trips: int):
        first = 3 * p[0].norm()
        for i in p:
            r = root[i]
            if ti.static(route == "branch"):
                r = 1.0
                if trips > 0:
                    r = 3 * p[i].norm()
            elif ti.static(route == "loop"):
                r = 0.0
                for _ in range(trips):
                    r += p[i].norm()
            elif ti.static(route == "stage"):
                r = first if i == 0 else r
            loss[None] += ti.exp(-r * r / 18)

    p[1] = point = np.array([0.5, -1])
    wanted = np.zeros((2, 2, 2, 2))
    wanted[0, :, 0], wanted[1, :, 1] = -np.eye(2), (np.outer(point, point) - np.eye(2)) * np.exp(-point @ point / 2)
    np.testing.assert_allclose(ti.ad.hessian(lambda: (measure(), total(3)), loss, p), wanted, atol=1e-6)


def test_roots_that_meet_at_zero():
    ti.init(default_fp=ti.f64)
    p, target = (ti.Vector.field(2, float, (), needs_grad=True) for _ in range(2))
    loss = ti.field(float, (), needs_grad=True)

    @ti.kernel
    def run():
        r = p[None].norm()
        clamped = ti.sqrt(ti.max(p[None].x - 1, 0))
        loss[None] = (r - target[None].norm()) ** 2 + r * (2 * p[None]).norm() + (clamped + p[None].y) ** 2

    np.testing.assert_allclose(ti.ad.hessian(run, loss, p), np.diag([6, 8]))


def test_the_norm_of_a_strain_is_squared_at_rest():
    @ti.func
    def energy(a, w):
        _, s, _ = ti.svd(a)
        return ti.log(ti.Vector([s[0, 0], s[1, 1]])).norm() ** 2

    def twin(a, w):
        return (np.log(np.linalg.svd(a)[1]) ** 2).sum()

    points, w = near_ties(2)[[0, 0, 2]], weights(2)
    problem, direction = Problem(energy, points), np.array([w, [[0, 1], [1, 0]], w])
    wanted = [slope(lambda t, a=a, d=d: gradient(twin, a + t * d, w)) for a, d in zip(points, direction, strict=True)]
    np.testing.assert_allclose(ti.ad.hvp(problem.run, problem.loss, problem.a, direction), wanted, atol=1e-6)


def test_a_complex_power_has_its_slope_and_curvature_at_zero():
    ti.init(default_fp=ti.f64)
    z, loss = ti.Vector.field(2, float, (), needs_grad=True), ti.field(float, (), needs_grad=True)

    @ti.kernel
    def run(n: float):
        loss[None] = ti.math.cpow(z[None], n).x + ti.math.cpow(z[None], 2.0).y

    np.testing.assert_allclose(ti.ad.vjp(lambda: run(1), loss, z, 1), [1, 0])
    np.testing.assert_allclose(ti.ad.hessian(lambda: run(2), loss, z), [[2, 2], [2, -2]])
