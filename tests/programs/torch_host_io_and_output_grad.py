"""A torch result is copied in inside the Tape, seeded with 3, and the field gradient is handed back to torch."""

import numpy as np
import torch
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

GOAL = np.array([0.5, 2.0])
A0 = np.array([1.2, -0.9])
x = ti.field(float, shape=2, needs_grad=True)
y = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def gap(src: ti.template(), dst: ti.template()):
    for i in ti.static(range(2)):
        dst[None] += (src[i] - GOAL[i]) ** 2


a = torch.tensor(A0, requires_grad=True)
with ti.ad.Tape(y):
    cubed = a**3
    for i in range(2):
        x[i] = cubed[i]
    copy = x.to_numpy()
    gap(x, y)
    y.grad[None] = 3.0
cubed.backward(torch.from_numpy(x.grad.to_numpy()))
check("value copy", copy, A0**3)
check("value y", y[None], ((A0**3 - GOAL) ** 2).sum())
check("grad a", a.grad.numpy(), 6 * (A0**3 - GOAL) * 3 * A0**2)
