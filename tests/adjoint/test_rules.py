"""The table of derivatives against differences of NumPy's functions, in both modes and to second order."""

import numpy as np
import pytest

import adcc as ti
from tests.support import close, define, field

FUNCTIONS = {
    "x + y": np.add,
    "x - y": np.subtract,
    "-x * y": lambda x, y: -x * y,
    "x / y": np.divide,
    "x ** y": np.power,
    "x ** -3 + y ** 0.5": lambda x, y: x**-3 + y**0.5,
    "ti.raw_mod(7 * x, y) ** 2": lambda x, y: np.fmod(7 * x, y) ** 2,
    "(-7 * x % y) ** 2": lambda x, y: (-7 * x % y) ** 2,
    "ti.abs(x - y) ** 3": lambda x, y: abs(x - y) ** 3,
    "ti.min(x, y) ** 2 * ti.max(x, y)": lambda x, y: min(x, y) ** 2 * max(x, y),
    "ti.atan2(x, -y)": lambda x, y: np.arctan2(x, -y),
    "ti.rsqrt(x * y)": lambda x, y: (x * y) ** -0.5,
    **{
        f"ti.{name}(x * y)": lambda x, y, name=name: getattr(np, name)(x * y)
        for name in ("sqrt", "exp", "log", "sin", "cos", "tan", "tanh", "asin", "acos")
    },
}


def program(expression, point):
    p, loss = field(point), field(0.0)
    return define(f"def kernel():\n x, y = p[0], p[1]\n loss[None] = {expression}", p=p, loss=loss), loss, p


def differences(function, at, step):
    def along(d):
        return (8 * (function(at + d) - function(at - d)) - function(at + 2 * d) + function(at - 2 * d)) / (12 * step)

    return np.array([along(step * axis) for axis in np.eye(2)])


@pytest.mark.parametrize("expression", FUNCTIONS)
def test_first_and_second_derivatives(expression):
    point = np.array([0.62, 0.83])
    run, loss, p = program(expression, point)

    def gradient(at):
        return differences(lambda q: FUNCTIONS[expression](*q), at, 1e-4)

    close(ti.ad.vjp(run, loss, p, 1.0), gradient(point), 1e-9)
    close(ti.ad.jvp(run, loss, p, [0.3, -0.7]), gradient(point) @ [0.3, -0.7], 1e-9)
    close(ti.ad.hessian(run, loss, p), differences(gradient, point, 1e-3), 1e-6)


@pytest.mark.parametrize(
    ("expression", "point", "slopes"),
    [
        ("ti.max(x, y)", [1.0, 1.0], [0, 1]),
        ("ti.min(x, y)", [1.0, 1.0], [0, 1]),
        ("ti.abs(x) + y", [0.0, 1.0], [0, 1]),
        ("ti.sqrt(x) ** 2 + y", [0.0, 1.0], [0, 1]),
        ("x ** y", [0.0, 2.0], [0, 0]),
        ("ti.select(y > 0, y, ti.log(x))", [0.0, 1.0], [0, 1]),
        ("ti.max(y, -1 / x)", [0.0, 1.0], [0, 1]),
    ],
)
def test_ties_and_singular_points_in_both_modes(expression, point, slopes):
    run, loss, p = program(expression, np.array(point))
    close(ti.ad.vjp(run, loss, p, 1.0), slopes)
    close([ti.ad.jvp(run, loss, p, axis) for axis in np.eye(2)], slopes)
