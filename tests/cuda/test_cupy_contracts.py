"""adcc's real `Driver`, over a CuPy that only keeps books and a CUDA driver that runs nothing."""

import ctypes
import gc
import os
import signal
import threading
import time
import weakref
from types import SimpleNamespace

import pytest

import adcc as ti
from adcc.compiler import nvrtc
from adcc.runtime.arch import backend_for
from adcc.runtime.cuda import driver
from tests.cuda_host.libcuda import ORDER, Function, LibCuda


class RuntimeFailure(RuntimeError):
    pass


class Books:
    def __init__(self):
        self.libcuda, self.next_address = LibCuda(), 1 << 30
        self.device = self.held = self.idle = self.downloaded = self.waits = 0
        self.is_broken, self._seeing = False, set()

    @property
    def sees_results(self):
        """The streams that are ordered after the latest work."""
        for kind, stream, words, _ in self.libcuda.take():
            self._seeing = (
                {stream} if kind != ORDER else self._seeing | ({stream} if words[0] in self._seeing else set())
            )
        return self._seeing

    def cupy(self):
        books = self

        class Block:
            def __init__(self, size):
                assert books.device == 0
                self.size, self.ptr = size, books.next_address
                books.held, books.next_address = books.held + size, books.next_address - (-size // 512) * 512

            def __del__(self):
                books.idle += self.size

        class Module:
            def load(self, code):
                self.get_function = lambda name: Function(code, name)

        class Event:
            ptr = 1

            def __init__(self, disable_timing):
                self._waits = books.waits

            @property
            def done(self):
                return books.waits > self._waits

        def free_all_blocks():
            self.held, self.idle = self.held - self.idle, 0

        def copy(to, source, size, kind, stream):
            if kind == 2:
                ctypes.memset(to, 0, size)
                self.downloaded += size

        def wait(stream):
            if self.is_broken:
                raise RuntimeFailure("cudaErrorLaunchTimeout: the launch timed out and was terminated")
            self.waits += 1

        runtime = SimpleNamespace(
            getDevice=lambda: self.device, setDevice=lambda device: setattr(self, "device", device),
            memGetInfo=lambda: ((64 << 30) - self.held, 64 << 30), memcpyAsync=copy, streamSynchronize=wait,
            memcpyHostToDevice=1, memcpyDeviceToHost=2, eventRecord=lambda event, stream: None,
            pointerGetAttributes=lambda address: SimpleNamespace(device=0), CUDARuntimeError=RuntimeFailure,
        )  # fmt: skip
        pool = SimpleNamespace(malloc=Block, free_bytes=lambda: self.idle, free_all_blocks=free_all_blocks)
        cuda = SimpleNamespace(
            runtime=runtime, MemoryPool=lambda: pool, Module=Module, Event=Event,
            Device=lambda number: SimpleNamespace(id=number, compute_capability="90"),
            Stream=lambda non_blocking: SimpleNamespace(ptr=77), driver=SimpleNamespace(CUDADriverError=OSError),
        )  # fmt: skip
        return SimpleNamespace(cuda=cuda)


@pytest.fixture
def books(needs_gxx, monkeypatch):
    made = Books()
    monkeypatch.setattr(driver, "_cupy", made.cupy)
    monkeypatch.setattr(driver, "_libcuda", lambda: made.libcuda.library)
    monkeypatch.setattr(nvrtc, "cubin", lambda text, sm, use_cache: text)
    monkeypatch.setattr(nvrtc, "check_architecture", lambda sm: None)
    backend_for.cache_clear()
    ti.init(ti.cuda, offline_cache=False)
    yield made
    ti.reset()
    backend_for.cache_clear()


class Lent:
    """With no stream, as JAX exports its arrays."""

    def __init__(self, address, **more):
        self.interface = {"data": (address, False), "shape": (8,), "typestr": "<f4", "version": 3, **more}

    @property
    def __cuda_array_interface__(self):
        return self.interface


def test_reset_gives_memory_back(books):
    ti.field(ti.f32, shape=2**30).fill(0)
    assert books.held > 2**32
    ti.reset()
    assert books.held < 2**24


def test_the_callers_device_is_left_alone(books):
    books.device = 1
    x = ti.field(ti.f32, shape=4)
    x.fill(1)
    x.from_numpy(x.to_numpy())
    assert (books.device, books.libcuda.library.fake_contexts()) == (1, 0)


def test_a_lent_array_outlives_the_queued_launch_and_no_more(books):
    x = ti.field(ti.f32, shape=8)

    @ti.kernel
    def take(a: ti.types.ndarray()):
        for i in a:
            x[i] = a[i]

    take(Lent(1 << 40))
    alive = weakref.ref(array := Lent(1 << 41))
    take(array)
    del array
    take(Lent(1 << 42))
    gc.collect()
    assert alive() is not None
    books.waits += 1  # the GPU catches up, unasked
    take(Lent(1 << 42))
    assert alive() is None


def test_every_lender_is_ordered_after_each_launch_and_the_backward_pass(books):
    x, loss = ti.field(ti.f32, shape=8, needs_grad=True), ti.field(ti.f32, shape=(), needs_grad=True)

    @ti.kernel
    def mix(a: ti.types.ndarray(), b: ti.types.ndarray()):
        for i in a:
            loss[None] += x[i] * a[i] * b[i]

    with ti.ad.Tape(loss):
        before = books.libcuda.counts["launches"]
        mix(Lent(1 << 40, stream=5), Lent(1 << 41, stream=9))
        assert (books.libcuda.counts["launches"] > before, books.sees_results) == (True, {5, 9})
    assert books.sees_results == {5, 9}


def test_a_field_reaches_a_gpu_tensor_without_crossing_to_the_host(books):
    torch = pytest.importorskip("torch")
    x = ti.field(ti.f32, shape=2**20)
    if torch.cuda.is_available():
        pytest.skip("this PyTorch would use the addresses")
    with pytest.raises((AssertionError, RuntimeError), match=r"CUDA|NVIDIA"):
        x.to_torch(device="cuda")
    assert not books.downloaded


def test_a_device_fault_is_an_adcc_error(books):
    x, failure = ti.field(ti.f32, shape=4), books.libcuda.variable("fake_failure")
    books.is_broken = True
    for wait in (ti.sync, x.to_numpy):
        with pytest.raises(ti.AdccError, match=r"test_cupy_contracts.py.*the GPU failed.*timed out"):
            wait()
    books.is_broken, failure.value = False, 719
    x.fill(1)
    failure.value = 0
    with pytest.raises(ti.AdccError, match=r"a planted fault \(error 719\)"):
        ti.sync()


def test_ctrl_c_in_a_backward_pass_is_never_lost(books):
    x, loss = ti.field(ti.f32, shape=(3001, 8), needs_grad=True), ti.field(ti.f32, shape=(), needs_grad=True)
    books.libcuda.variable("fake_is_dry").value = 1

    @ti.kernel
    def step(t: ti.i32):
        for i in range(8):
            x[t + 1, i] = ti.sin(x[t, i])

    def differentiate(then):
        before = books.libcuda.counts["launches"]
        with ti.ad.Tape(loss):
            for t in range(3000):
                step(t)
            then()
        return books.libcuda.counts["launches"] - before

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        launches = differentiate(lambda: None)
        for trial in range(60):
            timer = threading.Timer(trial * 2e-5, os.kill, (os.getpid(), signal.SIGINT))
            with pytest.raises(KeyboardInterrupt):
                differentiate(timer.start)
                timer.join()
                time.sleep(1)
            assert differentiate(lambda: None) == launches
    finally:
        signal.signal(signal.SIGINT, previous)


def test_ctrl_c_at_the_start_of_pythons_part_in_a_launch_is_raised(books, monkeypatch):
    @ti.kernel
    def speak():
        print(1)

    def interrupted(**_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(backend_for("cuda").device, "synchronise", interrupted)
        with pytest.raises(KeyboardInterrupt):
            speak()


def test_memory_that_a_consumer_drops_is_used_again_only_after_its_stream(books):
    values = ti.field(ti.f32, shape=8)._storage.values
    first, second = values.copy(), values.copy()
    address, capsule = first.address, first.__dlpack__(stream=5)
    assert 5 in books.sees_results
    kept = second.__dlpack__(stream=9)
    del first, capsule
    assert values.copy().address != address
    books.libcuda.take()
    ti.sync()
    assert (ORDER, 9, [5], b"") in books.libcuda.take()
    assert (values.copy().address, bool(kept)) == (address, True)
