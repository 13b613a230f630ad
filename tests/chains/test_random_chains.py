"""Random chains of `kernel.grad()`, against the complex step."""

import numpy as np
import pytest

import adcc as ti
from tests.chains.support import Array, N, cube
from tests.support import close, complex_step, field

pytestmark = pytest.mark.filterwarnings("error")


class World:
    """Each step exists as a kernel and as NumPy."""

    def __init__(self):
        self.a, self.b, self.c = a, b, c = [field(np.zeros(N)) for _ in range(3)]
        self.order, self.gain = field(np.arange(N)), 1.0
        order = self.order

        @ti.kernel
        def mix(k: ti.i32):
            for i in a:
                a[i] = ti.sin(a[i]) * ti.cos(b[(i + k) % N]) + 0.3

        @ti.kernel
        def push(k: ti.i32):
            for i in a:
                b[i] += 0.3 * self.gain * ti.sin(c[order[i]] + k)

        @ti.kernel
        def normalise(k: ti.i32):
            total = 1.0
            for i in a:
                total += a[i] ** 2
            for i in a:
                c[i] = ti.cos(c[i]) * b[i] / total
            a[k] = ti.sin(total)

        @ti.kernel
        def rotate(k: ti.i32):
            for i in a:
                order[i] = (order[i] + k) % N

        @ti.kernel
        def weigh(w: Array):
            for i in a:
                c[i] += w[i] * ti.sin(a[i])

        self.kernels = {"mix": mix, "push": push, "normalise": normalise, "rotate": rotate, "weigh": weigh}
        self.kernels["cube"] = lambda k: cube(b, c)
        self.kernels["cube"].grad = lambda k: cube.grad(b, c)

    @staticmethod
    def oracle(steps, start):
        (a, b, c), order, gain = start.copy(), np.arange(N), 1.0
        for name, k, number in steps:
            if name == "mix":
                a = np.sin(a) * np.cos(np.roll(b, -k)) + 0.3
            elif name == "push":
                b = b + 0.3 * gain * np.sin(c[order] + k)
            elif name == "normalise":
                total = 1 + a @ a
                c = np.cos(c) * b / total
                a[k] = np.sin(total)
            elif name == "rotate":
                order = (order + k) % N
            elif name == "weigh":
                c = c + number * np.sin(a)
            elif name == "cube":
                c = b**3
            elif name == "gain":
                gain = number
            else:
                b[k] = number
        return np.array([a, b, c])


def test_random_chains_agree_with_the_complex_step():
    world, weights = World(), np.zeros(N)
    fields = [world.a, world.b, world.c]
    for seed in range(150):
        rng = np.random.default_rng(seed)
        names = rng.choice([*world.kernels, "gain", "write"], rng.integers(1, 25))
        steps = [(name, int(rng.integers(N)), rng.uniform(0.5, 1)) for name in ["mix", "push", *names, "mix"]]
        start, seeds = rng.uniform(0.2, 1, (2, 3, N))
        for one, values in zip(fields, start, strict=True):
            one.from_numpy(values)
        world.order.from_numpy(np.arange(N))
        world.gain = 1.0
        for name, k, number in steps:
            if name == "gain":
                world.gain = number
            elif name == "write":
                world.b[k] = number
            elif name == "weigh":
                weights[:] = number
                world.kernels[name](weights)
            else:
                world.kernels[name](k)
        expected = complex_step(lambda at: (World.oracle(steps, at) * seeds).sum(), start)  # noqa: B023
        for _ in range(1 + seed % 2):
            for one, values in zip(fields, seeds, strict=True):
                one.grad.fill(0)
                one.grad.from_numpy(values)
            for name, k, _ in reversed(steps):
                if name in world.kernels and (name != "rotate" or seed % 3):
                    world.kernels[name].grad(weights if name == "weigh" else k)
            np.testing.assert_allclose(
                [one.grad.to_numpy() for one in fields], expected, 1e-9, 1e-12, err_msg=str(steps)
            )
        close([one.to_numpy() for one in fields], World.oracle(steps, start))
