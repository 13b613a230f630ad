"""Balls roll over a green until friction stops them. Gradient descent finds the launch speeds that reach the hole.

A ball at rest is skipped with `continue`, and positions and velocities are updated in place.
"""

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

BALLS, STEPS, DT = 3, 200, 0.02
FRICTION, DRAG, RESTING = 0.6, 0.3, 0.02
HOLE = ti.Vector([1.5, 0.5])

speed = ti.Vector.field(2, float, shape=BALLS, needs_grad=True)
position = ti.Vector.field(2, float, shape=BALLS, needs_grad=True)
velocity = ti.Vector.field(2, float, shape=BALLS, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def launch():
    for ball in speed:
        position[ball] = [0.0, 0.4 * ball]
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
def miss():
    for ball in position:
        loss[None] += (position[ball] - HOLE).norm_sqr()


if __name__ == "__main__":
    speed.from_numpy([[1.0, 0.1], [1.2, -0.2], [0.9, 0.3]])

    for attempt in range(31):
        with ti.ad.Tape(loss):
            launch()
            for _ in range(STEPS):
                roll()
            miss()
        if attempt % 10 == 0:
            print(f"attempt {attempt:2}: squared miss {loss[None]:.2e}")
        speed.from_numpy(speed.to_numpy() - 0.2 * speed.grad.to_numpy())

    for ball in range(BALLS):
        print(f"ball {ball}: launch at ({speed[ball].x:.3f}, {speed[ball].y:+.3f})")
