"""Gradients pass through what Python computes, or stop with an error, or stop because that was asked for."""

import copy
import json
import math
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import adcc as ti
from adcc.tape.host_rules import SLOPES
from tests.support import close, field, noise

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("f64")]


@ti.kernel
def add(c: float, loss: ti.template()):
    loss[None] += c * c


@ti.kernel
def score(a: ti.types.ndarray(), loss: ti.template()):
    for i in a:
        loss[None] += (i + 1) * a[i] ** 2


def scored(a):
    return np.sum(np.arange(1, len(a) + 1) * a**2)


def derivatives_match_differences(compute):
    """Central differences of the plain computation, since few of these functions take complex numbers."""
    start, step = np.array([0.7, 0.4]), 1e-4
    x, loss, steps = field(start), field(0.0), step * np.eye(2)

    def plain(at):
        return compute(*map(float, at)) ** 2

    def slopes(at):
        return np.array([(plain(at + move) - plain(at - move)) / (2 * step) for move in steps])

    def run():
        add(compute(x[0], x[1]), loss)

    size = max(1, plain(start))
    close(ti.ad.jvp(run, loss, x, [1, 2]) / size, slopes(start) @ [1, 2] / size, 1e-6)
    bends = (slopes(start + steps[0] + 2 * steps[1]) - slopes(start - steps[0] - 2 * steps[1])) / (2 * step)
    close(ti.ad.hvp(run, loss, x, [1, 2]) / size, bends / size, 1e-5)
    with ti.ad.Tape(loss):
        run()
    close(x.grad.to_numpy() / size, slopes(start) / size, 1e-6)
    close(loss[None], plain(start), 1e-15)


@pytest.mark.parametrize("function", SLOPES, ids=lambda function: function.__name__)
def test_each_function_of_numpy(function):
    derivatives_match_differences(lambda a, b: function(*(a, b)[: function.nin]) * b)


@pytest.mark.parametrize(
    "compute",
    [
        lambda a, b: +a - -b / (1 + a) + 2 / b - (3 - a) * 2,
        lambda a, b: a**b + 2**a + (-b) ** 3 + abs(a - 1),
        lambda a, b: a % b + 1.3 % a + divmod(a, b)[1] + a // b,
        lambda a, b: max(a, b) * min(a, b) + sum([a, b, a]),
        lambda a, b: np.float64(2) * a + b * np.int64(2) + np.sqrt(a).item() + np.clip(a, b, 0.6) * np.clip(b, 0, 1),
        lambda a, b: ti.sqrt(a) * ti.atan2(a, b) + ti.max(a, b) + ti.pow(a, b) + ti.tanh(b) + ti.floor(a + 3) * b,
        lambda a, b: ti.Vector([a, b]).normalized().dot(ti.Matrix([[a, 1], [2, b]]).inverse() @ ti.Vector([1, a])),
        lambda a, b: ti.math.mix(a, b, a) + ti.math.length(ti.math.vec2(a, b)) + ti.select(a > b, a, b),
        lambda a, b: copy.deepcopy([a])[0] * copy.deepcopy(ti.Vector([a, b])).y * a.real,
        lambda a, b: (np.array([1.0, 2.0]) * a)[1] * b,
    ],
)
def test_operators_and_the_languages_functions(compute):
    derivatives_match_differences(compute)


def test_arguments_results_and_a_value_that_lives_over_many_launches(agrees):
    x, loss = field(noise(3)), field(0.0)

    @ti.kernel
    def centre() -> ti.math.vec2:
        total = ti.Vector([0.0, 0.0])
        for i in x:
            total += ti.Vector([x[i], x[i] ** 2])
        return total / 3

    @ti.kernel
    def steer(by: ti.math.vec2, gain: float, count: int):
        for i in x:
            x[i] = ti.sin(x[i] * by.x + gain * by.y * count)

    def run():
        integral = 0
        for _ in range(4):
            mean = centre()
            integral += mean.x - x[0]
            steer(mean * 2, integral, 2)
        loss[None] += integral * x[1]

    def twin(a):
        integral = 0
        for _ in range(4):
            integral += a.mean() - a[0]
            a = np.sin(a * 2 * a.mean() + integral * 4 * (a**2).mean())
        return integral * a[1]

    agrees(run, loss, x, twin)


