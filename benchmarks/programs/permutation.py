"""Stores through a random permutation, which no compiler can prove to be one."""

from types import SimpleNamespace

import numpy as np
import taichi as ti

__all__ = ["DTYPE", "build"]
DTYPE = "f32"


def build(scale: float = 1.0):
    n = max(1, round(1_000_000 * scale))
    rng = np.random.default_rng(2)
    x, y = (ti.field(ti.f32, shape=n, needs_grad=True) for _ in range(2))
    place = ti.field(ti.i32, shape=n)
    loss = ti.field(ti.f32, shape=(), needs_grad=True)
    x.from_numpy(rng.random(n, dtype=np.float32))
    place.from_numpy(rng.permutation(n).astype(np.int32))

    @ti.kernel
    def shuffle():
        for i in x:
            y[place[i]] = ti.sin(x[i]) * ti.exp(x[i])

    @ti.kernel
    def measure():
        for i in y:
            loss[None] += y[i] ** 2

    def run():
        shuffle()
        measure()

    def gradient():
        with ti.ad.Tape(loss):
            run()

    return SimpleNamespace(forward=run, gradient=gradient, result=lambda: {"x": x.grad.to_numpy()})
