"""A hand-written backward kernel reads an input that a later launch on the Tape overwrote."""

import numpy as np
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([0.5, 1.5, -2.0])
x = ti.field(float, shape=3, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def cubes():
    for i in x:
        loss[None] += x[i] ** 3


@ti.kernel
def cubes_by_hand():
    for i in x:
        x.grad[i] += 3 * x[i] ** 2 * loss.grad[None]


@ti.ad.grad_replaced
def score():
    cubes()


@ti.ad.grad_for(score)
def score_backward():
    cubes_by_hand()


@ti.kernel
def drift():
    for i in x:
        x[i] += 1.0


x.from_numpy(X0)
with ti.ad.Tape(loss):
    score()
    drift()
    score()

check("value x", x.to_numpy(), X0 + 1)
check("grad x", x.grad.to_numpy(), 3 * X0**2 + 3 * (X0 + 1) ** 2)
