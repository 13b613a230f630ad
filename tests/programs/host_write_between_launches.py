"""Element writes and from_numpy() change constants that an earlier launch already read."""

import numpy as np
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([0.5, -1.5])
x = ti.field(float, shape=2, needs_grad=True)
goal = ti.field(float, shape=2)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def miss():
    for i in x:
        loss[None] += (x[i] - goal[i]) ** 2


x.from_numpy(X0)
goal.fill(1.0)
with ti.ad.Tape(loss):
    miss()
    goal[0] = 4.0
    miss()
    goal.from_numpy(np.array([-2.0, 3.0]))
    miss()
GOALS = np.array([[1.0, 1.0], [4.0, 1.0], [-2.0, 3.0]])
check("value goal", goal.to_numpy(), GOALS[-1])
check("value loss", loss[None], ((X0 - GOALS) ** 2).sum())
check("grad x", x.grad.to_numpy(), 2 * (X0 - GOALS).sum(0))
