"""Chains of `kernel.grad()` made by hand, against the complex step."""

import gc
import threading
import weakref

import numpy as np
import pytest

import adcc as ti
from adcc.runtime import copies, log
from tests.support import close, complex_step, field, noise

pytestmark = pytest.mark.filterwarnings("error")
N = 3
START = noise(N)
Array = ti.types.ndarray()


@pytest.fixture(autouse=True)
def doubles():
    ti.init(default_fp=ti.f64)


@pytest.fixture
def no_copies(monkeypatch):
    """As for fields that are too large to copy."""
    monkeypatch.setattr(log, "STATE", 0)
    monkeypatch.setattr(copies, "MOST_HELD", 0)


@pytest.fixture
def short_log(monkeypatch):
    monkeypatch.setattr(log, "SEGMENT", 8 << 10)


@ti.kernel
def bend(x: ti.template(), u: ti.template()):
    for i in x:
        x[i] = ti.sin(x[i]) * u[i] + 0.5


@ti.kernel
def bend_arrays(x: Array, u: Array):
    for i in x:
        x[i] = ti.sin(x[i]) * u[i] + 0.5


@ti.kernel
def copy(source: ti.template(), target: ti.template()):
    for i in source:
        target[i] = source[i]


@ti.kernel
def cube(x: ti.template(), y: ti.template()):
    for i in x:
        y[i] = x[i] ** 3


@ti.kernel
def clear(x: ti.template()):
    for i in x:
        x[i] = 0.0


def bent(controls):
    """The gradient of the sum, after a step for each control."""

    def run(x):
        for u in controls:
            x = np.sin(x) * u + 0.5
        return x.sum()

    return complex_step(run, START)


def ndarray(values):
    made = ti.ndarray(ti.f64, len(values), needs_grad=True)
    made.from_numpy(values)
    return made


class World:
    """Each step exists as a kernel and as NumPy."""

    def __init__(self):
        self.a, self.b, self.c = a, b, c = [field(np.zeros(N)) for _ in range(3)]
        self.order, self.gain = field(np.arange(N)), 1.0
        order = self.order

        @ti.kernel
        def mix(k: ti.i32):
            for i in a:
                a[i] = ti.sin(a[i]) * ti.cos(b[(i + k) % N]) + 0.3

        @ti.kernel
        def push(k: ti.i32):
            for i in a:
                b[i] += 0.3 * self.gain * ti.sin(c[order[i]] + k)

        @ti.kernel
        def normalise(k: ti.i32):
            total = 1.0
            for i in a:
                total += a[i] ** 2
            for i in a:
                c[i] = ti.cos(c[i]) * b[i] / total
            a[k] = ti.sin(total)

        @ti.kernel
        def rotate(k: ti.i32):
            for i in a:
                order[i] = (order[i] + k) % N

        @ti.kernel
        def weigh(w: Array):
            for i in a:
                c[i] += w[i] * ti.sin(a[i])

        self.kernels = {"mix": mix, "push": push, "normalise": normalise, "rotate": rotate, "weigh": weigh}
        self.kernels["cube"] = lambda k: cube(b, c)
        self.kernels["cube"].grad = lambda k: cube.grad(b, c)

    @staticmethod
    def oracle(steps, start):
        (a, b, c), order, gain = start.copy(), np.arange(N), 1.0
        for name, k, number in steps:
            if name == "mix":
                a = np.sin(a) * np.cos(np.roll(b, -k)) + 0.3
            elif name == "push":
                b = b + 0.3 * gain * np.sin(c[order] + k)
            elif name == "normalise":
                total = 1 + a @ a
                c = np.cos(c) * b / total
                a[k] = np.sin(total)
            elif name == "rotate":
                order = (order + k) % N
            elif name == "weigh":
                c = c + number * np.sin(a)
            elif name == "cube":
                c = b**3
            elif name == "gain":
                gain = number
            else:
                b[k] = number
        return np.array([a, b, c])


