"""A field is read and then added to, within one kernel and across launches."""

from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

stock = ti.field(float, shape=(), needs_grad=True)
price = ti.field(float, shape=(), needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def trade():
    loss[None] += stock[None] * price[None]
    stock[None] += price[None] ** 2


stock[None], price[None] = 2.0, 0.5
with ti.ad.Tape(loss):
    trade()
    trade()

check("value stock", stock[None], 2.5)
check("value loss", loss[None], 2 * 2.0 * 0.5 + 0.5**3)
check("grad stock", stock.grad[None], 1.0)
check("grad price", price.grad[None], 2 * 2.0 + 3 * 0.5**2)
