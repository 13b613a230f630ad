"""What the random programs of `tests/fuzz/sparse.py` do not reach."""

import copy

import numpy as np
import pytest

import adcc as ti
from adcc.ir.diagnostics import AdccError
from tests.support import close, complex_step, field, noise

SIDE = 65_536


@ti.data_oriented
class Cloud:
    """Each step clears a huge grid, spreads the particles over it, and moves them by what it holds."""

    START = np.array([[-20_000.3, 7.6], [-20_000.8, 7.2], [15.5, 30_000.4]])

    def __init__(self, *, declared=True):
        self.x, self.loss = ti.Vector.field(2, float, 3, needs_grad=True), field(0.0)
        self.mass, self.top = ti.field(float, needs_grad=declared or None), ti.root.pointer(ti.ij, SIDE // 256)
        cells = self.top.pointer(ti.ij, 32).dense(ti.ij, 8)
        cells.place(self.mass, *[self.mass.grad] * declared, offset=(-SIDE // 2,) * 2)
        self.x.from_numpy(self.START)

    @ti.kernel
    def spread(self):
        for p in self.x:
            corner = ti.floor(self.x[p], int)
            for d in ti.static(range(2)):
                self.mass[corner + d] += (self.x[p] - corner)[d] ** 2

    @ti.kernel
    def move(self):
        for I in ti.grouped(self.mass):
            self.mass[I] = ti.sin(self.mass[I])
            self.loss[None] += self.mass[I] ** 2
        for p in self.x:
            self.x[p] += 9 * self.mass[ti.floor(self.x[p], int)]

    def run(self):
        for _ in range(3):
            self.top.deactivate_all()
            self.spread()
            self.move()

    @staticmethod
    def twin(x):
        loss = 0
        for _ in range(3):
            corners, mass = np.floor(x.real).astype(int), {}
            for p, d in np.ndindex(3, 2):
                mass[tuple(corners[p] + d)] = mass.get(tuple(corners[p] + d), 0) + (x - corners)[p, d] ** 2
            loss += sum(np.sin(m) ** 2 for m in mass.values())
            x = x + 9 * np.sin([[mass[tuple(corner)]] for corner in corners])
        return loss

    def check(self):
        with ti.ad.Tape(self.loss):
            self.run()
        close(self.loss, self.twin(self.START), 1e-8)
        close(self.x.grad, complex_step(self.twin, self.START), 1e-7)


def test_a_huge_grid_costs_what_is_active():
    ti.init(default_fp=ti.f64)
    cloud = Cloud()
    assert ti.gradcheck(cloud.run, cloud.loss, cloud.x).ok
    cloud.check()
    assert cloud.mass._storage.nbytes < 100 * 64 * 8


def test_checks_do_not_make_a_grid_grow():
    ti.init(default_fp=ti.f64)
    cloud = Cloud()
    for _ in range(4):
        assert ti.gradcheck(cloud.run, cloud.loss, cloud.x).ok
    assert cloud.mass._storage.nbytes < 20 * 64 * 8
    cloud.check()


def test_a_pytorch_function_on_a_sparse_grid_is_checked(write, adcc_cli):
    pytest.importorskip("torch")
    script = """
        import torch
        import adcc as ti

        ti.init(default_fp=ti.f64)
        x, y = (ti.field(float, 3, needs_grad=True) for _ in range(2))
        grid, blocks = ti.field(float), ti.root.pointer(ti.i, 1000)
        blocks.dense(ti.i, 4).place(grid, grid.grad)

        @ti.kernel
        def spread():
            for p in x:
                grid[p // 2 * 99] += x[p] ** 2

        @ti.kernel
        def gather():
            for p in x:
                y[p] = ti.sin(grid[p // 2 * 99])

        class Smooth(torch.autograd.Function):
            @staticmethod
            def forward(ctx, given):
                x.from_torch(given)
                blocks.deactivate_all()
                spread()
                gather()
                return y.to_torch()

            @staticmethod
            def backward(ctx, seed):
                ti.ad.clear_all_gradients()
                y.grad.from_torch(seed)
                gather.grad()
                spread.grad()
                return x.grad.to_torch()

        Smooth.apply(torch.rand(3, dtype=torch.float64, requires_grad=True)).sum().backward()
    """
    done = adcc_cli("gradcheck", "--strict", write("smooth.py", script))
    assert done.returncode == 0 and "function Smooth" in done.stdout, done.stdout + done.stderr


def test_a_copy_has_its_own_blocks():
    ti.init(default_fp=ti.f64)
    cloud = Cloud(declared=False)
    cloud.mass[-5, 30_000] = 2.0
    twin = copy.deepcopy(cloud)
    assert twin.mass[-5, 30_000] == 2.0
    twin.mass[900, 0] = 1.0
    assert cloud.mass[900, 0] == 0
    twin.check()


@pytest.fixture
def line():
    ti.init(default_fp=ti.f64)
    x, blocks = ti.field(float, needs_grad=True), ti.root.pointer(ti.i, 8)
    blocks.dense(ti.i, 2).place(x, x.grad)
    return x, blocks, field(0.0)


def test_a_sparse_input_keeps_its_gradient_past_its_deactivation(line):
    x, blocks, loss = line
    x[3], x[10] = 2.0, 3.0

    @ti.kernel
    def measure():
        for i in x:
            loss[None] += x[i] ** 3 + x[i]

    with ti.ad.Tape(loss):
        measure()
        blocks.deactivate_all()
        x[6] = 5.0
        measure()
    close(x.grad, np.bincount([2, 3, 6, 7, 10, 11], [1, 13, 76, 1, 28, 1], 16))


def test_a_chain_by_hand(line):
    x, _, loss = line
    source = field(noise(3))

    @ti.kernel
    def spread():
        for p in source:
            x[p // 2 * 13] += source[p] ** 2

    @ti.kernel
    def measure():
        for i in x:
            loss[None] += ti.sin(x[i])

    spread()
    measure()
    loss.grad[None] = 1
    measure.grad()
    spread.grad()
    close(source.grad, complex_step(lambda s: np.sin(s[0] ** 2 + s[1] ** 2) + np.sin(s[2] ** 2), noise(3)))


def test_running_out_of_room_leaves_the_grid_usable():
    ti.init(device_memory_GB=2**-20)
    x, blocks = ti.field(int), ti.root.pointer(ti.i, 100)
    blocks.dense(ti.i, 16).place(x)

    @ti.kernel
    def touch(count: int):
        for k in range(count):
            x[16 * k] += 1

    with pytest.raises(AdccError, match=r"more than the 4 blocks(.|\n)*device_memory_GB") as caught:
        touch(5)
    assert caught.value.diagnostic.span.file == __file__
    blocks.deactivate_all()
    touch(4)
    assert np.flatnonzero(x.to_numpy()).tolist() == [0, 16, 32, 48]


def test_a_lone_list_of_structs():
    pair = ti.types.struct(number=int, half=float)
    items = pair.field()
    ti.root.dynamic(ti.j, 40, chunk_size=4).place(items)

    @ti.kernel
    def collect(count: int) -> int:
        items.deactivate()
        for i in range(count):
            if i % 3 == 0:
                items.append(pair(i, i / 2))
        return items.length()

    assert (collect(100), collect(10)) == (34, 4)
    assert items.half.to_numpy()[:5].tolist() == [0, 1.5, 3, 4.5, 0]
    with pytest.raises(AdccError, match="out-of-room"):
        collect(200)


def test_levels_answer_for_their_cells():
    x, blocks = ti.field(float), ti.root.pointer(ti.ij, 4)
    (cells := blocks.bitmasked(ti.ij, 2)).place(x)

    @ti.kernel
    def survey() -> ti.types.vector(4, int):
        block = ti.rescale_index(x, blocks, [5, 2])
        ti.activate(blocks, [0, 3])
        return [
            block @ ti.Vector([10, 1]),
            ti.is_active(blocks, block),
            ti.is_active(cells, [4, 2]),
            ti.is_active(blocks, [0, 3]),
        ]

    x[5, 2] = 1
    assert list(survey()) == [21, 1, 0, 1]
    x.fill(7)
    assert x.to_numpy().sum() == 7 and ti.sparse.usage(x) == 1 / 64
