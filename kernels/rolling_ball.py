"""Balls roll over a green until friction stops them. Gradient descent finds the launch speeds that reach the hole.

A ball at rest is skipped with `continue`, and positions and velocities are updated in place.
With --optimise, a PyTorch network steers the balls at every step, and learns to bring them home from anywhere.
"""

import argparse

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

BALLS, STEPS, DT = 16, 200, 0.02
FRICTION, DRAG, RESTING = 0.6, 0.3, 0.02
HOLE = ti.Vector([1.5, 0.5])

speed = ti.Vector.field(2, float, shape=BALLS, needs_grad=True)
position = ti.Vector.field(2, float, shape=BALLS, needs_grad=True)
velocity = ti.Vector.field(2, float, shape=BALLS, needs_grad=True)
push = ti.Vector.field(2, float, shape=BALLS)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def launch():
    for ball in speed:
        position[ball] = [0.0, ball / BALLS]
        velocity[ball] = speed[ball]


@ti.kernel
def roll():
    for ball in position:
        v = velocity[ball]
        pace = v.norm()
        if pace < RESTING:
            continue
        velocity[ball] = v - DT * (FRICTION / pace + DRAG) * v
        position[ball] += DT * velocity[ball]


@ti.kernel
def steer():
    for ball in velocity:
        velocity[ball] += DT * push[ball]


@ti.kernel
def miss():
    for ball in position:
        loss[None] += (position[ball] - HOLE).norm_sqr()


def main():
    speed.fill([1.0, 0.1])
    for attempt in range(31):
        with ti.ad.Tape(loss):
            launch()
            for _ in range(STEPS):
                roll()
            miss()
        if attempt % 10 == 0:
            print(f"attempt {attempt:2}: squared miss {loss[None]:.2e}")
        speed.from_numpy(speed.to_numpy() - 0.2 * speed.grad.to_numpy())
    for ball in range(0, BALLS, 5):
        print(f"ball {ball:2}: launch at ({speed[ball].x:.3f}, {speed[ball].y:+.3f})")


def optimise():
    import torch
    from _gallery import plot, rounds

    torch.manual_seed(0)
    torch.set_num_threads(1)  # the network is too small to share out
    hole = torch.tensor([HOLE.x, HOLE.y], dtype=torch.float64)
    controller = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2)).double()
    optimiser, losses = torch.optim.Adam(controller.parameters(), lr=0.02), []
    for _ in rounds(60, losses):
        position.from_torch(hole + 2 * torch.rand(BALLS, 2, dtype=torch.float64) - 1)
        velocity.from_torch(torch.randn(BALLS, 2))
        optimiser.zero_grad()
        path = []
        with ti.ad.Tape(loss, parameters=controller.parameters()):
            for _ in range(STEPS):
                path.append(position.to_torch())
                push.from_torch(controller(torch.cat([hole - path[-1], velocity.to_torch()], 1)))
                steer()
                roll()
            miss()
        torch.nn.utils.clip_grad_norm_(controller.parameters(), 1.0)
        optimiser.step()
        losses.append(loss[None] / BALLS)

    def draw(axes):
        axes.plot(*torch.stack(path).permute(2, 0, 1), marker="o", markevery=[0], markersize=4)
        axes.plot(*hole, "k+", markersize=14)
        axes.set_aspect("equal")

    plot("rolling_ball.png", losses, {"the last round's paths": draw})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimise", action="store_true", help="do the longer run, and plot it")
    optimise() if parser.parse_args().optimise else main()
