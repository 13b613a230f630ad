"""Values against NumPy and Taichi's conventions; derivatives against differences of NumPy, at ties too."""

import numpy as np
import pytest

import adcc as ti

pytestmark = pytest.mark.filterwarnings("error::adcc.AdccWarning")


def rotation(rng, n):
    q = np.linalg.qr(rng.normal(size=(n, n)))[0]
    q[:, 0] *= np.linalg.det(q)
    return q


def hard_matrices(n, count=3000):
    rng = np.random.default_rng(n)
    spectra = [1 + 10.0 ** -rng.uniform(0, 17, n) * rng.normal(size=n) for _ in range(100)]
    spectra += [10.0 ** -rng.uniform(0, 20, n) for _ in range(100)] + [rng.integers(-1, 3, n) for _ in range(100)]
    turns = [(rotation(rng, n), rotation(rng, n)) for _ in spectra]
    made = [u * s @ right.T for s, (u, v) in zip(spectra, turns, strict=True) for right in (u, v)]
    extremes = rng.normal(size=(2, n, n)) * np.array([1e30, 1e-30])[:, None, None]
    return np.array([*made, *extremes, *rng.integers(-1, 2, (300, n, n)), *rng.normal(size=(count, n, n)), 0 * made[0]])


def decompose(matrices, dtype):
    n, kind = matrices.shape[1], ti.types.ndarray
    square = ti.types.matrix(n, n, dtype)

    @ti.kernel
    def run(a: kind(square), out: kind(square)):
        for i in a:
            out[0, i], out[1, i], out[2, i] = ti.svd(a[i])
            out[3, i], out[4, i] = ti.polar_decompose(a[i])
            values, out[5, i] = ti.sym_eig(a[i])
            for k in ti.static(range(n)):
                out[6, i][k, k] = values[k]

    out = np.zeros((7, *matrices.shape), matrices.dtype)
    run(matrices, out)
    return out.astype(float)


@pytest.mark.parametrize("n", [2, 3])
@pytest.mark.parametrize(("dtype", "numpy_type"), [(ti.f32, np.float32), (ti.f64, np.float64)])
def test_values_are_accurate_to_rounding(n, dtype, numpy_type):
    a = hard_matrices(n).astype(numpy_type)
    u, s, v, r, p, q, d = decompose(a, dtype)
    a, tolerance = a.astype(float), 20 * np.finfo(numpy_type).eps
    size = np.linalg.norm(a, 2, axis=(1, 2))[:, None, None]
    for factor in (u, v, r, q):
        assert np.abs(factor @ factor.mT - np.eye(n)).max() < tolerance
    for product, wanted in ((u @ s @ v.mT, a), (r @ p, a), (q @ d @ q.mT, (a + a.mT) / 2), (p, v @ s @ v.mT)):
        assert (np.abs(product - wanted) <= tolerance * size).all()
    values = s.diagonal(0, 1, 2)
    assert (np.abs(np.abs(values) - np.linalg.svd(a)[1]) <= tolerance * size[:, 0]).all()
    assert (np.diff(np.abs(values)) <= 0).all() and (values[:, :2] >= 0).all()
    assert (np.diff(d.diagonal(0, 1, 2)) * (1 if n == 3 else -1) >= 0).all()
    assert all((np.linalg.det(factor) > 0).all() for factor in ((u, v, r) if n == 3 else (v,)))


def test_signs_are_taichis():
    u, s, v, _, _, q, _ = decompose(np.array([[[-0.5357, 0.3616], [1.304, 0.9471]], np.diag([1.0, 2])]), ti.f64)
    np.testing.assert_allclose(u, [[[-0.1572, 0.9876], [0.9876, 0.1572]], [[0, 1], [-1, 0]]], atol=1e-4)
    np.testing.assert_allclose(v, [[[0.8422, -0.5392], [0.5392, 0.8422]], [[0, 1], [-1, 0]]], atol=1e-4)
    np.testing.assert_allclose(q[0], [[0.4093, -0.9124], [0.9124, 0.4093]], atol=1e-4)
    a = [[1.3665, -0.6652, 0.3515], [0.9035, 0.094, -0.7435], [-0.9217, -0.4577, 0.2202]]
    u, s, v, _, _, q, _ = decompose(np.array([a, np.diag([1, 2, 3]), np.eye(3)]), ti.f64)
    np.testing.assert_allclose(s[0].diagonal(), [1.9047, 1.0481, -0.4384], atol=1e-4)
    np.testing.assert_allclose(q[0, 2], [0.6784, -0.6667, 0.3089], atol=1e-3)
    np.testing.assert_array_equal(v[1:], [[[0, 0, 1], [0, 1, 0], [-1, 0, 0]], np.eye(3)])


