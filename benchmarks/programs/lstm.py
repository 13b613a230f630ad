"""A stacked LSTM with diagonal weights that predicts the next bits of a sequence: one launch for each time step."""

from types import SimpleNamespace

import numpy as np
import taichi as ti

__all__ = ["DTYPE", "build"]
DTYPE = "f64"

_LAYERS, _BITS = 4, 14


def _inputs(scale):
    """The gates are in the order forget, input, output, change. `extra` is input weight, output weight, output bias."""
    steps = max(1, round(4095 * scale))
    rng = np.random.default_rng(22)
    weight, bias = rng.random((2, _LAYERS, 4, _BITS))
    extra, state = rng.random((3, _BITS)), rng.random((_LAYERS, 2, _BITS))
    return steps, weight, bias, extra, state, rng.integers(0, 2, (steps + 1, _BITS)).astype(np.float64)


def build(scale: float = 1.0):
    steps, weight_np, bias_np, extra_np, state_np, text_np = _inputs(scale)
    weight = ti.field(ti.f64, shape=(_LAYERS, 4, _BITS), needs_grad=True)
    bias = ti.field(ti.f64, shape=(_LAYERS, 4, _BITS), needs_grad=True)
    extra = ti.field(ti.f64, shape=(3, _BITS), needs_grad=True)
    state = ti.field(ti.f64, shape=(_LAYERS, 2, _BITS))
    text = ti.field(ti.f64, shape=(steps + 1, _BITS))
    hidden = ti.field(ti.f64, shape=(steps + 1, _LAYERS, _BITS), needs_grad=True)
    cell = ti.field(ti.f64, shape=(steps + 1, _LAYERS, _BITS), needs_grad=True)
    guess = ti.field(ti.f64, shape=(steps, _BITS), needs_grad=True)
    loss = ti.field(ti.f64, shape=(), needs_grad=True)
    for field, values in zip(
        (weight, bias, extra, state, text), (weight_np, bias_np, extra_np, state_np, text_np), strict=True
    ):
        field.from_numpy(values)

    @ti.func
    def sigmoid(v):
        return 1 / (1 + ti.exp(-v))

    @ti.kernel
    def start():
        for layer, j in ti.ndrange(_LAYERS, _BITS):
            hidden[0, layer, j] = state[layer, 0, j]
            cell[0, layer, j] = state[layer, 1, j]

    @ti.kernel
    def step(t: ti.i32):
        for j in range(_BITS):
            x = text[t, j] * extra[0, j]
            for layer in ti.static(range(_LAYERS)):
                h = hidden[t, layer, j]
                forget = sigmoid(x * weight[layer, 0, j] + bias[layer, 0, j])
                admit = sigmoid(h * weight[layer, 1, j] + bias[layer, 1, j])
                emit = sigmoid(x * weight[layer, 2, j] + bias[layer, 2, j])
                change = ti.tanh(h * weight[layer, 3, j] + bias[layer, 3, j])
                c = cell[t, layer, j] * forget + admit * change
                x = emit * ti.tanh(c)
                cell[t + 1, layer, j] = c
                hidden[t + 1, layer, j] = x
            guess[t, j] = x * extra[1, j] + extra[2, j]

    @ti.kernel
    def score():
        for t in range(steps):
            total = 2.0
            for j in range(_BITS):
                total += ti.exp(guess[t, j])
            for j in range(_BITS):
                loss[None] -= text[t + 1, j] * (guess[t, j] - ti.log(total)) / (steps * _BITS)

    def run():
        start()
        for t in range(steps):
            step(t)
        score()

    def forward():
        loss[None] = 0.0
        run()

    def gradient():
        with ti.ad.Tape(loss):
            run()

    def result():
        inputs = {"weight": weight, "bias": bias, "extra": extra}
        return {"loss": loss.to_numpy()} | {k: f.grad.to_numpy() for k, f in inputs.items()}

    return SimpleNamespace(forward=forward, gradient=gradient, result=result)
