"""A check must test something, and must not take sound habits for faults."""

import numpy as np
import pytest

import adcc as ti
from adcc.check.replay.replayer import Replayer
from adcc.tape.budget import Budget
from tests.check.verdicts import custom, field, ramp, verdict, watched


def test_the_loss_reads_a_step_that_was_never_written():
    push, x, loss = ramp(8), field(9), field(())

    @ti.kernel
    def step(t: int):
        x[t] = x[t - 1] + ti.tanh(push[t])

    @ti.kernel
    def measure():
        loss[None] = (x[8] - 1) ** 2  # expect warning: zero-gradient

    verdict(lambda: [step(t) for t in range(1, 8)], measure, loss=loss, status="inconclusive")
    assert ti.gradcheck(
        lambda: [step(t) for t in range(1, 8)] + [measure()], loss, ignore=["zero-gradient"], strict=True
    )


def test_a_start_of_zeros_is_a_real_input():
    x, loss = field(9), field(())

    @ti.kernel
    def step(t: int):
        x[t] += ti.cos(x[t - 1] + 1)

    @ti.kernel
    def measure():
        loss[None] = x[8] ** 2

    assert verdict(lambda: [step(t) for t in range(1, 9)], measure, loss=loss).inputs[0].entries == 1


@pytest.mark.parametrize("faulty", ["first", "last"])
def test_behind_weights_that_start_at_zero(faulty):
    w1, w2, h, y = ramp(8), field(8), field(8), field(8)

    @ti.kernel
    def hidden():
        for i in h:
            h[i] = ti.tanh(w1[i])

    @ti.kernel
    def output():
        for i in h:
            y[i] = w2[i] * h[i] + 1

    @ti.kernel
    def back(first: ti.template()):  # expect error: wrong-gradient
        for i in h:
            if ti.static(first):
                w1.grad[i] += (1 + h[i] ** 2) * h.grad[i]
            else:
                w2.grad[i] += h[i] * y.grad[i]
                h.grad[i] += 2 * w2[i] * y.grad[i]

    steps = (
        (custom(hidden, lambda: back(True)), output)
        if faulty == "first"
        else (hidden, custom(output, lambda: back(False)))
    )
    message = verdict(*steps, output=y).findings[0].message
    assert ("random seeds" if faulty == "first" else "away from zero") in message


def test_a_result_that_only_a_log_reads_gets_no_seed():
    x, y, residual, shown = ramp(4), field(4), field(()), field(())

    @ti.kernel
    def solve():
        for i in x:
            y[i] = 2 * x[i]
            residual[None] += x[i] ** 2

    @ti.kernel
    def solve_back():
        for i in x:
            x.grad[i] += 2 * y.grad[i]

    verdict(custom(solve, solve_back), lambda: shown.copy_from(residual), output=y)


def test_a_velocity_that_starts_from_rest():
    x, v = ramp(4), field(4)

    @ti.kernel
    def kick():
        for i in x:
            v[i] += -0.1 * x[i]

    @ti.kernel
    def kick_back(t: int):  # expect error: wrong-gradient
        for i in x:
            x.grad[i] += -0.1 * v.grad[i]
            if t == 0:
                v.grad[i] = 0

    @ti.kernel
    def drift():
        for i in x:
            x[i] += 0.1 * v[i]

    force = custom(lambda t: kick(), kick_back)
    assert verdict(lambda: [(force(t), drift()) for t in range(5)], output=x).findings[0].details["input"] == "v"


def test_cells_of_a_grid_that_nothing_reaches_are_no_inputs():
    x, mass, loss = ramp(4), field(64), field(())

    @ti.kernel
    def spread():
        for i in x:
            mass[int(8 * x[i])] += x[i]
        for cell in mass:
            loss[None] += mass[cell] / (mass[cell] + 1e-10) + mass[cell] ** 2

    assert [row.name for row in verdict(spread, loss=loss).inputs] == ["x"]


@pytest.mark.parametrize("count", [2, 3000, 1_000_000])
@pytest.mark.parametrize("factor", [1.0, 2.0])
def test_a_large_parameter_beside_small_ones(count, factor):
    ti.init(default_fp=ti.f32)
    material, y = field(np.resize([2e11] + [0.3] * (count - 1), count)), field(count)

    @ti.kernel
    def stretch():
        for i in y:
            y[i] = 2e10 / material[i] if i == 0 else material[i]

    @ti.kernel
    def stretch_back():  # expect error: wrong-gradient
        for i in y:
            material.grad[i] += (-factor * y[i] / material[i] if i == 0 else 1) * y.grad[i]

    verdict(custom(stretch, stretch_back), output=y, marks=factor != 1)


