"""Two inner loops sit side by side, the second reading what the first stored."""

import numpy as np
from oracles import check, complex_step

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.sin(np.arange(6.0)).reshape(2, 3)
x = ti.field(float, shape=(2, 3), needs_grad=True)
row_sum = ti.field(float, shape=2, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def normalise():
    for r in range(2):
        for c in range(3):
            row_sum[r] += ti.exp(x[r, c])
        for c in range(3):
            loss[None] += c * ti.exp(x[r, c]) / row_sum[r]


def twin(u):
    return (np.exp(u) @ np.arange(3) / np.exp(u).sum(1)).sum()


x.from_numpy(X0)
with ti.ad.Tape(loss):
    normalise()

check("value loss", loss[None], twin(X0))
check("grad x", x.grad.to_numpy(), complex_step(twin, X0))