@pytest.mark.parametrize("make", [float, lambda c: [0.0, c], lambda c: ti.Vector([0.0, c]), lambda c: c * np.ones(2)])
def test_a_captured_value(make, agrees):
    x, loss, holder = field(noise(3)), field(0.0), SimpleNamespace(gain=make(1.0))
    is_scalar = make is float

    @ti.kernel
    def weigh():
        for i in x:
            loss[None] += x[i] * ti.sin(2 * (holder.gain if ti.static(is_scalar) else holder.gain[1]))

    def run():
        holder.gain = x[0] * x[1] if is_scalar else make(x[0] * x[1])
        weigh()

    holder.gain = make(float(x[0] * x[1]))
    weigh()  # compiles in the very same number
    loss[None] = 0
    agrees(run, loss, x, lambda a: a.sum() * np.sin(2 * a[0] * a[1]))


def test_a_captured_list_that_changes_in_place_and_a_helper(agrees):
    x, loss, gains, holder = field(noise(3)), field(0.0), [noise(3)[0].item()], SimpleNamespace(gain=noise(3)[1].item())

    def doubled():
        return 2 * holder.gain

    @ti.kernel
    def by_list():
        loss[None] += gains[0] * x[2]

    @ti.kernel
    def by_helper():
        loss[None] += doubled() * x[2]

    def run():
        gains[0], holder.gain = x[0], x[1]
        by_list()
        by_helper()

    by_list()
    loss[None] = 0
    agrees(run, loss, x, lambda a: (a[0] + 2 * a[1]) * a[2])


def test_a_value_that_must_be_compiled_in_is_an_error():
    x, loss, holder = field([3.0]), field(0.0), SimpleNamespace(gain=1.0)

    @ti.kernel
    def by_template(c: ti.template()):
        loss[None] += c

    @ti.kernel
    def by_table():
        loss[None] += ti.static(holder.gain.sum())

    with pytest.raises(ti.AdccError, match=r"(?s)into `c`.*float\("), ti.ad.Tape(loss):
        by_template(x[0])
    with pytest.raises(ti.AdccError, match=r"(?s)holder.gain.*float\("), ti.ad.Tape(loss):
        holder.gain = x[0] * np.ones(2000)
        by_table()


def swap(x, z):
    x[0], x[1] = x[1], x[0]
    z.copy_from(x)


def in_a_loop(x, z):
    for i, value in enumerate(x.to_numpy()):
        z[i] = value * x.to_numpy().tolist()[0]


COPIES = {
    "swap": (swap, lambda a: a[[1, 0, 2]]),
    "fill": (lambda x, z: z.fill(x[1] * 2), lambda a: np.full(3, 2 * a[1])),
    "array": (lambda x, z: z.from_numpy(x.to_numpy()), lambda a: a),
    "view": (lambda x, z: z.from_numpy(x.to_numpy().reshape(3, 1).T[0, ::-1].copy()), lambda a: a[::-1]),
    "picked": (lambda x, z: z.from_numpy(copy.deepcopy(x.to_numpy()[[2, 2, 0]])), lambda a: a[[2, 2, 0]]),
    "flipped": (lambda x, z: z.from_numpy(np.flip(x.to_numpy()).astype(float)), lambda a: a[::-1]),
    "list": (lambda x, z: z.from_numpy([x[0], 1, x[2] * x[1]]), lambda a: np.array([a[0], 1, a[2] * a[1]])),
    "vector": (
        lambda x, z: z.from_numpy((x[0] * ti.Vector([1, 2, x[1]])).to_numpy()),
        lambda a: a[0] * np.array([1, 2, a[1]]),
    ),
    "elements": (in_a_loop, lambda a: a * a[0]),
}


@pytest.mark.parametrize("needs_grad", [True, None])
@pytest.mark.parametrize("kind", COPIES)
def test_copies_by_python(kind, needs_grad, agrees):
    x, loss, z = field(noise(3)), field(0.0), field(np.zeros(3), needs_grad=needs_grad)
    write, twin = COPIES[kind]
    agrees(lambda: (write(x, z), score(z, loss)), loss, x, lambda a: scored(twin(a)))


def test_vector_elements_and_an_array_that_a_kernel_changes(agrees):
    x, loss, z = ti.Vector.field(2, float, 2, needs_grad=True), field(0.0), ti.Vector.field(2, float, 2)
    x.from_numpy(noise(2, 2))

    @ti.kernel
    def square(a: ti.types.ndarray()):
        for i in a:
            a[i] *= a[i]

    def run():
        z.fill(x[0])
        z[1] *= x[1].x
        flat = z.to_numpy().reshape(-1)
        square(flat)
        score(flat, loss)
        loss[None] += flat[3]

    agrees(run, loss, x, lambda a: scored(np.concatenate([a[0], a[0] * a[1, 0]]) ** 2) + (a[0, 1] * a[1, 0]) ** 2)


