#!/usr/bin/env python3
"""Time a full gradient check of a 10x10, 1,000-sweep Jacobi solver, each side as a whole process.

    python benchmarks/gradcheck_race.py [--rounds 3]

One side is `adcc gradcheck --full --wrt source`. The other is `torch.autograd.gradcheck` of the same loss over
Taichi, which needs both installed. Each runs once first, to fill its cache.
"""

import argparse
import os
import resource
import subprocess
import sys
import time

N, SWEEPS = 10, 1000


def build():
    """Under `adcc`, `taichi` is adcc."""
    import numpy as np
    import taichi as ti

    ti.init(arch=ti.cpu, default_fp=ti.f64)
    source = ti.field(float, (N, N), needs_grad=True)
    pressure = ti.field(float, (SWEEPS + 1, N + 2, N + 2), needs_grad=True)
    loss = ti.field(float, (), needs_grad=True)

    @ti.kernel
    def relax(k: ti.i32):
        for i, j in ti.ndrange((1, N + 1), (1, N + 1)):
            ring = pressure[k, i - 1, j] + pressure[k, i + 1, j] + pressure[k, i, j - 1] + pressure[k, i, j + 1]
            pressure[k + 1, i, j] = 0.25 * (ring - source[i - 1, j - 1] / N**2)

    @ti.kernel
    def energy():
        for i, j in ti.ndrange((1, N + 1), (1, N + 1)):
            loss[None] += 500.0 * pressure[SWEEPS, i, j] ** 2

    source.from_numpy(np.cos(0.7 * np.arange(N * N)).reshape(N, N) + 0.3)
    return ti, source, loss, relax, energy


def open_tape():
    ti, source, loss, relax, energy = build()  # noqa: RUF059 (--wrt finds it by this name)
    with ti.ad.Tape(loss):
        for k in range(SWEEPS):
            relax(k)
        energy()


def check_with_torch():
    import torch

    ti, source, loss, relax, energy = build()

    class Solve(torch.autograd.Function):
        @staticmethod
        def forward(ctx, given):
            source.from_numpy(given.detach().numpy())
            loss[None] = 0
            for k in range(SWEEPS):
                relax(k)
            energy()
            return torch.tensor(loss[None], dtype=torch.float64)

        @staticmethod
        def backward(ctx, seed):
            ti.ad.clear_all_gradients()
            loss.grad[None] = seed.item()
            energy.grad()
            for k in reversed(range(SWEEPS)):
                relax.grad(k)
            return torch.from_numpy(source.grad.to_numpy())

    # Taichi's adjoint adds with atomics, so its backward runs may differ by rounding.
    torch.autograd.gradcheck(Solve.apply, torch.from_numpy(source.to_numpy()).requires_grad_(), nondet_tol=1e-9)


def seconds(command):
    """On the clock, and of processor time."""
    before, start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | {"TI_SKIP_VERSION_CHECK": "ON"})
    return time.perf_counter() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def race(rounds):
    check = ["gradcheck", __file__, "--full", "--wrt", "source", "--strict", "--", "--side", "adcc"]
    sides = {
        "adcc gradcheck": [sys.executable, "-m", "adcc", *check],
        "torch over Taichi": [sys.executable, __file__, "--side", "torch"],
    }
    times = [[seconds(command) for command in sides.values()] for _ in range(rounds + 1)][1:]
    best = [[min(column) for column in zip(*side, strict=True)] for side in zip(*times, strict=True)]
    for name, (wall, cpu) in zip(sides, best, strict=True):
        print(f"{name:18} {wall:6.2f} s   {cpu:6.2f} s of processor time")
    print(f"{'ratio':18} {best[1][0] / best[0][0]:6.1f}     {best[1][1] / best[0][1]:6.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="the best of this many counts")
    parser.add_argument("--side", choices=["adcc", "torch"], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    {"adcc": open_tape, "torch": check_with_torch, None: lambda: race(arguments.rounds)}[arguments.side]()
