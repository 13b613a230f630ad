"""JAX twin of `mpm2d`: a checkpointed scan, one array per component, nodes unrolled."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

__all__ = ["DTYPE", "build"]
DTYPE = "f32"

_GRID, _STEPS, _FLOOR = 64, 64, 3
_DT, _GRAVITY, _MU, _LAMBDA = 5e-4, 9.8, 40.0, 40.0


def _inputs(scale):
    n = max(16, round(8192 * scale))
    rng = np.random.default_rng(2)
    x0 = rng.uniform((0.25, 0.06), (0.75, 0.56), (n, 2))
    v0 = np.array([0.5, -1.0]) + 0.1 * rng.standard_normal((n, 2))
    goal = x0 + np.array([0.05, 0.0])
    return n, x0.astype(np.float32), v0.astype(np.float32), goal.astype(np.float32)


def build(scale: float = 1.0):
    n, x0, v0, goal = _inputs(scale)
    params, data = {"x0": x0, "v0": v0}, goal
    nodes = [(i, j) for i in range(3) for j in range(3)]
    free = np.arange(_GRID * _GRID) % _GRID > _FLOOR
    trusted = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
    axes = range(2)

    def step(state, _):
        x, v, c, old = state
        base = [(a * _GRID - 0.5).astype(jnp.int32) for a in x]
        fx = [x[a] * _GRID - base[a] for a in axes]
        w = [[0.5 * (1.5 - s) ** 2, 0.75 - (s - 1.0) ** 2, 0.5 * (s - 0.5) ** 2] for s in fx]
        f = [[old[a][b] + _DT * (c[a][0] * old[0][b] + c[a][1] * old[1][b]) for b in axes] for a in axes]
        diagonal = _LAMBDA * jnp.log(f[0][0] * f[1][1] - f[0][1] * f[1][0]) - _MU

        def affine(a, b):
            stress = _MU * (f[a][0] * f[b][0] + f[a][1] * f[b][1]) + (diagonal if a == b else 0.0)
            return c[a][b] / _GRID - 4.0 * _DT * _GRID * stress

        q = [[affine(a, b) for b in axes] for a in axes]
        mass, momentum = jnp.zeros(_GRID * _GRID), [jnp.zeros(_GRID * _GRID)] * 2
        stencil = [((base[0] + i) * _GRID + base[1] + j, w[0][i] * w[1][j], (i - fx[0], j - fx[1])) for i, j in nodes]
        for cell, weight, d in stencil:
            mass = mass.at[cell].add(weight, **trusted)
            for a in axes:
                push = weight * (v[a] + q[a][0] * d[0] + q[a][1] * d[1])
                momentum[a] = momentum[a].at[cell].add(push, **trusted)
        v, c = [0.0, 0.0], [[0.0, 0.0], [0.0, 0.0]]
        for a in axes:
            grid_v = jnp.where(free, momentum[a] / (mass + 1e-4) - a * _DT * _GRAVITY, 0.0)
            for cell, weight, d in stencil:
                share = weight * grid_v.at[cell].get(**trusted)
                v[a] += share
                for b in axes:
                    c[a][b] += 4.0 * _GRID * share * d[b]
        return ([x[a] + _DT * v[a] for a in axes], v, c, f), None

    def loss(params, goal):
        zero, one = jnp.zeros(n), jnp.ones(n)
        x, v = list(params["x0"].T), list(params["v0"].T)
        state = x, v, [[zero, zero], [zero, zero]], [[one, zero], [zero, one]]
        (x, *_), _ = jax.lax.scan(jax.checkpoint(step, prevent_cse=False), state, length=_STEPS)
        return 0.5 * jnp.sum((jnp.stack(x, -1) - goal) ** 2)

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
