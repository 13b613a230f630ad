"""Volume rendering: each ray steps through a density grid, sampling it trilinearly and carrying its transmittance."""

from types import SimpleNamespace

import numpy as np
import taichi as ti

__all__ = ["DTYPE", "build"]
DTYPE = "f32"

_GRID, _STEPS = 32, 28  # Taichi's default stack holds 32 carried values


def build(scale: float = 1.0):
    n = max(2, round(160 * scale**0.5))
    density = ti.field(ti.f32, shape=(_GRID,) * 3, needs_grad=True)
    image = ti.field(ti.f32, shape=(n, n), needs_grad=True)
    loss = ti.field(ti.f32, shape=(), needs_grad=True)
    density.from_numpy(0.1 * np.random.default_rng(10).random((_GRID,) * 3, dtype=np.float32))

    @ti.func
    def sample(at):
        base = ti.cast(at, ti.i32)
        f = at - base
        total = 0.0
        for d in ti.static(ti.grouped(ti.ndrange(2, 2, 2))):
            weight = d * f + (1 - d) * (1 - f)
            total += weight[0] * weight[1] * weight[2] * density[base + d]
        return total

    @ti.kernel
    def render():
        for i, j in image:
            origin = ti.Vector([6.0 + 19.0 * i / n, 6.0 + 19.0 * j / n, 0.5])
            direction = ti.Vector([0.3 * (i / n - 0.5), 0.3 * (j / n - 0.5), 1.0]).normalized()
            clear, light = 1.0, 0.0
            for s in range(_STEPS):
                passed = ti.exp(-sample(origin + s * direction))
                light += clear * (1 - passed) * (1 - s / _STEPS)
                clear *= passed
            image[i, j] = light

    @ti.kernel
    def misfit():
        for i, j in image:
            loss[None] += (image[i, j] - 0.3) ** 2

    def run():
        render()
        misfit()

    def gradient():
        with ti.ad.Tape(loss):
            run()

    def result():
        return {"image": image.to_numpy(), "density": density.grad.to_numpy()}

    return SimpleNamespace(forward=run, gradient=gradient, result=result)
