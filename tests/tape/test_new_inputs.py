"""A constant that the host writes is a new input exactly where nothing has really read the element."""

import random

import numpy as np
import pytest

import adcc as ti
from adcc.check.replay.history import History
from adcc.check.replay.replayer import Replayer, replay_tape
from adcc.check.replay.replica import Replica
from adcc.ir.diagnostics import AdccError
from tests.support import close, complex_step, field, noise

N = 8
REF = ti.template()

# Each runs as a kernel and as plain Python. `pad` only makes a tape save enough to need checkpoints.


def gather(x: REF, table: REF, loss: REF, t):
    loss[0] += x[table[t]] ** 3


def guarded(x: REF, table: REF, loss: REF, t):
    for i in range(N):
        if table[i] == t:
            loss[0] += x[i] ** 2


def strided(x: REF, table: REF, loss: REF, t):
    for i in range(2):
        loss[0] += x[3 * i + t % 4] ** 3


def below(x: REF, table: REF, loss: REF, t):
    for i in range(N):
        if i * i < t:
            loss[0] += x[i] ** 2


def chase(x: REF, table: REF, loss: REF, t):
    table[t] = (table[t] + 3) % N
    loss[0] += x[table[table[t]]] ** 2
    table[0] = t


def only_decides(x: REF, table: REF, loss: REF, t):
    if x[table[t]] > 1e9:
        table[t] = 0


def clear(x: REF, table: REF, loss: REF, t):
    x[table[t]] = 0.25


def move(x: REF, table: REF, loss: REF, t):
    x[t] = 0.5 * x[table[t]] ** 2


def add(x: REF, table: REF, loss: REF, t):
    x[table[t]] += 0.5


def rotate(x: REF, table: REF, loss: REF, t):
    for i in range(N):
        table[i] = (table[i] + t) % N


def add_all(x: REF, table: REF, loss: REF, t):
    for i in range(N):
        loss[0] += (i + 1) * x[i] ** 3


FUNCTIONS = [gather, guarded, strided, below, chase, only_decides, clear, clear, move, add, rotate, rotate]


@ti.kernel
def pad(y: ti.template()):
    for i in y:
        y[i] = ti.sin(y[i])


@ti.kernel
def add_number(loss: ti.template(), number: ti.f64):
    loss[0] += number**3


def kernel_of(function, kind):
    inner = ti.func(function)

    @ti.kernel
    def kernel(x: kind, table: kind, loss: ti.template(), t: ti.i32):
        inner(x, table, loss, t)

    return kernel


def random_program(seed):
    rng, program = random.Random(seed), []
    for _ in range(rng.randrange(4, 14)):
        kind = rng.choice(["launch"] * 6 + ["set"] * 4 + ["set all", "steer", "look", "keep", "use", "scale"])
        program.append((kind, rng.choice(FUNCTIONS), rng.randrange(N), rng.uniform(0.2, 1)))
    return [*program, ("launch", add_all, 0, 0.0)]


def interpret(program, x, table, loss, launch, set_input, look, use):
    kept = []
    for kind, function, k, number in program:
        if kind == "launch":
            launch(function, x, table, loss, k)
        elif kind in ("set", "set all"):
            set_input(k if kind == "set" else None, number)
        elif kind == "steer":
            table[k] = int(number * 100) % N
        elif kind == "scale":
            x[k] *= number
        elif kind in ("look", "keep"):
            kept += [look(k)] * (kind == "keep")
        elif kept:
            use(kept.pop())


