"""Where memory is made and kernels run. This class is the CPU; `cuda/backend.py` has the other."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from adcc.compiler.build import Build
from adcc.compiler.passes import Variant
from adcc.parse.trace import error
from adcc.runtime import memory
from adcc.runtime.jit import Executable
from adcc.runtime.native import limits


class Backend:
    on_device = False
    hides_values = False  # whether its work must hold for any values, so that none may decide it

    def zeros(self, dtype: np.dtype, shape: Sequence[int], strides: Sequence[int]) -> memory.Array:
        return memory.host_zeros(dtype, shape, strides)

    def reserve(
        self, dtype: np.dtype, shape: Sequence[int], strides: Sequence[int], rows: Callable[[], int]
    ) -> memory.Array:
        """Zeros, of which only the first `rows()` will have been written at any time."""
        if self.hides_values:
            return self.zeros(dtype, shape, strides)
        return memory.Reserved(
            (self.zeros if self.on_device else memory.untouched_zeros)(dtype, shape, strides), rows
        ).whole()

    def available_memory(self) -> int:
        return limits.available_memory()

    def executable(self, build: Build, variant: Variant) -> Executable:
        return Executable(build.object_code(variant), build.stages, cache=build.pipeline.options.offline_cache)

    def scratch(self, slots: int) -> tuple[Any, int]:
        """Zeroed memory for one launch, and its address."""
        scratch = (ctypes.c_uint64 * slots)()
        return scratch, ctypes.addressof(scratch)

    def scratch_array(self, scratch: Any) -> memory.Array:
        """The slots, without a copy."""
        return np.frombuffer(scratch, np.uint64)

    def scratch_bytes(self, scratch: Any) -> Any:
        """The slots as a buffer that the host can read."""
        return scratch

    def addresses_from_elsewhere(self, storage: memory.Channels) -> Sequence[int]:
        """What a block of arguments holds for a storage that does not lie where this back end works."""
        message = f"`{storage.name or 'the array'}` is in a GPU's memory, but this kernel runs on the CPU"
        raise error("bad-array", message, "copy it to the host, or call `ti.init(arch=ti.cuda)` first")

    def borrow(self, array: Any) -> memory.Array:
        """Another library's GPU array, without a copy. Raises ValueError with the reason if it cannot be used."""
        raise ValueError("it is in a GPU's memory, but kernels run on the CPU")

    def holding(self, *, is_firm: bool) -> AbstractContextManager[None]:
        """Around launches that may be sent in batches. If it `is_firm`, no other library is called among them."""
        return nullcontext()

    def give_back(self) -> None:
        """Lets other libraries have the memory that dead fields had."""

    def synchronise(self) -> None:
        """Waits for all launches, and raises what went wrong in them."""
