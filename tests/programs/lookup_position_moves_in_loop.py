"""A tracer interpolates a table at a cell index cast from its own moving position."""

import numpy as np
from oracles import check, complex_step

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

T0, X0 = 0.6 + 0.3 * np.sin(np.arange(8.0)), np.array([0.3, 1.45])
table = ti.field(float, shape=8, needs_grad=True)
start = ti.field(float, shape=2, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def trace():
    for i in start:
        p = start[i]
        for _ in range(5):
            c = ti.floor(p, ti.i32)
            p += table[c] + (p - c) * (table[c + 1] - table[c])
        loss[None] += p


def twin(t, p):
    for _ in range(5):
        c = p.real.astype(int)
        p = p + t[c] + (p - c) * (t[c + 1] - t[c])
    return p.sum()


table.from_numpy(T0)
start.from_numpy(X0)
with ti.ad.Tape(loss):
    trace()

check("value loss", loss[None], twin(T0, X0))
check("grad table", table.grad.to_numpy(), complex_step(lambda t: twin(t, X0), T0))
check("grad start", start.grad.to_numpy(), complex_step(lambda p: twin(T0, p), X0))
