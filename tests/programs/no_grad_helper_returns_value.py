"""A no_grad helper hands its kernel's return value back to the host during a Tape."""

import numpy as np
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([0.5, 1.5, -2.0])
x = ti.field(float, shape=3, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def count_positive() -> ti.i32:
    n = 0
    for i in x:
        if x[i] > 0:
            n += 1
    return n


@ti.ad.no_grad
def census():
    return count_positive()


@ti.kernel
def total():
    for i in x:
        loss[None] += x[i] ** 2


x.from_numpy(X0)
with ti.ad.Tape(loss):
    answer = census()
    total()

check("grad x", x.grad.to_numpy(), 2 * X0)
check("value returned", np.nan if answer is None else answer, 2)
