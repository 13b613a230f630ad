"""A two-layer network over a batch, on array arguments: sums along an inner loop, with shared weights."""

from types import SimpleNamespace

import numpy as np
import taichi as ti

__all__ = ["DTYPE", "build"]
DTYPE = "f32"


def build(scale: float = 1.0):
    batch, width = max(1, round(1024 * scale)), 64
    rng = np.random.default_rng(11)
    x, hidden, out = (ti.ndarray(ti.f32, (batch, width), needs_grad=True) for _ in range(3))
    w1, w2 = (ti.ndarray(ti.f32, (width, width), needs_grad=True) for _ in range(2))
    loss = ti.field(ti.f32, shape=(), needs_grad=True)
    x.from_numpy(rng.standard_normal((batch, width), dtype=np.float32))
    for weights in (w1, w2):
        weights.from_numpy(0.1 * rng.standard_normal((width, width), dtype=np.float32))

    @ti.kernel
    def product(a: ti.types.ndarray(ndim=2), w: ti.types.ndarray(ndim=2), b: ti.types.ndarray(ndim=2)):
        for i, j in b:
            for k in range(a.shape[1]):
                b[i, j] += ti.max(a[i, k], 0.1 * a[i, k]) * w[k, j]

    @ti.kernel
    def score(b: ti.types.ndarray(ndim=2)):
        for i, j in b:
            loss[None] += ti.tanh(b[i, j]) ** 2

    def run():
        product(x, w1, hidden)
        product(hidden, w2, out)
        score(out)

    def forward():
        hidden.fill(0)
        out.fill(0)
        run()

    def gradient():
        for array in (hidden, out, *(each.grad for each in (x, hidden, out, w1, w2))):
            array.fill(0)
        with ti.ad.Tape(loss):
            run()

    def result():
        return {"x": x.grad.to_numpy(), "w1": w1.grad.to_numpy(), "w2": w2.grad.to_numpy()}

    return SimpleNamespace(forward=forward, gradient=gradient, result=result)
