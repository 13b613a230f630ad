"""Kernels that would leave a GPU idle, or queueing for atomics, if each iteration were simply one thread."""

import numpy as np
import pytest

import adcc as ti
from adcc.offload.cuda.accumulations import Strategy
from tests.cuda.test_accumulation import notes, plan
from tests.support import close, field, noise


def most_threads(kernel, direction):
    return max(task.blocks.value * task.threads for task in plan(kernel, direction).tasks())


def has_atomics(kernel, direction):
    return any(stmt.op == "atomic" for stmt in plan(kernel, direction).flattened.walk())


def test_all_pairs(gpu):
    x, loss = field(values := noise(200)), field(0.0)

    @ti.kernel
    def energy():
        for i in x:
            for j in range(200):
                if i != j:
                    loss[None] += ti.sin(x[i] - 2 * x[j])

    gradients = []
    for order in range(2):
        gpu(order)
        with ti.ad.Tape(loss):
            energy()
        gradients.append(x.grad.to_numpy().tobytes())
    angles, others = values[:, None] - 2 * values, 1 - np.eye(200)
    close(loss, (others * np.sin(angles)).sum())
    close(x.grad, (others * np.cos(angles)).sum(1) - 2 * (others * np.cos(angles)).sum(0))
    assert gradients[0] == gradients[1]
    assert min(most_threads(energy, "forward"), most_threads(energy, "adjoint")) >= 200 * 16
    assert not has_atomics(energy, "adjoint")


def test_a_matrix_products_adjoint(gpu):
    a, b, c = field(noise(40, 48)), field(noise(48, 36, seed=1)), field(np.zeros((40, 36)))

    @ti.kernel
    def multiply():
        for i, j in c:
            for k in range(48):
                c[i, j] += a[i, k] * b[k, j]

    multiply()
    c.grad.from_numpy(weights := noise(40, 36, seed=2))
    multiply.grad()
    close(a.grad, weights @ noise(48, 36, seed=1).T)
    close(b.grad, noise(40, 48).T @ weights)
    assert most_threads(multiply, "adjoint") > 40 * 48
    assert not has_atomics(multiply, "adjoint")


@pytest.mark.parametrize("dtype", [ti.f64, ti.i32, ti.u8], ids=str)
def test_a_histogram_is_summed_in_shared_memory_first(gpu, dtype):
    slots = np.random.default_rng(0).integers(0, 61, 3000)
    at, bins = field(slots), ti.field(dtype, 61)

    @ti.kernel
    def count():
        for i in at:
            bins[at[i]] += dtype(1)

    count()
    np.testing.assert_array_equal(bins.to_numpy(), np.bincount(slots))
    assert Strategy.IN_BLOCK.value in notes(count)


def test_loops_that_only_the_data_show_to_be_free_of_races_never_run_on_one_thread(host):
    size, rng = 500, np.random.default_rng(0)
    order, cells = rng.permutation(size), rng.permutation(size) // 4
    x, loss, at, cell = field(noise(size)), field(0.0), field(order), field(cells)
    counts, binned = (ti.field(int, size) for _ in range(2))

    @ti.kernel
    def run():
        for i in x:
            x[at[i]] = ti.sin(x[at[i]])
        for i in x:
            binned[4 * cell[i] + ti.atomic_add(counts[cell[i]], 1)] = i
        for i in x:
            loss[None] += i * x[binned[i]]

    host.on_one_thread.clear()
    with ti.ad.Tape(loss):
        run()
    close(x.grad, np.argsort(np.argsort(cells, kind="stable")) * np.cos(noise(size)))
    assert max(host.on_one_thread.values()) < 10


def test_a_long_sum_whose_terms_have_loops_of_their_own(gpu):
    x, y = field(values := np.abs(noise(600)) + 0.1), field(np.zeros(8))

    @ti.kernel
    def halve():
        for i in y:
            total = 0.0
            for j in range(600):
                term = x[j] * (i + 1)
                while term > 1:
                    term *= 0.5
                total += term
            y[i] = total

    halve()
    terms = values * np.arange(1, 9)[:, None]
    factors = 0.5 ** np.maximum(np.ceil(np.log2(terms)), 0)
    close(y, (terms * factors).sum(1))
    y.grad.fill(1)
    halve.grad()
    close(x.grad, (terms / values * factors).sum(0))
    assert most_threads(halve, "forward") >= 8 * 64


def test_a_total_that_an_inner_loop_may_bring_back_is_no_sum(gpu):
    x, trips, y = field(values := noise(600)), field(np.arange(600) % 100), field(np.zeros(8))

    @ti.kernel
    def restart():
        for i in y:
            total = 0.0
            for j in range(600):
                kept = 0.0
                for _ in range(trips[j]):
                    kept = total
                total = kept + x[j] * i
            y[i] = total

    restart()
    close(y, values[500:].sum() * np.arange(8))


def test_a_long_sum_keeps_the_value_that_it_starts_from(gpu):
    x, y = field(values := noise(600)), field(biases := noise(8, seed=1))

    @ti.kernel
    def add_up():
        for i in y:
            total = y[i]
            for j in range(600):
                total += x[j] * i
            y[i] = total

    add_up()
    close(y, biases + values.sum() * np.arange(8))
    assert most_threads(add_up, "forward") >= 8 * 64