class Model:
    """`x` in plain Python. An element moves with its input, which is the last constant put there before any read."""

    def __init__(self, program, start, table):
        self._program, self._start, self._table = program, start, table
        self._inputs = None
        self.loss(np.zeros(N))
        self._inputs = [max(t for t in self._writes[k] if t < min(self._reads[k])) for k in range(N)]

    def __getitem__(self, k):
        self._reads[k].append(self._time)
        return self._values[k]

    def __setitem__(self, k, value):
        self._values[k] = value

    def _set_input(self, index, number):
        self._time += 1
        for k in range(N) if index is None else [index]:
            self._writes[k].append(self._time)
            self._values[k] = number + (self._moves[k] if self._inputs and self._inputs[k] == self._time else 0)
        self._time += 1

    def loss(self, moves):
        self._moves, self._time, self._values, loss = moves, -1, [0] * N, [0]
        self._reads, self._writes = [[] for _ in range(N)], [[] for _ in range(N)]
        for k in range(N):
            self._set_input(k, self._start[k])

        def use(kept):
            k, time, value = kept
            self._reads[k].append(time)
            loss[0] += value**3

        def launch(function, *args):
            self[args[1][args[3]]] if function is only_decides else function(*args)

        def look(k):
            return k, self._time, self._values[k]

        interpret(self._program, self, list(self._table), loss, launch, self._set_input, look, use)
        return loss[0]


class Trial:
    def __init__(self, kind):
        self.loss, self.padding = field([0.0]), field(noise(64))
        if kind == "field":
            self.x, self.table = field(noise(N)), field(np.arange(N))
        else:
            self.x, self.table = ti.ndarray(ti.f64, N, needs_grad=True), ti.ndarray(ti.i32, N)
        annotation = ti.template() if kind == "field" else ti.types.ndarray()
        self.kernels = {function: kernel_of(function, annotation) for function in [*FUNCTIONS, add_all]}

    def load(self, seed):
        self.program, table = random_program(seed), np.random.default_rng(seed).integers(N, size=N, dtype=np.int32)
        self.x.from_numpy(noise(N))
        self.x.grad.fill(0)
        self.table.from_numpy(table)
        return Model(self.program, noise(N), table)

    def run(self):
        def launch(function, *args):
            self.kernels[function](*args)
            for _ in range(4):
                pad(self.padding)

        def set_input(k, number):
            self.x.from_numpy(np.full(N, number)) if k is None else self.x.__setitem__(k, number)

        def use(number):
            add_number(self.loss, number)

        interpret(self.program, self.x, self.table, self.loss, launch, set_input, self.x.__getitem__, use)


def check_gradients(trial, count):
    for seed in range(count):
        expected = complex_step(trial.load(seed).loss, np.zeros(N))
        for limit in (None, 6000):
            trial.load(seed)
            with ti.ad.Tape(trial.loss, memory_limit=limit):
                trial.run()
            close(trial.x.grad, expected)


@pytest.mark.parametrize("kind", ["field", "ndarray"])
def test_random_programs_agree_with_plain_python(kind):
    check_gradients(Trial(kind), 150)


def test_a_direction_moves_the_value_that_the_gradient_is_by():
    trial, direction = Trial("field"), noise(N, seed=1) * (np.arange(N) != 2)
    for seed in range(150):
        model = trial.load(seed)
        trial.loss.fill(0)
        close(ti.ad.jvp(trial.run, trial.loss, trial.x, direction), complex_step(model.loss, np.zeros(N)) @ direction)
        # The loss is a polynomial, so the mean over a circle gives its Taylor coefficients.
        turns = np.exp(2j * np.pi * np.arange(16) / 16)

        def curvature(along, model=model, turns=turns):
            return np.mean([model.loss(0.02 * turn * along) / (0.02 * turn) ** 2 for turn in turns]).real

        expected = [(curvature(direction + unit) - curvature(direction - unit)) / 2 for unit in np.eye(N)]
        close(ti.ad.hvp(trial.run, trial.loss, trial.x, direction), expected, 1e-9)


def test_the_checker_moves_the_value_that_the_gradient_is_by():
    trial = Trial("field")
    for seed in range(12):
        trial.load(seed)
        (check,) = ti.gradcheck(trial.run, trial.loss, trial.x).checks
        assert (seed, check.status) == (seed, "pass")


