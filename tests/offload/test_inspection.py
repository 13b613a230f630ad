"""Loops that only a test at launch can show to be free of races. NumPy, in index order, is the oracle."""

import itertools
from collections import defaultdict

import numpy as np
import pytest

import adcc as ti
from adcc.offload.inspection import sums, versions
from adcc.runtime import native
from adcc.runtime.config import settings
from tests import interpreter
from tests.support import close, define, field, noise, product_of

N = 96


@pytest.fixture(autouse=True)
def small_chunks():
    settings.overrides["chunk_work"] = 60
    ti.init(default_fp=ti.f64, offline_cache=False)


class Watcher(interpreter._Interpreter):
    """Runs a kernel on copies of its fields, and keeps the notes of the loops that it enters."""

    def __init__(self, kernel, direction="forward"):
        self.fields, self.kernel = kernel._specialise()[0].fields, product_of("offload", kernel, direction=direction)
        super().__init__({}, {})

    def notes(self):
        self.seen, self.written = set(), defaultdict(int)
        for buffer, storage in self.fields.items():
            self.memory |= {buffer: storage.values.copy(), buffer.grad: np.ones(storage.values.shape)}
        for stage in self.kernel.stages:
            self.block(stage)
        return self.seen

    def run_lanes(self, stmt, args):
        self.seen.update(stmt.note.splitlines())
        super().run_lanes(stmt, args)

    def run_store(self, stmt, args):
        self.written[stmt.target.name] += 1
        super().run_store(stmt, args)


# Each is the body of `for i in range(N)`, as Python and as Taichi, and the table entry that would give it a race.
LOOPS = {
    "listed": ("a[ids[i]] = sin(a[ids[i]]) * x[i]", "ids"),
    "stored": ("a[ids[i]] = sin(x[i])", "ids"),
    "shared neighbours": ("a[ids[i]] = sin(a[ids[i]] + a[others[i]])", "others"),
    "written and read back": ("a[ids[i]] += x[i]\nx[i] = sin(a[ids[i]])\na[ids[i]] *= x[i]", "ids"),
    "scans": ("for k in range(starts[i] + 1, starts[i] + lengths[i]): a[k] += sin(a[k - 1])", "starts"),
    "guarded by what it writes": (
        "a[starts[i]] = 1.0\nfor k in range(starts[i], starts[i] + lengths[i] - 1):\n"
        " if a[k] > 0.3: a[k + 1] = a[k] * x[k]",
        "starts",
    ),
    "stopped early": (
        "t = 1.0\nfor k in range(starts[i], starts[i] + lengths[i]):\n a[k] = t * sin(a[k])\n t *= a[k]\n"
        " if t < 0.2: break",
        "starts",
    ),
    "masked duplicates": ("if lengths[i] > 2: a[masked[i]] = sin(a[masked[i]])", "masked"),
    "one counter": ("if x[i] > 0.5: a[take(count, 0, 1)] = sin(x[i])", None),
    "blocks of slots": (
        "for k in range(lengths[i]): a[take(count, 1, 1)] = sin(x[i + k])\nx[4 * N - 1 - take(count, 2, 2)] = 0.0",
        None,
    ),
    "rows of slots": ("a[N * cells[i] + take(count, cells[i], 2)] *= x[i]", None),
    "bins": ("a[bases[cells[i]] + take(count, cells[i], 1)] = sin(x[i])", "bases"),
    "two bins each": ("a[take(count, cells[i], 1) + N * cells[i]] = x[i] * take(count, 3 - cells[i], 1)", None),
}


def tables(flaw=None):
    rng = np.random.default_rng(0)
    places, lengths = rng.permutation(4 * N), rng.integers(2, 5, N)
    lengths[[3, 60]] = 4
    made = {
        "ids": places[:N].copy(), "others": rng.choice(places[N : N + 5], N), "starts": 4 * rng.permutation(N),
        "lengths": lengths, "masked": np.where(lengths > 2, places[:N], 0), "cells": rng.permutation(N) % 4,
        "bases": np.arange(4) * N // 4, "count": np.zeros(4),
    }  # fmt: skip
    if flaw == "bases":
        made[flaw][1] -= 1
    elif flaw:
        made[flaw][3] = made["ids" if flaw == "others" else flaw][60]
    return {name: np.int32(table) for name, table in made.items()}


