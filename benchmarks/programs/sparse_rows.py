"""Repeated products with a banded sparse matrix, stored by rows of 3 to 13 entries."""

from types import SimpleNamespace

import numpy as np
import taichi as ti

__all__ = ["DTYPE", "build"]
DTYPE = "f32"


def build(scale: float = 1.0):
    n, steps = max(1, round(100_000 * scale)), 4
    rng = np.random.default_rng(1)
    rows = np.repeat(np.arange(n), rng.integers(3, 14, n))
    start = ti.field(ti.i32, shape=n + 1)
    column = ti.field(ti.i32, shape=len(rows))
    entry = ti.field(ti.f32, shape=len(rows), needs_grad=True)
    x = ti.field(ti.f32, shape=(steps + 1, n), needs_grad=True)
    loss = ti.field(ti.f32, shape=(), needs_grad=True)
    start.from_numpy(np.searchsorted(rows, np.arange(n + 1)).astype(np.int32))
    column.from_numpy(((rows + rng.integers(-500, 500, len(rows))) % n).astype(np.int32))
    entry.from_numpy(0.25 * rng.random(len(rows), dtype=np.float32))

    @ti.kernel
    def clear():
        for t, i in x:
            x[t, i] = 1.0 if t == 0 else 0.0

    @ti.kernel
    def multiply(t: ti.i32):
        for i in range(n):
            for k in range(start[i], start[i + 1]):
                x[t + 1, i] += entry[k] * x[t, column[k]]

    @ti.kernel
    def measure():
        for i in range(n):
            loss[None] += x[steps, i] ** 2

    def run():
        clear()
        for t in range(steps):
            multiply(t)
        measure()

    def gradient():
        with ti.ad.Tape(loss):
            run()

    return SimpleNamespace(forward=run, gradient=gradient, result=lambda: {"entry": entry.grad.to_numpy()})
