"""Elements of a NumPy array captured by a kernel act as constants."""

import numpy as np
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

GOAL = np.array([0.25, -1.5, 3.0])
X0 = np.array([1.0, 0.5, -0.75])
x = ti.field(float, shape=3, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def distance():
    loss[None] = (x[0] - GOAL[0]) ** 2
    for i in ti.static(range(1, 3)):
        loss[None] += (x[i] - GOAL[i]) ** 2


x.from_numpy(X0)
with ti.ad.Tape(loss):
    distance()

check("value loss", loss[None], ((X0 - GOAL) ** 2).sum())
check("grad x", x.grad.to_numpy(), 2 * (X0 - GOAL))
