"""Host writes, to_numpy(), a captured NumPy array and an output grad of 3, all in one Tape."""

import numpy as np
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

GOAL = np.array([0.5, 2.0])
FEED = np.array([1.44, 0.81])
x = ti.field(float, shape=2, needs_grad=True)
y = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def gap(src: ti.template(), dst: ti.template()):
    for i in ti.static(range(2)):
        dst[None] += (src[i] - GOAL[i]) ** 2


with ti.ad.Tape(y):
    for i in range(2):
        x[i] = FEED[i]
    copy = x.to_numpy()
    gap(x, y)
    y.grad[None] = 3.0

check("value copy", copy, FEED)
check("value y", y[None], ((FEED - GOAL) ** 2).sum())
check("grad x", x.grad.to_numpy(), 6 * (FEED - GOAL))
