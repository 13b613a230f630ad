"""Each way of carrying out an accumulation: that it is chosen, right, and the same on any number of threads."""

import numpy as np
import pytest

import adcc as ti
from adcc.compiler import toolchain
from adcc.compiler.passes import Variant
from adcc.emit.llvm.target import host_target, named_target
from adcc.runtime import native
from adcc.runtime.config import settings
from tests.interpreter import interpret
from tests.support import close, define, dump, field, noise, product_of

N, M = 45, 37

# A loop, and what the offloaded adjoint must say of it.
LOOPS = {
    "stencil": (
        "for i, j in ti.ndrange((1, N - 1), (1, M - 1)): y[i, j] = x[i - 1, j] + x[i + 1, j] * x[i, j + 1]",
        "x.grad: constant offsets, so the scatter became this gather",
    ),
    "guarded stencil": (
        "for i, j in x:\n  if 0 < j < M - 1: y[i, j] = x[i, j - 1] * x[i, j + 1]",
        "became this gather",
    ),
    "costly stencil": (
        "for i, j in ti.ndrange((1, N - 1), M): y[i, j] = ti.sin(ti.exp(x[i - 1, j] * x[i + 1, j]) * x[i, j]) ** 3",
        "even and odd chunks take turns",
    ),
    "window": (
        "for i, j in ti.ndrange(N - 3, M):\n  for k in range(3): y[i, j] += x[i + k, j] ** 2",
        "even and odd chunks take turns",
    ),
    "clamped": (
        "for i, j in y: y[i, j] = x[max(i - 1, 0), j] * x[i, min(j + 2, M - 1)] + x[max(0, min(i + 1, N - 1)), j]",
        "even and odd chunks take turns",
    ),
    "periodic": ("for i, j in y: y[i, j] = x[(i - 1) % N, j] * x[i, (j + 3) % M]", "lanes"),
    "one element": ("for i, j in y: y[i, j] *= x[3, 4]", "per_lane x.grad.lanes"),
    "along rows": ("for i, j in y: y[i, j] *= x[i, 0]", "per_lane x.grad.lanes"),
    "along columns": ("for i, j in y: y[i, j] *= x[0, j]", "partial results of its own"),
    "all pairs": (
        "for i in range(N):\n  for k, j in ti.ndrange(N, 9): y[i, 0] += ti.sin(x[i, 1] * x[k, j])",
        "partial results of its own",
    ),
    "by data": ("for i, j in y: y[i, j] = ti.sin(x[at[i, j], j % 3]) * y[i, j]", "partial results of its own"),
    "segments": (
        "for i in range(15):\n  first = at[i, 0] // N + 3 * i\n  for k, j in ti.ndrange(3, M):\n"
        "   y[i, j] += x[first + k, j] ** 2",
        "no two iterations update one element",
    ),
    "stores by data": (
        "for i, j in y: y[at[i, j], j] = ti.sin(x[i, j]) * ti.exp(x[i, 0])",
        "only the statements that depend on other trips run in order",
    ),
    "running total": (
        "s = 0.0\n ti.loop_config(serialize=True)\n for i in range(N):\n  s += ti.sin(x[i, 0])\n  y[i, 1] = ti.cos(s)",
        "only the statements that depend on other trips run in order",
    ),
    "sums along rows": (
        "for i in range(N):\n  s = 1.0\n  for j in range(i % 3, M):\n   if j != 5: s += ti.sin(x[i, j]) * x[0, j]\n"
        "  y[i, 0] = s * s",
        "inner loops, which are vectorised instead",
    ),
    "recurrence along rows": (
        "for i in range(N):\n  s = 1.0\n  for j in range(M): s += ti.sin(s) * x[i, j]\n  y[i, 0] = s",
        "for j in reversed 0..37",
    ),
    "transposed": ("for j, i in ti.ndrange(M, N): y[i, j] = x[i, j] ** 2", "for j in 0..37"),
    "short last axis": ("for i, j in ti.ndrange(N, 3): y[i, j] = ti.sin(x[i, j])", "for j in 0..3"),
}


def adjoint_llvm(kernel):
    return kernel._specialise()[0].pipeline.llvm(Variant("adjoint"), host_target())


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setitem(settings.overrides, "chunk_work", 50)
    ti.init(default_fp=ti.f64)
    yield
    monkeypatch.undo()
    ti.init()


def build(body):
    fields = {"x": field(noise(N, M)), "y": field(noise(N, M, seed=1)), "at": field(np.int32(noise(N, M) * N))}
    return define(f"def kernel():\n {body}", N=N, M=M, **fields), fields["x"], fields["y"]


def interpreted_gradient(kernel, step, x, y, seed):
    program = kernel._specialise()[0]
    memory = {buffer: storage.values.copy() for buffer, storage in program.fields.items()}
    named = {buffer.name: buffer for buffer in program.fields}
    memory |= {named["x"].grad: np.zeros(x.shape), named["y"].grad: seed.copy()}
    interpret(product_of(step, kernel, direction="adjoint"), memory)
    return memory[named["x"].grad]


@pytest.mark.parametrize(("body", "remark"), LOOPS.values(), ids=LOOPS)
def test_strategy(body, remark):
    kernel, x, y = build(body)
    assert remark in dump("offload", kernel, direction="adjoint")
    assert "atomicrmw" not in adjoint_llvm(kernel)

    seed, direction = noise(N, M, seed=2), noise(N, M, seed=3)
    gradients = []
    for threads in (1, 2, 5):
        native.set_threads(threads)
        gradients.append(ti.ad.vjp(kernel, y, x, seed))
    assert len({gradient.tobytes() for gradient in gradients}) == 1
    for step in ("adjoint", "offload"):
        close(gradients[0], interpreted_gradient(kernel, step, x, y, seed))

    def weighted(step):
        x.from_numpy(noise(N, M) + step * direction)
        y.from_numpy(noise(N, M, seed=1))
        kernel()
        return (y.to_numpy() * seed).sum()

    close((gradients[0] * direction).sum(), (weighted(1e-6) - weighted(-1e-6)) / 2e-6, 1e-7)