def source(body):
    return "def kernel():\n for i in range(N):\n" + "".join(f"  {line}\n" for line in body.splitlines())


def in_python(body, a, x, data):
    def take(count, cell, amount):
        count[cell] += amount
        return count[cell] - amount

    scope = {"N": N, "sin": np.sin, "take": take, "a": a.copy(), "x": x.copy()} | {k: v.copy() for k, v in data.items()}
    exec(source(body), scope)
    scope["kernel"]()
    return scope


def build(body):
    fields = {name: field(table) for name, table in tables().items()} | {name: field(noise(4 * N)) for name in "ax"}
    text = source(body).replace("take(count, ", "ti.atomic_add(count[")
    for cell in ("0", "1", "2", "cells[i]", "3 - cells[i]"):
        text = text.replace(f"count[{cell}, ", f"count[{cell}], ")
    return define(text, N=N, sin=ti.sin, **fields), fields


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_parallel_both_ways_until_its_data_has_a_race(name):
    body, flaw = LOOPS[name]
    (kernel, fields), loss = build(body), field(0.0)
    a, x, da, dx, weights = (noise(4 * N, seed=seed) for seed in range(5))
    watchers = [Watcher(kernel, direction) for direction in ("forward", "adjoint")]
    for present in (None, flaw, None, flaw):
        data, bits = tables(present), set()
        moved = in_python(body, a + 1e-30j * da, x + 1e-30j * dx, data)
        for threads in (1, 2, 5):
            native.set_threads(threads)
            for key, values in (data | {"a": a, "x": x}).items():
                fields[key].from_numpy(values)
            if threads == 1:
                assert [versions.NOTE in watcher.notes() for watcher in watchers] == [not present] * 2
            with ti.ad.Tape(loss):
                kernel()
                fields["a"].grad.from_numpy(weights)
            bits.add(b"".join(one.to_numpy().tobytes() for key in "ax" for one in (fields[key], fields[key].grad)))
        for key in ("a", "x", "count"):
            close(fields[key], moved[key].real)
        close(fields["a"].grad.to_numpy() @ da + fields["x"].grad.to_numpy() @ dx, weights @ moved["a"].imag / 1e-30)
        assert len(bits) == 1


def test_an_answer_is_remembered_for_each_set_of_indices():
    kernel, fields = build(LOOPS["listed"][0])
    watcher, marks = Watcher(kernel), []
    for flaw in (None, None, "ids", None, "ids"):
        fields["ids"].from_numpy(tables(flaw)["ids"])
        fields["x"].from_numpy(noise(4 * N, seed=len(marks)))
        assert (versions.NOTE in watcher.notes()) == (not flaw)
        marks.append(watcher.written["a.owner"])
    assert marks == [N, 0, N, 0, 0]


