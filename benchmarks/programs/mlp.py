"""A dense network of three layers, tanh between them, and its mean squared error over a batch."""

from types import SimpleNamespace

import numpy as np
import taichi as ti

__all__ = ["DTYPE", "build"]
DTYPE = "f32"

_WIDTH, _LAYERS = 256, 3


def _inputs(scale):
    batch = max(1, round(256 * scale))
    rng = np.random.default_rng(28)
    x, target = rng.standard_normal((2, batch, _WIDTH), dtype=np.float32)
    weights = rng.standard_normal((_LAYERS, _WIDTH, _WIDTH), dtype=np.float32) / 16  # input by output
    return batch, x, target, weights, rng.standard_normal((_LAYERS, _WIDTH), dtype=np.float32) / 8


def build(scale: float = 1.0):
    batch, x_np, target_np, weights_np, biases_np = _inputs(scale)
    x, target = (ti.field(ti.f32, shape=(batch, _WIDTH)) for _ in range(2))
    weights = [ti.field(ti.f32, shape=(_WIDTH, _WIDTH), needs_grad=True) for _ in range(_LAYERS)]
    biases = [ti.field(ti.f32, shape=_WIDTH, needs_grad=True) for _ in range(_LAYERS)]
    outputs = [ti.field(ti.f32, shape=(batch, _WIDTH), needs_grad=True) for _ in range(_LAYERS)]
    loss = ti.field(ti.f32, shape=(), needs_grad=True)
    for field, values in zip((x, target, *weights, *biases), (x_np, target_np, *weights_np, *biases_np), strict=True):
        field.from_numpy(values)

    @ti.kernel
    def dense(a: ti.template(), w: ti.template(), b: ti.template(), out: ti.template(), squash: ti.template()):
        for i, j in out:
            total = b[j]
            for k in range(_WIDTH):
                total += a[i, k] * w[k, j]
            if ti.static(squash):
                total = ti.tanh(total)
            out[i, j] = total

    @ti.kernel
    def score(out: ti.template()):
        for i, j in out:
            loss[None] += (out[i, j] - target[i, j]) ** 2 / (batch * _WIDTH)

    def run():
        for layer, a in enumerate([x, *outputs[:-1]]):
            dense(a, weights[layer], biases[layer], outputs[layer], layer < _LAYERS - 1)
        score(outputs[-1])

    def forward():
        loss[None] = 0.0
        run()

    def gradient():
        with ti.ad.Tape(loss):
            run()

    def result():
        inputs = {f"w{k}": w for k, w in enumerate(weights)} | {f"b{k}": b for k, b in enumerate(biases)}
        return {"loss": loss.to_numpy()} | {k: f.grad.to_numpy() for k, f in inputs.items()}

    return SimpleNamespace(forward=forward, gradient=gradient, result=result)
