"""A padded Jacobi solve wrapped in torch.autograd.Function passes gradcheck with no tolerance for nondeterminism."""

import numpy as np
import torch
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

N, SWEEPS = 10, 1000


@ti.data_oriented
class Pressure:
    def __init__(self, n, sweeps):
        self.n, self.sweeps, self.h = n, sweeps, 1.0 / n
        self.source = ti.field(float, shape=(n, n), needs_grad=True)
        self.p = ti.field(float, shape=(sweeps + 1, n + 2, n + 2), needs_grad=True)

    @ti.kernel
    def relax(self, k: ti.i32):
        for r, c in ti.ndrange(self.n, self.n):
            ring = self.p[k, r, c + 1] + self.p[k, r + 2, c + 1] + self.p[k, r + 1, c] + self.p[k, r + 1, c + 2]
            self.p[k + 1, r + 1, c + 1] = 0.25 * (ring - self.h**2 * self.source[r, c])


def solve(source):
    p = np.zeros((N + 2, N + 2))
    for _ in range(SWEEPS):
        p[1:-1, 1:-1] = 0.25 * (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - source / N**2)
    return p[1:-1, 1:-1]


solver = Pressure(N, SWEEPS)


class Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, source):
        solver.source.from_numpy(source.detach().numpy())
        for k in range(SWEEPS):
            solver.relax(k)
        return torch.from_numpy(solver.p.to_numpy()[SWEEPS, 1:-1, 1:-1].copy())

    @staticmethod
    def backward(ctx, upstream):
        seed = np.zeros((SWEEPS + 1, N + 2, N + 2))
        seed[SWEEPS, 1:-1, 1:-1] = upstream.numpy()
        solver.p.grad.from_numpy(seed)
        solver.source.grad.fill(0)
        for k in reversed(range(SWEEPS)):
            solver.relax.grad(k)
        return torch.from_numpy(solver.source.grad.to_numpy())


S0 = np.cos(0.7 * np.arange(N * N)).reshape(N, N) + 0.3
source = torch.tensor(S0, requires_grad=True)
out = Solve.apply(source)
(500 * out**2).sum().backward()
check("value pressure", out.detach().numpy(), solve(S0))
check("grad source", source.grad.numpy(), solve(1000 * solve(S0)))
assert torch.autograd.gradcheck(Solve.apply, source, fast_mode=True, raise_exception=False), "gradcheck failed"
