"""One round of message passing on a graph: gather along the edges, then scatter into the nodes.

Indices repeat, so several edges add to one node, and going backward several gradients do. The sums are made in
a fixed order, so they have the same bits on every run and with any number of threads.
"""

import numpy as np

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

Values = ti.types.ndarray(float, ndim=1, needs_grad=True)
Indices = ti.types.ndarray(ti.i32, ndim=1)

loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def gather(nodes: Values, start: Indices, messages: Values):
    for edge in start:
        messages[edge] = ti.tanh(nodes[start[edge]])


@ti.kernel
def scatter(messages: Values, end: Indices, nodes: Values):
    for edge in end:
        nodes[end[edge]] += messages[edge]


@ti.kernel
def energy(nodes: Values):
    for node in nodes:
        loss[None] += 0.5 * nodes[node] ** 2


if __name__ == "__main__":
    start = np.array([0, 0, 0, 1, 2, 2, 3, 4], np.int32)
    end = np.array([1, 2, 4, 2, 2, 3, 0, 2], np.int32)
    nodes = ti.ndarray(float, shape=5, needs_grad=True)
    messages = ti.ndarray(float, shape=len(start), needs_grad=True)
    nodes.from_numpy(np.array([0.5, -1.0, 0.25, 2.0, -0.75]))

    with ti.ad.Tape(loss):
        gather(nodes, start, messages)
        scatter(messages, end, nodes)
        energy(nodes)

    print(f"energy: {loss[None]:.6f}")
    print("gradient by the nodes' first values:", nodes.grad.to_numpy().round(6))
