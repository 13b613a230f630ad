import numpy as np
import pytest

import adcc as ti
from tests.support import close, complex_step


@pytest.fixture
def f64():
    ti.init(default_fp=ti.f64)


@pytest.fixture
def agrees():
    """Holds `run`'s derivatives by `x`, in every mode, to those of `twin`, a function of a complex array."""

    def agrees(run, loss, x, twin):
        start = x.to_numpy()
        gradient = complex_step(twin, start)
        direction = np.cos(np.arange(start.size) + 1.0).reshape(start.shape)
        close(ti.ad.jvp(run, loss, x, direction), np.sum(gradient * direction))
        ends = [complex_step(twin, start + step * direction) for step in (1e-6, -1e-6)]
        close(ti.ad.hvp(run, loss, x, direction), (ends[0] - ends[1]) / 2e-6, 1e-6)
        assert ti.gradcheck(run, loss, x, order=2, strict=True).ok
        for limit in (None, "1MB"):
            x.from_numpy(start)
            with ti.ad.Tape(loss, memory_limit=limit):
                run()
            close(x.grad, gradient)
            close(loss[None], twin(start))

    return agrees