def test_the_checkers_replay_has_the_tapes_gradient():
    trial = Trial("field")
    for seed in range(100):
        expected, history = complex_step(trial.load(seed).loss, np.zeros(N)), History()
        with history.recorder.opened():
            trial.run()
        trial.loss.grad.fill(1)
        history.finish(trial.loss._storage)
        replayer, tape = Replayer(Replica(history, wide=False)), replay_tape()
        replayer.reset()
        replayer.record(tape)
        replayer.backward(tape)
        close(trial.x.grad, expected)


@ti.kernel
def add_picked(x: ti.types.ndarray(), slot: ti.types.ndarray(), loss: ti.template()):
    loss[None] += x[slot[0]] ** 2


@ti.kernel
def add_squares(x: ti.template(), loss: ti.template()):
    for i in x:
        loss[None] += x[i] ** 2


@ti.kernel
def wipe(x: ti.template(), y: ti.template()):
    for i in x:
        x[i] = y[i]


def test_a_tensor_that_the_host_changes_between_gathers():
    torch = pytest.importorskip("torch")
    x, slot, loss = torch.ones(4, dtype=torch.float64, requires_grad=True), np.zeros(1, np.int32), field(0.0)
    with ti.ad.Tape(loss):
        for t in (2, 0, 3, 2):
            with torch.no_grad():
                x[t] += t + 1
            slot[0] = t
            add_picked(x, slot, loss)
    close(x.grad, [4, 0, 8, 10])


@pytest.mark.parametrize("is_read", [False, True])
def test_a_tensor_from_pytorch_is_a_new_input_unless_it_comes_from_the_field(is_read):
    torch = pytest.importorskip("torch")
    x, y, loss = field([1.0, 2.0]), field([3.0, 4.0]), field(0.0)
    other = torch.tensor([5.0, 6.0], dtype=torch.float64, requires_grad=True)
    with ti.ad.Tape(loss):
        if not is_read:
            wipe(x, y)
        before = x.to_torch()
        x.from_torch(3 * (before if is_read else other))
        add_squares(x, loss)
    close(x.grad, [18, 36] if is_read else [30, 36])
    close(y.grad, 0)


def test_what_a_custom_gradient_reads_in_python_counts():
    x, loss = field([3.0, 1.0]), field(0.0)

    @ti.ad.grad_replaced
    def square():
        loss[None] = x[0] ** 2

    @ti.ad.grad_for(square)
    def _():
        x.grad[0] += 2 * x[0] * loss.grad[None]

    with ti.ad.Tape(loss):
        square()
        x.fill(5)
        add_squares(x, loss)
    close(x.grad, [6, 10])


def test_scalar_fields_components_and_offsets():
    scalar, loss, where = field(1.0), field(0.0), field(-1)
    pairs = ti.Vector.field(2, ti.f32, shape=3, offset=-1, needs_grad=True)

    @ti.kernel
    def early() -> ti.f64:
        scalar[None] = 2
        for _ in range(9):
            if where[None] > 0:
                loss[None] += scalar[None]
            if pairs[where[None]][0] < 1 + ti.random():
                break
        where[None] += 1
        return loss[None]

    @ti.kernel
    def late():
        loss[None] += scalar[None] ** 2
        for i in pairs:
            loss[None] += pairs[i].norm_sqr()

    def run():
        early()
        scalar.fill(3)
        pairs.fill(5)
        late()

    with ti.ad.Tape(loss):
        run()
    close(scalar.grad, 6)
    close(pairs.grad, [[0, 10], [10, 10], [10, 10]])
    where[None] = -1
    pairs.fill(0)
    close(ti.ad.jvp(run, loss, (scalar, pairs), (1.0, np.ones((3, 2)))), 56)


def test_tangents_refuse_a_late_use_of_an_old_value_past_a_custom_gradient():
    x, loss = field([3.0, 1.0]), field([0.0])
    nothing = ti.ad.grad_replaced(lambda: None)
    ti.ad.grad_for(nothing)(lambda: None)

    def run():
        old = x[0]
        x[0] = 5
        nothing()
        add_number(loss, old)

    with pytest.raises(AdccError, match="only then used what it had read"):
        ti.ad.jvp(run, loss, x, np.ones(2))
