import gc
import weakref

import numpy as np
import pytest

import adcc as ti
from adcc.lang import registry


def test_layouts_offsets_and_gradients():
    x, y, z, count = ti.field(float), ti.Vector.field(2, int), ti.field(float), ti.field(int)
    block = ti.root.dense(ti.ij, (2, 1)).dense(ti.j, 3)
    block.place(x, x.grad)
    block.place(y, offset=(-1, 4))
    ti.root.dense(ti.j, 3).dense(ti.i, 2).place(z, count)
    ti.root.lazy_dual()

    @ti.kernel
    def fill():
        for i, j in y:
            y[i, j] = [i, j]
        for I in ti.grouped(x):
            x.grad[I] = I.sum()
        z.dual.fill(2)

    fill()
    assert x.shape == y.shape == z.shape == (2, 3)
    assert y.to_numpy().tolist() == [[[i, j] for j in (4, 5, 6)] for i in (-1, 0)]
    assert y[-1, 6].to_list() == [-1, 6]
    assert x.grad.to_numpy().tolist() == [[0, 1, 2], [1, 2, 3]]
    assert (z.dual[1, 1], count.grad) == (2, None)


def test_a_gradient_added_later_recompiles():
    x = ti.field(float, 2)

    @ti.kernel
    def touch():
        x[0] = 1

    assert not touch._specialise()[0].kernel.buffers[0].needs_grad
    ti.root.lazy_grad()
    assert touch._specialise()[0].kernel.buffers[0].needs_grad


def test_elements_write_through():
    v, m = ti.Vector.field(3, float, 2), ti.Matrix.field(2, 2, ti.u8, ())
    v[0][1] = 1
    v[0].x += 2
    v[1] = v[0] * 2
    v[1].yz += 1
    v.get_scalar_field(2)[0] = 7
    m[None] = [[1, 2], [3, 300]]
    m[None][0, 1] = 8
    m[None][1][0] = 9
    assert v.to_numpy().tolist() == [[2, 1, 7], [4, 3, 1]]
    assert m.to_numpy().tolist() == [[1, 8], [9, 44]]


def test_whole_contents():
    values = np.arange(12).reshape(2, 3, 2)
    source, target, array = ti.Vector.field(2, int, (2, 3)), ti.Vector.field(2, float, (2, 3)), ti.ndarray(float, 2)
    source.from_numpy(values.astype(">f8"))
    target.copy_from(source)
    source.fill([5, 6])
    array.fill(1.5)
    np.testing.assert_array_equal(target.to_numpy(), values.astype(np.float32), strict=True)
    assert source.to_numpy(keep_dims=True)[1, 2].tolist() == [[5], [6]]
    assert array.to_numpy().tolist() == [1.5, 1.5]


@ti.dataclass
class Body:
    mass: float
    velocity: ti.math.vec2
    tag: int = 7

    @ti.func
    def scale(body, factor):
        body.mass *= factor

    @ti.pyfunc
    def energy(self):
        return self.mass * self.velocity.norm_sqr()


def test_struct_fields():
    pairs = ti.types.struct(body=Body, weight=ti.f64).field(shape=2, needs_grad=True)
    pairs[0].body = Body(1, [1, 2])
    pairs[1].body.velocity.y = 3
    pairs.body.mass[1] = 2

    @ti.kernel
    def step(extra: Body) -> Body:
        for i in pairs:
            pairs[i].body.scale(extra.mass)
            pairs.grad[i].weight = pairs[i].body.energy()
        copied = pairs[0].body
        copied.scale(10)
        return copied

    result = step(Body(mass=2))
    assert result.to_dict() == {"mass": 20, "velocity": [1, 2], "tag": 7}
    assert (result.energy(), isinstance(result, Body)) == (100, True)
    assert pairs.to_numpy()["body"]["mass"].tolist() == [2, 4]
    assert pairs.weight.grad.to_numpy().tolist() == [10, 36]
    other = Body.field(shape=2)
    other.fill(1)
    assert other[1].velocity.to_list() == [1, 1]
    other.copy_from(pairs.body)
    assert other.tag.to_numpy().tolist() == [7, 0]


