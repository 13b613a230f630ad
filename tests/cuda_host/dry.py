"""Stands in for `adcc.runtime.cuda.driver.Driver`, and runs nothing. All that it gives back is zeros."""

import collections
import ctypes

from tests.cuda_host.libcuda import LAUNCH, Function, LibCuda


class DryDriver:
    """With `keeps_log`, `launches` tells what was launched."""

    device, context, side_stream, event, dlpack_device = 0, 1, 2**40, 1, (2, 0)

    def __init__(self, *, keeps_log=False):
        self._libcuda, self._counts, self._next = LibCuda(is_dry=not keeps_log), collections.Counter(), 1 << 30
        self.library, self._functions = self._libcuda.library, {}

    @property
    def counts(self):
        return self._counts + self._libcuda.counts

    def launches(self):
        """The function, blocks and threads of each since the last call."""
        records = self._libcuda.take()
        return [(self._functions[words[0]], *words[1:]) for kind, _, words, _ in records if kind == LAUNCH]

    def allocate(self, size):
        self._counts["allocations"] += 1
        address, self._next = self._next, self._next - (-size // 512) * 512
        return object(), address

    def free_bytes(self):
        return 64 << 30

    def give_back(self):
        pass

    def upload(self, destination, source, size, stream):
        self._counts["uploads"] += 1

    def download(self, destination, source, size, stream):
        ctypes.memset(destination, 0, size)
        self.synchronise(stream)

    def load(self, text, names, *, use_cache):
        functions = [Function(text, name) for name in names]
        self._functions |= {function.ptr: function for function in functions}
        return functions

    def mark(self, stream):
        return lambda: True

    def synchronise(self, stream):
        self._counts["waits"] += 1

    def device_of(self, address):
        return 0
