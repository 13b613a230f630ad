import math

import numpy as np
import pytest

import adcc as ti
from adcc.ir.diagnostics import KernelError
from adcc.runtime.cuda import device
from adcc.tape import budget
from tests.support import close, define, field, noise


def on_both(program):
    """What the program gives on the CPU, and on the GPU."""
    outcomes = []
    for arch in (ti.cpu, ti.cuda):
        ti.init(arch, default_fp=ti.f64, random_seed=3, cpu_max_num_threads=1)
        outcomes.append(program())
    return outcomes


@pytest.mark.parametrize(
    "statement",
    [
        "x[at[i]] += 1.0",
        "x[i + 1] = 1.0",
        "x[0] += 1 // (at[i] - 1000)",
        "assert at[i] < 600, f'{at[i]} and {x[i]}'",
        "x[0] += x[int(ti.sqrt(-1.0 - x[i]))]",
    ],
)
def test_errors_read_as_on_the_cpu_and_stop_later_launches(gpu, statement):
    def program():
        x, after = ti.field(float, 600), ti.field(int, ())
        names = {"x": x, "after": after, "at": field(np.arange(600) * 2)}
        bad = define(f"def kernel():\n for i in x:\n  {statement}", **names)
        good = define("def kernel():\n after[None] += 1", **names)
        with pytest.raises(KernelError) as caught:
            bad()
            good()
            ti.sync()
        good()
        return type(caught.value), str(caught.value), after[None]

    cpu, device = on_both(program)
    assert device == cpu


def test_prints_and_random_numbers_are_the_cpus(gpu, capsys):
    def program():
        x = ti.field(float, 300)

        @ti.kernel
        def draw():
            print("start", 1.5, True)
            for i in x:
                x[i] = ti.random()
                print(i, x[i], ti.random(ti.i32))

        draw()
        print("between")
        draw()
        return capsys.readouterr().out, x.to_numpy().tolist()

    cpu, device = on_both(program)
    assert device == cpu
    assert len(set(cpu[1])) == 300


def test_a_recomputed_launch_prints_nothing(gpu, capsys):
    x = field(noise(500))

    @ti.kernel
    def step(t: int):
        print(t)
        for i in x:
            x[i] = ti.sin(x[i])

    with ti.ad.Tape(field(0.0), memory_limit=40_000):
        for t in range(30):
            step(t)
    assert capsys.readouterr().out.split() == [str(t) for t in range(30)]


def test_ignored_bounds_warn_once(gpu):
    ti.init(ti.cuda, bounds="warn")
    x, y = field(np.ones(300)), field(np.ones(300))

    @ti.kernel
    def shift():
        for i in x:
            y[i] = x[i + 100]

    with pytest.warns(ti.AdccWarning, match="out of bounds") as caught:
        shift()
        shift()
        close(y, np.arange(300) < 200)
    assert len(caught) == 1


def iterated_sine(trips):
    x, y = field(noise(40)), field(np.zeros(40))

    @ti.kernel
    def iterate():
        for i in x:
            v, k = x[i], 0
            while k < trips + i:
                v, k = ti.sin(v), k + 1
            y[i] = v

    return ti.ad.vjp(iterate, y, x, np.ones(40))


def test_stacks_grow(gpu):
    expected = np.ones(40)
    for i, v in enumerate(noise(40)):
        for _ in range(500 + i):
            expected[i], v = expected[i] * math.cos(v), math.sin(v)
    close(iterated_sine(500), expected)


def test_stacks_that_do_not_fit_are_an_error(gpu, monkeypatch):
    monkeypatch.setattr(device, "_LARGEST_ARENA", 50_000)
    with pytest.raises(KernelError, match=r"(?s)no room for this loop's intermediate values.*while k"):
        iterated_sine(500)


def test_running_out_of_memory_is_a_clear_error(host, monkeypatch):
    x, loss = field(noise(20_000)), field(0.0)

    @ti.kernel
    def square():
        for i in x:
            x[i] *= x[i]

    monkeypatch.setattr(host, "capacity", host.capacity - host.free_bytes() + 500_000)
    with pytest.raises(ti.AdccError, match="no memory for the shape"):
        ti.field(float, 10**6)
    with pytest.raises(ti.AdccError, match="the GPU has no room"), ti.ad.Tape(loss):
        for _ in range(10):
            square()


@pytest.mark.parametrize("memory_limit", [None, 60_000])
def test_a_tape_stays_on_the_device_and_never_waits(host, memory_limit):
    x, loss = field(noise(500)), field(0.0)

    @ti.kernel
    def step(scale: float):
        mean = 0.0
        for i in x:
            mean += x[i] / 500
        for i in x:
            x[i] = ti.sin(x[i]) * scale + 0 * mean

    @ti.kernel
    def measure():
        for i in x:
            loss[None] += x[i]

    before = host.counts.copy()
    with ti.ad.Tape(loss, memory_limit=memory_limit):
        for _ in range(30):
            step(0.9)
        measure()
    used = host.counts - before
    assert (used["waits"], used["uploads"], used["launches"] > 100) == (0, 0, True)
    value, slope = noise(500), 1.0
    for _ in range(30):
        value, slope = np.sin(value) * 0.9, slope * np.cos(value) * 0.9
    close(x.grad, slope)
    close(x, value)


