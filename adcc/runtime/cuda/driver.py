"""All that adcc asks of CuPy: allocate, upload, download, load and wait. Addresses and streams are integers."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from adcc.compiler import nvrtc
from adcc.ir.diagnostics import AdccError, Diagnostic, KernelError
from adcc.parse.trace import caller_span
from adcc.runtime.cuda import dlpack


class Driver:
    """Works on the device that was current when it was made. Nothing waits but `download` and `synchronise`.

    `queue.py` calls the CUDA driver's `library` itself, in the `context`, with a `side_stream` and an `event`.
    """

    def __init__(self) -> None:
        self.library = _libcuda()  # much quicker than importing CuPy to find that there is none
        self._cuda = _cupy().cuda
        self._runtime = self._cuda.runtime
        self._failures = self._runtime.CUDARuntimeError, self._cuda.driver.CUDADriverError
        try:
            device = self._cuda.Device(self._runtime.getDevice())
            self.device, self._sm = device.id, int(device.compute_capability)
            self._kept = self._cuda.Stream(non_blocking=True), self._cuda.Event(disable_timing=True)
        except self._failures as failure:
            raise no_device(f"CUDA cannot start ({failure})", "check `nvidia-smi` and CUDA_VISIBLE_DEVICES") from None
        nvrtc.check_architecture(self._sm)
        self.side_stream, self.event = (thing.ptr for thing in self._kept)
        # CuPy's own pool would hand a freed block to work on a stream that is not ordered after ours.
        self._pool = self._cuda.MemoryPool()
        handle, context = ctypes.c_int(), ctypes.c_void_p()
        if code := self.library.cuDeviceGet(ctypes.byref(handle), self.device):
            raise self.failure(code)
        if code := self.library.cuDevicePrimaryCtxRetain(ctypes.byref(context), handle):
            raise self.failure(code)
        self.context, self.dlpack_device = context.value or 0, (dlpack.CUDA, self.device)

    def allocate(self, size: int) -> tuple[object, int]:
        """What keeps the memory alive, and its address. Raises MemoryError."""
        with self._working():
            pointer = self._pool.malloc(size)
        return pointer, pointer.ptr

    def free_bytes(self) -> int:
        with self._working():
            return self._runtime.memGetInfo()[0] + self._pool.free_bytes()

    def give_back(self) -> None:
        """Lets other libraries have the memory that is not in use."""
        with self._working():
            self._pool.free_all_blocks()

    def upload(self, destination: int, source: int, size: int, stream: int) -> None:
        """CUDA has taken the contents of pageable memory by the time this returns."""
        with self._working():
            self._runtime.memcpyAsync(destination, source, size, self._runtime.memcpyHostToDevice, stream)

    def download(self, destination: int, source: int, size: int, stream: int) -> None:
        with self._working():
            self._runtime.memcpyAsync(destination, source, size, self._runtime.memcpyDeviceToHost, stream)
        self.synchronise(stream)

    def load(self, text: str, names: Sequence[str], *, use_cache: bool) -> list[Any]:
        """Each function has a `ptr`, and keeps its module alive. `RawModule` would flush subnormal numbers to zero."""
        code = nvrtc.cubin(text, self._sm, use_cache=use_cache)
        with self._working():
            module = self._cuda.Module()
            module.load(code)
            return [module.get_function(name) for name in names]

    def mark(self, stream: int) -> Callable[[], bool]:
        """Tells whether the stream has come past all that it has been sent so far."""
        with self._working():
            event = self._cuda.Event(disable_timing=True)
            self._runtime.eventRecord(event.ptr, stream)
        return lambda: event.done

    def synchronise(self, stream: int) -> None:
        with self._working():
            self._runtime.streamSynchronize(stream)

    def device_of(self, address: int) -> int:
        with self._working():
            return self._runtime.pointerGetAttributes(address).device

    def failure(self, code: int) -> KernelError:
        """For what a function of the `library` returned."""
        text = ctypes.c_char_p()
        self.library.cuGetErrorString(ctypes.c_int(code), ctypes.byref(text))
        return _fault(f"{(text.value or b'unknown error').decode()} (error {code})")

    @contextmanager
    def _working(self) -> Iterator[None]:
        """The current device belongs to the thread, and so to the caller."""
        try:
            if (theirs := self._runtime.getDevice()) != self.device:
                self._runtime.setDevice(self.device)
            try:
                yield
            finally:
                if theirs != self.device:
                    self._runtime.setDevice(theirs)
        except self._failures as failure:
            raise _fault(failure) from None


def no_device(reason: str, remedy: str) -> AdccError:
    return AdccError(Diagnostic("no-gpu", reason, None, remedy))


def _fault(reason: object) -> KernelError:
    remedy = (
        "check the GPU's free memory and its driver with `nvidia-smi`; after a fault, only a new process can use it"
    )
    return KernelError(Diagnostic("cuda", f"the GPU failed, at or before this line: {reason}", caller_span(), remedy))


def _libcuda() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        remedy = "run on a machine with an NVIDIA GPU, or use the CPU; `adcc compile --arch cuda` needs no GPU"
        raise no_device("this machine has no NVIDIA driver", remedy) from None


def _cupy() -> Any:
    try:
        import cupy
    except ImportError:
        raise no_device("CuPy is not installed", nvrtc.INSTALL) from None
    return cupy
