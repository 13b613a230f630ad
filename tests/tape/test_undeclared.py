"""Gradients pass through memory that declares none, and cost nothing there unless they reach the loss."""

import copy
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import adcc as ti
from tests.support import close, field, noise
from tests.tape.kernels import bend, score

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("f64")]


def bent(a):
    return np.sin(a) * a


def scored(a):
    return np.sum(np.arange(1, len(a) + 1) * a**2)


SCRATCH = {
    "field": lambda: ti.field(float, 3),
    "ndarray": lambda: ti.ndarray(float, 3),
    "numpy": lambda: np.zeros(3),
    "strided": lambda: np.zeros(6)[::-2],
    "member": lambda: ti.Struct.field({"a": float, "b": int}, shape=3).a,
    "tangent only": lambda: ti.field(float, 3, needs_dual=True),
}


@pytest.mark.parametrize("kind", SCRATCH)
def test_scratch_memory_passes_the_gradient_on(kind, agrees):
    x, loss, z = field(noise(3)), field(0.0), SCRATCH[kind]()

    def run():
        bend(x, z)
        score(z, loss)
        bend(z, x)
        bend(x, z)
        score(z, loss)

    agrees(run, loss, x, lambda a: scored(bent(a)) + scored(bent(bent(bent(a)))))


def test_an_undeclared_field_stays_so():
    x, loss, z = field(noise(3)), field(0.0), ti.field(float, 3)
    with ti.ad.Tape(loss):
        bend(x, z)
        score(z, loss)
    with ti.ad.FwdMode(loss, x, [1, 0, 0]):
        bend(x, z)
    for derivative in (z.grad, z.dual):
        with pytest.raises(ti.AdccError, match="has no memory"):
            derivative.to_numpy()


@pytest.mark.parametrize(
    "make",
    [
        lambda: ti.field(float, 3, needs_grad=False),
        lambda: ti.ndarray(float, 3, needs_grad=False),
        lambda: ti.Struct.field({"a": float}, shape=3, needs_grad=False).a,
    ],
)
def test_an_explicit_false_is_a_cut(make):
    x, loss, z = field(noise(3)), field(0.0), make()
    with ti.ad.Tape(loss):
        bend(x, z)
        z[0] = x[0]
        score(z, loss)
        score(x, loss)
    close(x.grad, [2, 4, 6] * noise(3))


@pytest.mark.parametrize("overwrite", ["kernel", "host", "no_grad", "custom"])
def test_a_constant_ends_the_path_through_scratch_memory(overwrite):
    x, loss, z, other = field(noise(3)), field(0.0), ti.field(float, 3), field(noise(3, seed=1), needs_grad=None)
    custom = ti.ad.grad_replaced(lambda: bend(other, z))
    ti.ad.grad_for(custom)(lambda: None)
    write = {
        "kernel": lambda: bend(other, z),
        "host": lambda: z.fill(2),
        "no_grad": ti.ad.no_grad(lambda: bend(x, z)),
        "custom": custom,
    }[overwrite]
    with ti.ad.Tape(loss):
        write()
        z.copy_from(x)
        score(z, loss)
        write()
        score(z, loss)
    close(x.grad, [2, 4, 6] * noise(3))


def test_views_of_one_array_share_their_gradient(agrees):
    x, loss, states = field(noise(3)), field(0.0), np.zeros((3, 3))

    def run():
        bend(x, states[0])
        bend(states[0], states[1])
        score(states[:2].reshape(-1), loss)
        score(states[:2, 1], loss)
        x.from_numpy(states[1])
        score(x, loss)

    def twin(a):
        rows = np.stack([bent(a), bent(bent(a))])
        return scored(rows.reshape(-1)) + scored(rows[:, 1]) + scored(rows[1])

    agrees(run, loss, x, twin)


def test_python_may_clear_an_array_but_not_compute_in_it():
    x, loss, z = field(noise(3)), field(0.0), np.zeros(3)
    with ti.ad.Tape(loss):
        bend(x, z)
        z[1:] = 0
        score(z, loss)
        z[:] = 5
        bend(x, z)
    a = noise(3)[0]
    close(x.grad, [2 * bent(a) * (np.cos(a) * a + np.sin(a)), 0, 0])
    with pytest.raises(ti.AdccError, match=r"(?s)Python changed `\w` after.*score\(z, loss\)"), ti.ad.Tape(loss):
        bend(x, z)
        z *= 2
        score(z, loss)


