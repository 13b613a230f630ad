"""The journal and the commands, read as data."""

import gc
import operator
import sys

import numpy as np
import pytest

import adcc as ti
from adcc.ir.nodes import DUAL, GRAD
from adcc.lang import express
from adcc.runtime.commands import Commands
from adcc.runtime.program import Program
from adcc.tape.recorder import Recorder
from adcc.tape.replay import replay
from adcc.tape.snapshot import Snapshot
from adcc.tape.steps import Custom, HostWrite, Launch
from tests.support import close, complex_step, field, noise

RATE = 2.0**-13


@ti.kernel
def bend(x: ti.template()):
    for i in x:
        x[i] = x[i] + RATE * ti.sin(x[i])


@ti.kernel
def add_up(x: ti.template(), loss: ti.template()):
    for i in range(4):
        loss[None] += x[i] ** 2


@ti.kernel
def shake(x: ti.template()):
    for i in x:
        x[i] += ti.random(float)


def recorded(run, **options):
    recorder = Recorder(**options)
    with recorder.opened():
        run()
    return recorder


def test_a_custom_gradient_follows_its_steps():
    x = field(noise(4))

    @ti.ad.grad_replaced
    def twice():
        bend(x)
        x[0] = 1

    ti.ad.grad_for(twice)(lambda: None)
    journal = recorded(lambda: (bend(x), twice())).journal
    assert [type(step) for step in journal] == [Launch, Launch, HostWrite, Custom]
    assert [step.in_custom for step in journal[:3]] == [False, True, True]
    assert (journal[3].name, journal[3].steps) == ("twice", journal[1:3])


@pytest.mark.parametrize("new_inputs", [True, False])
def test_the_kinds_of_host_write(new_inputs):
    x, loss = field(noise(6)), field(0.0)

    def run():
        add_up(x, loss)
        x[5] = 1
        x[0] = 1
        x[1] *= 3
        x.fill(2)

    recorder = recorded(run, new_inputs=new_inputs)
    recorder.settle()
    unused, used, reads, scaled, filled = recorder.journal[1:]
    assert [step.may_be_input for step in (unused, used, scaled, filled)] == [new_inputs, False, False, new_inputs]
    assert (unused.hides, unused.source) == (None if new_inputs else (5,), None)
    assert (used.hides, used.source) == ((0,), None)
    assert (scaled.hides, scaled.source.parents[0].step) == ((1,), reads)
    assert filled.hides is ...
    if new_inputs:
        assert list(np.flatnonzero(recorder.inputs.unread(filled))) == [4, 5]


def test_a_replay_draws_the_recorded_numbers_and_leaves_the_stream_alone():
    x, y = field(np.zeros(4)), field(np.zeros(4))
    (step,) = recorded(lambda: shake(x)).journal
    with Snapshot():
        shake(y)
    expected_next = y.to_numpy()
    first, again = x.to_numpy(), Recorder()
    x.fill(0)
    replay([again.bind(step, step.program, ())], again.add)
    y.fill(0)
    shake(y)
    assert list(x.to_numpy()) == list(first) != list(expected_next) == list(y.to_numpy())


def test_the_commands_of_a_step_in_place():
    x, loss = field(noise(4)), field(0.0)
    commands = list(recorded(lambda: (bend(x), add_up(x, loss), x.fill(0)))._undo.commands.reversed())
    assert all(command.function for command in commands)
    cleared, _, of_add_up, _, of_bend = (command.subject for command in commands)
    assert cleared.__array_interface__ == x._storage.channel(GRAD).__array_interface__
    assert isinstance(of_bend, Program)
    assert [of_add_up.kernel.name, of_bend.kernel.name] == ["add_up", "bend"]
    Commands(commands[1:2]).run()
    close(x, noise(4) + RATE * np.sin(noise(4)))
    Commands(commands[3:4]).run()
    close(x, noise(4))


def test_a_snapshot_restores_values_and_derivatives_and_drops_new_channels():
    x = field(noise(4))
    x.grad.fill(3)
    for keep in (Snapshot.isolate, Snapshot.add_and_clear):
        with Snapshot() as snapshot:
            keep(snapshot, x._storage)
            assert not x.grad.to_numpy().any()
            x.fill(1)
            x.grad.fill(1)
            x._storage.channel(DUAL)
        close(x, noise(4))
        close(x.grad, 3)
        assert (x._storage.channels[DUAL], x._storage.addresses[DUAL]) == (None, 0)


@ti.kernel
def bend_array(x: ti.types.ndarray(), rate: ti.types.ndarray()):
    for i in x:
        x[i] = x[i] + rate[0] * ti.sin(x[i])


@ti.kernel
def bend_in_stages(x: ti.template()):
    rate = RATE + 0 * x[0]
    for i in x:
        x[i] = x[i] + rate * ti.sin(x[i])
    rate = rate * x[0]
    for i in x:
        x[i] += 0 * rate


@ti.kernel
def spread(x: ti.template(), grid: ti.template()):
    for i in x:
        grid[i] += ti.sin(x[i])


@ti.kernel
def gather(x: ti.template(), grid: ti.template()):
    for i in x:
        x[i] += RATE * grid[i]


@ti.kernel
def add_up_array(x: ti.types.ndarray(), loss: ti.template()):
    for i in range(4):
        loss[None] += x[i] ** 2


@pytest.mark.parametrize("kind", ["field", "large field", "stages", "cleared grid", "arrays"])
def test_a_long_backward_pass_runs_no_more_python_than_a_short_one(kind):
    start, loss, rate = noise(4096 if kind == "large field" else 4), field(0.0), np.array([RATE])
    x, grid = ti.ndarray(ti.f64, 4, needs_grad=True) if kind == "arrays" else field(start), field(0 * start)
    step = {
        "stages": lambda: bend_in_stages(x),
        "cleared grid": lambda: (grid.fill(0), spread(x, grid), gather(x, grid)),
        "arrays": lambda: bend_array(x, rate),
    }.get(kind, lambda: bend(x))

    def lines_run(steps):
        events = []

        def trace(frame, event, argument):
            events.append(event)
            return trace

        x.from_numpy(start)
        x.grad.fill(0)
        outer = sys.gettrace()
        try:
            with ti.ad.Tape(loss):
                for _ in range(steps):
                    step()
                (add_up_array if kind == "arrays" else add_up)(x, loss)
                gc.collect()
                sys.settrace(trace)
        finally:
            sys.settrace(outer)
        return len(events)

    def oracle(values):
        for _ in range(long):
            values = values + RATE * np.sin(values)
        return (values**2).sum()

    long = 1000 if kind == "large field" else 5000
    lines_run(express.OFTEN)
    assert 0 < lines_run(50) >= lines_run(long)
    close(x.grad.to_numpy()[:4], complex_step(oracle, start[:4]))


@pytest.mark.parametrize("update", [operator.imul, operator.iadd])
@pytest.mark.parametrize("write", ["element", "all", "all, after a launch"])
def test_the_checker_reads_a_write_after_an_update_as_the_tape_does(update, write):
    x, loss = field(noise(6)), field(0.0)

    @ti.kernel
    def add_last():
        loss[None] += x[5] ** 3

    def run():
        if write == "all, after a launch":
            add_last()
        x[0] = update(x[0], 2)
        if write == "element":
            x[0] = 5
        else:
            x.fill(5)
        add_up(x, loss)

    (check,) = ti.gradcheck(run, loss, x).checks
    assert (check.status, check.notes, check.findings) == ("pass", [], [])
