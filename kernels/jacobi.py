"""A Jacobi solver for the pressure equation, and the gradient of one probe's pressure by the source.

Two grids are overwritten in turn, sweep after sweep. Nothing has a time axis: the tape saves what it needs.
With --optimise, it finds the source whose pressure makes a ring.
"""

import argparse

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

N, SWEEPS = 32, 1000
H = 1 / (N - 1)
PROBE = (8, 20)

source = ti.field(float, shape=(N, N), needs_grad=True)
pressure = ti.field(float, shape=(N, N), needs_grad=True)
relaxed = ti.field(float, shape=(N, N), needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def sweep():
    """One step towards laplace(pressure) = source, with pressure 0 on the walls."""
    for i, j in ti.ndrange((1, N - 1), (1, N - 1)):
        around = pressure[i - 1, j] + pressure[i + 1, j] + pressure[i, j - 1] + pressure[i, j + 1]
        relaxed[i, j] = 0.25 * (around - H * H * source[i, j])
    for i, j in pressure:
        pressure[i, j] = relaxed[i, j]


@ti.kernel
def measure():
    loss[None] = pressure[PROBE] ** 2


@ti.kernel
def compare_with_ring():
    for i, j in pressure:
        radius = (H * ti.Vector([i, j]) - 0.5).norm()
        loss[None] += (H * (pressure[i, j] - ti.exp(-100 * (radius - 0.25) ** 2))) ** 2


def differentiate(score):
    pressure.fill(0)
    with ti.ad.Tape(loss):
        for _ in range(SWEEPS):
            sweep()
        score()
    return loss[None]


def main():
    source[10, 10], source[22, 16] = -900.0, 300.0
    differentiate(measure)
    print(f"pressure at {PROBE} after {SWEEPS} sweeps: {pressure[PROBE]:.6f}")
    print("sensitivity of its square to the source, along the probe's row:")
    for j in range(4, N, 4):
        print(f"  source[{PROBE[0]}, {j:2}]  {source.grad[PROBE[0], j]:+.3e}")


def optimise():
    from _gallery import adam, plot

    losses = adam(lambda: differentiate(compare_with_ring), source, count=200, rate=10)
    plot("jacobi.png", losses, {"source": source.to_numpy(), "pressure": pressure.to_numpy()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimise", action="store_true", help="do the longer run, and plot it")
    optimise() if parser.parse_args().optimise else main()
