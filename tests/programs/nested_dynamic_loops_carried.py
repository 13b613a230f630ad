"""Ragged nested loops carry an angle and a position along two chains of links."""

import numpy as np
from oracles import check, complex_step

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

A0 = np.array([0.3, -0.5, 0.8, 0.2, 0.6, -0.4])
CHAINS, LINKS = [0, 3, 4], [0, 2, 2, 3, 6]
angle = ti.field(float, shape=6, needs_grad=True)
chain_start = ti.field(ti.i32, shape=3)
link_start = ti.field(ti.i32, shape=5)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def reach():
    for c in range(2):
        heading, tip = 0.1, 0.0
        for link in range(chain_start[c], chain_start[c + 1]):
            for j in range(link_start[link], link_start[link + 1]):
                heading = ti.sin(heading + angle[j])
            tip = 0.9 * tip + ti.cos(heading)
        loss[None] += tip * heading


def twin(a):
    total = 0
    for c in range(2):
        heading, tip = 0.1, 0.0
        for link in range(CHAINS[c], CHAINS[c + 1]):
            for turn in a[LINKS[link] : LINKS[link + 1]]:
                heading = np.sin(heading + turn)
            tip = 0.9 * tip + np.cos(heading)
        total += tip * heading
    return total


angle.from_numpy(A0)
chain_start.from_numpy(np.array(CHAINS, dtype=np.int32))
link_start.from_numpy(np.array(LINKS, dtype=np.int32))
with ti.ad.Tape(loss):
    reach()

check("value loss", loss[None], twin(A0))
check("grad angle", angle.grad.to_numpy(), complex_step(twin, A0))
