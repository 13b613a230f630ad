"""python launches.py adcc|taichi: prints, as JSON, the microseconds that a tiny launch costs, off a tape and on one.

On a tape the figure includes the launch of the adjoint.
"""

import importlib
import json
import sys

import numpy as np
from race import fastest

ti = importlib.import_module(sys.argv[1])
ti.init(arch=ti.cpu, offline_cache=False)

LAUNCHES = 2000
x = ti.field(ti.f32, (LAUNCHES + 1, 8), needs_grad=True)
y = ti.field(ti.f32, 8, needs_grad=True)
loss = ti.field(ti.f32, (), needs_grad=True)
array, numpy_array = ti.ndarray(ti.f32, 8, needs_grad=True), np.zeros(8, np.float32)


@ti.kernel
def advance(t: ti.i32):
    for i in range(8):
        x[t + 1, i] = ti.sin(x[t, i])


@ti.kernel
def of_field(values: ti.template()):
    for i in values:
        loss[None] += values[i] ** 2


@ti.kernel
def of_array(values: ti.types.ndarray()):
    for i in values:
        loss[None] += values[i] ** 2


def costs(launch, on_tape=True):
    def run():
        for t in range(LAUNCHES):
            launch(t)

    def differentiate():
        with ti.ad.Tape(loss):
            run()

    return [fastest(call, 0.3) / LAUNCHES * 1e6 for call in (run, differentiate)[: 1 + on_tape]]


figures = {
    "scalar": costs(advance),
    "field": costs(lambda _: of_field(y)),
    "ndarray": costs(lambda _: of_array(array)),
    "NumPy array": costs(lambda _: of_array(numpy_array), on_tape=False),
}
print(json.dumps(figures))
