import gc
import threading
import weakref

import numpy as np
import pytest

import adcc as ti
from adcc.tape.recorder import Recorder
from tests.support import close, complex_step, field, noise


@pytest.fixture
def saved_bytes(monkeypatch):
    sizes, original = [], Recorder.backward

    def backward(self):
        sizes.append(self._meter.bytes)
        original(self)

    monkeypatch.setattr(Recorder, "backward", backward)
    return sizes


def sum_of_squares(x, loss):
    @ti.kernel
    def squares():
        for I in ti.grouped(x):
            loss[None] += x[I] ** 2

    return squares


@pytest.mark.parametrize("time_first", [True, False])
def test_a_time_axis_needs_nothing_saved(saved_bytes, time_first):
    x, loss = field(noise(6, 6)), field(0.0)

    @ti.kernel
    def step(t: ti.i32):
        for i in range(6):
            if ti.static(time_first):
                x[t + 1, i] = ti.sin(x[t, i])
            else:
                x[i, t + 1] = ti.sin(x[i, t])

    with ti.ad.Tape(loss):
        for t in range(5):
            step(t)
        sum_of_squares(x, loss)()
    assert saved_bytes == [0]
    assert x.grad[0, 0] != 0


def test_only_what_is_needed_and_overwritten_is_saved(saved_bytes):
    x, v, loss = field(noise(100)), field(noise(100, seed=1)), field(0.0)

    @ti.kernel
    def step():
        for i in range(10):
            v[i] += ti.sin(x[i])
            x[i] += v[i]

    def twin(u):
        w = noise(100, seed=1)[:10] + 0j
        for _ in range(3):
            w = w + np.sin(u)
            u = u + w
        return (u**2).sum()

    with ti.ad.Tape(loss):
        for _ in range(3):
            step()
        sum_of_squares(x, loss)()
        final = x.to_numpy()
    assert sum(saved_bytes) == 3 * 10 * 8
    close(x.grad.to_numpy()[:10], complex_step(twin, noise(100)[:10]))
    np.testing.assert_array_equal(x.to_numpy(), final)


def test_a_host_write_hides_only_the_elements_that_were_used():
    x, loss = field([1.0, 2.0, 3.0]), field(0.0)

    @ti.kernel
    def ends():
        loss[None] += x[0] * x[2]

    with ti.ad.Tape(loss):
        ends()
        x.from_numpy(np.array([5.0, 6.0, 7.0]))
        sum_of_squares(x, loss)()
    close(x.grad, [3, 12, 1])


def test_host_updates_in_place_pass_the_gradient_on():
    x, loss = field([1.0, 2.0, 3.0]), field(0.0)
    squares = sum_of_squares(x, loss)
    with ti.ad.Tape(loss):
        squares()
        x[0] += 1
        x[1] *= 3
        x[2] = 4
        squares()
    close(x.grad, [2 + 4, 4 + 36, 6])


def test_a_store_under_no_grad_cuts_what_it_overwrites():
    x, loss = field([1.0, 2.0]), field(0.0)

    @ti.ad.no_grad
    @ti.kernel
    def double_first():
        x[0] = 2 * x[0]

    with ti.ad.Tape(loss):
        double_first()
        sum_of_squares(x, loss)()
    close(x.grad, [0, 4])


def test_a_read_only_view_that_the_host_changes_is_restored():
    w, loss, memory = field(noise(3)), field(0.0), np.zeros(3)
    view = memory.view()
    view.flags.writeable = False

    @ti.kernel
    def dot(batch: ti.types.ndarray()):
        for i in w:
            loss[None] += w[i] * batch[i]

    with ti.ad.Tape(loss):
        for value in (1, 10):
            memory[:] = value
            dot(view)
    close(w.grad, 11)
    close(memory, 10)


def test_a_counter_in_a_top_level_local_is_replayed():
    x, packed, loss = field([0.5, -1.0, 2.0, 3.0]), field(np.zeros(4)), field(0.0)

    @ti.kernel
    def compact():
        used = 0
        for i in x:
            if x[i] > 0:
                packed[ti.atomic_add(used, 1)] = x[i] ** 2
        for k in range(used):
            loss[None] += (k + 1) * packed[k]

    close(ti.ad.jacobian(compact, (loss, packed), x)[0], [1, 0, 8, 18])


def test_an_exception_skips_the_backward_pass_and_the_next_tape_works():
    x, loss = field([1.0, 2.0]), field(0.0)
    squares = sum_of_squares(x, loss)

    @ti.kernel
    def overrun(i: ti.i32):
        x[i] = 0.0

    with pytest.raises(ti.KernelError), ti.ad.Tape(loss):
        squares()
        overrun(2)
    close(x.grad, 0)
    with ti.ad.Tape(loss):
        squares()
    close(x.grad, [2, 4])


def test_misuse_is_explained():
    x, loss = field([1.0, 2.0]), field(0.0)
    with pytest.raises(ti.AdccError, match="must be one number"), ti.ad.Tape(x):
        pass
    with pytest.raises(ti.AdccError, match="needs_grad"), ti.ad.Tape(field(0.0, needs_grad=False)):
        pass
    with pytest.raises(ti.AdccError, match="cannot start while"), ti.ad.Tape(loss), ti.ad.Tape(loss):
        pass
    with pytest.raises(ti.AdccError, match="grad_for"), ti.ad.Tape(loss):
        ti.ad.grad_replaced(lambda: None)()


def test_each_python_thread_has_its_own_tape():
    @ti.kernel
    def step(x: ti.template(), loss: ti.template()):
        for i in x:
            x[i] = ti.sin(x[i])
            loss[None] += x[i]

    def differentiate(x, loss):
        for _ in range(20):
            x.from_numpy(noise(20_000))
            with ti.ad.Tape(loss):
                for _ in range(3):
                    step(x, loss)
            results.append(x.grad.to_numpy().tobytes())

    results, problems = [], [(field(noise(20_000)), field(0.0)) for _ in range(3)]
    threads = [threading.Thread(target=differentiate, args=problem) for problem in problems]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 60
    assert len(set(results)) == 1


def test_a_finished_tape_holds_no_array():
    loss, batch = field(0.0), np.ones(3)

    @ti.kernel
    def total(values: ti.types.ndarray()):
        for i in values:
            loss[None] += values[i]

    with ti.ad.Tape(loss) as tape:
        total(batch)
    alive = weakref.ref(batch)
    del batch
    gc.collect()
    assert alive() is None
    assert tape.loss is loss


def test_a_scaled_element_that_is_then_overwritten_has_no_gradient():
    x, loss = field([1.0, 2.0]), field(0.0)
    with ti.ad.Tape(loss):
        x[0] *= 2
        x[0] = 5
        sum_of_squares(x, loss)()
    close(x.grad, [0, 4])


@pytest.mark.parametrize("limit", [None, 400])
def test_a_gradient_passed_as_an_array_is_never_restored(limit):
    x, y, loss = ti.ndarray(ti.f64, 2, needs_grad=True), field([1.0, 1.0]), field(0.0)
    x.fill(3)
    nothing = ti.ad.grad_replaced(lambda: None)
    ti.ad.grad_for(nothing)(lambda: None)

    @ti.kernel
    def clear(values: ti.types.ndarray()):
        for i in values:
            values[i] = 0

    @ti.kernel
    def step(values: ti.types.ndarray()):
        for i in values:
            y[i] = ti.sin(y[i])
            loss[None] += values[i] ** 2

    with ti.ad.Tape(loss, memory_limit=limit):
        nothing()
        for _ in range(40):
            clear(x.grad)
            step(x)
    close(x.grad, 40 * 6)