SEGMENT_STARTS = {
    "ascending": lambda rows: 4 * np.arange(rows),
    "descending": lambda rows: 4 * np.arange(rows)[::-1],
    "overlapping": lambda rows: np.arange(rows) // 1000,
    "all the same": lambda rows: np.zeros(rows, int),
}


@pytest.mark.parametrize("kind", SEGMENT_STARTS)
def test_segments_that_are_looked_up(kind):
    rows = 50_000
    starts, lengths = SEGMENT_STARTS[kind](rows), np.arange(rows) % 5
    fields = {"start": field(np.int32(starts)), "length": field(np.int32(lengths)), "y": field(np.zeros(4 * rows))}
    body = "for i in start:\n  for k in range(start[i], start[i] + length[i]): y[k] += 1"
    kernel = define(f"def kernel():\n {body}", **fields)
    assert "no two iterations update one element" in dump("offload", kernel)
    native.set_threads(5)
    for _ in range(20):
        kernel()
    touched = np.concatenate([starts[lengths > k] + k for k in range(4)])
    assert (fields["y"].to_numpy() == 20 * np.bincount(touched, minlength=4 * rows)).all()


@pytest.mark.parametrize("cpu", ["x86-64", "haswell", "znver4", "neoverse-n1"])
def test_code_is_generated_for_other_processors(cpu):
    kernel, _, _ = build(LOOPS["by data"][0])
    target = named_target(cpu)
    text = kernel._specialise()[0].pipeline.llvm(Variant("adjoint"), target)
    assert f"<{target.vector_bits // 64} x double>" in text
    assert toolchain.object_code(text, target)


@pytest.mark.parametrize(
    ("operator", "combine"),
    [("add", np.add), ("max", np.maximum), ("min", np.minimum), ("xor", np.bitwise_xor), ("and", np.bitwise_and)],
)
@pytest.mark.parametrize("index", ["0", "i % 7", "at[i]"])
def test_every_operator_through_partial_results(operator, combine, index):
    values, where = np.int32(noise(999) * 4000 - 2000) | 256, np.int32(noise(999, seed=1) * 7)
    out, expected = field(np.full(7, 777)), np.full(7, 777)
    source = f"def kernel():\n for i in x: ti.atomic_{operator}(out[{index}], x[i])"
    define(source, x=field(values), at=field(where), out=out)()
    combine.at(expected, {"0": where * 0, "i % 7": np.arange(999) % 7, "at[i]": where}[index], values)
    np.testing.assert_array_equal(out.to_numpy(), expected)


@pytest.mark.parametrize("size", [0, 3, 5000])
def test_sizes_known_only_at_launch(size):
    @ti.kernel
    def scatter(values: ti.types.ndarray(), at: ti.types.ndarray(), out: ti.types.ndarray()):
        for i in values:
            out[at[i]] += values[i]

    values, at, out = noise(size), np.int32(noise(size, seed=1) * 40), np.ones(40)
    scatter(values, at, out)
    close(out, 1 + np.bincount(at, values, 40))


def test_float_atomics_appear_only_when_allowed():
    ti.init(default_fp=ti.f64, deterministic=False)
    kernel, x, y = build(LOOPS["by data"][0])
    assert "atomicrmw fadd" in adjoint_llvm(kernel)
    close(ti.ad.vjp(kernel, y, x, noise(N, M)), interpreted_gradient(kernel, "adjoint", x, y, noise(N, M)))


# Each loop reads back, within the iteration, a sum that must therefore not be kept aside as a partial result.
READ_BACK = {
    "beside a shared sum": "for i in range(N):\n  y[i, 0] += ti.sin(ti.exp(x[i, 0]))\n  y[0, 0] += ti.cos(x[i, 1])\n"
    "  if i > 0: x[i, 2] = y[i, 0]",
    "in a moving range": "for i in range(3):\n  for k in range(i, 12):\n   for j in range(M):\n"
    "    y[12 * i + k, 0] += ti.sin(x[k, j])\n    y[40 + i, j] = y[12 * i + k, 0]",
    "by an atomic in a serial loop": "ti.loop_config(serialize=True)\n for k in range(at[0, 0] % 3, 3):\n"
    "  old = ti.atomic_add(y[k % 3, 2 * k % M], ti.sin(x[k, 0]))\n  x[k, 1] = ti.sin(old)",
}


@pytest.mark.parametrize("body", READ_BACK.values(), ids=READ_BACK)
def test_a_sum_that_is_read_back(body):
    kernel, _, _ = build(body)
    program = kernel._specialise()[0]
    expected = {buffer: storage.values.copy() for buffer, storage in program.fields.items()}
    interpret(program.kernel, expected)
    kernel()
    for buffer, storage in program.fields.items():
        close(storage.values, expected[buffer])


def test_partial_maxima_leave_untouched_elements_alone():
    best, group = field(np.full(64, np.nan)), field(np.arange(200_000) % 4)
    define("def kernel():\n for i in group: ti.atomic_max(best[group[i]], 1.0)", best=best, group=group)()
    np.testing.assert_array_equal(best.to_numpy(), [1.0] * 4 + [np.nan] * 60)
