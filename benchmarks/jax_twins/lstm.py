"""JAX twin of `lstm`: one scan over time for each layer, with all that does not recur outside it."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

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
    jax.config.update("jax_enable_x64", True)
    _, weight, bias, extra, state, text = _inputs(scale)
    params, data = {"weight": weight, "bias": bias, "extra": extra}, (state, text)

    def loss(params, data):
        (state, text), extra = data, params["extra"]

        def layer(x, first, w, b):
            def step(state, gates):
                (h, c), (forget, emit) = state, gates
                c = c * forget + jax.nn.sigmoid(h * w[1] + b[1]) * jnp.tanh(h * w[3] + b[3])
                h = emit * jnp.tanh(c)
                return (h, c), h

            return jax.lax.scan(step, tuple(first), [jax.nn.sigmoid(x * w[g] + b[g]) for g in (0, 2)])[1]

        top = text[:-1] * extra[0]
        for first, w, b in zip(state, params["weight"], params["bias"], strict=True):
            top = layer(top, first, w, b)
        guess = top * extra[1] + extra[2]
        return -jnp.mean(text[1:] * (guess - jnp.log(2 + jnp.exp(guess).sum(1, keepdims=True))))

    params, data = jax.device_put((params, data))
    primal, both = jax.jit(loss), jax.jit(jax.value_and_grad(loss))
    last = {}

    def forward():
        primal(params, data).block_until_ready()

    def gradient():
        value, grads = jax.block_until_ready(both(params, data))
        last.update(grads, loss=value)

    def result():
        return {k: np.asarray(v) for k, v in last.items()}

    return SimpleNamespace(forward=forward, gradient=gradient, result=result)