@pytest.mark.parametrize("rows", [N, N - 1, 50 * N], ids=["even", "odd", "sparse"])
def test_a_change_to_any_entry_of_a_table_is_noticed(rows):
    n = min(rows, N)
    table = np.int32(np.stack([np.arange(rows), np.arange(rows) + rows], 1))
    ids, links, a = field(np.int32(np.arange(n))), field(table), field(np.ones(2 * rows))

    @ti.kernel
    def step():
        for i in range(n):
            a[links[ids[i], 0]] = ti.sin(a[links[ids[i], 1]])

    watcher = Watcher(step)
    assert versions.NOTE in watcher.notes()
    for row, column in itertools.product((0, n // 2 - 1, n // 2, n - 1), (0, 1)):
        links[row, column] = 1
        assert versions.NOTE not in watcher.notes()
        links[row, column] = table[row, column]


def test_an_answer_depends_on_the_arguments_and_on_the_arrays_sizes():
    @ti.kernel
    def step(a: ti.types.ndarray(), ids: ti.types.ndarray(), stride: int, n: int):
        for i in range(n):
            a[ids[i] // stride] = 2 * a[ids[i] // stride] + i

    ids = np.int32([*np.random.default_rng(0).permutation(N), 0])
    for stride, n in itertools.product((1, 2, 1), (N, N + 1)):
        a, expected = np.ones(N), np.ones(N)
        step(a, ids, stride, n)
        for i in range(n):
            expected[ids[i] // stride] = 2 * expected[ids[i] // stride] + i
        close(a, expected)


@pytest.mark.parametrize(
    ("name", "table", "entry"),
    [("listed", "ids", -1), ("scans", "lengths", 2**31 - 999), ("bins", "cells", 4), ("stopped early", "starts", -7)],
)
def test_a_bad_index_is_the_first_of_index_order(name, table, entry):
    outcomes = []
    for chunk_work in (60, 10**9):  # the second is too short to be tested
        settings.overrides["chunk_work"] = chunk_work
        ti.init(default_fp=ti.f64, offline_cache=False)
        kernel, fields = build(LOOPS[name][0])
        fields[table][50], fields[table][90] = entry, 2**20
        with pytest.raises(ti.AdccError, match="out of bounds") as caught:
            kernel()
        found = caught.value.diagnostic
        outcomes.append((found.message, found.span.line))
    assert outcomes[0] == outcomes[1]


def test_a_search_that_the_loop_never_makes_cannot_hang_the_test():
    kernel, fields = build("if a[ids[i]] < 0:\n k = ids[i]\n while lengths[k % N] > 0: k = k % 7\n a[k] = 1.0")
    kernel()
    close(fields["a"], noise(4 * N))


def test_a_race_along_a_short_axis_keeps_its_order_in_the_adjoint():
    start, direction, weights = (noise(4, N, seed=seed) for seed in range(3))
    u, ids, moved = field(start), field(np.int32(np.arange(N))), start + 1e-30j * direction

    @ti.kernel
    def step():
        for j, i in ti.ndrange(N, 3):
            u[i + 1, ids[j]] *= ti.sin(u[i, ids[j]])

    for i in range(3):
        moved[i + 1] *= np.sin(moved[i])
    close((ti.ad.vjp(step, u, u, weights) * direction).sum(), (weights * moved.imag).sum() / 1e-30)


def test_slices_that_arguments_name_in_different_branches():
    data = tables()
    u, ids, others = field(np.ones((3, 4 * N))), field(data["ids"]), field(data["ids"][::-1].copy())

    @ti.kernel
    def step(t: int, old: int):
        for i in range(N):
            if i % 2:
                u[t % 3, ids[i]] = u[old % 3, others[i]] + 1
            else:
                u[(t + 3) % 3, ids[i]] += 2

    expected = np.ones((3, 4 * N))
    for t, old in ((1, 0), (1, 1)):
        step(t, old)
        for i, (own, other) in enumerate(zip(data["ids"], data["ids"][::-1], strict=True)):
            expected[t, own] = expected[old, other] + 1 if i % 2 else expected[t, own] + 2
    close(u, expected)


def test_a_bound_that_the_loop_changes_is_read_once():
    ids, a, n = field(tables()["ids"]), field(np.zeros(4 * N)), field(np.int32([N, 0]))

    @ti.kernel
    def grow():
        for i in range(n[n[1]]):
            a[ids[i]] = a[ids[i]] * 2 + 1
            n[1] += 5

    grow()
    close(a, np.bincount(tables()["ids"], minlength=4 * N))
    assert n[1] == 5 * N


@pytest.mark.parametrize(
    ("body", "flaw"),
    [
        ("a[ids[i]] += sin(x[i])", "ids"),
        ("for k in range(starts[i], starts[i] + lengths[i]): a[k] += x[i] * x[k]", "starts"),
    ],
)
def test_sums_need_no_partial_results_while_they_are_apart(body, flaw):
    kernel, fields = build(body)
    watcher = Watcher(kernel)
    native.set_threads(5)
    for present in (None, flaw):
        fields[flaw].from_numpy(tables(present)[flaw])
        expected = in_python(body, fields["a"].to_numpy(), fields["x"].to_numpy(), tables(present))
        assert (sums.NOTE in watcher.notes()) == (not present)
        kernel()
        close(fields["a"], expected["a"])


@pytest.mark.parametrize("body", ["a[i + 1] = sin(a[i])", "a[0] = sin(a[0] + x[i])", "a[ids[i]] = x[i]\nprint(i)"])
def test_a_loop_that_must_run_in_order_is_not_tested(body):
    assert not any(versions.NOTE in stmt.note for stmt in product_of("offload", build(body)[0]).walk())
