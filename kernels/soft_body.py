"""A block of jelly is thrown at the floor, by the material point method. Where it ends up depends on the throw.

One grid is cleared and refilled at every step, and the particles are updated in place.
With --optimise, it finds the throw that bounces the jelly onto a target.
"""

import argparse

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

SIDE, CELLS, DT = 12, 32, 1e-3
GRAVITY, MU, LAMBDA = 9.8, 30.0, 30.0
TARGET = ti.Vector([0.7, 0.3])

throw = ti.Vector.field(2, float, shape=(), needs_grad=True)
x, v = (ti.Vector.field(2, float, shape=SIDE**2, needs_grad=True) for _ in range(2))
C, F = (ti.Matrix.field(2, 2, float, shape=SIDE**2, needs_grad=True) for _ in range(2))
grid = ti.Vector.field(3, float, shape=(CELLS, CELLS), needs_grad=True)  # momentum or velocity, and mass
centre = ti.Vector.field(2, float, shape=(), needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def release():
    for p in x:
        x[p] = ti.Vector([0.2, 0.12]) + 0.18 / SIDE * ti.Vector([p % SIDE, p // SIDE])
        v[p], C[p], F[p] = throw[None], ti.Matrix.zero(float, 2, 2), ti.Matrix.identity(float, 2)


@ti.func
def neighbour(place, i, j):
    """One of the nine nodes around a particle, its weight, and the way to it."""
    node = int(place * CELLS - 0.5) + ti.Vector([i, j])
    d = node - place * CELLS
    weights = ti.select(ti.Vector([i, j]) == 1, 0.75 - d**2, 0.5 * (1.5 - abs(d)) ** 2)
    return node, weights.x * weights.y, d / CELLS


@ti.kernel
def step():
    for I in ti.grouped(grid):
        grid[I] = [0, 0, 0]
    for p in x:
        F[p] += DT * C[p] @ F[p]
        rotation, _ = ti.polar_decompose(F[p])
        J = F[p].determinant()
        stress = 2 * MU * (F[p] - rotation) @ F[p].transpose() + LAMBDA * J * (J - 1) * ti.Matrix.identity(float, 2)
        affine = C[p] - DT * 4 * CELLS**2 * stress
        for i, j in ti.ndrange(3, 3):
            node, weight, offset = neighbour(x[p], i, j)
            momentum = v[p] + affine @ offset
            grid[node] += weight * ti.Vector([momentum.x, momentum.y, 1])
    for I in ti.grouped(grid):
        u = grid[I].xy / (grid[I].z + 1e-9) - ti.Vector([0, DT * GRAVITY])
        grid[I].xy = ti.select(((I < 3) & (u < 0)) | ((I > CELLS - 4) & (u > 0)), 0, u)  # slippery walls
    for p in x:
        v[p], C[p] = ti.Vector.zero(float, 2), ti.Matrix.zero(float, 2, 2)
        for i, j in ti.ndrange(3, 3):
            node, weight, offset = neighbour(x[p], i, j)
            v[p] += weight * grid[node].xy
            C[p] += 4 * CELLS**2 * weight * grid[node].xy.outer_product(offset)
        x[p] += DT * v[p]


@ti.kernel
def miss():
    centre[None] = [0, 0]
    for p in x:
        centre[None] += x[p] / SIDE**2
    loss[None] = (centre[None] - TARGET).norm_sqr()


def differentiate(steps):
    with ti.ad.Tape(loss):
        release()
        for _ in range(steps):
            step()
        miss()
    return loss[None]


def main():
    throw[None] = [0.5, -1.5]
    print(f"squared miss after 60 steps: {differentiate(60):.6f}")
    print("its gradient by the throw:", throw.grad.to_numpy().round(6))


def optimise():
    from _gallery import adam, plot

    throw[None] = [0.5, -1.5]
    losses = adam(lambda: differentiate(300), throw, count=60, rate=0.15)
    print("throw:", throw.to_numpy().round(3))

    def draw(axes):
        release()
        for _ in range(7):
            axes.plot(*x.to_numpy().T, ".", markersize=2)
            for _ in range(50):
                step()
        axes.plot(*TARGET, "k+", markersize=14)
        axes.set(xlim=(0.1, 0.9), ylim=(0, 0.6), aspect="equal")

    plot("soft_body.png", losses, {"every 50th step": draw})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimise", action="store_true", help="do the longer run, and plot it")
    optimise() if parser.parse_args().optimise else main()
