"""Probes and logs of elements, in a device's memory."""

import numpy as np
import pytest

import adcc as ti
from adcc.runtime.cuda.device import Device
from adcc.tape.recorder import Recorder
from tests.support import close, complex_step, noise
from tests.tape.test_footprints import SIZE, Rollouts
from tests.tape.test_new_inputs import N, Trial, check_gradients


def test_new_inputs_agree_with_plain_python(host):
    trial, direction = Trial("field"), noise(N, seed=1)
    check_gradients(trial, 5)
    for seed in range(2):
        expected = complex_step(trial.load(seed).loss, np.zeros(N))
        trial.loss.fill(0)
        close(ti.ad.jvp(trial.run, trial.loss, trial.x, direction), expected @ direction)


@pytest.mark.parametrize("kind", ["counter_read_before_the_loop", "steered_by_itself"])
def test_logged_elements_are_put_back(kind, host, monkeypatch):
    monkeypatch.setattr(Device, "least_logged_box", 16 << 10)
    rollouts = Rollouts()
    run = rollouts.runner(getattr(rollouts, kind)())
    gradient = np.frombuffer(rollouts.taped(run)[1])
    with (recorder := Recorder()).opened():
        rollouts.now.fill(0)
        run()
    assert recorder._undo.meter.bytes < 12 * SIZE * 16
    ti.init(ti.cpu, default_fp=ti.f64)
    rollouts = Rollouts()
    close(gradient, np.frombuffer(rollouts.taped(rollouts.runner(getattr(rollouts, kind)()))[1]))