def test_random_chains_agree_with_the_complex_step():
    world, weights = World(), np.zeros(N)
    fields = [world.a, world.b, world.c]
    for seed in range(150):
        rng = np.random.default_rng(seed)
        names = rng.choice([*world.kernels, "gain", "write"], rng.integers(1, 25))
        steps = [(name, int(rng.integers(N)), rng.uniform(0.5, 1)) for name in ["mix", "push", *names, "mix"]]
        start, seeds = rng.uniform(0.2, 1, (2, 3, N))
        for one, values in zip(fields, start, strict=True):
            one.from_numpy(values)
        world.order.from_numpy(np.arange(N))
        world.gain = 1.0
        for name, k, number in steps:
            if name == "gain":
                world.gain = number
            elif name == "write":
                world.b[k] = number
            elif name == "weigh":
                weights[:] = number
                world.kernels[name](weights)
            else:
                world.kernels[name](k)
        expected = complex_step(lambda at: (World.oracle(steps, at) * seeds).sum(), start)  # noqa: B023
        for _ in range(1 + seed % 2):
            for one, values in zip(fields, seeds, strict=True):
                one.grad.fill(0)
                one.grad.from_numpy(values)
            for name, k, _ in reversed(steps):
                if name in world.kernels and (name != "rotate" or seed % 3):
                    world.kernels[name].grad(weights if name == "weigh" else k)
            np.testing.assert_allclose(
                [one.grad.to_numpy() for one in fields], expected, 1e-9, 1e-12, err_msg=str(steps)
            )
        close([one.to_numpy() for one in fields], World.oracle(steps, start))


@pytest.mark.parametrize("write", ["from_numpy", "fill", "elements", "kernel"])
def test_controls_written_after_each_step(write):
    x, u, table = field(START), field(np.ones(N), needs_grad=False), field(np.ones(N), needs_grad=False)
    controls = [1.0, 0.7, 1.0, 0.4, 0.7]
    for value in controls[1:]:
        bend(x, u)
        if write == "kernel":
            table.fill(value)
            copy(table, u)
        elif write == "elements":
            for i in range(N):
                u[i] = value
        else:
            getattr(u, write)(np.full(N, value) if write == "from_numpy" else value)
    x.grad.fill(1)
    for _ in range(4):
        bend.grad(x, u)
    close(x.grad, bent(controls[:4]))


@pytest.mark.parametrize("has_copies", [True, False])
@pytest.mark.parametrize("by", ["host", "kernel"])
@pytest.mark.parametrize("recomputes", [True, False])
def test_checkpointing_by_hand(request, has_copies, by, recomputes):
    has_copies or request.getfixturevalue("no_copies")
    x, y, saved = field(START), field(np.zeros(N)), [field(np.zeros(N), needs_grad=False) for _ in range(4)]
    for checkpoint in saved:
        checkpoint.from_numpy(x.to_numpy())
        cube(x, y)
        copy(y, x)
    x.grad.fill(1)
    for checkpoint in reversed(saved):
        x.from_numpy(checkpoint.to_numpy()) if by == "host" else copy(checkpoint, x)
        if recomputes:
            cube(x, y)
        copy.grad(y, x)
        cube.grad(x, y)
    np.testing.assert_allclose(x.grad.to_numpy(), 81 * START**80)


@pytest.mark.parametrize("has_copies", [True, False])
@pytest.mark.parametrize("decorated", [True, False])
def test_a_shared_grid_is_recomputed_for_each_substep(request, has_copies, decorated):
    has_copies or request.getfixturevalue("no_copies")
    x, grid, speed = field(np.zeros((6, N))), field(np.zeros(1)), field(np.zeros(1))

    @ti.kernel
    def wipe():
        grid[0] = 0.0
        grid.grad[0] = 0.0

    @ti.kernel
    def scatter(t: ti.i32):
        for i in range(N):
            grid[0] += x[t, i] ** 2

    @ti.kernel
    def solve():
        speed[0] = ti.cos(grid[0])

    @ti.kernel
    def gather(t: ti.i32):
        for i in range(N):
            x[t + 1, i] = x[t, i] * speed[0]

    def forward(t):
        wipe(), scatter(t), solve(), gather(t)

    def backward(t):
        wipe(), scatter(t), solve(), gather.grad(t), solve.grad(), scatter.grad(t)

    if decorated:
        forward = ti.ad.grad_replaced(forward)
        ti.ad.grad_for(forward)(backward)
        backward = forward.grad

    def twin(u):
        for _ in range(5):
            u = u * np.cos(u @ u)
        return u[0]

    for epoch in range(3):
        start = noise(N, seed=epoch)
        x.from_numpy(np.tile(start, (6, 1)))
        for t in range(5):
            forward(t)
        x.grad.fill(0)
        x.grad[5, 0] = 1
        for t in reversed(range(5)):
            backward(t)
        close(x.grad.to_numpy()[0], complex_step(twin, start))


