"""Small steps to chain, and their gradients by the complex step."""

import numpy as np

import adcc as ti
from tests.support import complex_step, noise

N = 3
START = noise(N)
Array = ti.types.ndarray()


@ti.kernel
def bend(x: ti.template(), u: ti.template()):
    for i in x:
        x[i] = ti.sin(x[i]) * u[i] + 0.5


@ti.kernel
def bend_arrays(x: Array, u: Array):
    for i in x:
        x[i] = ti.sin(x[i]) * u[i] + 0.5


@ti.kernel
def copy(source: ti.template(), target: ti.template()):
    for i in source:
        target[i] = source[i]


@ti.kernel
def cube(x: ti.template(), y: ti.template()):
    for i in x:
        y[i] = x[i] ** 3


@ti.kernel
def clear(x: ti.template()):
    for i in x:
        x[i] = 0.0


def bent(controls):
    """The gradient of the sum, after a step for each control."""

    def run(x):
        for u in controls:
            x = np.sin(x) * u + 0.5
        return x.sum()

    return complex_step(run, START)


def ndarray(values):
    made = ti.ndarray(ti.f64, len(values), needs_grad=True)
    made.from_numpy(values)
    return made
