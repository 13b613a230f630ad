"""All that adcc asks of CuPy: allocate, copy, load, launch and wait. Addresses and streams are integers."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from adcc.compiler import nvrtc
from adcc.ir.diagnostics import AdccError, Diagnostic, KernelError
from adcc.parse.trace import caller_span


class _Stream(NamedTuple):
    """CuPy's launcher reads only `ptr`."""

    ptr: int


class Driver:
    """Works on the device that was current when it was made. Nothing waits but `download` and `synchronise`."""

    def __init__(self) -> None:
        self._cuda = _cupy().cuda
        self._runtime = self._cuda.runtime
        try:
            device = self._cuda.Device(self._runtime.getDevice())
            self.device, self._sm = device.id, int(device.compute_capability)
        except self._runtime.CUDARuntimeError as failure:
            raise no_device(f"CUDA cannot start ({failure})", "check `nvidia-smi` and CUDA_VISIBLE_DEVICES") from None
        nvrtc.check_architecture(self._sm)
        # CuPy's own pool would hand a freed block to work on a stream that is not ordered after ours.
        self._pool = self._cuda.MemoryPool()
        self._event = self._cuda.Event(disable_timing=True)

    def allocate(self, size: int) -> tuple[object, int]:
        """What keeps the memory alive, and its address. Raises MemoryError."""
        self._select()
        pointer = self._pool.malloc(size)
        return pointer, pointer.ptr

    def free_bytes(self) -> int:
        self._select()
        return self._runtime.memGetInfo()[0] + self._pool.free_bytes()

    def clear(self, address: int, size: int, stream: int) -> None:
        self._select()
        self._runtime.memsetAsync(address, 0, size, stream)

    def copy(self, destination: int, source: int, size: int, stream: int) -> None:
        self._select()
        self._runtime.memcpyAsync(destination, source, size, self._runtime.memcpyDeviceToDevice, stream)

    def upload(self, destination: int, source: int, size: int, stream: int) -> None:
        """CUDA has taken the contents of pageable memory by the time this returns."""
        self._select()
        self._runtime.memcpyAsync(destination, source, size, self._runtime.memcpyHostToDevice, stream)

    def download(self, destination: int, source: int, size: int, stream: int) -> None:
        self._select()
        self._runtime.memcpyAsync(destination, source, size, self._runtime.memcpyDeviceToHost, stream)
        self.synchronise(stream)

    def load(self, text: str, names: Sequence[str], *, use_cache: bool) -> list[Any]:
        """The functions, which keep their module alive. `RawModule` would flush subnormal numbers to zero."""
        self._select()
        module = self._cuda.Module()
        try:
            module.load(nvrtc.cubin(text, self._sm, use_cache=use_cache))
            return [module.get_function(name) for name in names]
        except self._cuda.driver.CUDADriverError as failure:
            raise _refused("load", failure) from None

    def launch(self, function: Any, blocks: int, threads: int, arguments: bytes, stream: int) -> None:
        """CuPy passes a NumPy array of one item by value."""
        self._select()
        try:
            function((blocks,), (threads,), (np.frombuffer(arguments, f"V{len(arguments)}"),), stream=_Stream(stream))
        except self._cuda.driver.CUDADriverError as failure:
            raise _refused("launch", failure) from None

    def order(self, first: int, then: int) -> None:
        """Makes what is later sent to one stream wait for what has been sent to another."""
        self._select()
        self._runtime.eventRecord(self._event.ptr, first)
        self._runtime.streamWaitEvent(then, self._event.ptr)

    def synchronise(self, stream: int) -> None:
        self._select()
        self._runtime.streamSynchronize(stream)

    def device_of(self, address: int) -> int:
        return self._runtime.pointerGetAttributes(address).device

    def _select(self) -> None:
        """The current device belongs to the thread, and other libraries change it."""
        if self._runtime.getDevice() != self.device:
            self._runtime.setDevice(self.device)


def no_device(reason: str, remedy: str) -> AdccError:
    return AdccError(Diagnostic("no-gpu", reason, None, remedy))


def _refused(action: str, failure: Exception) -> KernelError:
    remedy = f"check that the GPU has free memory, and that `nvidia-smi` shows a driver for CUDA {nvrtc.version()}"
    return KernelError(Diagnostic("cuda", f"CUDA cannot {action} a kernel: {failure}", caller_span(), remedy))


def _cupy() -> Any:
    try:
        ctypes.CDLL("libcuda.so.1")  # much quicker than importing CuPy to find out
    except OSError:
        remedy = "run on a machine with an NVIDIA GPU, or use the CPU; `adcc compile --arch cuda` needs no GPU"
        raise no_device("this machine has no NVIDIA driver", remedy) from None
    try:
        import cupy
    except ImportError:
        raise no_device("CuPy is not installed", nvrtc.INSTALL) from None
    return cupy
