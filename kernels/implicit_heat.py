"""Heat spreads through a plate by implicit steps, each a linear solve. How does it depend on the plate's material?

The tape keeps nothing of the solver's iterations, and its backward pass solves once more for each step.
With --optimise, it finds the material that leads the heat of a round spot into a cross.
"""

import argparse

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

N, STEP = 32, 2.0  # explicit steps would have to be eight times shorter

material = ti.field(float, shape=(N, N), needs_grad=True)  # the logarithm of the conductivity
heat, earlier = ti.field(float, shape=(N, N)), ti.field(float, shape=(N, N))
loss = ti.field(float, shape=(), needs_grad=True)


@ti.func
def centred(I):
    return (I + 0.5) / N - 0.5


@ti.kernel
def ignite():
    for I in ti.grouped(heat):
        heat[I] = 4 * ti.exp(-centred(I).norm_sqr() / 0.01)


@ti.kernel
def step_back(now: ti.types.ndarray(float, 2), before: ti.types.ndarray(float, 2)):
    """The matrix of an implicit step. No heat leaves the plate."""
    for I in ti.grouped(now):
        outflow = 0.0
        for offset in ti.static([(1, 0), (-1, 0), (0, 1), (0, -1)]):
            J = ti.math.clamp(I + ti.Vector(offset), 0, N - 1)
            outflow += ti.exp(0.5 * (material[I] + material[J])) * (now[I] - now[J])
        before[I] = now[I] + STEP * outflow


@ti.kernel
def compare_with_cross():
    for I in ti.grouped(heat):
        loss[None] += ((heat[I] - 0.35 * ti.exp(-((ti.abs(centred(I)).min() / 0.11) ** 4))) / N) ** 2


def differentiate(steps):
    with ti.ad.Tape(loss):
        ignite()
        for _ in range(steps):
            earlier.copy_from(heat)
            ti.linalg.MatrixFreeCG(ti.linalg.LinearOperator(step_back), earlier, heat, tol=1e-11)
        compare_with_cross()
    return loss[None]


def main():
    print(f"distance from a cross after 3 steps: {differentiate(3):.6f}")
    print(f"its gradient by a uniform material: {material.grad.to_numpy().sum():.6f}")


def optimise():
    from _gallery import adam, plot

    differentiate(8)
    plain = heat.to_numpy()
    losses = adam(lambda: differentiate(8), material, count=60, rate=0.2)
    panels = {"heat in a plain plate": plain, "log conductivity": material.to_numpy(), "last heat": heat.to_numpy()}
    plot("implicit_heat.png", losses, panels)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimise", action="store_true", help="do the longer run, and plot it")
    optimise() if parser.parse_args().optimise else main()
