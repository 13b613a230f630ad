"""Which launch, and which values, a call of `kernel.grad()` gets."""

import threading

import numpy as np
import pytest

import adcc as ti
from tests.chains.support import START, N, bend, bend_arrays, bent, clear, copy, cube, ndarray
from tests.support import close, complex_step, field, noise

pytestmark = pytest.mark.filterwarnings("error")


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


def slope_across(between, by_hand=lambda x: None):
    """Of x[2] by x[0], where each launch triples an element into the next and Python acts between the two."""
    x = field([1.0, 0.0, 0.0])

    @ti.kernel
    def triple(t: ti.i32):
        x[t + 1] = 3 * x[t]

    triple(0)
    exec(between)
    triple(1)
    x.grad[2] = 1
    triple.grad(1), by_hand(x), triple.grad(0)
    return x.grad[0]


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        ("x[1] = 0.5", 0),
        ("x[0], x[2]; x[1] = 0.5", 0),
        ("x[1]; x.from_numpy(np.ones(3))", 0),
        ("x.to_numpy(); x.fill(0.5)", 0),
        ("x[1] += x[2] + 2", 9),
        ("x.to_numpy(); x[1] += 2", 9),
        ("x.to_numpy(); x[2] = 0.5", 9),
        ("x.from_numpy(x.to_numpy() + 2)", 9),
    ],
)
def test_logging_does_not_make_a_constant_an_update(between, expected):
    assert slope_across(between) == expected


def test_an_element_written_after_a_copy_is_an_error_unless_its_gradient_is_set():
    with pytest.raises(ti.KernelError, match=r"(?s)Python copied `x`.*Tape"):
        slope_across("x.to_numpy(); x[1] = 0.5")
    assert slope_across("x[1] = 2 * x.to_numpy()[1]", lambda x: x.grad.__setitem__(1, 2 * x.grad[1])) == 18


def test_an_update_is_still_one_after_more_reads_than_are_remembered(monkeypatch):
    monkeypatch.setattr("adcc.tape.access._MOST_READS", 1)
    assert slope_across("x[1] += x[2]") == 9