def weights(n):
    return np.cos(np.arange(n * n) + 1.0).reshape(n, n)


def spectral(a, function):
    u, s, vt = np.linalg.svd(a)
    return u * function(s) @ vt


@ti.func
def corotated(a, w):
    u, s, v = ti.svd(a)
    r = u @ v.transpose()
    return (a - r).norm_sqr() + (w * r).sum() + (s.determinant() - 1) ** 2


def corotated_twin(a, w):
    r = spectral(a, np.ones_like)
    return ((a - r) ** 2).sum() + (w * r).sum() + (np.linalg.det(a) - 1) ** 2


@ti.func
def values_only(a, w):
    _, s, _ = ti.svd(a)
    return (s**3).sum() * ti.log(s.trace())


def values_only_twin(a, w):
    s = np.linalg.svd(a)[1]
    return (s**3).sum() * np.log(s.sum())


@ti.func
def hencky(a, w):
    u, s, v = ti.svd(a)
    volume = s.determinant()
    for k in ti.static(range(a.n)):
        s[k, k] = ti.log(s[k, k]) + volume * s[k, k] ** 2
    return ti.sin(w * (u @ s @ v.transpose())).sum()


def hencky_twin(a, w):
    return np.sin(w * spectral(a, lambda s: np.log(s) + s.prod() * s**2)).sum()


@ti.func
def with_control_flow(a, w):
    u, s, v = ti.svd(a)
    if u.determinant() < 0:
        u[:, 1] *= -1
    for k in ti.static(range(a.n)):
        for _ in range(2):
            s[k, k] += ti.sin(s[k, k])
        if s[k, k] > 0.1:
            s[k, k] = ti.sqrt(s[k, k])
    rebuilt = a
    if w[0, 0] > 0:
        rebuilt = u @ (s / s.trace()) @ v.transpose()
    return (w * rebuilt).sum()


def with_control_flow_twin(a, w):
    def function(s):
        s = np.sqrt(s + np.sin(s) + np.sin(s + np.sin(s)))
        return s / s.sum()

    return (w * spectral(a, function)).sum()


@ti.func
def exponential(a, w):
    values, q = ti.sym_eig(a @ a.transpose())
    total = ti.zero(a)
    for k in ti.static(range(a.n)):
        total += ti.exp(values[k] / 4) * q[:, k].outer_product(q[:, k])
    return (w * total).sum()


def exponential_twin(a, w):
    values, q = np.linalg.eigh(a @ a.T)
    return (w * (q * np.exp(values / 4) @ q.T)).sum()


@ti.func
def polar(a, w):
    r, s = ti.polar_decompose(a)
    return (w * r).sum() + (w * s * s).sum()


def polar_twin(a, w):
    r = spectral(a, np.ones_like)
    return (w * r).sum() + (w * (r.T @ a) ** 2).sum()


@ti.func
def twice(a, w):
    u, s, v = ti.svd(a)
    return corotated(u @ s @ s @ v.transpose(), w)


def twice_twin(a, w):
    return corotated_twin(spectral(a, np.square), w)


def slope(f, h=1e-3):
    return (8 * (f(h) - f(-h)) - f(2 * h) + f(-2 * h)) / (12 * h)


def gradient(twin, a, w):
    units = np.eye(a.size).reshape(-1, *a.shape)
    return np.reshape([slope(lambda t, unit=unit: twin(a + t * unit, w)) for unit in units], a.shape)


def near_ties(n):
    rng = np.random.default_rng(5)
    spectra = [[1.7, 1.1, 0.6], [1.2, 1.2, 1.2], [1.2, 1.2, 0.7], [1.5, 0.9, 0.9]]
    spectra += [[1.2 + gap, 1.2, 1.2 - 2 * gap] for gap in 10.0 ** -np.arange(2, 16)]
    return np.array(
        [np.eye(n), np.diag([1.5, 1, 0.5][:n]), *(rotation(rng, n) * s[:n] @ rotation(rng, n) for s in spectra)]
    )


