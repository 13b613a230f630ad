"""A wave in a 3-D medium of varying speed: a seven-point stencil over two earlier steps."""

from types import SimpleNamespace

import numpy as np
import taichi as ti

__all__ = ["DTYPE", "build"]
DTYPE = "f32"


def build(scale: float = 1.0):
    n, steps = 48, max(3, round(40 * scale))
    rng = np.random.default_rng(7)
    pulse = ti.field(ti.f32, shape=(n, n, n), needs_grad=True)
    speed = ti.field(ti.f32, shape=(n, n, n), needs_grad=True)
    u = ti.field(ti.f32, shape=(steps + 1, n, n, n), needs_grad=True)
    loss = ti.field(ti.f32, shape=(), needs_grad=True)
    pulse.from_numpy(rng.standard_normal((n, n, n), dtype=np.float32))
    speed.from_numpy(rng.uniform(0.3, 0.5, (n, n, n)).astype(np.float32))

    @ti.kernel
    def start():
        for i, j, k in pulse:
            u[0, i, j, k] = pulse[i, j, k]
            u[1, i, j, k] = pulse[i, j, k]

    @ti.kernel
    def advance(t: ti.i32):
        for i, j, k in ti.ndrange((1, n - 1), (1, n - 1), (1, n - 1)):
            around = u[t, i - 1, j, k] + u[t, i + 1, j, k] + u[t, i, j - 1, k] + u[t, i, j + 1, k]
            bend = around + u[t, i, j, k - 1] + u[t, i, j, k + 1] - 6.0 * u[t, i, j, k]
            u[t + 1, i, j, k] = 2.0 * u[t, i, j, k] - u[t - 1, i, j, k] + speed[i, j, k] ** 2 * bend

    @ti.kernel
    def energy():
        for i, j, k in pulse:
            loss[None] += u[steps, i, j, k] ** 2

    def run():
        start()
        for t in range(1, steps):
            advance(t)
        energy()

    def gradient():
        with ti.ad.Tape(loss):
            run()

    def result():
        return {"pulse": pulse.grad.to_numpy(), "speed": speed.grad.to_numpy()}

    return SimpleNamespace(forward=run, gradient=gradient, result=result)
