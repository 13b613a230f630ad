"""A Jacobi solver in a class, on one thread and wide enough for several: two backward passes agree bit for bit."""

import numpy as np
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

SWEEPS = 1000


@ti.data_oriented
class Pressure:
    def __init__(self, n, sweeps):
        self.n, self.sweeps, self.h = n, sweeps, 1.0 / n
        self.source = ti.field(float, shape=(n, n), needs_grad=True)
        self.p = ti.field(float, shape=(sweeps + 1, n + 2, n + 2), needs_grad=True)
        self.loss = ti.field(float, shape=(), needs_grad=True)

    @ti.kernel
    def relax(self, k: ti.i32):
        for r, c in ti.ndrange(self.n, self.n):
            ring = self.p[k, r, c + 1] + self.p[k, r + 2, c + 1] + self.p[k, r + 1, c] + self.p[k, r + 1, c + 2]
            self.p[k + 1, r + 1, c + 1] = 0.25 * (ring - self.h**2 * self.source[r, c])

    @ti.kernel
    def energy(self):
        for r, c in ti.ndrange(self.n, self.n):
            self.loss[None] += 500.0 * self.p[self.sweeps, r + 1, c + 1] ** 2


def solve(source):
    n = len(source)
    p = np.zeros((n + 2, n + 2))
    for _ in range(SWEEPS):
        p[1:-1, 1:-1] = 0.25 * (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - source / n**2)
    return p[1:-1, 1:-1]


for n in (10, 64):
    S0 = np.cos(0.7 * np.arange(n * n)).reshape(n, n) + 0.3
    solver = Pressure(n, SWEEPS)
    solver.source.from_numpy(S0)
    runs = []
    for _ in range(2):
        with ti.ad.Tape(solver.loss):
            for k in range(SWEEPS):
                solver.relax(k)
            solver.energy()
        runs.append(solver.source.grad.to_numpy())
    P = solve(S0)
    check("value pressure", solver.p.to_numpy()[SWEEPS, 1:-1, 1:-1], P)
    check("value loss", solver.loss[None], 500 * (P**2).sum())
    check("grad source", runs[0], solve(1000 * P))  # the solve is a symmetric linear map
    assert runs[0].tobytes() == runs[1].tobytes(), "grad differs between two identical runs"