@pytest.mark.parametrize("clearing", ["fill", "all"])
def test_rows_of_a_jacobian_belong_to_the_latest_forward_pass(clearing):
    x, h, y = (field(np.zeros(N)) for _ in range(3))
    for at in (START / 2, START):
        x.from_numpy(at)
        cube(x, h), cube(h, y)
    for row in range(N):
        x.grad.fill(0) if clearing == "fill" else ti.ad.clear_all_gradients()
        y.grad[row] = 1
        cube.grad(h, y), cube.grad(x, h)
        close(x.grad, 9 * START**8 * (np.arange(N) == row))


def test_several_forward_passes_before_one_backward():
    w, data, loss = field(START), field(np.zeros(N), needs_grad=False), field(0.0)

    @ti.kernel
    def fit():
        for i in w:
            loss[None] += ti.sin(w[i] * data[i])

    for batch in noise(4, N):
        data.from_numpy(batch)
        fit()
    loss.grad[None] = 1
    for _ in range(4):
        fit.grad()
    close(w.grad, complex_step(lambda at: np.sin(at * noise(4, N)).sum(), START))


def test_new_inputs_with_no_new_launch():
    x, y = field(START), field(np.zeros(N))
    cube(x, y)
    for at in (START, 2 * START, 2 * START, 3 * START):
        x.from_numpy(at)
        x.grad.fill(0), y.grad.fill(1)
        cube.grad(x, y)
        close(x.grad, 3 * at**2)


def test_inputs_that_may_be_new_or_the_next_are_an_error():
    x, y = field(START), field(np.zeros(N))
    cube(x, y)
    x.from_numpy(2 * START)
    with pytest.raises(ti.KernelError, match=r"(?s)Python overwrote `x` after `cube`.*Tape"):
        cube.grad(x, y)


def test_inputs_put_back_select_their_launch_in_any_order():
    x, y = field(START), field(np.zeros(N))
    for scale in (1, 2, 3):
        x.from_numpy(scale * START)
        cube(x, y)
    for scale in (1, 3, 2):
        x.from_numpy(scale * START)
        x.grad.fill(0), y.grad.fill(1)
        cube.grad(x, y)
        close(x.grad, 3 * (scale * START) ** 2)


def test_a_clearing_kernel_between_calls_is_undone():
    x, h, y = field(START), field(np.zeros(N)), field(np.zeros(N))
    cube(x, h), cube(h, y), clear(h)
    y.grad.fill(1)
    cube.grad(h, y), clear(x), cube.grad(x, h)
    close(x.grad, 9 * START**8)
    close(x, 0)


def test_what_is_gone_is_an_error_that_names_the_launch(no_copies):
    x, y = field(START), field(np.zeros(N))
    cube(x, y), clear(x)
    with pytest.raises(ti.KernelError, match=r"(?s)`cube.grad\(\)` needs values of `x` that `clear` overwrote.*Tape"):
        cube.grad(x, y)


def test_a_chain_longer_than_the_log_is_right_or_an_error(short_log):
    x, u, axis = field(START), field(np.ones(N)), field(np.tile(START, (1001, 1)))

    @ti.kernel
    def advance(t: ti.i32):
        for i in range(N):
            axis[t + 1, i] = axis[t, i] + 1e-3 * ti.sin(axis[t, i])

    def twin(v):
        for _ in range(1000):
            v = v + 1e-3 * np.sin(v)
        return v[0]

    for t in range(1000):
        advance(t)
    axis.grad[1000, 0] = 1
    for t in reversed(range(1000)):
        advance.grad(t)
    close(axis.grad.to_numpy()[0], complex_step(twin, START))
    for _ in range(1000):
        bend(x, u)
    x.grad.fill(1)
    with pytest.raises(ti.KernelError, match="no longer kept"):
        [bend.grad(x, u) for _ in range(1000)]


