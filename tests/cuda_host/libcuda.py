"""Python's side of `libcuda.cpp`."""

import collections
import ctypes
import re

from tests.cuda_host import toolchain

LAUNCH, CLEAR, COPY, ORDER = range(4)
_COUNTS = "launches", "driver calls", "graphs made", "graphs alive", "graph launches"


class Function:
    """`ptr` is the address of the size of its argument."""

    def __init__(self, text, name):
        self.name, self.text, self.entry = name, text, None
        self._size = ctypes.c_uint64(int(re.search(r"static_assert\(sizeof\(\w+\) == (\d+)", text)[1]))
        self.ptr = ctypes.addressof(self._size)


class LibCuda:
    """Each has a log of its own."""

    def __init__(self, *, is_dry=False):
        self.library = toolchain.new_libcuda()
        self.library.fake_take.restype = ctypes.c_uint64
        self.variable("fake_is_dry").value = is_dry

    def variable(self, name):
        return ctypes.c_uint64.in_dll(self.library, name)

    @property
    def counts(self):
        return collections.Counter(
            dict(zip(_COUNTS, (ctypes.c_uint64 * 5).in_dll(self.library, "fake_counts"), strict=True))
        )

    def take(self):
        """Each record since the last call: its kind, its stream, three words, and the bytes after those."""
        start = ctypes.c_void_p()
        size = self.library.fake_take(ctypes.byref(start))
        data = memoryview(ctypes.string_at(start, 8 * size))
        words, at, records = data.cast("Q"), 0, []
        while at < len(words):
            end = at + words[at]
            records.append(
                (
                    words[at + 1],
                    words[at + 2],
                    words[at + 3 : min(at + 6, end)].tolist(),
                    bytes(data[8 * at + 48 : 8 * end]),
                )
            )
            at = end
        return records
