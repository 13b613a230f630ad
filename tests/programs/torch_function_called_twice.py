"""An autograd.Function built on kernel.grad() is applied twice in one graph and back-propagated twice."""

import numpy as np
import torch
from oracles import check, complex_step

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([0.4, 1.1, -0.7])


@ti.kernel
def bend(src: ti.types.ndarray(ndim=1), dst: ti.types.ndarray(ndim=1)):
    for i in src:
        dst[i] = src[i] * ti.cos(src[i])


class Bend(torch.autograd.Function):
    @staticmethod
    def forward(ctx, given):
        ctx.src = given.detach().clone().requires_grad_()
        ctx.dst = torch.zeros_like(given, requires_grad=True)
        bend(ctx.src, ctx.dst)
        return ctx.dst.detach().clone()

    @staticmethod
    def backward(ctx, upstream):
        ctx.src.grad = torch.zeros_like(ctx.src)
        ctx.dst.grad = upstream.contiguous().clone()
        bend.grad(ctx.src, ctx.dst)
        return ctx.src.grad.clone()


def twin(u):
    u = u * np.cos(u)
    return (u * np.cos(u)).sum()


x = torch.tensor(X0, requires_grad=True)
out = Bend.apply(Bend.apply(x)).sum()
for _ in range(2):
    (slope,) = torch.autograd.grad(out, x, retain_graph=True)
    check("grad x", slope.numpy(), complex_step(twin, X0))

check("value out", out.item(), twin(X0))
