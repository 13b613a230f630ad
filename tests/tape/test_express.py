"""Launches that native code takes behave as those that Python takes."""

import gc
import os
import signal
import sys
import threading
import time
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import adcc as ti
from adcc.lang import express
from adcc.tape.recorder import Recorder
from tests.support import close, complex_step, field, noise

GAIN = 0.5


@pytest.fixture(autouse=True)
def at_once(monkeypatch):
    monkeypatch.setattr(express, "OFTEN", 0)
    monkeypatch.setattr(express, "REPEATS", 1)
    ti.init(default_fp=ti.f64)


@ti.kernel
def add_up(x: ti.template(), loss: ti.template()):
    for I in ti.grouped(x):
        loss[None] += x[I] ** 2


@ti.kernel
def add_up_array(x: ti.types.ndarray(), loss: ti.template()):
    for i in x:
        loss[None] += x[i] ** 2


@ti.kernel
def bend(x: ti.template(), y: ti.template(), rate: ti.f64):
    for i in x:
        y[i] = x[i] + rate * ti.sin(x[i])


@ti.kernel
def bend_arrays(x: ti.types.ndarray(), y: ti.types.ndarray(), rate: ti.f32):
    first = x[0]
    for i in x:
        y[i] = x[i] + rate * ti.sin(x[i] + 0 * first)


def bent(u, rates):
    for rate in rates:
        u = u + rate * np.sin(u)
    return u


def calls_of_python(run):
    events, outer = [], sys.getprofile()
    sys.setprofile(lambda frame, event, _: events.append(frame.f_code.co_name) if event == "call" else None)
    try:
        run()
    finally:
        sys.setprofile(outer)
    return events


@pytest.mark.parametrize("kind", ["templates", "ndarrays", "undeclared"])
def test_stepping_between_two_buffers_runs_next_to_no_python(kind):
    x, y, loss = field(noise(5)), ti.field(ti.f64, 5, needs_grad=kind == "templates" or None), field(0.0)
    if kind == "ndarrays":
        x, y = (ti.ndarray(ti.f64, 5, needs_grad=True) for _ in range(2))
        x.from_numpy(noise(5))
    step, rates = bend_arrays if kind == "ndarrays" else bend, [1e-5 * k for k in range(2000)]

    def run(rates):
        for k, rate in enumerate(rates):
            step(*((x, y), (y, x))[k % 2], rate)

    with ti.ad.Tape(loss):
        run(rates[:1000])
        events = calls_of_python(lambda: run(rates[1000:]))
        (add_up_array if kind == "ndarrays" else add_up)(x, loss)
    assert events.count("launch") < 20
    rounded = np.float32(rates).astype(float) if kind == "ndarrays" else rates
    close(x.grad, complex_step(lambda u: (bent(u, rounded) ** 2).sum(), noise(5)))


@pytest.mark.parametrize("holder", ["global", "closure", "attribute", "item", "vector"])
def test_captured_values_are_current(holder, monkeypatch):
    x, loss = field(noise(3)), field(0.0)
    gain, settings, gains, vector = 0.5, SimpleNamespace(gain=0.5), [0.5], ti.Vector([0.5])

    @ti.kernel
    def step():
        for i in x:
            x[i] += 0.1 * ti.sin(x[i]) * GAIN * gain * settings.gain * gains[0]
            if ti.static(holder == "vector"):
                x[i] *= 2 * vector[0]

    expected = [0.5] * 20 + [0.25] * 20 + [0.5] * 20 + [0.01 * k for k in range(20)]
    with ti.ad.Tape(loss):
        for value in expected:
            monkeypatch.setitem(globals(), "GAIN", value if holder == "global" else GAIN)
            gain = value if holder == "closure" else gain
            settings.gain = value if holder == "attribute" else settings.gain
            gains[0] = value if holder == "item" else gains[0]
            vector[0] = value if holder == "vector" else vector[0]
            step()
        add_up(x, loss)

    def twin(u):
        for value in expected:
            u = bent(u, [0.1 / 16]) * 2 * value if holder == "vector" else bent(u, [0.1 / 8 * value])
        return (u**2).sum()

    np.testing.assert_allclose(x.grad.to_numpy(), complex_step(twin, noise(3)), rtol=1e-11)