@pytest.mark.parametrize("where", ["attribute", "closure", "list"])
@pytest.mark.parametrize("uses_python", [False, True])
def test_a_step_counter_in_python(where, uses_python):
    x, y, now, stack = field([0.7, 0, 0, 0, 0]), field(1), 0, []

    @ti.kernel
    def advance(t: int):
        x[t + 1] = ti.sin(x[t])

    class Solver:
        t = 0

        @ti.ad.grad_replaced
        def step(self):
            nonlocal now
            advance({"attribute": self.t, "closure": now, "list": len(stack)}[where])
            stack.append(x[1] if uses_python else None)
            self.t, now = self.t + 1, now + 1

        @ti.ad.grad_for(step)
        def step_back(self):
            nonlocal now
            self.t, now, _ = self.t - 1, now - 1, stack.pop()
            advance.grad({"attribute": self.t, "closure": now, "list": len(stack)}[where])

    @ti.kernel
    def last():
        y[0] = x[4]

    solver = Solver()
    verdict(lambda: [solver.step() for _ in range(4)], last, output=y)
    assert (solver.t, now, stack) == (0, 0, [])


def test_a_flag_that_many_set_to_one_constant():
    x, flag, loss = field(np.linspace(-1, 1, 16)), field((), ti.i32), field(())

    @ti.kernel
    def agree():
        for i in x:
            if x[i] < 0:
                flag[None] = 1
            if x[i] > 0.5:
                flag[None] = 1
            loss[None] += x[i] ** 2

    @ti.kernel
    def disagree():
        for i in x:
            if x[i] < 0:
                flag[None] = 1
            else:
                flag[None] = 2  # expect error: race

    verdict(agree, disagree, loss=loss)


@pytest.mark.parametrize("count", [4, 3000, 2_000_000])
def test_a_kink_is_blamed_on_the_comparison_that_makes_it(count):
    x, y = field(np.resize([0.0, 0.3, -0.4, 0.8], count)), field(count)

    @ti.kernel
    def bounce():
        for i in x:
            speed = x[i]
            smooth = ti.max(speed, 0.0) ** 2
            if speed > 0:
                smooth *= 2.0
            if speed < 0:  # expect warning: nonsmooth
                speed = -0.5 * speed
            y[i] = 1 + speed + smooth

    verdict(bounce, output=y)


def test_branches_that_never_ran_are_named():
    x, y = ramp(8), field(8)

    @ti.kernel
    def collide():
        for i in x:
            v = x[i]
            if v > 5 and i > 0:
                v = 0.0
            if v > 0:
                v *= v
            else:
                v = ti.exp(v)
            if v > 0.5:
                v = ti.sin(v)
            elif v < -3:
                continue
            y[i] = v

    first = collide._source.function.__code__.co_firstlineno
    (note,) = (note for note in verdict(collide, output=y).notes if "never ran" in note)
    named = [(part.split()[1], int(part.rpartition(":")[2]) - first) for part in note.partition(": ")[2].split(", ")]
    assert named == [("branch", 4), ("`else`", 6), ("branch", 12)]


def test_launches_before_the_tape():
    x, mass, loss = ramp(8), field(8, needs_grad=False), field(())

    @ti.kernel
    def lump():
        for e in range(7):
            mass[e] = mass[e] + 0.5
            mass[e + 1] = mass[e + 1] + 0.5  # expect error: race

    @ti.kernel
    def measure():
        for i in x:
            loss[None] += mass[i] * x[i] ** 2

    with watched("fail"):
        lump()
        with ti.ad.Tape(loss):
            measure()
    assert mass.to_numpy().tolist() == [0.5, 1, 1, 1, 1, 1, 1, 0.5] and x.grad[0] == 0.2


def test_derivatives_with_no_tape_are_checked_or_said_not_to_be():
    x, loss = ramp(4), field(())

    @ti.kernel
    def measure():
        for i in x:
            loss[None] += x[i] ** 3

    with watched("pass", "inconclusive"):
        assert np.allclose(ti.ad.hessian(measure, loss, x), np.diag(6 * x.to_numpy()))
        with ti.ad.FwdMode(loss, x, [1, 0, 0, 0]):
            measure()


