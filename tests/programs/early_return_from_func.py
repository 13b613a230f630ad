"""A func and a real_func return early from a branch and from inside a loop."""

import numpy as np
from oracles import check, complex_step

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([-0.6, 0.3, 0.9, 1.7])
x = ti.field(float, shape=4, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


def escape(c: float) -> float:
    if c < 0:
        return c * c * c
    z = 0.0
    for _ in range(5):
        z = z * z + c
        if z > 2:
            return ti.log(z)
    return z


@ti.kernel
def total(function: ti.template()):
    for i in x:
        loss[None] += function(x[i])


def twin(c):
    if c.real < 0:
        return c**3
    z = 0
    for _ in range(5):
        z = z * z + c
        if z.real > 2:
            return np.log(z)
    return z


x.from_numpy(X0)
for decorator in (ti.func, ti.real_func):
    with ti.ad.Tape(loss):
        total(decorator(escape))
    check("value loss", loss[None], sum(map(twin, X0)))
    check("grad x", x.grad.to_numpy(), complex_step(lambda u: sum(map(twin, u)), X0))
