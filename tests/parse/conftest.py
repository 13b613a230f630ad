import itertools
import runpy
import textwrap

import pytest

import adcc as ti

PRELUDE = """\
import math
import numpy as np
import adcc as ti
N = 4
TABLE = [1.0, 2.0]
x = ti.field(float, N, needs_grad=True)
grid = ti.field(int, (N, N))
vel = ti.Vector.field(2, float, N)
total = ti.field(float, ())
unplaced = ti.field(float)
Pair = ti.types.struct(first=float, second=int)
"""


@pytest.fixture(autouse=True)
def fresh():
    ti.reset()
    yield
    ti.reset()


@pytest.fixture
def load(tmp_path):
    """Runs source text, after a few common definitions, from a file of its own."""
    numbers = itertools.count()

    def run(source):
        path = tmp_path / f"program{next(numbers)}.py"
        path.write_text(PRELUDE + textwrap.dedent(source), encoding="utf-8")
        return runpy.run_path(str(path))

    return run