def test_recomputing_gives_the_same_bits_and_follows_the_devices_free_memory(host, monkeypatch):
    ti.init(ti.cuda, default_fp=ti.f64, deterministic=True)
    x, y, at, loss = field(noise(300)), field(np.zeros(300)), field(np.arange(300) * 7 % 50), field(0.0)

    @ti.kernel
    def step():
        for i in x:
            y[at[i]] += 0.01 * x[i] ** 2
        for i in x:
            x[i] = ti.sin(x[i] + y[i])
            loss[None] += x[i]

    def differentiate(limit):
        x.from_numpy(noise(300))
        y.fill(0)
        before = host.counts["launches"]
        with ti.ad.Tape(loss, memory_limit=limit):
            for _ in range(16):
                step()
        return x.grad.to_numpy().tobytes(), host.counts["launches"] - before

    plain, launches = differentiate(None)
    limited = differentiate(50_000)
    monkeypatch.setattr(budget, "_NEGLIGIBLE", 0)
    monkeypatch.setattr(host, "capacity", host.capacity - host.free_bytes() + 120_000)
    for bits, more_launches in (limited, differentiate(None)):
        assert (bits, more_launches > launches) == (plain, True)


def test_python_reads_and_writes_fields_of_matrices(gpu):
    x, values = ti.Matrix.field(2, 3, float, (40, 30)), noise(40, 30, 2, 3)
    x.from_numpy(values)
    x[3, 4][1, 2] = values[3, 4, 1, 2] = 7
    close(x, values)
    assert x[39, 29][1, 0] == values[39, 29, 1, 0]
    x.fill([[1, 2, 3], [4, 5, 6]])
    close(x, np.broadcast_to([[1, 2, 3], [4, 5, 6]], values.shape))
    assert ti.ndarray(float, (0, 3)).to_numpy().shape == (0, 3)


def test_users_names_cannot_break_the_code(gpu):
    names = ["linux", "args", "iteration", "threadIdx", "M_PI", "Add", "sqrtf", "register", "t0", "été", "_", "__x"]
    names += ["finish", "x_grad", "warned"]
    lines = [f"  {name} = {before} + 1" for before, name in zip(["x[i]", *names], names, strict=False)]
    x = field(np.zeros(3))
    source = "\n".join(
        ["def kernel():", " for i in x:", *lines, f"  x[i] = {names[-1]}", "  assert i < 5, '*/ ??/\\\\'"]
    )
    define(source, x=x)()
    close(x, np.full(3, len(names)))


@ti.kernel
def double(x: ti.types.ndarray(), y: ti.types.ndarray()):
    for i in x:
        y[i] = 2 * x[i]


class Lent:
    """Another library's array on the stand-in."""

    def __init__(self, values, stream, **changes):
        self.memory = ti.ndarray(float, len(values))
        self.memory.from_numpy(values)
        self._interface = {"shape": (len(values),), "typestr": "<f8", "version": 3, "stream": stream}
        self._interface |= {"data": (self.memory._storage.addresses[0], False)} | changes

    @property
    def __cuda_array_interface__(self):
        return self._interface


def test_lent_arrays_are_used_in_place_and_in_order_with_their_streams(host):
    x, y = Lent(noise(300), stream=5), Lent(np.zeros(300), stream=9)
    before = host.counts.copy()
    double(x, y)
    assert [(host.counts - before)[name] for name in ("launches", "waits", "uploads")] == [1, 0, 0]
    assert [host.sees_results(stream) for stream in (5, 9, 11)] == [True, True, False]
    close(y.memory, 2 * noise(300))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [({"strides": (16,), "shape": (2,)}, "not contiguous"), ({"data": (8, False)}, "it is on GPU")],
)
def test_lent_arrays_that_cannot_be_used(host, changes, complaint):
    with pytest.raises(ti.AdccError, match=complaint):
        double(Lent(noise(4), 1, **changes), np.zeros(4))


def test_memory_crosses_between_archs_only_where_it_is_safe(host):
    on_device, lent = ti.ndarray(float, 3), Lent(noise(3), 1)
    ti.init(ti.cpu, default_fp=ti.f64)
    on_host = ti.ndarray(float, 3)
    on_host.fill(1)
    for array in (on_device, lent):
        with pytest.raises(ti.AdccError, match="in a GPU's memory, but"):
            double(array, on_host)
    ti.init(ti.cuda)
    double(on_host, on_device)
    double(on_device, on_host)
    close(on_host, [4, 4, 4])


@pytest.mark.gpu
def test_cupy_arrays_on_their_own_stream(real_gpu):
    import cupy

    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.arange(1_000_000.0)
        y = cupy.zeros_like(x)
        double(x, y)
        close((y + 1).get(), 2 * np.arange(1_000_000.0) + 1)


@pytest.mark.gpu
def test_cuda_tensors_get_gradients(real_gpu):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    loss = field(0.0)

    @ti.kernel
    def energy(x: ti.types.ndarray()):
        for i in x:
            loss[None] += x[i] ** 2

    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.tensor(noise(100_000), device="cuda", requires_grad=True)
        with ti.ad.Tape(loss):
            energy(x)
        close(x.grad.cpu().numpy(), 2 * noise(100_000))
