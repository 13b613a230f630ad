"""Lets a test plant a fault and mark its line with `# expect LEVEL: KIND`."""

import inspect
import re
from contextlib import contextmanager

import numpy as np

import adcc as ti
from adcc.check.api import checking_gradients
from adcc.check.options import CheckOptions


def field(values, dtype=float, needs_grad=True):
    """From an array, or of zeros with this shape."""
    values = np.zeros(values) if isinstance(values, int | tuple) else np.asarray(values)
    made = ti.field(dtype, values.shape, needs_grad=needs_grad and dtype in (float, ti.f16, ti.f32, ti.f64))
    made.from_numpy(values)
    return made


def ramp(count):
    return field(np.linspace(0.2, 1.3, count))


@ti.kernel
def measure(y: ti.template(), loss: ti.template()):
    for i in y:
        loss[None] += (i % 32 + 1) * y[i] ** 2


def _marked(code):
    lines, first = inspect.getsourcelines(code)
    marks = [re.search(r"# expect (\w+): ([\w-]+)", line) for line in lines]
    return {(mark[1], mark[2], number) for number, mark in enumerate(marks, first) if mark}


@contextmanager
def watched(*statuses, marks=True, **options):
    """Checks the block's gradients, which must get these statuses, and just the findings that the test marks."""
    expected = _marked(inspect.currentframe().f_back.f_back.f_code) if marks else set()
    with checking_gradients(CheckOptions(**options)) as report:
        yield report
    assert sorted((found.level, found.kind, found.line) for found in report.findings) == sorted(expected), report
    assert [check.status for check in report.checks] == list(statuses), report


def verdict(*steps, output=None, loss=None, wrt=None, status=None, is_empty=False, marks=True, **options):
    """Checks the steps, and then a weighted sum of `output`. The findings must be just those that the test marks."""
    loss = field(()) if loss is None else loss

    def run():
        for step in steps:
            step()
        if output is not None:
            measure(output, loss)

    expected = _marked(inspect.currentframe().f_back.f_code) if marks else set()
    report = ti.gradcheck(run, loss, wrt, raise_exception=False, **options)
    (check,) = report.checks
    if is_empty:
        assert check.findings.pop().kind == "zero-gradient", report
        status = "inconclusive"
    assert sorted((found.level, found.kind, found.line) for found in check.findings) == sorted(expected), report
    assert check.status == (status or ("fail" if any(level == "error" for level, *_ in expected) else "pass")), report
    return check


def custom(forward, backward):
    layer = ti.ad.grad_replaced(forward)
    ti.ad.grad_for(layer)(backward)
    return layer
