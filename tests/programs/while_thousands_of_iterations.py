"""While loops run between 1000 and 5000 data-dependent iterations with a nonlinear carried value."""

import numpy as np
from oracles import check, complex_step

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

K0 = np.array([0.6, 1.0, 1.9])
k = ti.field(float, shape=3, needs_grad=True)
trips = ti.field(ti.i32, shape=3)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def drain():
    for i in k:
        height, outflow, n = 2.0, 0.0, 0
        while height > 0.1:
            height -= 1e-3 * k[i] * ti.sqrt(height)
            outflow += 1e-3 * height
            n += 1
        trips[i] = n
        loss[None] += outflow


def twin(rate):
    height, outflow, n = 2.0, 0.0, 0
    while height.real > 0.1:
        height = height - 1e-3 * rate * np.sqrt(height)
        outflow, n = outflow + 1e-3 * height, n + 1
    return outflow, n


k.from_numpy(K0)
with ti.ad.Tape(loss):
    drain()
assert trips.to_numpy().min() > 1000
check("value trips", trips.to_numpy(), [twin(r)[1] for r in K0])
check("value loss", loss[None], sum(twin(r)[0] for r in K0))
check("grad k", k.grad.to_numpy(), [complex_step(lambda z: twin(z)[0], r) for r in K0])
