"""python closed_loop.py: trains a small network that steers a simulation at each of 1,000 steps.

It prints the microseconds that a step costs, forward and backward, on a tape and in PyTorch alone, and their ratio.
"""

import time

import torch

import adcc as ti

STEPS, SIZE, ROUNDS = 1000, 4, 15

ti.init(arch=ti.cpu, cpu_max_num_threads=1)
torch.set_num_threads(1)
x, push = ti.field(float, SIZE, needs_grad=True), ti.field(float, SIZE)
loss = ti.field(float, (), needs_grad=True)
start = torch.linspace(-1, 1, SIZE)


@ti.kernel
def step():
    for i in x:
        x[i] += 0.1 * (push[i] - ti.sin(x[i]))
        loss[None] += x[i] ** 2


def on_a_tape(net):
    x.from_torch(start)
    with ti.ad.Tape(loss, parameters=net.parameters()):
        for _ in range(STEPS):
            push.from_torch(net(x.to_torch()))
            step()
    return loss[None]


def in_pytorch(net):
    state, total = start, 0
    for _ in range(STEPS):
        state = state + 0.1 * (net(state) - state.sin())
        total = total + state.square().sum()
    total.backward()
    return total.item()


def training(differentiate):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(SIZE, 16), torch.nn.Tanh(), torch.nn.Linear(16, SIZE))
    optimiser = torch.optim.Adam(net.parameters(), lr=0.01)
    while True:
        optimiser.zero_grad()
        began = time.process_time()
        total = differentiate(net)
        yield (time.process_time() - began) / STEPS * 1e6, total
        optimiser.step()


if __name__ == "__main__":
    rounds = list(zip(range(ROUNDS), training(on_a_tape), training(in_pytorch), strict=False))
    fastest = []
    for column, name in ((1, "tape"), (2, "PyTorch")):
        times, losses = zip(*(found[column] for found in rounds), strict=True)
        fastest.append(min(times))
        print(f"{name:8}{min(times):6.0f} us a step; the loss falls from {losses[0]:.1f} to {losses[-1]:.1f}")
    print(f"ratio   {fastest[0] / fastest[1]:6.2f}")
