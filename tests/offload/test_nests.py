"""Loop nests under the usual limits: each is reshaped, right, and the same on any threads."""

import numpy as np
import pytest

import adcc as ti
from adcc.offload import choices, compaction, nests, packing, products, tiles, zeros
from adcc.runtime import native
from tests.support import close, define, dump, field, noise

B, K, M = 67, 40, 90
A, W, SEED = noise(B, K) - 0.6, noise(K, M, seed=1) - 0.6, noise(B, M, seed=2)

PRODUCTS = {
    "a running total": "for i, j in y:\n  s = 0.0\n  for k in range(K): s += a[i, k] * w[k, j]\n  y[i, j] = s",
    "three axes": "for i, j, k in ti.ndrange(B, M, K): y[i, j] += a[i, k] * w[k, j]",
    "the sum in the middle": "for i in range(B):\n  for k in range(K):\n"
    "   for j in range(M): y[i, j] += a[i, k] * w[k, j]",
    "one parallel axis": "for i in range(B):\n  for j in range(M):\n   s = 0.0\n"
    "   for k in range(K): s += a[i, k] * w[k, j]\n   y[i, j] = s",
}


@pytest.fixture(autouse=True)
def doubles():
    ti.init(default_fp=ti.f64)
    yield
    ti.init()


def gradients(kernel, output, inputs, seed):
    """The same bits on any number of threads."""
    found = []
    for threads in (1, 2, 5):
        native.set_threads(threads)
        found.append(ti.ad.vjp(kernel, output, inputs, seed))
    assert len({b"".join(part.tobytes() for part in one) for one in found}) == 1
    return found[0]


def product(body, a=A, w=W):
    fields = {"a": field(a), "w": field(w), "y": field(np.zeros((B, M)))}
    return define(f"def kernel():\n {body}", B=B, K=K, M=M, **fields), *fields.values()


@pytest.mark.parametrize("body", PRODUCTS.values(), ids=PRODUCTS)
def test_each_gradient_of_a_product_is_a_tiled_nest_with_nothing_shared(body):
    kernel, a, w, y = product(body)
    adjoint = dump("offload", kernel, direction="adjoint")
    assert f"w.grad: {products.NOTE}" in adjoint
    assert adjoint.count(tiles.NOTE) == 2
    assert f"w: {packing.NOTE}" in adjoint
    assert "partial results" not in adjoint
    kernel()
    close(y, A @ W)
    by_a, by_w = gradients(kernel, y, [a, w], SEED)
    close(by_a, SEED @ W.T)
    close(by_w, A.T @ SEED)


def test_tiles_keep_the_bits_of_a_serial_sum():
    kernel, _, _, y = product(PRODUCTS["one parallel axis"])
    assert all(note in dump("offload", kernel) for note in (nests.COLLAPSED, tiles.NOTE))
    kernel()
    np.testing.assert_array_equal(y.to_numpy(), sum(np.outer(A[:, k], W[k]) for k in range(K)))


@pytest.mark.parametrize("poison", [np.inf, np.nan])
def test_a_zero_adjoint_stays_zero_in_a_fused_sum(poison):
    poisoned, seed = A.copy(), SEED.copy()
    poisoned[5, 7], seed[5] = poison, 0
    kernel, _, w, y = product(PRODUCTS["a running total"], a=poisoned)
    close(gradients(kernel, y, [w], seed)[0], A.T @ seed)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(B, K, M), (3, K, 1), (0, K, M), (B, 0, M)])
def test_a_product_of_arrays_of_any_shape(rows, depth, columns):
    @ti.kernel
    def linear(a: ti.types.ndarray(), w: ti.types.ndarray(), y: ti.types.ndarray()):
        for i, j in y:
            total = 0.0
            for k in range(a.shape[1]):
                total += a[i, k] * w[j, k]
            y[i, j] = total

    left, right, seed = A[:rows, :depth], W.T[:columns, :depth], SEED[:rows, :columns]
    a, w, y = arrays = [ti.ndarray(ti.f64, like.shape, needs_grad=True) for like in (left, right, seed)]
    for array, values in ((a, left), (w, right), (y.grad, seed)):
        array.from_numpy(values)
    linear(*arrays)
    linear.grad(*arrays)
    close(y, left @ right.T)
    close(a.grad, seed @ right)
    close(w.grad, seed.T @ left)


def test_a_bad_index_in_a_product_is_reported_at_its_line():
    kernel, *_ = product(PRODUCTS["three axes"].replace("w[k, j]", "w[k + 1, j]"))
    with pytest.raises(ti.AdccError, match="index 40 is out of bounds for axis 0 of `w`"):
        kernel()


