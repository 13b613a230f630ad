"""The GPU as a back end."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from adcc.compiler.build import Build
from adcc.compiler.passes import Variant
from adcc.emit.abi import CHANNELS, SLOT
from adcc.ir.diagnostics import AdccError
from adcc.runtime import memory
from adcc.runtime.backend import Backend
from adcc.runtime.cuda import dlpack, driver
from adcc.runtime.cuda.arrays import DeviceArray
from adcc.runtime.cuda.device import Device
from adcc.runtime.cuda.executable import DeviceExecutable, host_token


class CudaBackend(Backend):
    on_device = True

    def __init__(self) -> None:
        self.device = Device(driver.Driver())
        atexit.register(self._finish, os.getpid())

    def zeros(self, dtype: np.dtype, shape: Sequence[int], strides: Sequence[int]) -> DeviceArray:
        return DeviceArray.zeros(self.device, dtype, shape, strides)

    def available_memory(self) -> int:
        return self.device.free_bytes()

    def executable(self, build: Build, variant: Variant) -> Any:
        kernel, options = build.pipeline.device_kernel(variant), build.pipeline.options
        name = ("forward" if variant.direction == "forward" else "adjoint") + "_tangent" * (variant.duals is not None)
        return DeviceExecutable(self.device, kernel, name, use_cache=options.offline_cache)

    def scratch(self, slots: int) -> tuple[DeviceArray, int]:
        owner, address = self.device.scratch(SLOT * slots)
        return DeviceArray(self.device, owner, address, np.dtype(np.uint64), (slots,)), address

    def scratch_array(self, scratch: DeviceArray) -> DeviceArray:
        return scratch

    def scratch_bytes(self, scratch: DeviceArray) -> np.ndarray:
        return scratch.download()

    def addresses_from_elsewhere(self, storage: memory.Channels) -> Sequence[int]:
        return [host_token(storage)] * CHANNELS

    def synchronise(self) -> None:
        self.device.synchronise()

    def holding(self, *, is_firm: bool) -> AbstractContextManager[None]:
        return self.device.holding(is_firm=is_firm)

    def give_back(self) -> None:
        gc.collect()  # fields and their kernels refer to each other
        self.device.give_back()

    def borrow(self, array: Any) -> DeviceArray:
        """Later launches are in order with that library's work."""
        if not hasattr(type(array), "__cuda_array_interface__"):
            return self.borrow_by_dlpack(array)
        interface = array.__cuda_array_interface__
        address, is_read_only = interface["data"]
        if interface.get("mask") is not None:
            raise ValueError("it has a mask")
        ours = self.device.driver.device
        if address and (theirs := self.device.driver.device_of(address)) != ours:
            raise ValueError(f"it is on GPU {theirs}, but the fields are on GPU {ours}")
        stream, owner = _stream_of(array, interface)
        loan = self.device.borrow(array, 0 if stream == dlpack.LEGACY_DEFAULT_STREAM else stream, owner)
        layout = np.dtype(interface["typestr"]), interface["shape"], interface.get("strides")
        return DeviceArray(self.device, loan, address, *layout, writeable=not is_read_only)

    def borrow_by_dlpack(self, array: Any, stream: int | None = None) -> DeviceArray:
        """Without the `stream` on which it is being made, its library orders ours after that."""
        device = self.device
        if (theirs := tuple(array.__dlpack_device__())) != device.dlpack_device:
            raise ValueError(f"it is on DLPack's device {theirs}, but the fields are on {device.dlpack_device}")
        needs_order = stream is None and theirs[0] == dlpack.CUDA
        capsule = array.__dlpack__(stream=(device.stream or dlpack.LEGACY_DEFAULT_STREAM) if needs_order else None)
        view = dlpack.view_of(capsule)
        return DeviceArray(
            device, device.borrow(view, stream), memory.address(view), view.dtype, view.shape, view.strides
        )

    def _finish(self, process: int) -> None:
        """An error in a program's last launches would otherwise go unseen."""
        try:
            if os.getpid() == process:
                self.synchronise()
        except AdccError as error:
            print(error, file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(1)  # nothing else sets the status from an exit handler


def _stream_of(array: Any, interface: dict[str, Any]) -> tuple[int | None, object]:
    """The stream on which the array's library is working, and what keeps that stream alive."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and isinstance(array, torch.Tensor):  # its interface names no stream
        stream = torch.cuda.current_stream(array.device)
        return stream.cuda_stream, stream
    is_cupy = cupy is not None and isinstance(array, cupy.ndarray)
    return interface.get("stream"), cupy.cuda.get_current_stream() if cupy and is_cupy else array
