"""kernel.grad() with hand-set seeds, called once per output after a single forward launch."""

import numpy as np
from oracles import check, complex_step

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([0.5, 1.5, -2.0])
x = ti.field(float)
y = ti.field(float)
ti.root.dense(ti.i, 3).place(x, y)
ti.root.lazy_grad()


@ti.kernel
def ring():
    for i in x:
        y[i] = x[i] * ti.sin(x[(i + 1) % 3])


def twin(u):
    return u * np.sin(np.roll(u, -1))


x.from_numpy(X0)
ring()
for row in range(3):
    ti.ad.clear_all_gradients()
    y.grad[row] = 1.0
    ring.grad()
    check("grad x", x.grad.to_numpy(), complex_step(lambda u, row=row: twin(u)[row], X0))

check("value y", y.to_numpy(), twin(X0))
