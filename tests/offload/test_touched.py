"""A scatter into a large field has as many chunks as its data allows, and copies of only what they touch."""

import numpy as np
import pytest

import adcc as ti
from adcc.ir.nodes import Role
from adcc.offload.schedule import Strategy
from adcc.runtime import native
from adcc.runtime.config import settings
from tests import interpreter
from tests.support import close, define, dump, field, noise, product_of

SIDE = 700
SPLAT = "def kernel():\n for p in mass:\n  for a, b in ti.static(ti.ndrange(2, 2)): grid[i[p] + a, j[p] + b] += mass[p]"
CLOUDS = {
    "one cell": lambda rng, n: np.full((2, n), 300),
    "a small cloud": lambda rng, n: rng.integers(300, 304, (2, n)),
    "in order along a line": lambda rng, n: np.stack([np.arange(n) * (SIDE - 1) // n, rng.integers(0, 2, n)]),
    "in the corners": lambda rng, n: np.stack([np.arange(n) * 2 // n * (SIDE - 2)] * 2),
    "everywhere": lambda rng, n: rng.integers(0, SIDE - 1, (2, n)),
}


@pytest.fixture(autouse=True)
def doubles():
    ti.init(default_fp=ti.f64)
    yield
    ti.init()


def splat(cells):
    fields = {"i": field(cells[0]), "j": field(cells[1]), "mass": field(noise(cells.shape[1]))}
    grid, expected = field(np.ones((SIDE, SIDE))), np.ones((SIDE, SIDE))
    for step in np.ndindex(2, 2):
        np.add.at(expected, tuple(np.clip(cells + np.reshape(step, (2, 1)), 0, SIDE - 1)), noise(cells.shape[1]))
    return define(SPLAT, grid=grid, **fields), grid, expected


@pytest.mark.parametrize("cloud", CLOUDS)
def test_the_sums_are_right_and_the_same_on_any_threads(cloud):
    kernel, grid, expected = splat(CLOUDS[cloud](np.random.default_rng(0), 30_000))
    assert Strategy.TOUCHED.value in dump("offload", kernel)
    results = set()
    for threads in (1, 2, 5):
        native.set_threads(threads)
        grid.fill(1)
        kernel()
        close(grid, expected)
        results.add(grid.to_numpy().tobytes())
    assert len(results) == 1


def test_copies_that_overlap_take_turns_and_keep_the_bits(monkeypatch):
    monkeypatch.setitem(settings.overrides, "chunk_work", 50)
    ti.init(default_fp=ti.f64)
    kernel, grid, expected = splat(np.random.default_rng(0).integers(300, 312, (2, 4096)))
    assert "for wave in" in dump("offload", kernel)
    results = set()
    for threads in (1, 3, 16):
        native.set_threads(threads)
        grid.fill(1)
        kernel()
        results.add(grid.to_numpy().tobytes())
    close(grid, expected)
    assert len(results) == 1


@pytest.mark.parametrize(
    ("cloud", "chunks", "most_elements"),
    [("in order along a line", 128, 8000), ("a small cloud", 16, 700), ("everywhere", 1, 0)],
)
def test_chunks_and_copies_follow_the_data(cloud, chunks, most_elements, monkeypatch):
    monkeypatch.setitem(settings.overrides, "chunk_work", 50)
    ti.init(default_fp=ti.f64)
    kernel, _, expected = splat(CLOUDS[cloud](np.random.default_rng(0), 2048))
    counts, sizes = [1], [0]

    class Counting(interpreter._Interpreter):
        def run_chunks(self, stmt, args):
            counts.extend(args * (Strategy.TOUCHED.value in stmt.note))
            super().run_chunks(stmt, args)

        def run_allocate(self, stmt, args):
            sizes.extend([np.prod(args)] * (stmt.target.role is Role.TEMPORARY and "partial" in stmt.target.name))
            super().run_allocate(stmt, args)

    monkeypatch.setattr(interpreter, "_Interpreter", Counting)
    memory = {buffer: storage.values.copy() for buffer, storage in kernel._specialise()[0].fields.items()}
    interpreter.interpret(product_of("offload", kernel), memory)
    close(next(values for buffer, values in memory.items() if buffer.name == "grid"), expected)
    assert max(counts) >= chunks
    assert max(sizes) <= most_elements


@pytest.mark.parametrize("bad", [-1, SIDE - 1, 2**31 - 1, -(2**31)])
def test_a_bad_index_is_an_error_whatever_it_does_to_the_box(bad):
    cells = CLOUDS["a small cloud"](np.random.default_rng(0), 30_000)
    cells[1, 12_345] = bad
    with pytest.raises(ti.AdccError, match="out of bounds for axis 1 of `grid`"):
        splat(cells)[0]()
