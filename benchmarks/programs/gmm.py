"""Log posterior, less its constant, of a Gaussian mixture with full covariances and a Wishart prior."""

from types import SimpleNamespace

import numpy as np
import taichi as ti

__all__ = ["DTYPE", "build"]
DTYPE = "f64"

_DIM, _PARTS = 20, 25
_GAMMA, _EXTRA = 1.0, 2  # the Wishart prior's precision and extra degrees of freedom


def _inputs(scale):
    n = max(1, round(5_000 * scale))
    rng = np.random.default_rng(20)
    alpha = rng.standard_normal(_PARTS)
    mu = rng.random((_PARTS, _DIM))
    q = 0.2 * rng.standard_normal((_PARTS, _DIM))
    lower = 0.2 * rng.standard_normal((_PARTS, _DIM * (_DIM - 1) // 2))  # column by column
    return n, rng.standard_normal((n, _DIM)), alpha, mu, q, lower


def build(scale: float = 1.0):
    n, x_np, alpha_np, mu_np, q_np, lower_np = _inputs(scale)
    x = ti.field(ti.f64, shape=(n, _DIM))
    alpha = ti.field(ti.f64, shape=_PARTS, needs_grad=True)
    mu = ti.field(ti.f64, shape=(_PARTS, _DIM), needs_grad=True)
    q = ti.field(ti.f64, shape=(_PARTS, _DIM), needs_grad=True)
    lower = ti.field(ti.f64, shape=lower_np.shape, needs_grad=True)
    factor = ti.field(ti.f64, shape=(_PARTS, _DIM, _DIM), needs_grad=True)
    log_det = ti.field(ti.f64, shape=_PARTS, needs_grad=True)
    normaliser = ti.field(ti.f64, shape=(), needs_grad=True)
    beta = ti.field(ti.f64, shape=(n, _PARTS), needs_grad=True)
    loss = ti.field(ti.f64, shape=(), needs_grad=True)
    for field, values in zip((x, alpha, mu, q, lower), (x_np, alpha_np, mu_np, q_np, lower_np), strict=True):
        field.from_numpy(values)

    @ti.kernel
    def clear():
        for k in log_det:
            log_det[k] = 0.0
            if k == 0:
                normaliser[None] = 0.0

    @ti.kernel
    def prepare():
        for k, r, c in factor:
            if r == c:
                factor[k, r, c] = ti.exp(q[k, r])
                log_det[k] += q[k, r]
            elif r > c:
                factor[k, r, c] = lower[k, c * (2 * _DIM - c - 1) // 2 + r - c - 1]
        for k in alpha:
            normaliser[None] += ti.exp(alpha[k])

    @ti.kernel
    def components():
        for i, k in beta:
            square = 0.0
            for r in range(_DIM):
                z = 0.0
                for c in range(r + 1):
                    z += factor[k, r, c] * (x[i, c] - mu[k, c])
                square += z * z
            beta[i, k] = alpha[k] + log_det[k] - 0.5 * square

    @ti.kernel
    def likelihood():
        for i in range(n):
            top = beta[i, 0]
            for k in range(1, _PARTS):
                top = ti.max(top, beta[i, k])
            total = 0.0
            for k in range(_PARTS):
                total += ti.exp(beta[i, k] - top)
            loss[None] += top + ti.log(total / normaliser[None])

    @ti.kernel
    def prior():
        for k, r, c in factor:
            loss[None] -= 0.5 * _GAMMA**2 * factor[k, r, c] ** 2
        for k in log_det:
            loss[None] += _EXTRA * log_det[k]

    def run():
        clear()
        prepare()
        components()
        likelihood()
        prior()

    def forward():
        loss[None] = 0.0
        run()

    def gradient():
        with ti.ad.Tape(loss):
            run()

    def result():
        inputs = {"alpha": alpha, "mu": mu, "q": q, "lower": lower}
        return {"loss": loss.to_numpy()} | {k: f.grad.to_numpy() for k, f in inputs.items()}

    return SimpleNamespace(forward=forward, gradient=gradient, result=result)
