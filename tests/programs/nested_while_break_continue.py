"""`while True` around a for loop, with break and continue at both levels and a zero-trip inner loop."""

import numpy as np
from oracles import check, complex_step

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([0.35, 0.8, 1.45])
x = ti.field(float, shape=3, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def wander():
    for i in x:
        a, n = x[i], -1
        while True:
            n += 1
            if n == 2:
                continue
            for j in range(n):
                if j == 1:
                    continue
                a += 0.3 * ti.cos(a * j) * x[i]
                if a > 2.0:
                    break
            if n == 5 or a > 2.5:
                break
            a *= 1.1
        loss[None] += a * a


def twin(u):
    a = u
    for n in (0, 1, 3, 4, 5):
        for j in (j for j in range(n) if j != 1):
            a = a + 0.3 * np.cos(a * j) * u
            if a.real > 2.0:
                break
        if n == 5 or a.real > 2.5:
            return a * a
        a = a * 1.1
    raise AssertionError("the last round always returns")


x.from_numpy(X0)
with ti.ad.Tape(loss):
    wander()

check("value loss", loss[None], sum(map(twin, X0)))
check("grad x", x.grad.to_numpy(), complex_step(lambda u: sum(map(twin, u)), X0))