def test_lanes_run_along_the_points_of_a_triangular_form():
    points, factors = noise(300, 12), np.tril(noise(5, 12, 12, seed=1))
    fields = {"x": field(points), "f": field(factors), "y": field(np.zeros((300, 5)))}
    body = "for i, k in y:\n  for r in range(12):\n   z = 0.0\n   for c in range(r + 1): z += f[k, r, c] * x[i, c]\n"
    kernel = define(f"def kernel():\n {body}   y[i, k] += z * z", **fields)
    adjoint = dump("offload", kernel, direction="adjoint")
    assert all(f"{name}: {packing.NOTE}" in adjoint for name in ("x", "x.grad"))
    seed = noise(300, 5, seed=2)
    by_x, by_f = gradients(kernel, fields["y"], [fields["x"], fields["f"]], seed)
    by_z = 2 * seed[..., None] * np.einsum("krc,ic->ikr", factors, points)
    close(by_x, np.einsum("ikr,krc->ic", by_z, factors))
    close(by_f, np.tril(np.einsum("ikr,ic->krc", by_z, points)))


@pytest.mark.parametrize("share", [0, 0.03, 1])
def test_a_search_that_few_iterations_make(share):
    values, marks = noise(5000), noise(60, seed=1)
    wet = np.random.default_rng(2).random(5000) < share
    fields = {"x": field(values), "marks": field(marks), "wet": field(np.int32(wet)), "y": field(np.zeros(5000))}
    body = "for i in x:\n  v = 3 * x[i]\n  if wet[i]:\n   v = 9.0\n"
    body += "   for k in range(60): v = min(v, ti.sqrt((x[i] - marks[k]) ** 2 + 1))\n  y[i] = v"
    kernel = define(f"def kernel():\n {body}", **fields)
    assert compaction.NOTE in dump("offload", kernel)
    assert all(note in dump("offload", kernel, direction="adjoint") for note in (compaction.NOTE, zeros.NOTE))
    nearest = np.abs(values[:, None] - marks).argmin(1)
    gap = values - marks[nearest]
    kernel()
    close(fields["y"], np.where(wet, np.hypot(gap, 1), 3 * values))
    by_x, by_marks = gradients(kernel, fields["y"], [fields["x"], fields["marks"]], np.ones(5000))
    close(by_x, np.where(wet, gap / np.hypot(gap, 1), 3))
    close(by_marks, -np.bincount(nearest, wet * gap / np.hypot(gap, 1), 60))


def test_a_neighbour_that_falls_back_to_the_cell_needs_no_copies():
    values, free = noise(200, 40), noise(200, 40, seed=1) < 0.9
    fields = {"x": field(values), "free": field(np.int32(free)), "y": field(np.zeros((200, 40)))}
    body = "for i, j in y:\n  a, b = max(i - 1, 0), min(j + 1, 39)\n  if not free[a, b]: a, b = i, j\n"
    kernel = define(f"def kernel():\n {body}  y[i, j] = ti.sin(x[a, b])", **fields)
    adjoint = dump("offload", kernel, direction="adjoint")
    assert choices.NOTE in adjoint
    assert "partial results" not in adjoint
    i, j = np.indices(values.shape)
    a, b = np.maximum(i - 1, 0), np.minimum(j + 1, 39)
    chosen, expected = (np.where(free[a, b], a, i), np.where(free[a, b], b, j)), np.zeros(values.shape)
    np.add.at(expected, chosen, np.cos(values[chosen]))
    close(gradients(kernel, fields["y"], [fields["x"]], np.ones(values.shape))[0], expected)


@pytest.mark.parametrize("columns", [130, 257])
def test_a_stencil_with_long_rows_is_right_at_its_edges(columns):
    fields = {"x": field(noise(9, columns)), "y": field(np.zeros((9, columns)))}
    body = "for i, j in ti.ndrange((1, 9), (2, N - 1)): y[i, j] = x[i - 1, j] + 2 * x[i, j - 2] + 3 * x[i, j + 1]"
    kernel, seed = define(f"def kernel():\n {body}", N=columns, **fields), noise(9, columns, seed=1)
    expected, inner = np.zeros(seed.shape), seed[1:, 2:-1]
    expected[:-1, 2:-1] += inner
    expected[1:, :-3] += 2 * inner
    expected[1:, 3:] += 3 * inner
    close(gradients(kernel, fields["y"], [fields["x"]], seed)[0], expected)
