"""A soap film on a wavy wire frame takes the shape of least area. Newton's method finds it.

The Hessian is never formed: conjugate gradients need only its products with vectors, which `ti.ad.hvp` gives.
The quick run takes three steps. With --optimise, it goes on until the gradient is all but zero.
"""

import argparse

import numpy as np

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

N = 24
H = 1 / (N - 1)

height = ti.field(float, shape=(N, N), needs_grad=True)
area = ti.field(float, shape=(), needs_grad=True)


@ti.func
def film(i, j):
    """The frame holds the edges."""
    is_inside = 0 < i < N - 1 and 0 < j < N - 1
    return height[i, j] if is_inside else 0.2 * (ti.cos(2 * np.pi * H * i) - ti.cos(2 * np.pi * H * j))


@ti.kernel
def measure():
    for i, j in ti.ndrange(N - 1, N - 1):
        a, b, c, d = film(i, j), film(i + 1, j), film(i, j + 1), film(i + 1, j + 1)
        area[None] += 0.5 * H * (ti.Vector([b - a, c - a, H]).norm() + ti.Vector([d - c, d - b, H]).norm())


def differentiate():
    with ti.ad.Tape(area):
        measure()
    return area[None], height.grad.to_numpy()


def solve(multiply, right, tolerance):
    """Conjugate gradients."""
    solution, residual, direction = np.zeros_like(right), right, right
    while np.linalg.norm(residual) > tolerance * np.linalg.norm(right):
        product, before = multiply(direction), np.vdot(residual, residual)
        length = before / np.vdot(direction, product)
        solution, residual = solution + length * direction, residual - length * product
        direction = residual + np.vdot(residual, residual) / before * direction
    return solution


def newton_step():
    """Returns the length of the gradient before the step."""
    start, (before, gradient) = height.to_numpy(), differentiate()
    slope = np.linalg.norm(gradient)
    step = solve(lambda direction: ti.ad.hvp(measure, area, height, direction), -gradient, np.clip(slope, 1e-4, 0.1))
    for halvings in range(20):
        height.from_numpy(start + step / 2**halvings)
        if differentiate()[0] <= before + 1e-12:  # near the end, rounding hides the gain
            break
    return slope


def main():
    for number in range(3):
        slope = newton_step()
        print(f"step {number}: gradient {slope:.2e}, then area {area[None]:.9f}")


def optimise():
    from _gallery import plot, rounds

    slopes = []
    for _ in rounds(8, slopes):
        slopes.append(newton_step())
    plot("newton.png", slopes, {"height inside the frame": height.to_numpy()[1:-1, 1:-1]}, "length of the gradient")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimise", action="store_true", help="do the longer run, and plot it")
    optimise() if parser.parse_args().optimise else main()