def test_errors_come_from_the_call_and_leave_the_tape_usable():
    x, loss = field(noise(40)), field(0.0)

    @ti.kernel
    def step(t: ti.u8):
        x[t] = ti.sin(x[t])

    with ti.ad.Tape(loss):
        for t in range(40):
            step(t)
        for argument, code in [(40, "out-of-bounds"), (256, "bad-argument"), (2**70, "bad-argument")]:
            with pytest.raises(ti.AdccError) as caught:
                step(argument)
            assert caught.value.diagnostic.code == code
        with pytest.raises(ti.AdccError, match="float"):
            step(1.0)
        for argument in (np.int64(0), True):
            step(argument)
        step(t=2)
        add_up(x, loss)
    close(x.grad, complex_step(lambda u: (np.sin(np.sin(u[:3])) ** 2).sum() + (np.sin(u[3:]) ** 2).sum(), noise(40)))


def test_cuts_custom_gradients_and_taped_arguments_amid_native_launches():
    x, rate, loss = field(noise(3)), field(0.1), field(0.0)
    y = field(noise(3))

    @ti.ad.grad_replaced
    def unnoticed():
        bend(x, x, 0.0)
        bend(x, x, 0.3)

    ti.ad.grad_for(unnoticed)(lambda: None)
    with ti.ad.Tape(loss):
        for _ in range(20):
            bend(x, x, 0.1)
            bend(x, y, 0.1)
        ti.ad.no_grad(bend)(x, y, 0.1)
        bend(x, x, rate[None])
        unnoticed()
        add_up(x, loss)
        add_up(y, loss)
    before = bent(noise(3), [0.1] * 20)
    seed = 2 * bent(before, [0.1, 0.3])
    close(x.grad, complex_step(lambda u: (seed * bent(u, [0.1] * 21)).sum(), noise(3)))
    close(rate.grad, (seed * np.sin(before)).sum())


def test_new_inputs_are_told_from_elements_that_native_launches_read_through_data():
    x, cursor, loss = field(noise(30)), field(0), field(0.0)

    @ti.kernel
    def step():
        loss[None] += x[cursor[None]] ** 2
        cursor[None] += 2

    with ti.ad.Tape(loss):
        for _ in range(15):
            step()
        x.fill(3)
        add_up(x, loss)
    close(x.grad, np.where(np.arange(30) % 2, 6, 2 * noise(30)))


def test_the_journal_has_the_launches_as_the_kernel_saw_them():
    x = ti.ndarray(ti.f64, 5, needs_grad=True)
    with (recorder := Recorder()).opened():
        for k in range(50):
            bend_arrays(x, x, 0.1 * k)
    assert bytes in map(type, recorder.journal.entries)
    assert [tuple(step.inputs) for step in recorder.journal] == [(float(np.float32(0.1 * k)), 5) for k in range(50)]


def test_a_chain_after_a_tape_finds_its_launch():
    x, loss = field(noise(41)), field(0.0)

    @ti.kernel
    def step(t: ti.i32):
        x[t + 1] = ti.sin(x[t])

    with ti.ad.Tape(loss):
        for t in range(40):
            step(t)
    x.grad[40] = 1
    for t in reversed(range(40)):
        step.grad(t)
    close(x.grad[0], np.prod(np.cos(x.to_numpy()[:40])))