class Problem:
    def __init__(self, energy, points, dtype=ti.f64):
        ti.init(default_fp=dtype)
        n = points.shape[1]
        self.a = a = ti.Matrix.field(n, n, float, len(points), needs_grad=True)
        self.each = each = ti.field(float, len(points), needs_grad=True)
        self.loss = loss = ti.field(float, (), needs_grad=True)
        w = ti.Matrix.field(n, n, float, ())
        a.from_numpy(points)
        w.from_numpy(weights(n))

        @ti.kernel
        def run():
            for i in a:
                each[i] = energy(a[i], w[None])
                loss[None] += each[i]

        self.run = run

    def gradient(self):
        with ti.ad.Tape(self.loss):
            self.run()
        return self.a.grad.to_numpy()


SMOOTH = [
    (corotated, corotated_twin),
    (values_only, values_only_twin),
    (hencky, hencky_twin),
    (with_control_flow, with_control_flow_twin),
    (exponential, exponential_twin),
    (polar, polar_twin),
    (twice, twice_twin),
]


@pytest.mark.parametrize("n", [2, 3])
@pytest.mark.parametrize(("energy", "twin"), SMOOTH)
def test_both_modes_are_right_at_and_near_ties(n, energy, twin):
    points = near_ties(n)
    problem, direction = Problem(energy, points), np.random.default_rng(1).normal(size=points.shape)
    wanted = np.array([gradient(twin, a, weights(n)) for a in points])
    np.testing.assert_allclose(problem.gradient(), wanted, rtol=1e-7, atol=1e-7)
    tangents = ti.ad.jvp(problem.run, problem.each, problem.a, direction)
    np.testing.assert_allclose(tangents, (wanted * direction).sum((1, 2)), rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize(
    ("n", "energy", "twin"), [*((2, *pair) for pair in SMOOTH[:6]), *((3, *SMOOTH[k]) for k in (0, 1, 4, 5))]
)
def test_second_order_is_right_at_ties(n, energy, twin):
    if energy is with_control_flow:  # the values pass through a loop's stack, where the pass loses them and refuses
        points, w = near_ties(n)[[1, 2, 6, 7]], weights(n)
    else:
        points, w = near_ties(n)[:8], weights(n)
    problem, direction = Problem(energy, points), np.random.default_rng(1).normal(size=points.shape)
    wanted = [slope(lambda t, a=a, d=d: gradient(twin, a + t * d, w)) for a, d in zip(points, direction, strict=True)]
    np.testing.assert_allclose(ti.ad.hvp(problem.run, problem.loss, problem.a, direction), wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("n", [2, 3])
@pytest.mark.parametrize(("energy", "twin"), [SMOOTH[0], SMOOTH[2]])
def test_single_precision_keeps_its_digits_near_ties(n, energy, twin):
    points = near_ties(n)
    wanted = [gradient(twin, a, weights(n)) for a in points]
    np.testing.assert_allclose(Problem(energy, points, ti.f32).gradient(), wanted, rtol=3e-4, atol=3e-4)


def test_a_kink_between_near_values_is_not_smoothed_over():
    @ti.func
    def clamped(a, w):
        u, s, v = ti.svd(a)
        return (w * (u @ ti.min(s, 1) @ v.transpose())).sum()

    w = weights(2)
    got = Problem(clamped, np.diag([1 + 3e-7, 1 - 1e-7])[None]).gradient()[0]
    assert got[0, 1] + got[1, 0] == pytest.approx((w[0, 1] + w[1, 0]) / 4, rel=1e-7)


@ti.func
def leading_vector(a, w):
    u, _, _ = ti.svd(a)
    return u[:, 0].dot(w @ u[:, 0])


@ti.func
def uneven_scaling(a, w):
    u, s, v = ti.svd(a)
    s[0, 0] *= 2
    return (w * (u @ s @ v.transpose())).sum()


@pytest.mark.parametrize(
    ("energy", "twin", "chosen"),
    [
        (leading_vector, lambda a, w: (u := np.linalg.svd(a)[0][:, 0]) @ w @ u, [1, 2, 5]),
        (uneven_scaling, lambda a, w: (w * spectral(a, lambda s: s * [2, 1, 1])).sum(), [1, 2]),
    ],
)
def test_separate_factors_are_refused_only_at_ties(energy, twin, chosen):
    points = near_ties(3)[chosen]
    problem = Problem(energy, points)
    np.testing.assert_allclose(problem.gradient(), [gradient(twin, a, weights(3)) for a in points], atol=1e-7)
    problem.a[0] = np.eye(3)
    with pytest.raises(ti.AdccError, match=r"ti\.svd") as caught:
        problem.gradient()
    assert caught.value.diagnostic.code == "tied-values"
    with pytest.raises(ti.AdccError, match="tie"):
        ti.ad.jvp(problem.run, problem.each, problem.a, np.ones_like(points))


@pytest.mark.parametrize("point", [np.zeros((2, 2)), np.diag([1.0, 1, -1]), np.diag([1.0, 0, 0])])
@pytest.mark.parametrize("energy", [polar, corotated])
def test_a_matrix_without_a_nearest_rotation_refuses_any_derivative_but_zero(energy, point):
    n = len(point)
    points = np.array([point, near_ties(n)[2]])
    problem, twin = Problem(energy, points), dict(SMOOTH)[energy]
    with pytest.raises(ti.AdccError, match="tied-values"):
        problem.gradient()
    with pytest.raises(ti.AdccError, match="tied-values"):
        ti.ad.jvp(problem.run, problem.each, problem.a, np.array([weights(n)] * 2))
    wanted = gradient(twin, points[1], weights(n))
    np.testing.assert_allclose(ti.ad.vjp(problem.run, problem.each, problem.a, [0, 1]), [0 * point, wanted], atol=1e-7)
    tangents = ti.ad.jvp(problem.run, problem.each, problem.a, np.array([0 * point, weights(n)]))
    np.testing.assert_allclose(tangents, [0, (wanted * weights(n)).sum()], atol=1e-7)


@pytest.mark.parametrize("n", [2, 3, 4])
def test_solve_pivots_and_has_the_right_gradient(n):
    @ti.func
    def response(a, w):
        return ti.solve(a, w[0, :]).norm_sqr()

    points = np.array([np.roll(np.eye(n), 1, 0), np.roll(np.eye(n), 1, 1) * 3 + weights(n)])
    wanted = [gradient(lambda a, w: (np.linalg.solve(a, w[0]) ** 2).sum(), a, weights(n)) for a in points]
    np.testing.assert_allclose(Problem(response, points).gradient(), wanted, atol=1e-8)


def test_eig_gives_real_and_complex_pairs():
    ti.init(default_fp=ti.f64)

    @ti.kernel
    def run(a: ti.math.mat2):
        return ti.eig(a)

    rng = np.random.default_rng(0)
    for a in [*rng.normal(size=(30, 2, 2)), *rng.integers(-1, 2, (100, 2, 2))]:
        values, vectors = (part.to_numpy() for part in run(a))
        values, vectors = values @ [1, 1j], vectors[::2] + 1j * vectors[1::2]
        np.testing.assert_allclose(values, np.sort_complex(np.linalg.eigvals(a))[::-1], atol=1e-7)
        np.testing.assert_allclose(a @ vectors, vectors * values, atol=1e-14)
        np.testing.assert_allclose(np.linalg.norm(vectors, axis=0), 1)
    np.testing.assert_allclose(run([[4, -2], [-3, 1]])[1][::2, :], [[0.82456, -0.41597], [-0.56577, -0.90938]], 1e-4)


def test_eig_has_the_right_gradient_or_refuses():
    @ti.func
    def parts(a, w):
        return (w * ti.eig(a)[0]).sum()

    def twin(a, w):
        values = np.sort_complex(np.linalg.eigvals(a))[::-1]
        return w[:, 0] @ values.real + w[:, 1] @ values.imag

    points = np.array([[[1, 2], [3, 4]], [[1, -2], [3, 1.5]], [[1, 0], [0, 2]]])
    problem = Problem(parts, points)
    np.testing.assert_allclose(problem.gradient(), [gradient(twin, a, weights(2)) for a in points], atol=1e-8)
    problem.a[0] = [[1, 1], [0, 1]]
    with pytest.raises(ti.AdccError, match="equal"):
        problem.gradient()


def test_a_symmetric_function_of_repeated_eigenvalues_is_right_or_refused():
    @ti.func
    def squares(a, w):
        return ti.eig(a)[0][:, 0].norm_sqr()

    problem = Problem(squares, np.eye(2)[None] * 3)
    np.testing.assert_allclose(problem.gradient()[0], 6 * np.eye(2))  # the trace of A @ A
    problem.a[0] = [[1, 1], [0, 1]]
    with pytest.raises(ti.AdccError, match="equal"):
        problem.gradient()


def test_the_type_follows_the_matrix_or_dt():
    ti.init(default_fp=ti.f64)
    seen = []

    @ti.kernel
    def run(a: ti.types.matrix(3, 3, ti.i32)):
        ti.static(note(ti.svd(a), ti.svd(a, ti.f32), ti.sym_eig(a, ti.f32), ti.polar_decompose(a, ti.f16)))

    def note(*results):
        seen.extend(result[1][0, 0].dtype for result in results)

    run(np.eye(3, dtype=int))
    assert seen == [ti.f64, ti.f32, ti.f32, ti.f16]


@pytest.mark.parametrize("function", [ti.svd, ti.polar_decompose, ti.sym_eig, ti.eig])
def test_bad_arguments_are_errors(function):
    @ti.kernel
    def run():
        function(ti.Matrix.identity(float, 4))

    with pytest.raises(ti.CompileError, match="cannot take a 4x4 matrix"):
        run()
    with pytest.raises(ti.AdccError, match="only inside a kernel"):
        function(ti.math.eye(2))


def test_factors_cross_stages_loops_and_overwrites():
    ti.init(default_fp=ti.f64)
    a = ti.Matrix.field(2, 2, float, 2, needs_grad=True)
    loss, w = ti.field(float, (), needs_grad=True), weights(2)

    @ti.kernel
    def run(steps: int):
        u, _, v = ti.svd(a[0])
        for i in range(1, 2):
            for _ in range(steps):
                left, s, right = ti.svd(a[i])
                a[i] = left @ ti.tanh(s) @ right.transpose() @ u @ v.transpose()
            loss[None] += (ti.Matrix(w) * a[i]).sum()

    def twin(both, w):
        state = both[1]
        for _ in range(3):
            state = spectral(state, np.tanh) @ spectral(both[0], np.ones_like)
        return (w * state).sum()

    points = near_ties(2)[[2, 0]]
    a.from_numpy(points)
    with ti.ad.Tape(loss):
        run(3)
    np.testing.assert_allclose(a.grad.to_numpy(), gradient(twin, points, w), atol=1e-8)


def test_an_elastic_stress_scattered_to_a_grid_is_right_at_rest():
    @ti.func
    def scattered(a, w):
        u, s, v = ti.svd(a)
        volume, plastic = 1.0, a
        for d in ti.static(range(3)):
            if w[0, 0] > 0:
                s[d, d] = ti.min(ti.max(s[d, d], 0.975), 1.1)
            volume *= s[d, d]
        if w[0, 0] > 0:
            plastic = u @ s @ v.transpose()
        stress = 2 * (plastic - u @ v.transpose()) @ plastic.transpose() + ti.math.eye(3) * volume * (volume - 1)
        total = 0.0
        for offset in ti.static(ti.grouped(ti.ndrange(3, 3, 3))):
            total += ti.sin(w @ stress @ (offset - 0.3) + 0.2).sum()
        return total

    def twin(a, w):
        plastic = spectral(a, lambda s: s.clip(0.975, 1.1))
        volume = np.linalg.det(plastic)
        stress = 2 * (plastic - spectral(a, np.ones_like)) @ plastic.T + np.eye(3) * volume * (volume - 1)
        return np.sin(w @ stress @ (np.indices((3, 3, 3)).reshape(3, -1) - 0.3) + 0.2).sum()

    points = near_ties(3)[[0, 1, 3, 4, 5]]
    wanted = [gradient(twin, a, weights(3)) for a in points]
    np.testing.assert_allclose(Problem(scattered, points).gradient(), wanted, rtol=1e-6, atol=1e-6)