@pytest.mark.parametrize("written", [slice(0, 3), slice(1, 4), slice(0, 6, 2)])
def test_a_copy_from_an_array_that_python_has_partly_cleared(written, agrees):
    x, loss, y = field(noise(3)), field(0.0), ti.field(float, 3)

    def run():
        z = np.zeros(6)
        bend(x, z[written])
        z[2] = 0
        y.from_numpy(z[:3])
        y[2] += 1  # the square of a zero would hide its tangent
        score(y, loss)

    def plain(a):
        z = np.zeros(6, a.dtype)
        z[written] = bent(a)
        z[2] = 0
        return scored(z[:3] + np.array([0, 0, 1]))

    agrees(run, loss, x, plain)


def test_a_deep_copy_of_an_ndarray(agrees):
    x, loss, z = field(noise(3)), field(0.0), ti.ndarray(float, 3)

    def run():
        bend(x, z)
        score(copy.deepcopy(z), loss)

    agrees(run, loss, x, lambda a: scored(bent(a)))


def test_a_backward_pass_can_be_repeated():
    x, y, z = field(noise(3)), field(np.zeros(3)), ti.field(float, 3)
    slopes = np.cos(noise(3)) * noise(3) + np.sin(noise(3))

    @ti.kernel
    def add():
        for i in x:
            z[i] += ti.sin(x[i]) * x[i]
        for i in x:
            y[i] = z[i]

    close(ti.ad.jacobian(add, y, x), np.diag(slopes))


def peak_of(work):
    work()
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


@pytest.mark.parametrize("shares_kernel", [False, True])
def test_a_path_that_misses_the_loss_has_no_gradient_and_no_adjoint(shares_kernel):
    x, loss, image = field(noise(4)), field(0.0), ti.field(float, 200_000)

    @ti.kernel
    def draw():
        for i in image:
            image[i] = ti.sqrt(x[i % 4] - x[i % 4])  # whose slope would be NaN
        if ti.static(shares_kernel):
            loss[None] += x[0]

    def differentiate():
        with ti.ad.Tape(loss):
            for _ in range(5):
                draw()
                score(x, loss)

    assert peak_of(differentiate) < 8 * 200_000 / 10
    close(x.grad, 5 * np.array([2, 4, 6, 8]) * noise(4) + [5 * shares_kernel, 0, 0, 0])


@pytest.mark.parametrize("is_read", [False, True])
def test_what_is_saved_in_hope_stays_bounded(is_read):
    size, steps = 20_000, 100
    x, loss, trail = field(noise(size)), field(0.0), ti.field(float, size)

    @ti.kernel
    def drift():
        for i in x:
            x[i] *= 0.99

    @ti.kernel
    def draw():
        for i in x:
            trail[i] = ti.sin(trail[i] + x[i])

    @ti.kernel
    def add_up(values: ti.template()):
        for i in x:
            loss[None] += values[i]

    def differentiate():
        x.from_numpy(start)
        trail.fill(0)
        with ti.ad.Tape(loss):
            for _ in range(steps):
                drift()
                draw()
            add_up(trail if is_read else x)

    start = noise(size)
    peak, a, drawn = peak_of(differentiate), start + 1e-30j, 0
    for _ in range(steps):
        a = a * 0.99
        drawn = np.sin(drawn + a)
    close(x.grad, (drawn if is_read else a).imag / 1e-30)
    close(trail, drawn.real)
    assert is_read or peak < 10 * start.nbytes


def test_another_threads_launch_is_an_error_only_if_the_tape_depends_on_it():
    x, loss, z, shown = field(noise(3)), field(0.0), ti.field(float, 3), ti.field(float, 3)
    constants = field(noise(3), needs_grad=None)
    with ThreadPoolExecutor(1) as pool:
        with ti.ad.Tape(loss):
            pool.submit(bend, constants, z).result()
            score(z, loss)
            score(x, loss)
            pool.submit(bend, x, shown).result()
        close(x.grad, [2, 4, 6] * noise(3))
        with pytest.raises(ti.AdccError, match="from another thread"), ti.ad.Tape(loss):
            pool.submit(bend, x, shown).result()
            pool.submit(bend, shown, z).result()
            score(z, loss)
