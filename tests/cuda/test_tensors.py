"""PyTorch and JAX beside adcc on one GPU. On the stand-in, their CPU builds pose as its users."""

import gc
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

import adcc as ti
from adcc.runtime.cuda import dlpack
from tests.support import close, field, noise

N = 600  # a field is far larger than the reports that each wait reads


@contextmanager
def on_the_gpu_alone(driver, uploads=0):
    if not hasattr(driver, "counts"):
        yield
        return
    before = driver.counts
    yield
    used = driver.counts - before
    assert (used["uploads"], used["downloaded bytes"] < 4 * N) == (uploads, True)


@pytest.fixture(params=["host", pytest.param("real_gpu", marks=pytest.mark.gpu)])
def with_torch(request, monkeypatch):
    torch, driver = pytest.importorskip("torch"), request.getfixturevalue(request.param)
    if request.param == "real_gpu":
        if not torch.cuda.is_available():
            pytest.skip("this PyTorch has no CUDA")
        with torch.cuda.stream(torch.cuda.Stream()):
            yield torch, driver
        return
    to = torch.Tensor.to

    def interface(tensor):
        return tensor.numpy().__array_interface__

    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.Tensor, "__cuda_array_interface__", property(interface))
    monkeypatch.setattr(torch.Tensor, "to", lambda t, *a, **k: t if a == ("cuda",) else to(t, *a, **k), raising=False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device=None: SimpleNamespace(cuda_stream=7))
    with driver.sharing_memory():
        yield torch, driver
        gc.collect()
        ti.reset()


def numbers(tensor):
    return tensor.detach().cpu().numpy()


def test_fields_and_tensors_trade_values(with_torch):
    torch, driver = with_torch
    x, n, one = ti.Vector.field(2, float, N, needs_grad=True), ti.field(int, N), ti.field(float, ())
    given = torch.tensor(noise(2, N), dtype=torch.float32).to("cuda").T
    with on_the_gpu_alone(driver):
        x.from_torch(given)
        x.grad.from_torch(2 * given)
        n.from_torch(10 * given[:, 0])
        one.from_torch(given.sum())
        first = x.to_torch("cuda")
        x.fill(0)
        got = [first, x.grad.to_torch("cuda"), n.to_torch("cuda"), one.to_torch("cuda")]
    for tensor, expected in zip(got, (given, 2 * given, (10 * given[:, 0]).int(), given.sum()), strict=True):
        np.testing.assert_array_equal(numbers(tensor), numbers(expected))


@pytest.mark.parametrize("memory_limit", [None, 200_000])
def test_a_network_inside_a_tape(with_torch, memory_limit):
    torch, driver = with_torch
    x, push, loss = field(noise(N)), field(np.zeros(N)), field(0.0)
    weights = torch.tensor(noise(N, seed=1)).to("cuda").requires_grad_()

    @ti.kernel
    def step():
        for i in x:
            x[i] = ti.sin(x[i]) + push[i] ** 2

    @ti.kernel
    def measure():
        for i in x:
            loss[None] += x[i] ** 2

    with on_the_gpu_alone(driver), ti.ad.Tape(loss, parameters=[weights], memory_limit=memory_limit):
        for _ in range(12):
            push.from_torch(torch.tanh(weights * x.to_torch("cuda").flip(0)))
            step()
        measure()
    start, same = (torch.tensor(noise(N, seed=seed), requires_grad=True) for seed in range(2))
    state = start
    for _ in range(12):
        state = state.sin() + torch.tanh(same * state.flip(0)) ** 2
    (state**2).sum().backward()
    close(x.grad, start.grad.numpy())
    close(numbers(weights.grad), same.grad.numpy())


def test_a_hand_made_chain_replays_what_a_tensor_held(with_torch):
    torch, _ = with_torch
    x, y = field(np.zeros(N)), field(np.zeros(N))

    @ti.kernel
    def square():
        for i in x:
            y[i] += x[i] ** 2

    tensor = torch.zeros(N, dtype=torch.float64).to("cuda")
    square()
    for value in (1, 3):
        x.from_torch(tensor.fill_(value))
        square()
    y.grad.fill(1)
    for value in (3, 1):
        x.grad.fill(0)
        square.grad()
        close(x.grad, np.full(N, 2.0 * value))


