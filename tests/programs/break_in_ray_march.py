"""Rays stop with `break` once they are nearly opaque, each at a different depth."""

import numpy as np
from oracles import check, complex_step

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

D0 = np.array([[0.1] * 6, [0.9, 0.8, 0.7, 0.2, 0.3, 0.4], [2.5, 0.1, 0.2, 0.3, 0.4, 0.5]])
density = ti.field(float, shape=(3, 6), needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def march():
    for ray in range(3):
        clear, glow = 1.0, 0.0
        for s in range(6):
            passed = ti.exp(-density[ray, s])
            glow += clear * (1 - passed) * (s + 1)
            clear *= passed
            if clear < 0.15:
                break
        loss[None] += glow**2


def twin(d):
    total = 0
    for row, depth in zip(d, (6, 3, 1), strict=True):
        clear = np.exp(-np.cumsum(np.append(0, row[:depth])))
        total += (-np.diff(clear) @ np.arange(1, depth + 1)) ** 2
    return total


density.from_numpy(D0)
with ti.ad.Tape(loss):
    march()

check("value loss", loss[None], twin(D0))
check("grad density", density.grad.to_numpy(), complex_step(twin, D0))
