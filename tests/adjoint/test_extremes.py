"""`atomic_max` and `atomic_min` on shared elements: the last of equal updates gets the gradient, in parallel."""

import numpy as np
import pytest

import adcc as ti
from tests.support import close, field, noise, product_of


def by_hand(start, places, values, seeds, better):
    """The gradients by the old contents and by the values, of updates made in order."""
    best, winners = np.array(start, float), {}
    for k, (place, value) in enumerate(zip(places, values, strict=True)):
        if not (better(best[place], value) or np.isnan(value)):
            best[place], winners[place] = value, k
    by_start, by_values = np.array(seeds, float), np.zeros(len(values))
    for place, k in winners.items():
        by_values[k], by_start[place] = by_start[place], 0
    return by_start, by_values


def is_parallel(kernel, *args):
    return not any(stmt.order.conflicts for stmt in product_of("offload", kernel, *args, direction="adjoint").walk())


@pytest.mark.parametrize("how", ["tape", "grad"])
@pytest.mark.parametrize("bins", [1, 3, 200])
@pytest.mark.parametrize(("atomic", "better"), [("atomic_max", np.greater), ("atomic_min", np.less)])
def test_ties_and_nans_go_as_in_index_order(atomic, better, bins, how):
    ti.init(default_fp=ti.f64, cpu_max_num_threads=2)
    n, rng, update = 40_000, np.random.default_rng(bins), getattr(ti, atomic)
    values, places, seeds = rng.integers(-5, 6, n).astype(float), rng.integers(0, bins, n), noise(bins)
    values[rng.integers(0, n, 500)] = np.nan
    start = np.resize([0, 9, -9, 5, -5, np.nan], bins)
    x, cell, best, loss = field(values), field(np.int32(places)), field(start), field(0.0)

    @ti.kernel
    def reduce():
        for i in x:
            update(best[cell[i] if ti.static(bins > 1) else 0], x[i])

    if how == "tape":
        with ti.ad.Tape(loss):
            reduce()
            best.grad.from_numpy(seeds)
    else:
        reduce()
        best.grad.from_numpy(seeds)
        reduce.grad()
    by_start, by_values = by_hand(start, places, values, seeds, better)
    close(best.grad, by_start)
    close(x.grad, by_values)
    assert is_parallel(reduce)


def test_several_updates_in_each_iteration_of_a_grid_and_several_launches():
    ti.init(default_fp=ti.f64)
    values = np.random.default_rng(0).integers(0, 4, (2, 30, 50, 3)).astype(float)
    x, best, loss = field(values), field(np.zeros((2, 50))), field(0.0)

    @ti.kernel
    def pool(t: int):
        for i, j in ti.ndrange(30, 50):
            for k in range(2):
                ti.atomic_max(best[1, j], 2 * x[t, i, j, k])
            ti.atomic_max(best[1, 49 - j], 2 * x[t, i, j, 2])
            loss[None] += x[t, i, j, 0]

    @ti.kernel
    def measure():
        for j in range(50):
            loss[None] += (j + 1) * best[1, j]

    with ti.ad.Tape(loss):
        pool(0), pool(1), measure()
    places = [49 - j if k == 2 else j for _, _, j, k in np.ndindex(values.shape)]
    _, by_values = by_hand(np.zeros(50), places, values.ravel(), np.arange(1, 51), np.greater)
    close(x.grad, 2 * by_values.reshape(values.shape) + [1, 0, 0])
    assert is_parallel(pool, 0)


def test_a_local_maximum_of_sums_is_found_again():
    ti.init(default_fp=ti.f64)
    values = noise(300, 64)
    x, loss = field(values), field(0.0)

    @ti.kernel
    def norm():
        most = 0.0
        for i in range(300):
            total = 0.0
            for j in range(64):
                total += x[i, j] ** 2
            ti.atomic_max(most, total)
        loss[None] = most**2

    sums = (values**2).sum(1, keepdims=True)
    expected = 4 * sums * values * (sums == sums.max())
    with ti.ad.Tape(loss):
        norm()
    close(x.grad, expected)
    x.grad.fill(0)
    loss.grad[None] = 1
    norm.grad()
    close(x.grad, expected)
    assert is_parallel(norm)


def test_second_order_and_values_that_the_loop_overwrites():
    ti.init(default_fp=ti.f64)
    values = noise(100)
    x, top, loss = field(values), field(0.0), field(0.0)

    @ti.kernel
    def step():
        for i in x:
            ti.atomic_max(top[None], x[i] ** 3)
            x[i] = 0.0
        loss[None] = top[None]

    def run():
        top[None] = 0
        step()

    is_top = values == values.max()
    close(ti.ad.hessian(run, loss, x), np.diag(6 * values * is_top))
    x.from_numpy(values)
    with ti.ad.Tape(loss):
        run()
    close(x.grad, 3 * values**2 * is_top)


@pytest.mark.parametrize("top", [1, 0])
def test_a_bounding_box_is_parallel_unless_its_corners_share_an_element(top):
    ti.init(default_fp=ti.f64)
    points = noise(5000, 2)
    x, box, loss = field(points), field([[9.0, 9.0], [-9.0, -9.0]]), field(0.0)

    @ti.kernel
    def bound():
        for i, axis in x:
            ti.atomic_min(box[0, axis], x[i, axis])
            ti.atomic_max(box[top, axis], 2 * x[i, axis])

    with ti.ad.Tape(loss):
        bound()
        box.grad.fill(1)
    expected = np.zeros_like(points)
    if top:
        expected[points.argmin(0), [0, 1]], expected[points.argmax(0), [0, 1]] = 1, 2
    else:
        expected[-1] = 2  # the last point lowers the element to at most itself, and then raises it
    close(x.grad, expected)
    assert is_parallel(bound) or not top