def changed_in_place(a):
    a[1:][0] = 3
    return a


def scaled_in_place(a):
    a *= 2
    return a


@pytest.mark.parametrize(
    "compute",
    [
        lambda a: 2 * a,
        lambda a: np.clip(a, 0, 9),
        lambda a: np.concatenate([a[1:], a[:1]]),
        lambda a: np.eye(3) @ a,
        lambda a: a.dot(np.eye(3)),
        lambda a: a.cumsum(),
        lambda a: np.ones(3) * (a.mean() + 1),
        lambda a: np.full(3, 1.0) * np.linalg.norm(a),
        lambda a: np.sort(a),
        lambda a: np.ones(3) * np.linalg.norm(ti.Vector(a)),
        changed_in_place,
        scaled_in_place,
    ],
)
def test_numpys_arithmetic_is_an_error_only_if_the_loss_depends_on_it(compute):
    x, loss, z = field(noise(3)), field(0.0), ti.field(float, 3)

    def run(convert=lambda a: a, used=z):
        z.from_numpy(convert(compute(x.to_numpy())))
        score(used, loss)

    where = r"(?s)z.from_numpy\(convert.*np.asarray"
    with pytest.raises(ti.AdccError, match=where), ti.ad.Tape(loss):
        run()
    with pytest.raises(ti.AdccError, match=where):
        ti.ad.jvp(run, loss, x, np.ones(3))
    with ti.ad.Tape(loss):
        run(np.asarray)
        run(used=x)
    close(x.grad, [2, 4, 6] * noise(3))
    close(z, compute(noise(3)))


@pytest.mark.parametrize("cut", [float, math.fabs, lambda a: np.asarray(a), ti.ad.no_grad(lambda a: a * 1), round])
def test_a_cut_that_is_asked_for(cut):
    x, loss = field([3.0]), field(0.0)
    with ti.ad.Tape(loss):
        add(cut(x[0]) * x[0], loss)
    assert x.grad[0] == 2 * 9 * 3


def test_what_is_read_can_be_logged_as_usual_and_is_a_constant_afterwards():
    x, loss = field(noise(2, 2).astype("f4"), dtype=ti.f32), field(0.0)

    def logged():
        a, number = x.to_numpy(), x[0, 1]
        texts = [
            repr(a),
            str(a * 2),
            f"{a.sum():.3f} {a[0, 0]} {number!r}",
            repr(a.max()),
            json.dumps([number, a.tolist()]),
        ]
        facts = [
            a.mean().dtype,
            a.sum().round(2),
            a.argmax(),
            (a > 0.5).sum(),
            np.zeros_like(a).shape,
            np.isnan(number),
        ]
        return (
            texts,
            facts,
            list(map(type, pickle.loads(pickle.dumps([a, number])))),
            np.histogram(a)[0].tolist(),
            a.astype(np.uint8).tobytes(),
        )

    with ti.ad.Tape(loss):
        inside, earlier, array = logged(), x[0, 0], x.to_numpy()
    for got, expected in zip(inside, logged(), strict=True):
        assert got == expected
    with ti.ad.Tape(loss):
        add(earlier * 2 + (array * 2).sum(), loss)
    assert not x.grad.to_numpy().any()


def test_adding_under_no_grad_keeps_the_gradient_and_yields_constants():
    x, loss = field([3.0]), field(0.0)

    @ti.ad.no_grad
    def penalise():
        loss[None] += x[0]
        return x[0]

    with ti.ad.Tape(loss):
        score(x, loss)
        add(penalise(), loss)
    assert (loss[None], x.grad[0]) == (21, 6)


def test_an_unused_singular_value_leaks_no_nan():
    x, loss, z = field([0.0, 2.0]), field(0.0), ti.field(float, 2)
    with ti.ad.Tape(loss):
        z[0], z[1] = x[0] ** 0.5, x[1]
        add(z[1], loss)
    close(x.grad, [0, 4])


def test_a_long_chain_of_operations():
    x, loss = field([0.5]), field(0.0)
    with ti.ad.Tape(loss):
        total = x[0]
        for _ in range(5000):
            total = total + 1e-4 * total
        loss[None] = total
    close(x.grad, [1.0001**5000])
