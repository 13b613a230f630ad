"""Trains a controller through a simulation, on several processes or machines.

    torchrun --nnodes=1 --nproc-per-node=2 --master-addr=127.0.0.1 examples/distributed_training.py

Each rank simulates its share of the pendulums, and DistributedDataParallel averages the controller's gradients.
Under plain `python`, one process simulates them all and gets the same gradient.
"""

import argparse
import gc
import os

import torch
import torch.distributed.nn  # imported later, as the optimiser would, it keeps the process group alive

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

PENDULUMS, DECISIONS, SUBSTEPS, DT = 64, 8, 10, 0.02


@ti.kernel
def swing(state: ti.types.ndarray(ti.math.vec2, ndim=1), torque: ti.types.ndarray(float, ndim=1)):
    """The state is an angle from upright, and its rate."""
    for i in state:
        for _ in range(SUBSTEPS):
            state[i].y += DT * (2 * ti.sin(state[i].x) + torque[i])
            state[i].x += DT * state[i].y


advance = ti.to_torch(swing, outputs=["state"])


class Episode(torch.nn.Module):
    """A whole closed-loop run is one forward pass, so that the ranks exchange gradients once a round."""

    def __init__(self):
        super().__init__()
        self.controller = torch.nn.Sequential(torch.nn.Linear(2, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)).double()

    def forward(self, state):
        cost = 0
        for _ in range(DECISIONS):
            state = advance(state, self.controller(state).squeeze(1))
            cost = cost + state.square().mean() / DECISIONS
        return cost


def train(rounds, rank, ranks):
    """Returns the last round's gradient."""
    torch.manual_seed(0)  # every rank draws the whole batch, and takes its own share
    model = Episode()
    if ranks > 1:
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.05)
    for number in range(rounds):
        starts = 2 * torch.rand(PENDULUMS, 2, dtype=torch.float64) - 1
        optimiser.zero_grad()
        cost = model(starts[rank::ranks])
        cost.backward()
        optimiser.step()
        if rank == 0 and (number % 10 == 0 or number == rounds - 1):
            print(f"round {number:3}: cost on rank 0 {cost.item():.4f}")
    return [parameter.grad for parameter in model.parameters()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--save-gradient", metavar="FILE", help="where rank 0 saves the last round's gradient")
    options = parser.parse_args()
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if PENDULUMS % ranks or options.rounds < 1:
        parser.error(f"the number of ranks must divide {PENDULUMS}, and there must be at least one round")
    if ranks > 1:
        torch.distributed.init_process_group("gloo")
    gradient = train(options.rounds, rank, ranks)
    if rank == 0 and options.save_gradient:
        torch.save(gradient, options.save_gradient)
    if ranks > 1:
        gc.collect()  # frees the model: while anything holds the group, its threads can abort the process at exit
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
