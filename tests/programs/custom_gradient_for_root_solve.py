"""A Newton solve with a hand-written implicit gradient sits between two ordinary kernels."""

import numpy as np
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([0.5, 1.5, -2.0])
x = ti.field(float, shape=3, needs_grad=True)
rhs = ti.field(float, shape=3, needs_grad=True)
root = ti.field(float, shape=3, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def prepare():
    for i in x:
        rhs[i] = x[i] ** 3 + x[i]


@ti.kernel
def newton(c: float):
    for i in rhs:
        r = 0.0
        while ti.abs(r**3 + c * r - rhs[i]) > 1e-13:
            r -= (r**3 + c * r - rhs[i]) / (3 * r * r + c)
        root[i] = r


@ti.kernel
def implicit(c: float):
    for i in rhs:
        rhs.grad[i] += root.grad[i] / (3 * root[i] ** 2 + c)


@ti.ad.grad_replaced
def solve(c):
    newton(c)


@ti.ad.grad_for(solve)
def solve_backward(c):
    implicit(c)


@ti.kernel
def total():
    for i in x:
        loss[None] += ti.sin(root[i])


x.from_numpy(X0)
with ti.ad.Tape(loss):
    prepare()
    solve(1.0)
    total()

check("value root", root.to_numpy(), X0)
check("grad x", x.grad.to_numpy(), np.cos(X0))
