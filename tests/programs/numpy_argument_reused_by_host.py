"""One NumPy staging buffer is refilled by the host before each launch that reads it."""

import numpy as np
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

W0 = np.array([0.2, -0.6, 1.0])
BATCHES = np.cos(np.arange(12.0)).reshape(4, 3)
w = ti.field(float, shape=3, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def score(batch: ti.types.ndarray(ndim=1)):
    for i in w:
        loss[None] += ti.tanh(w[i] * batch[i])


w.from_numpy(W0)
staging = np.zeros(3)
with ti.ad.Tape(loss):
    for row in BATCHES:
        staging[:] = row
        score(staging)

check("value staging", staging, BATCHES[-1])
check("value loss", loss[None], np.tanh(W0 * BATCHES).sum())
check("grad w", w.grad.to_numpy(), (BATCHES / np.cosh(W0 * BATCHES) ** 2).sum(0))