@pytest.mark.parametrize(
    ("mistake", "code"),
    [
        (lambda x: x[2, 0], "out-of-bounds"),
        (lambda x: x[-1, 0], "out-of-bounds"),
        (lambda x: x[0], "index-count"),
        (lambda x: x[0.5, 0], "bad-index"),
        (lambda x: x[:, 0], "bad-index"),
        (lambda x: list(x), "not-iterable"),
        (lambda x: x.fill("one"), "type-mismatch"),
        (lambda x: x.fill([1, 2]), "shape-mismatch"),
        (lambda x: x.from_numpy(np.zeros((3, 2))), "shape-mismatch"),
        (lambda x: x.from_numpy(np.zeros((2, 3), complex)), "bad-type"),
        (lambda x: x.copy_from(ti.field(float, 6)), "shape-mismatch"),
        (lambda x: x.grad.to_numpy(), "no-gradient"),
        (lambda x: ti.root.place(x), "placed-twice"),
        (lambda x: ti.root.hash(ti.i, 2), "unsupported"),
        (lambda x: ti.field(float).fill(0), "unplaced-field"),
        (lambda x: ti.field(str, 2), "bad-type"),
        (lambda x: ti.field(int, 2, needs_grad=True), "bad-type"),
        (lambda x: ti.field(float, 0), "bad-shape"),
        (lambda x: ti.field(float, 4 / 2), "bad-shape"),
        (lambda x: ti.Vector.field(float, 2, 4), "bad-type"),
        (lambda x: ti.field(float, 10**12), "too-large"),
        (lambda x: ti.ndarray(ti.u8, (10**6, 10**6)), "too-large"),
        (lambda x: ti.random(), "outside-kernel"),
        (lambda x: Body().scale(2), "outside-kernel"),
        (lambda x: ti.init(defualt_fp=ti.f64), "bad-option"),
        (lambda x: ti.init(default_fp=ti.i32), "bad-option"),
        (lambda x: ti.init("cpu"), "bad-option"),
    ],
)
def test_mistakes_in_python_name_the_line(mistake, code):
    with pytest.raises(ti.AdccError) as caught:
        mistake(ti.field(float, (2, 3)))
    diagnostic = caught.value.diagnostic
    assert (diagnostic.code, diagnostic.span[:2]) == (code, (__file__, mistake.__code__.co_firstlineno))


def test_reset_ends_a_fields_life_and_frees_it():
    x = ti.field(float, 2, needs_grad=True)

    @ti.kernel
    def touch():
        x[0] = 1

    touch()
    memory = weakref.ref(x._storage.values)
    assert registry.live_fields() == [x]
    ti.reset()
    gc.collect()
    assert (memory(), registry.live_fields()) == (None, [])
    for use in (touch, x.to_numpy, lambda: x[0], lambda: x.grad.fill(0)):
        with pytest.raises(ti.AdccError, match="stale-field"):
            use()


def test_a_destroyed_tree_takes_only_its_own_fields():
    builder, kept, dropped = ti.FieldsBuilder(), ti.field(int, 2), ti.field(int)
    builder.dense(ti.i, 2).place(dropped)
    builder.finalize().destroy()
    assert registry.live_fields() == [kept]


def test_init_takes_tuning_options_and_warns_about_a_gpu():
    with pytest.warns(ti.AdccWarning, match="runs on the CPU"):
        ti.init(arch=ti.vulkan, default_ip=ti.i64, debug=True, device_memory_GB=2, fast_math=False)
    assert ti.field(int, ()).dtype is ti.i64


def test_updates_from_python_inside_a_tape_pass_the_gradient_on():
    x, loss = (ti.field(float, (), needs_grad=True) for _ in range(2))
    v, bodies = ti.Vector.field(3, float, (), needs_grad=True), Body.field(shape=(), needs_grad=True)
    copied = ti.Vector.field(3, float, (), needs_grad=True)

    @ti.kernel
    def spread():
        v[None] = x[None] * ti.Vector([1, 10, 100])
        bodies[None] = Body(1000 * x[None], 10000 * x[None])

    @ti.kernel
    def collect():
        loss[None] = copied[None].sum() + bodies[None].mass + bodies[None].velocity.sum()

    with ti.ad.Tape(loss):
        spread()
        v[None] += ti.Vector([1, 2, 3])
        v[None] *= 2
        v[None][0] += 5
        v[None].y /= 4
        v[None].xz -= 1
        copied.copy_from(v)
        bodies[None].mass += 1
        bodies[None].velocity *= [1, 2]
        collect()
    assert (loss[None], x.grad[None]) == (6 + 1 + 5 + 1, 2 + 5 + 200 + 1000 + 30000)