@pytest.mark.parametrize("steps", range(300, 306))
def test_the_last_launch_dropped_from_the_log_does_not_lend_its_values_to_earlier_ones(short_log, steps):
    x, y = field(START), field(np.zeros(N))
    for _ in range(steps):
        cube(x, y), copy(y, x)
    x.grad.fill(1)
    with pytest.raises(ti.KernelError, match="no longer kept"):
        [(copy.grad(y, x), cube.grad(x, y)) for _ in range(steps)]


def test_many_epochs_with_an_update_from_the_gradients(short_log):
    x, u, expected = field(START), field(np.ones(N)), np.ones(N)

    @ti.kernel
    def descend():
        for i in u:
            u[i] -= 0.01 * u.grad[i]

    def twin(v):
        state = START
        for _ in range(8):
            state = np.sin(state) * v + 0.5
        return state.sum()

    for _ in range(60):
        x.from_numpy(START)
        for _ in range(8):
            bend(x, u)
        x.grad.fill(1), u.grad.fill(0)
        for _ in range(8):
            bend.grad(x, u)
        descend()
        expected = expected - 0.01 * complex_step(twin, expected)
    close(u, expected)


@pytest.mark.parametrize("size", [N, 3000])
def test_an_ndarray_stepped_with_a_reused_numpy_array(size):
    x, u = ndarray(np.resize(START, size)), np.zeros(size)
    controls = [1.0, 0.6, 1.0, 0.8]
    for u[:] in controls:
        bend_arrays(x, u)
    x.grad.fill(1)
    for _ in controls:
        bend_arrays.grad(x, u)
    close(x.grad.to_numpy()[:N], bent(controls))
    close(u, 0.8)


def test_a_launch_before_init_is_not_taken_for_none():
    x, u = ndarray(START), ndarray(np.ones(N))
    bend_arrays(x, u)
    ti.init(default_fp=ti.f64)
    with pytest.raises(ti.KernelError, match="no longer kept"):
        bend_arrays.grad(x, u)


def test_tensors_stepped_in_place_inside_an_autograd_function():
    torch = pytest.importorskip("torch")
    u = torch.full((N,), 0.8, dtype=torch.float64)

    class Steps(torch.autograd.Function):
        @staticmethod
        def forward(ctx, given):
            ctx.x = given.detach().clone().requires_grad_()
            for _ in range(3):
                bend_arrays(ctx.x, u)
            return ctx.x.detach().clone()

        @staticmethod
        def backward(ctx, upstream):
            ctx.x.grad = upstream.clone()
            for _ in range(3):
                bend_arrays.grad(ctx.x, u)
            return ctx.x.grad.clone()

    x = torch.tensor(START, requires_grad=True)
    total = Steps.apply(Steps.apply(x)).sum()
    for _ in range(2):
        close(torch.autograd.grad(total, x, retain_graph=True)[0].numpy(), bent([0.8] * 6))


def test_an_autograd_function_on_fields_applied_twice():
    torch = pytest.importorskip("torch")
    x, y = field(np.zeros(N)), field(np.zeros(N))

    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, given):
            x.from_torch(given)
            cube(x, y)
            return y.to_torch()

        @staticmethod
        def backward(ctx, upstream):
            x.grad.fill(0), y.grad.from_torch(upstream)
            cube.grad(x, y)
            return x.grad.to_torch()

    given = torch.tensor(START, requires_grad=True)
    total = Cube.apply(Cube.apply(given)).sum()
    for _ in range(2):
        close(torch.autograd.grad(total, given, retain_graph=True)[0].numpy(), 9 * START**8)


def test_buffers_swapped_in_python():
    class Solver:
        def __init__(self):
            self.old, self.new = field(START), field(np.zeros(N))

        @ti.kernel
        def step(self):
            for i in self.old:
                self.new[i] = ti.sin(self.old[i]) + 0.5

    solver = Solver()
    first = solver.old
    for _ in range(5):
        solver.step()
        solver.old, solver.new = solver.new, solver.old
    solver.old.grad.fill(1)
    for _ in range(5):
        solver.step.grad()
    close(first.grad, bent([1] * 5))


def test_threads_each_have_their_chain():
    pairs = [(field(START), field(np.full(N, 0.5 + k / 4))) for k in range(3)]
    together = threading.Barrier(3)

    def work(x, u):
        for call in [bend] * 6 + [bend.grad] * 6:
            together.wait(60)
            call(x, u)

    for x, u in pairs:
        x.grad.fill(1)
        bend._specialise(x, u)
    threads = [threading.Thread(target=work, args=pair) for pair in pairs]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    for k, (x, _) in enumerate(pairs):
        close(x.grad, bent([0.5 + k / 4] * 6))


