"""Forward mode through a while loop with break and continue."""

import numpy as np
from oracles import check, complex_step

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0, SEED = np.array([0.5, 1.2]), [1.0, -0.5]
x = ti.field(float, shape=2, needs_dual=True)
y = ti.field(float, shape=2, needs_dual=True)


@ti.kernel
def grow():
    for i in x:
        a, n = x[i], 0
        while n < 50:
            n += 1
            if n % 3 == 0:
                continue
            a += 0.2 * a * a
            if a > 3:
                break
        y[i] = a


def twin(a):
    while a.real <= 3:
        a = a + 0.2 * a * a
    return a


x.from_numpy(X0)
with ti.ad.FwdMode(loss=y, param=x, seed=SEED):
    grow()

check("value y", y.to_numpy(), [twin(a) for a in X0])
check("dual y", y.dual.to_numpy(), [s * complex_step(twin, a) for a, s in zip(X0, SEED, strict=True)])
