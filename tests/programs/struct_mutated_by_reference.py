"""A ti.func updates one member of a by-reference struct from another, inside a run-time loop."""

import numpy as np
from oracles import check, complex_step

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([0.4, 1.1])
x = ti.field(float, shape=2, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)
Spring = ti.types.struct(stretch=float, rate=float)


@ti.func
def kick(s: ti.template()):
    s.rate = s.rate - 0.3 * ti.sin(s.stretch)
    s.stretch = s.rate * s.stretch


@ti.kernel
def run():
    for i in x:
        s = Spring(stretch=x[i], rate=1.2)
        for _ in range(i + 2):
            kick(s)
        loss[None] += s.stretch + s.rate


def twin(u):
    total = 0
    for i, stretch in enumerate(u):
        rate = 1.2
        for _ in range(i + 2):
            rate = rate - 0.3 * np.sin(stretch)
            stretch = rate * stretch
        total += stretch + rate
    return total


x.from_numpy(X0)
with ti.ad.Tape(loss):
    run()

check("value loss", loss[None], twin(X0))
check("grad x", x.grad.to_numpy(), complex_step(twin, X0))
