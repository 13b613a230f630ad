"""One bilinear sample for each pixel of a large colour image, which is turned and shrunk."""

from types import SimpleNamespace

import numpy as np
import taichi as ti

__all__ = ["DTYPE", "build"]
DTYPE = "f32"


def build(scale: float = 1.0):
    n = max(2, round(768 * scale**0.5))
    image = ti.Vector.field(3, ti.f32, shape=(n, n), needs_grad=True)
    transform = ti.Matrix.field(2, 3, ti.f32, shape=())
    loss = ti.field(ti.f32, shape=(), needs_grad=True)
    image.from_numpy(np.random.default_rng(3).random((n, n, 3), dtype=np.float32))
    transform.from_numpy(np.array([[0.8, 0.3, 1.13], [-0.3, 0.8, 0.26 * n]], np.float32))

    @ti.func
    def pixel(i, j):
        return image[ti.math.clamp(i, 0, n - 1), ti.math.clamp(j, 0, n - 1)]

    @ti.kernel
    def run():
        for i, j in image:
            at = transform[None] @ ti.Vector([i, j, 1.0])
            corner = ti.floor(at, ti.i32)
            f = at - corner
            below = ti.math.mix(pixel(corner.x, corner.y), pixel(corner.x + 1, corner.y), f.x)
            above = ti.math.mix(pixel(corner.x, corner.y + 1), pixel(corner.x + 1, corner.y + 1), f.x)
            loss[None] += (ti.math.mix(below, above, f.y) - 0.4).norm_sqr()

    def gradient():
        with ti.ad.Tape(loss):
            run()

    return SimpleNamespace(forward=run, gradient=gradient, result=lambda: {"image": image.grad.to_numpy()})
