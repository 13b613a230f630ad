"""Each visible splat, picked by a list of ids, has its quaternion normalised in place and is then shaded."""

from types import SimpleNamespace

import numpy as np
import taichi as ti

__all__ = ["DTYPE", "build"]
DTYPE = "f32"

_TERMS = 16


def _inputs(scale):
    n = max(2, round(200_000 * scale))
    rng = np.random.default_rng(13)
    return (
        n,
        np.sort(rng.permutation(n)[: n // 2]).astype(np.int32),
        rng.standard_normal((n, 4 + 3 * _TERMS), np.float32),
    )


def build(scale: float = 1.0):
    n, ids_np, rows_np = _inputs(scale)
    ids = ti.field(ti.i32, shape=n // 2)
    rows = ti.field(ti.f32, shape=rows_np.shape)
    colour = ti.Vector.field(3, ti.f32, shape=n // 2)
    gain = ti.Vector.field(3, ti.f32, shape=(), needs_grad=True)
    loss = ti.field(ti.f32, shape=(), needs_grad=True)
    ids.from_numpy(ids_np)
    rows.from_numpy(rows_np)
    gain[None] = [0.9, 1.0, 1.1]

    @ti.kernel
    def shade():
        for v in ids:
            p = ids[v]
            q = ti.Vector([rows[p, k] for k in ti.static(range(4))]).normalized()
            for k in ti.static(range(4)):
                rows[p, k] = q[k]
            for c in ti.static(range(3)):
                total = 0.0
                for k in ti.static(range(_TERMS)):
                    total += rows[p, 4 + c * _TERMS + k] * q[k % 4] * q[k // 4]
                colour[v][c] = 1 / (1 + ti.exp(-total))

    @ti.kernel
    def misfit():
        for v in colour:
            loss[None] += (gain[None] * colour[v] - 0.3).norm_sqr() / n

    def forward():
        loss[None] = 0.0
        shade()
        misfit()

    def gradient():
        shade()
        with ti.ad.Tape(loss):
            misfit()

    def result():
        return {"loss": loss.to_numpy(), "gain": gain.grad.to_numpy()}

    return SimpleNamespace(forward=forward, gradient=gradient, result=result)
