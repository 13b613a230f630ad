"""JAX twin of `lse`: the library's `logsumexp`."""

from types import SimpleNamespace

import jax
import numpy as np

__all__ = ["DTYPE", "build"]
DTYPE = "f64"


def _inputs(scale):
    return np.random.default_rng(25).standard_normal(max(1, round(2_560_000 * scale)))


def build(scale: float = 1.0):
    jax.config.update("jax_enable_x64", True)
    params, data = {"x": _inputs(scale)}, None

    def loss(params, _):
        return jax.nn.logsumexp(params["x"])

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
