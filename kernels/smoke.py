"""Smoke drifts in an incompressible wind, on a grid that wraps around. How does its last shape depend on the wind?

Each step overwrites the wind and the smoke, and reuses one pair of grids to solve for the pressure.
With --optimise, it finds the first wind that blows a round puff into a ring.
"""

import argparse

import numpy as np

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

N, SWEEPS = 48, 6

gust, wind, carried_wind = (ti.Vector.field(2, float, shape=(N, N), needs_grad=True) for _ in range(3))
smoke, carried_smoke, pressure, relaxed = (ti.field(float, shape=(N, N), needs_grad=True) for _ in range(4))
loss = ti.field(float, shape=(), needs_grad=True)


@ti.func
def radius(I):
    return ((I + 0.5) / N - 0.5).norm()


@ti.func
def at(grid: ti.template(), i, j):
    return grid[i % N, j % N]


@ti.func
def sample(grid: ti.template(), place):
    i, j = ti.floor(place, int)
    left = ti.math.mix(at(grid, i, j), at(grid, i, j + 1), place.y - j)
    right = ti.math.mix(at(grid, i + 1, j), at(grid, i + 1, j + 1), place.y - j)
    return ti.math.mix(left, right, place.x - i)


@ti.kernel
def release():
    for I in ti.grouped(smoke):
        smoke[I], wind[I], pressure[I] = ti.exp(-((radius(I) / 0.22) ** 4)), gust[I], 0


@ti.kernel
def relax():
    for i, j in pressure:
        outflow = at(wind, i + 1, j).x - wind[i, j].x + at(wind, i, j + 1).y - wind[i, j].y
        around = at(pressure, i - 1, j) + at(pressure, i + 1, j) + at(pressure, i, j - 1) + at(pressure, i, j + 1)
        relaxed[i, j] = 0.2 * (pressure[i, j] + around - outflow)
    for i, j in pressure:
        pressure[i, j] = relaxed[i, j]


@ti.kernel
def blow():
    for i, j in wind:
        wind[i, j] -= pressure[i, j] - ti.Vector([at(pressure, i - 1, j), at(pressure, i, j - 1)])
    for I in ti.grouped(wind):
        carried_wind[I], carried_smoke[I] = sample(wind, I - wind[I]), sample(smoke, I - wind[I])
    for I in ti.grouped(wind):
        wind[I], smoke[I] = carried_wind[I], carried_smoke[I]


@ti.kernel
def compare_with_ring():
    for I in ti.grouped(smoke):
        loss[None] += ((smoke[I] - ti.exp(-(((radius(I) - 0.27) / 0.07) ** 2))) / N) ** 2


def differentiate(steps):
    with ti.ad.Tape(loss):
        release()
        for _ in range(steps):
            for _ in range(SWEEPS):
                relax()
            blow()
        compare_with_ring()
    return loss[None]


def main():
    gust.from_numpy(np.random.default_rng(0).uniform(0.3, 0.6, (N, N, 2)))
    print(f"distance from a ring after 5 steps: {differentiate(5):.6f}")
    print("its gradient by a uniform wind:", gust.grad.to_numpy().sum((0, 1)).round(6))


def optimise():
    from _gallery import adam, plot

    release()
    puff = smoke.to_numpy()
    losses = adam(lambda: differentiate(30), gust, count=150, rate=0.05)
    speed = np.linalg.norm(gust.to_numpy(), axis=-1)
    plot("smoke.png", losses, {"first smoke": puff, "speed of the first wind": speed, "last smoke": smoke.to_numpy()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimise", action="store_true", help="do the longer run, and plot it")
    optimise() if parser.parse_args().optimise else main()
