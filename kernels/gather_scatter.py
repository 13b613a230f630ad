"""One round of message passing on a graph: gather along the edges, then scatter into the nodes.

Indices repeat, so several edges add to one node, and going backward several gradients do. The sums are made in
a fixed order, so they have the same bits on every run and with any number of threads.
With --optimise, it undoes a round on a large random graph: it finds the nodes' first values from their last.
"""

import argparse

import numpy as np

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

Values = ti.types.ndarray(float, ndim=1, needs_grad=True)
Indices = ti.types.ndarray(ti.i32, ndim=1)

loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def gather(nodes: Values, start: Indices, messages: Values):
    for edge in start:
        messages[edge] = 0.3 * ti.tanh(nodes[start[edge]])


@ti.kernel
def scatter(messages: Values, end: Indices, nodes: Values):
    for edge in end:
        nodes[end[edge]] += messages[edge]


@ti.kernel
def energy(nodes: Values, goal: ti.types.ndarray(float, ndim=1)):
    for node in nodes:
        loss[None] += 0.5 * (nodes[node] - goal[node]) ** 2


def differentiate(nodes, start, end, goal):
    messages = ti.ndarray(float, shape=len(start), needs_grad=True)
    nodes.grad.fill(0)  # a tape clears the gradients of fields, but not those of ndarrays
    with ti.ad.Tape(loss):
        gather(nodes, start, messages)
        scatter(messages, end, nodes)
        energy(nodes, goal)
    return loss[None]


def main():
    start = np.array([0, 0, 0, 1, 2, 2, 3, 4], np.int32)
    end = np.array([1, 2, 4, 2, 2, 3, 0, 2], np.int32)
    nodes = ti.ndarray(float, shape=5, needs_grad=True)
    nodes.from_numpy(np.array([0.5, -1.0, 0.25, 2.0, -0.75]))
    print(f"energy: {differentiate(nodes, start, end, np.zeros(5)):.6f}")
    print("gradient by the nodes' first values:", nodes.grad.to_numpy().round(6))


def optimise():
    from _gallery import adam, plot

    random, count = np.random.default_rng(0), 5000
    start, end = random.integers(count, size=(2, 3 * count), dtype=np.int32)
    truth = random.normal(size=count)
    goal = truth + np.bincount(end, 0.3 * np.tanh(truth[start]), count)
    nodes = ti.ndarray(float, shape=count, needs_grad=True)
    losses = adam(lambda: differentiate(nodes, start, end, goal), nodes, count=300, rate=0.1)

    def draw(axes):
        axes.plot(truth, goal, ".", markersize=2, label="after the round")
        axes.plot(truth, nodes.to_numpy(), ".", markersize=2, label="recovered")
        axes.set_xlabel("true first value")
        axes.legend(markerscale=4)

    plot("gather_scatter.png", losses, {"the nodes' values": draw})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimise", action="store_true", help="do the longer run, and plot it")
    optimise() if parser.parse_args().optimise else main()
