"""`ti.math` against NumPy, in kernels and in Python, with gradients against differences."""

import numpy as np
import pytest

import adcc as ti
from adcc import math as tm

POINTS = np.random.default_rng(0).uniform(-1.5, 1.5, (12, 3))
NORMAL = np.array([0.6, 0.0, -0.8])


def as_complex(function):
    def twin(v):
        z = function(complex(v[0], v[1]), complex(v[2], 0.5))
        return [z.real, z.imag]

    return twin


def turn(axis, angle):
    """For column vectors, as a power series."""
    generator = np.cross(np.eye(3), np.array(axis) / np.linalg.norm(axis)) * angle
    term, total = np.eye(3), np.eye(3)
    for k in range(1, 30):
        term = term @ generator / k
        total += term
    return total


def padded(matrix, shift=(0, 0, 0)):
    return np.block([[matrix, np.array(shift)[:, None]], [np.array([0, 0, 0, 1])]])


def euler(yaw, pitch, roll):
    return padded((turn([0, 1, 0], yaw) @ turn([1, 0, 0], pitch) @ turn([0, 0, 1], roll)).T)


def snell(v):
    ray = v / np.linalg.norm(v)
    along = 1.2 * (ray - ray @ NORMAL * NORMAL)
    return along - np.sqrt(1 - along @ along) * NORMAL if along @ along < 1 else np.zeros(3)


CASES = {
    "mix": (lambda v: tm.mix(v.xy, 2, v.z), lambda v: v[:2] + (2 - v[:2]) * v[2]),
    "clamp": (lambda v: tm.clamp(v, -0.5, 1), lambda v: np.clip(v, -0.5, 1)),
    "step": (lambda v: tm.step(0.2, v), lambda v: 1.0 * (v >= 0.2)),
    "smoothstep": (lambda v: tm.smoothstep(1, -1, v), lambda v: 0.5 - (t := np.clip(v, -1, 1)) * (3 - t * t) / 4),
    "sign": (tm.sign, np.sign),
    "fract": (tm.fract, lambda v: v % 1),
    "mod": (lambda v: tm.mod(v.xy, v.z), lambda v: v[:2] % v[2]),
    "log2": (lambda v: tm.log2(v + 2), lambda v: np.log2(v + 2)),
    "degrees": (tm.degrees, np.degrees),
    "radians": (tm.radians, np.radians),
    "dot": (lambda v: tm.dot(v, v.zxy), lambda v: v @ np.roll(v, 1)),
    "cross": (lambda v: tm.cross(v, v.zxy), lambda v: np.cross(v, np.roll(v, 1))),
    "length": (tm.length, np.linalg.norm),
    "distance": (lambda v: tm.distance(v, NORMAL), lambda v: np.linalg.norm(v - NORMAL)),
    "normalize": (tm.normalize, lambda v: v / np.linalg.norm(v)),
    "reflect": (lambda v: tm.reflect(v, NORMAL), lambda v: (np.eye(3) - 2 * np.outer(NORMAL, NORMAL)) @ v),
    "refract": (lambda v: tm.refract(tm.normalize(v), NORMAL, 1.2), snell),
    "inverse": (
        lambda v: tm.inverse(tm.mat2(v, 1) + 4 * tm.eye(2)),
        lambda v: np.linalg.inv([[v[0] + 4, v[1]], [v[2], 5]]),
    ),
    "determinant": (lambda v: tm.determinant(tm.mat2(v, 1)), lambda v: v[0] - v[1] * v[2]),
    "rotation2d": (lambda v: tm.rotation2d(v.x) @ tm.vdir(v.y), lambda v: turn([0, 0, 1], v[0] + v[1])[:2, 0]),
    "translate": (lambda v: tm.translate(*v), lambda v: padded(np.eye(3), v)),
    "scale": (lambda v: tm.scale(*v), lambda v: padded(np.diag(v))),
    "rot_by_axis": (lambda v: tm.rot_by_axis(v, v.x), lambda v: padded(turn(v, v[0]).T)),
    "rot_yaw_pitch_roll": (lambda v: tm.rot_yaw_pitch_roll(*v), lambda v: euler(*v)),
    "rotation3d": (lambda v: tm.rotation3d(*v), lambda v: euler(v[2], v[0], v[1])),
    "cmul": (lambda v: tm.cmul(v.xy, tm.vec2(v.z, 0.5)), as_complex(lambda z, w: z * w)),
    "cdiv": (lambda v: tm.cdiv(v.xy, tm.vec2(v.z, 0.5)), as_complex(lambda z, w: z / w)),
    "cinv": (lambda v: tm.cinv(tm.cconj(v.xy)), as_complex(lambda z, w: 1 / z.conjugate())),
    "csqrt": (lambda v: tm.csqrt(v.xy), as_complex(lambda z, w: np.sqrt(z))),
    "cexp": (lambda v: tm.cexp(v.xy), as_complex(lambda z, w: np.exp(z))),
    "clog": (lambda v: tm.clog(v.xy), as_complex(lambda z, w: np.log(z))),
    "cpow": (lambda v: tm.cpow(v.xy, v.z) + tm.cpow(v.xy, 3), as_complex(lambda z, w: z**w.real + z**3)),
}