def test_threads_share_a_kernel_and_keep_their_own_tapes():
    pairs = [(field(noise(3, seed=k)), field(0.0)) for k in range(3)]
    barrier = threading.Barrier(3)

    def differentiate(x, loss):
        with ti.ad.Tape(loss):
            for k in range(600):
                bend(x, x, 1e-3)
                if k % 100 == 0:
                    barrier.wait(60)
            add_up(x, loss)

    threads = [threading.Thread(target=differentiate, args=pair) for pair in pairs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for k, (x, _) in enumerate(pairs):
        close(x.grad, complex_step(lambda u: (bent(u, [1e-3] * 600) ** 2).sum(), noise(3, seed=k)))


def test_a_tape_finds_gradients_that_have_moved_since_the_last():
    x, loss = ti.ndarray(ti.f64, 5, needs_grad=True), field(0.0)

    def run():
        for _ in range(10):
            bend_arrays(x, x, 0.25)
        add_up_array(x, loss)

    expected = complex_step(lambda u: (bent(u, [0.25] * 10) ** 2).sum(), noise(5))
    for _ in range(2):
        x.from_numpy(noise(5))
        close(ti.ad.vjp(run, loss, x, 1.0), expected)
        x.grad.fill(0)
        with ti.ad.Tape(loss):
            run()
        close(x.grad, expected)


def test_booleans_and_small_integers_as_templates_keep_their_own_code():
    x, loss = field(noise(5)), field(0.0)

    @ti.kernel
    def step(times: ti.template()):
        for i in x:
            x[i] += ti.static(1e-3 if isinstance(times, bool) else 2e-3) * times * ti.sin(x[i])

    with ti.ad.Tape(loss):
        for times in [True, 1, 2, False, 257] * 6:
            step(times)
        add_up(x, loss)
    close(x.grad, complex_step(lambda u: (bent(u, [1e-3, 2e-3, 4e-3, 0, 0.514] * 6) ** 2).sum(), noise(5)))


def test_ctrl_c_stops_a_launch_after_the_program_has_reset_the_handler():
    x, loss = field(noise(3)), field(0.0)

    @ti.kernel
    def spin(n: ti.i64):
        k = ti.i64(0)
        while k < n:
            x[0], k = ti.sin(x[0]), k + 1

    timer = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt), ti.ad.Tape(loss):
        for _ in range(20):
            spin(1)
        signal.signal(signal.SIGINT, signal.getsignal(signal.SIGINT))
        time.sleep(0.001)
        timer.start()
        spin(2**62)
    timer.join()


def test_a_vector_or_struct_argument_may_change_in_place():
    x, loss = field(noise(3)), field(0.0)
    pair = ti.types.vector(2, ti.f64)
    Settings = ti.types.struct(count=ti.i32, rates=pair)

    @ti.kernel
    def step(rates: pair, k: ti.i32, settings: Settings):
        for i in x:
            x[i] += (rates[1] * k + settings.rates[0] * settings.count) * ti.sin(x[i])

    rates, settings = ti.Vector([0.0, 0.0]), Settings(count=2)
    with ti.ad.Tape(loss):
        for k in range(20):
            rates[1], settings.rates[0] = 1e-4 * k, 1e-3 * k
            step([0, rates[1]] if k % 5 == 0 else rates, k, settings)
        with pytest.raises(ti.AdccError, match="rates"):
            step(ti.Vector([0.0, 0.0, 0.0]), 0, settings)
        add_up(x, loss)
    close(x.grad, complex_step(lambda u: (bent(u, [1e-4 * k * k + 2e-3 * k for k in range(20)]) ** 2).sum(), noise(3)))


def test_a_limit_on_memory_is_kept_and_changes_no_bits():
    x, loss = field(noise(100)), field(0.0)

    def gradient(limit):
        x.from_numpy(noise(100))
        with (tape := ti.ad.Tape(loss, memory_limit=limit)):
            for _ in range(500):
                bend(x, x, 1e-3)
            add_up(x, loss)
            assert tape._recorder._meter.bytes <= (limit or 400_000)
        return x.grad.to_numpy().tobytes()

    assert gradient(40_000) == gradient(None)


def test_nothing_is_kept_after_the_tape():
    x, rate = ti.ndarray(ti.f64, 5, needs_grad=True), float("0.001")
    bend_arrays(x, x, 0.0)  # compiling looks at this frame, which then keeps its variables
    references = sys.getrefcount(rate)
    gc.disable()
    try:
        with (recorder := Recorder()).opened():
            for _ in range(100):
                bend_arrays(x, x, rate)
        gone = weakref.ref(recorder), weakref.ref(recorder._undo)
        del recorder
        assert [reference() for reference in gone] == [None, None]
        assert sys.getrefcount(rate) == references
    finally:
        gc.enable()
