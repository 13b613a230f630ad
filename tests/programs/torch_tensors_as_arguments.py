"""torch tensors serve as vector ndarray arguments and as the loss of a Tape."""

import numpy as np
import torch
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

P0 = np.array([[0.4, 1.1, 2.0], [-0.7, 0.2, 1.5]])


@ti.kernel
def lengths(p: ti.types.ndarray(dtype=ti.math.vec3, ndim=1), out: ti.types.ndarray(ndim=1)):
    for i in p:
        out[0] += p[i].norm()


points = torch.tensor(P0, requires_grad=True)
total = torch.zeros(1, dtype=torch.float64, requires_grad=True)
with ti.ad.Tape(total):
    lengths(points, total)
R = np.linalg.norm(P0, axis=1)
check("value total", total.item(), R.sum())
check("grad points", points.grad.numpy(), P0 / R[:, None])
