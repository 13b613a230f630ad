"""Smoke carried by a steady wind: each cell samples the previous step bilinearly, on a periodic grid."""

from types import SimpleNamespace

import numpy as np
import taichi as ti

__all__ = ["DTYPE", "build"]
DTYPE = "f32"


def build(scale: float = 1.0):
    n, steps = 256, max(1, round(30 * scale))
    rng = np.random.default_rng(8)
    y, x = np.mgrid[:n, :n] * (2 * np.pi / n)
    first = ti.field(ti.f32, shape=(n, n), needs_grad=True)
    wind = ti.Vector.field(2, ti.f32, shape=(n, n), needs_grad=True)
    smoke = ti.field(ti.f32, shape=(steps + 1, n, n), needs_grad=True)
    loss = ti.field(ti.f32, shape=(), needs_grad=True)
    first.from_numpy(rng.random((n, n), dtype=np.float32))
    wind.from_numpy(np.stack([2.3 * np.sin(x + 0.4) + 0.11, 1.7 * np.cos(y + x + 0.3)], -1).astype(np.float32))

    @ti.func
    def sample(t, at):
        corner = ti.floor(at, ti.i32)
        f = at - corner
        i, j = corner[0] % n, corner[1] % n
        below = smoke[t, i, j] * (1 - f[1]) + smoke[t, i, (j + 1) % n] * f[1]
        above = smoke[t, (i + 1) % n, j] * (1 - f[1]) + smoke[t, (i + 1) % n, (j + 1) % n] * f[1]
        return below * (1 - f[0]) + above * f[0]

    @ti.kernel
    def start():
        for i, j in first:
            smoke[0, i, j] = first[i, j]

    @ti.kernel
    def carry(t: ti.i32):
        for i, j in wind:
            smoke[t + 1, i, j] = sample(t, ti.Vector([i, j]) - wind[i, j])

    @ti.kernel
    def contrast():
        for i, j in first:
            loss[None] += (smoke[steps, i, j] - 0.5) ** 2

    def run():
        start()
        for t in range(steps):
            carry(t)
        contrast()

    def gradient():
        with ti.ad.Tape(loss):
            run()

    def result():
        return {"first": first.grad.to_numpy(), "wind": wind.grad.to_numpy()}

    return SimpleNamespace(forward=run, gradient=gradient, result=result)
