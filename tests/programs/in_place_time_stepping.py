"""Pendulums advanced for 60 steps in a single copy of the state."""

import numpy as np
from oracles import check, complex_step

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

DT, STEPS = 0.03, 60
Q0, W0, G0 = np.array([0.9, -0.4, 2.0]), np.array([0.0, 0.5, -1.0]), 4.0
q = ti.field(float, shape=3, needs_grad=True)
w = ti.field(float, shape=3, needs_grad=True)
g = ti.field(float, shape=(), needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def step():
    for i in q:
        w[i] -= DT * g[None] * ti.sin(q[i])
        q[i] += DT * w[i]


@ti.kernel
def total():
    for i in q:
        loss[None] += q[i] ** 2


def twin(a, b, c):
    for _ in range(STEPS):
        b = b - DT * c * np.sin(a)
        a = a + DT * b
    return (a**2).sum(), a, b


q.from_numpy(Q0)
w.from_numpy(W0)
g[None] = G0
with ti.ad.Tape(loss):
    for _ in range(STEPS):
        step()
    total()

check("value q", q.to_numpy(), twin(Q0, W0, G0)[1])
check("value w", w.to_numpy(), twin(Q0, W0, G0)[2])
check("grad q", q.grad.to_numpy(), complex_step(lambda a: twin(a, W0, G0)[0], Q0))
check("grad w", w.grad.to_numpy(), complex_step(lambda b: twin(Q0, b, G0)[0], W0))
check("grad g", g.grad[None], complex_step(lambda c: twin(Q0, W0, c)[0], G0))
