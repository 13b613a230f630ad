"""`kernel.grad()` off a tape: the adjoint of one launch, whatever that launch overwrote."""

import numpy as np

import adcc as ti
from tests.support import close, complex_step, field, noise


def test_it_recomputes_top_level_values_for_each_launch_and_writes_no_value():
    ti.init(default_fp=ti.f64)
    start = noise(3, 5)
    x = field(start)

    @ti.kernel
    def step(t: ti.i32):
        mean = 0.0
        for i in range(5):
            mean += x[t, i] / 5
        for i in range(5):
            x[t + 1, i] = x[t, i] * ti.sin(mean)

    def twin(u):
        for _ in range(2):
            u = u * np.sin(u.mean())
        return u[0]

    step(0)
    step(1)
    values = x.to_numpy()
    x.grad[2, 0] = 1
    step.grad(1)
    step.grad(0)
    close(x.grad.to_numpy()[0], complex_step(twin, start[0]))
    np.testing.assert_array_equal(x.to_numpy(), values)


def test_it_reads_back_what_the_launch_accumulated():
    x, total, y = field(noise(2, 3)), field(np.zeros(2)), field(np.zeros(2))

    @ti.kernel
    def squares():
        for r in total:
            for c in range(3):
                total[r] += x[r, c]
            y[r] = total[r] ** 2

    squares()
    y.grad.fill(1)
    squares.grad()
    close(x.grad, 2 * noise(2, 3).sum(1, keepdims=True) * np.ones(3))


def test_a_linear_update_in_place_needs_nothing_saved():
    x = field(noise(4))

    @ti.kernel
    def halve():
        for i in x:
            x[i] = 0.5 * x[i]

    halve()
    x.grad.fill(1)
    halve.grad()
    close(x.grad, 0.5)


def test_a_value_that_the_arguments_make_it_destroy_is_recovered():
    x = field(noise(2, 4))

    @ti.kernel
    def square(new: ti.i32, old: ti.i32):
        for i in range(4):
            x[new, i] = x[old, i] ** 2

    square(1, 0)
    x.grad[1, 2] = 1
    square.grad(1, 0)
    close(x.grad[0, 2], 2 * x[0, 2])
    before = x[1, 2]
    square(1, 1)
    x.grad[1, 2] = 1
    square.grad(1, 1)
    close([x.grad[1, 2], x[1, 2]], [2 * before, before**2])


def test_a_value_that_a_later_loop_destroys_is_recovered():
    x, y = field(noise(4)), field(noise(4))

    @ti.kernel
    def both():
        for i in x:
            y[i] = x[i] ** 2
        for i in x:
            x[i] = 0.0

    both()
    y.grad.fill(1)
    both.grad()
    close(x.grad, 2 * noise(4))
    close(x, 0)


def test_with_no_launch_it_differentiates_one_from_the_present_values():
    x, at = field(noise(4)), field([2, 3])

    @ti.kernel
    def spread():
        for i in at:
            x[at[i]] = x[i] ** 2

    x.grad.fill(1)
    spread.grad()
    close(x.grad, [*(1 + 2 * noise(4)[:2]), 0, 0])
    close(x, noise(4))


def test_it_draws_the_random_numbers_of_the_launch_with_the_same_arguments():
    x, y = field(np.ones((2, 8))), field(np.zeros((2, 8)))

    @ti.kernel
    def shake(t: ti.i32):
        for i in range(8):
            y[t, i] = x[t, i] * ti.random()

    shake(0)
    shake(1)
    y.grad.fill(1)
    shake.grad(1)
    shake.grad(0)
    close(x.grad, y.to_numpy())


def test_launches_with_the_same_arguments_each_keep_their_random_numbers():
    x, y = field(np.ones(8)), field(np.zeros(8))

    @ti.kernel
    def shake():
        for i in x:
            y[i] += x[i] * ti.random()

    shake()
    shake()
    y.grad.fill(1)
    shake.grad()
    shake.grad()
    close(x.grad, y.to_numpy())