def simulation():
    x, y = field(np.zeros(N)), field(np.zeros(N))

    @ti.kernel
    def run():
        for i in x:
            y[i] = ti.sin(x[i]) * x[N - 1 - i]

    return run, x, y


@ti.kernel
def on_arrays(x: ti.types.ndarray(), y: ti.types.ndarray()):
    for i in x:
        y[i] = ti.sin(x[i]) * x[N - 1 - i]


@pytest.mark.parametrize("kind", ["fields", "arrays"])
def test_to_torch_to_second_order(with_torch, kind):
    torch, driver = with_torch
    bridged = ti.to_torch(*simulation()) if kind == "fields" else ti.to_torch(on_arrays, outputs="y")

    def derivatives(function):
        x = torch.tensor(noise(N)).to("cuda").requires_grad_()
        y = function(x)
        (slope,) = torch.autograd.grad((y**2).sum(), x, create_graph=True)
        return y, slope, *torch.autograd.grad(slope.sum(), x)

    with on_the_gpu_alone(driver):
        got = derivatives(bridged if kind == "fields" else lambda x: bridged(x, torch.zeros_like(x)))
    for tensor, expected in zip(got, derivatives(lambda x: x.sin() * x.flip(0)), strict=True):
        close(numbers(tensor), numbers(expected))


@pytest.fixture(params=["host", pytest.param("real_gpu", marks=pytest.mark.gpu)])
def with_jax(request, monkeypatch):
    jax, driver = pytest.importorskip("jax"), request.getfixturevalue(request.param)
    from adcc.interop import jax_dispatch

    with jax.enable_x64(True):
        if request.param == "real_gpu":
            if jax.default_backend() != "gpu":
                pytest.skip("this JAX has no GPU")
            yield jax, driver
            return
        monkeypatch.setattr(jax_dispatch, "_shares_a_gpu", lambda: True)
        monkeypatch.setattr(jax_dispatch, "_stream_of", lambda context: 7)
        with driver.sharing_memory():
            yield jax, driver
            gc.collect()
            ti.reset()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_to_jax(with_jax, is_compiled):
    jax, driver = with_jax
    bridged, x = ti.to_jax(*simulation()), jax.numpy.asarray(noise(N))
    differentiate = jax.value_and_grad(lambda x: (bridged(x) ** 2).sum())
    with on_the_gpu_alone(driver, uploads=int(is_compiled)):  # the call's digest
        got = (jax.jit(differentiate) if is_compiled else differentiate)(x)
    expected = jax.value_and_grad(lambda x: ((jax.numpy.sin(x) * x[::-1]) ** 2).sum())(x)
    for array, wanted in zip(got, expected, strict=True):
        close(np.array(array), np.array(wanted))


def test_a_digest_tells_contents_apart_but_not_orders_of_threads(gpu):
    values, digests = noise(3, N), []
    x = ti.Vector.field(3, float, N)
    for order, contents in enumerate([values, values, values[::-1], np.nextafter(values, 9)]):
        gpu(order)
        x.from_numpy(contents.T)
        digests.append(x._storage.values.digest())
    assert (digests[0] == digests[1], len(set(digests))) == (True, 3)


def test_an_array_that_only_speaks_dlpack_is_used_in_place(gpu):
    class Lent:
        def __init__(self, array):
            self.array, self.streams = array._storage.values, []

        def __dlpack_device__(self):
            return self.array.__dlpack_device__()

        def __dlpack__(self, stream):
            self.streams.append(stream)
            return self.array.__dlpack__(stream=stream)

    x, y = ti.ndarray(float, N), ti.ndarray(float, N)
    x.from_numpy(noise(N))
    on_arrays(lent := Lent(x), Lent(y))
    close(y, np.sin(noise(N)) * noise(N)[::-1])
    assert (lent.__dlpack_device__()[0], set(lent.streams)) == (dlpack.CUDA, {dlpack.LEGACY_DEFAULT_STREAM})