def test_a_tape_in_between_is_seen():
    x, y, u, loss = field(START), field(np.zeros(N)), field(np.ones(N)), field(0.0)
    cube(x, y)
    with ti.ad.Tape(loss):
        bend(x, u)
    with pytest.raises(ti.KernelError, match="`bend` on a tape overwrote"):
        cube.grad(x, y)


def test_decorated_functions_in_a_chain():
    x, y = field(START), field(np.zeros(N))

    @ti.kernel
    def by_hand():
        for i in x:
            x.grad[i] += 3 * x[i] ** 2 * y.grad[i]
            y.grad[i] = 0.0

    @ti.kernel
    def pin():
        x[0] = 0.9

    step = ti.ad.grad_replaced(lambda: cube(x, y))
    ti.ad.grad_for(step)(lambda: by_hand())
    pinned = ti.ad.no_grad(lambda: pin())
    for _ in range(2):
        step(), copy(y, x), pinned()
    x.grad.fill(1)
    for _ in range(2):
        pinned.grad(), copy.grad(y, x), step.grad()
    close(x.grad, [0, *9 * START[1:] ** 8])


@pytest.mark.parametrize("steps", [1, 2])
def test_a_custom_backward_function_over_launches_in_place(steps):
    x, u, loss = field(START), field(np.ones(N)), field(0.0)

    @ti.kernel
    def total():
        for i in x:
            loss[None] += x[i]

    step = ti.ad.grad_replaced(lambda: [bend(x, u) for _ in range(steps)])
    ti.ad.grad_for(step)(lambda: [bend.grad(x, u) for _ in range(steps)])
    with ti.ad.Tape(loss):
        step(), step(), total()
    close(x.grad, bent([1] * 2 * steps))


@pytest.mark.parametrize("make", [list, np.array, lambda values: dict(enumerate(values))])
def test_a_custom_gradient_sees_its_arguments_as_they_were(make):
    x, loss, weights = field(1.0), field(0.0), make([1.0])

    @ti.kernel
    def weigh(weight: float):
        loss[None] += weight * x[None]

    step = ti.ad.grad_replaced(lambda nested: weigh(nested[0][0]))
    ti.ad.grad_for(step)(lambda nested: weigh.grad(nested[0][0]))
    with ti.ad.Tape(loss):
        for weights[0] in (1.0, 5.0):
            step([weights])
        weights[0] = 100.0
    assert (x.grad[None], weights[0]) == (6, 100)


def test_the_log_is_bounded_and_keeps_nothing_alive(short_log):
    def run(x, u):
        for _ in range(20_000):
            bend_arrays(x, u)
        return [weakref.ref(x._storage), weakref.ref(u)]

    alive = run(ndarray(START), np.ones(N))
    assert log.log.end - log.log.base <= 4 * log._BATCH  # a short segment holds one batch
    gc.collect()
    assert [ref() for ref in alive] == [None, None]


def test_a_long_loop_of_writes_does_not_push_the_launches_out(monkeypatch):
    monkeypatch.setattr(log, "SEGMENT", 1 << 20)
    x, u = field(START), field(np.ones(N))
    for value in (0.7, 0.9):
        bend(x, u)
        for k in range(30_000):
            u[k % N] = value
    bend(x, u)
    x.grad.fill(1)
    for _ in range(3):
        bend.grad(x, u)
    close(x.grad, bent([1, 0.7, 0.9]))


def test_a_strided_array_that_is_reused():
    x, table = ndarray(START), np.zeros((N, 2))
    for table[:] in (0.5, 0.8):
        bend_arrays(x, table[:, 0])
    x.grad.fill(1)
    for _ in range(2):
        bend_arrays.grad(x, table[:, 0])
    close(x.grad, bent([0.5, 0.8]))


def test_gradients_that_are_placed_after_the_launch():
    x, y = ti.field(float, N), ti.field(float, N)
    x.from_numpy(START)
    cube(x, y)
    ti.root.lazy_grad()
    y.grad.fill(1)
    cube.grad(x, y)
    close(x.grad, 3 * START**2)