def test_many_inputs_take_few_replays(monkeypatch):
    y, replays = field(64), []

    @ti.kernel
    def add(w: ti.types.ndarray()):
        for i in y:
            y[i] += ti.sin(w[i])

    arrays = [ti.ndarray(float, 64, needs_grad=True) for _ in range(150)]
    for array in arrays:
        array.from_numpy(np.linspace(0.2, 1.3, 64))
    reset = Replayer.reset
    monkeypatch.setattr(Replayer, "reset", lambda self: replays.append(reset(self)))
    check = verdict(lambda: [add(array) for array in arrays], output=y)
    assert len(check.inputs) == 150 and len(replays) <= 15


def test_the_memory_limit_binds_every_replay(monkeypatch):
    ti.init(default_fp=ti.f32)
    x, loss, limits = ramp(2000), field(()), []

    @ti.kernel
    def step():
        for i in x:
            x[i] = ti.sin(x[i]) + 0.1
            loss[None] += x[i]

    original = Budget.__init__
    monkeypatch.setattr(Budget, "__init__", lambda self, limit: limits.append(limit) or original(self, limit))
    with ti.ad.Tape(loss, grad_check=[x], memory_limit="400KB"):
        for _ in range(200):
            step()
    assert len(limits) > 2 and set(limits) == {400 << 10}


def test_ignored_findings_are_notes():
    y, loss = ramp(8), field(())

    @ti.kernel
    def relax():
        for i in range(1, 8):
            y[i] = ti.sin(y[i - 1])  # adcc: ignore[nonsmooth, race]
        for i in range(1, 8):
            # adcc: ignore[race]
            y[i] = ti.sin(y[i - 1])
        for i in range(1, 8):
            y[i] = ti.sin(y[i - 1])  # adcc: ignore[nonsmooth]
        loss[None] = y[7]

    assert [f.level for f in ti.gradcheck(relax, loss, raise_exception=False).findings] == ["error", "note", "note"]
    report = ti.gradcheck(relax, loss, ignore=["race"], strict=True)
    assert report.checks[0].status == "pass" and report.checks[0].inputs and len(report.findings) == 3
    with pytest.raises(ti.AdccError, match="`ignore`"):
        ti.gradcheck(relax, loss, ignore=["races"])


def test_a_view_of_an_array_that_python_has_changed():
    x, w = ramp(4), np.full(8, 0.3)

    @ti.kernel
    def stir(a: ti.types.ndarray()):
        for i in a:
            a[i] = ti.cos(a[i])

    @ti.kernel
    def step(a: ti.types.ndarray()):
        for i in x:
            x[i] = ti.sin(x[i]) + a[i]

    def run():
        stir(w)
        step(w)
        for value in (0.5, -0.5):
            w[:] = value
            step(w[:4])

    verdict(run, output=x)


def test_a_limit_that_only_the_declared_precision_fits():
    ti.init(default_fp=ti.f32)
    x, loss = ramp(20_000), field(())

    @ti.kernel
    def step():
        for i in x:
            x[i] = ti.sin(x[i]) + 0.1
            loss[None] += x[i]

    with watched("pass"), ti.ad.Tape(loss, memory_limit="700KB"):
        for _ in range(50):
            step()


@pytest.mark.parametrize("is_custom", [False, True])
def test_a_large_program_goes_on_with_the_bits_that_it_would_have_had(is_custom):
    ti.init(default_fp=ti.f32)
    x, loss, results = field((40, 100_000)), field(()), []

    @ti.kernel
    def step(t: int):
        for i in range(100_000):
            x[t + 1, i] = ti.sin(x[t, i] + 1e-5 * i)
            loss[None] += 1e-3 * x[t + 1, i]

    layer = custom(lambda t: step(t), step.grad) if is_custom else step
    for checked in (None, [x]):
        x.fill(0.3)
        with ti.ad.Tape(loss, grad_check=checked):
            for t in range(39):
                layer(t)
        results.append((x.to_numpy(), x.grad.to_numpy(), loss[None]))
    assert all(np.array_equal(*pair) for pair in zip(*results, strict=True))


@pytest.mark.parametrize("dtype", [ti.f32, ti.f64])
@pytest.mark.parametrize("skips", [False, True])
def test_a_custom_chain_that_updates_its_input_in_place(dtype, skips):
    ti.init(default_fp=dtype)
    x, h, bias = ramp(4), field(4), field(4)

    @ti.kernel
    def bend():
        for i in x:
            h[i] = 1.2 * ti.sin(x[i] + bias[i])

    @ti.kernel
    def grow():
        for i in x:
            x[i] += 0.3 * h[i] * x[i]

    def backward():  # expect error: wrong-gradient
        grow.grad()
        if not skips:
            bend.grad()

    verdict(*[custom(lambda: (bend(), grow()), backward)] * 4, output=x, marks=skips)