def values_and_tangents(function, points, shape):
    x = ti.Vector.field(3, float, len(points), needs_grad=True)
    y = ti.Matrix.field(*(*shape, None)[:2], float, len(points), needs_grad=True) if shape else None
    y = y or ti.field(float, len(points), needs_grad=True)

    @ti.kernel
    def run():
        for i in x:
            y[i] = function(x[i])

    x.from_numpy(points)
    run()
    return y.to_numpy(), ti.ad.jvp(run, y, x, np.ones_like(points))


@pytest.mark.parametrize("name", CASES)
def test_values_and_derivatives(name):
    ti.init(default_fp=ti.f64)
    function, twin = CASES[name]
    wanted = np.array([twin(v) for v in POINTS])
    values, tangents = values_and_tangents(function, POINTS, wanted.shape[1:])
    np.testing.assert_allclose(values, wanted, atol=1e-13)
    np.testing.assert_allclose([np.array(function(ti.Vector(v))) for v in POINTS], wanted, atol=1e-13)
    slopes = [(np.array(twin(v + 1e-6)) - twin(v - 1e-6)) / 2e-6 for v in POINTS]
    np.testing.assert_allclose(tangents, slopes, rtol=1e-6, atol=1e-7)


def test_singular_points_leak_no_nan():
    points = np.array([[4.0, 0, 0], [0, 0, 0]])
    values, tangents = values_and_tangents(lambda v: tm.csqrt(v.xy) + tm.cpow(v.xy, 2.5), points, (2,))
    np.testing.assert_allclose(values, [[34, 0], [0, 0]], 1e-6)
    np.testing.assert_allclose(tangents[0], [20.25, 20.25], 1e-6)


def test_clamp_passes_the_gradient_at_its_limits():
    _, tangents = values_and_tangents(lambda v: tm.clamp(v, 0, 1), np.array([[0, 1, 1.5]]), (3,))
    assert tangents.tolist() == [[1, 1, 0]]


def test_classification_and_bits():
    @ti.kernel
    def run(v: tm.vec4, n: int):
        return tm.isnan(v), tm.isinf(v), tm.popcnt(n), tm.clz(n), tm.sign(n), tm.log2(n + 2), tm.mod(n, -4)

    nans, infinities, *rest = run([np.nan, -np.inf, np.inf, 3e38], 6)
    assert (nans.to_list(), infinities.to_list(), rest) == ([1, 0, 0, 0], [0, 1, 1, 0], [2, 29, 1, 3, -2])
    assert tm.isnan(tm.nan) and tm.isinf(-tm.inf) and not tm.isinf(1e300)


def test_a_wrong_shape_is_an_error():
    with pytest.raises(ti.AdccError, match="`cmul` cannot take a vector of 3"):
        tm.cmul(tm.vec3(1), tm.vec2(1))


def test_randn_is_standard_normal():
    x = ti.field(float, 200_000)

    @ti.kernel
    def draw():
        for i in x:
            x[i] = ti.randn()

    draw()
    np.testing.assert_allclose([(x.to_numpy() ** k).mean() for k in (1, 2, 3, 4)], [0, 1, 0, 3], atol=0.06)
