"""Neo-Hookean energy of a tetrahedral mesh: gather four vertices, small matrices, scatter the forces."""

import itertools
from types import SimpleNamespace

import numpy as np
import taichi as ti

__all__ = ["DTYPE", "build"]
DTYPE = "f32"


def _mesh(side):
    points = np.stack(np.mgrid[:side, :side, :side], -1).reshape(-1, 3)
    corners = np.arange(side**3).reshape(side, side, side)[:-1, :-1, :-1].ravel()
    paths = [np.cumsum([0, *order]) for order in itertools.permutations([side * side, side, 1])]
    return points.astype(np.float32), (corners[:, None, None] + np.array(paths)).reshape(-1, 4).astype(np.int32)


def build(scale: float = 1.0):
    points, cells = _mesh(max(2, round(32 * scale ** (1 / 3))))
    x = ti.Vector.field(3, ti.f32, shape=len(points), needs_grad=True)
    corners = ti.Vector.field(4, ti.i32, shape=len(cells))
    undo_rest = ti.Matrix.field(3, 3, ti.f32, shape=len(cells))
    stiffness = ti.field(ti.f32, shape=len(cells), needs_grad=True)
    loss = ti.field(ti.f32, shape=(), needs_grad=True)
    x.from_numpy(points + 0.05 * np.random.default_rng(9).standard_normal(points.shape, dtype=np.float32))
    corners.from_numpy(cells)
    undo_rest.from_numpy(np.linalg.inv((points[cells[:, 1:]] - points[cells[:, :1]]).transpose(0, 2, 1)))
    stiffness.fill(1.0)

    @ti.kernel
    def energy():
        for e in corners:
            c = corners[e]
            f = ti.Matrix.cols([x[c[1]] - x[c[0]], x[c[2]] - x[c[0]], x[c[3]] - x[c[0]]]) @ undo_rest[e]
            log_volume = ti.log(f.determinant())
            loss[None] += stiffness[e] * (0.5 * ((f.transpose() @ f).trace() - 3) - log_volume + 2 * log_volume**2)

    def gradient():
        with ti.ad.Tape(loss):
            energy()

    def result():
        return {"x": x.grad.to_numpy(), "stiffness": stiffness.grad.to_numpy()}

    return SimpleNamespace(forward=energy, gradient=gradient, result=result)
