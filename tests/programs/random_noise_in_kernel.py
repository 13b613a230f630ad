"""The backward pass must see the same ti.random draws, both as factors and as branch conditions."""

import numpy as np
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.linspace(0.5, 2.0, 16)
x = ti.field(float, shape=16, needs_grad=True)
drawn = ti.field(float, shape=16)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def jitter():
    for i in x:
        r = ti.random()
        drawn[i] = r
        if r > 0.3:
            loss[None] += ti.sin(r * x[i])


x.from_numpy(X0)
with ti.ad.Tape(loss):
    jitter()
R = drawn.to_numpy()
assert len(set(R)) > 8 and R.min() >= 0 and R.max() < 1
check("value loss", loss[None], (R > 0.3) @ np.sin(R * X0))
check("grad x", x.grad.to_numpy(), (R > 0.3) * R * np.cos(R * X0))
