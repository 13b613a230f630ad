"""Stands in for `adcc.runtime.cuda.driver.Driver`. As on a GPU, work is only queued until someone waits for it."""

import collections
import ctypes
import functools
import itertools
import threading
import weakref
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_size_t, c_uint, c_ulonglong, c_void_p

from tests.cuda_host import toolchain
from tests.cuda_host.libcuda import CLEAR, COPY, LAUNCH, Function, LibCuda

_ADDRESS_SPACE, _RED_ZONE, _PAGE = 16 << 30, 256, 1 << 16
_LOCK = threading.RLock()


class DeviceFault(Exception):
    """Something that a GPU would crash on, hang on, or get wrong."""


def _one_at_a_time(method):
    """And after all that native code has sent."""

    @functools.wraps(method)
    def locked(*args, **kwargs):
        with _LOCK:
            args[0]._catch_up()
            return method(*args, **kwargs)

    return locked


class _Owner:
    pass


@functools.cache
def _runner():
    runner = toolchain.grid_runner()
    for name, result, *arguments in (
        ("host_start", c_void_p, c_size_t),
        ("host_open_memory", None, c_size_t, c_bool),
        ("host_share_memory", None, c_bool),
        ("host_allocate", None, c_void_p, c_size_t),
        ("host_free", None, c_void_p),
        ("host_is_allocated", c_bool, c_void_p, c_size_t),
        ("host_touched", c_size_t),
        ("host_launch", c_char_p, c_void_p, c_void_p, c_void_p, c_char_p, c_uint, c_uint, c_ulonglong),
    ):
        getattr(runner, name).restype, getattr(runner, name).argtypes = result, arguments
    return runner


class HostDriver:
    """One for each process. `order` is 0 (blocks and threads count up), 1 (down), or a seed that shuffles them."""

    device, context, side_stream, event, dlpack_device = 0, 1, 2**40, 1, (2, 0)

    def __init__(self, order=2, capacity=2 << 30):
        self.order_of_threads, self.capacity = order, capacity
        self._counts, self.libcuda = collections.Counter(), LibCuda()
        self.library, self._functions = self.libcuda.library, weakref.WeakValueDictionary()
        self._released, self._fault = collections.deque(), None
        self.on_one_thread = collections.Counter()  # the most elements that each function has touched so
        self.edit = lambda text: text  # tests plant faults here
        self._runner = _runner()
        self._start = self._runner.host_start(_ADDRESS_SPACE)
        self._used, self._taken, self._free = _RED_ZONE, 0, collections.defaultdict(list)
        self._queue, self._uncompiled = collections.deque(), []
        self._caught_up = None  # the streams that are ordered after the latest work; None for all

    @_one_at_a_time
    def allocate(self, size):
        if size > self.free_bytes():
            raise MemoryError
        room = 1 << (size + _RED_ZONE).bit_length()
        if self._free[room]:
            address = self._free[room].pop()
        else:
            address, self._used = self._start + self._used, self._used + room
        self._taken += size
        self._queue.append((self._runner.host_allocate, address, size))
        owner = _Owner()
        weakref.finalize(owner, self._released.append, (address, size, room)).atexit = False
        return owner, address

    def _catch_up(self):
        """A fault waits for the next wait, as a GPU's does."""
        released = len(self._released)
        for kind, stream, words, arguments in self.libcuda.take():
            try:
                self._follow(kind, stream, words, arguments)
            except DeviceFault as fault:
                self._fault = self._fault or fault
        for _ in range(released):
            address, size, room = self._released.popleft()
            self._queue.append((self._runner.host_free, address))
            self._free[room].append(address)
            self._taken -= size

    def _follow(self, kind, stream, words, arguments):
        if kind == LAUNCH:
            function, blocks, threads = self._functions.get(words[0]), *words[1:]
            if not (function and 0 < blocks < 2**31 and 0 < threads <= 1024):
                raise DeviceFault(f"a launch of {blocks} blocks of {threads} threads, of {function}")
            self._send(stream, self._run, function, arguments, blocks, threads, self.order_of_threads)
        elif kind == CLEAR:
            self._send(stream, self._checked, words[:1], words[2], ctypes.memset, *words[:2])
        elif kind == COPY:
            self._send(stream, self._checked, words[:2], words[2], ctypes.memmove, *words[:2])
        elif self._caught_up is not None and words[0] in self._caught_up:
            self._caught_up.add(stream)

    @property
    def counts(self):
        return self._counts + self.libcuda.counts

    @_one_at_a_time
    def free_bytes(self):
        return self.capacity - self._taken

    def give_back(self):
        pass

    @_one_at_a_time
    def upload(self, destination, source, size, stream):
        self._counts["uploads"] += 1
        contents = ctypes.string_at(source, size)
        self._send(stream, self._checked, [destination], size, ctypes.memmove, destination, contents)

    @_one_at_a_time
    def download(self, destination, source, size, stream):
        self._counts["downloaded bytes"] += size
        self._send(stream, self._checked, [source], size, ctypes.memmove, destination, source)
        self.synchronise(stream)

    @_one_at_a_time
    def load(self, text, names, *, use_cache):
        functions = [Function(text, name) for name in names]
        self._functions |= {function.ptr: function for function in functions}
        self._uncompiled.append((self.edit(text), names, functions))
        return functions

    def mark(self, stream):
        waits = self._counts["waits"]
        return lambda: self._counts["waits"] > waits

    @_one_at_a_time
    def synchronise(self, stream):
        self._send(stream, int)
        self._counts["waits"] += 1
        self._run_all()
        self._caught_up = None

    @contextmanager
    def sharing_memory(self):
        """For CPU libraries that pose as a GPU's: work runs as soon as it is sent, and all memory is open to both."""

        @ctypes.CFUNCTYPE(None)
        def run():
            with _LOCK:
                self._catch_up()
                try:
                    self._run_all()
                except DeviceFault as fault:
                    self._fault = fault

        hook = self.libcuda.variable("fake_after_sending")
        self._runner.host_share_memory(True)
        hook.value, self.dlpack_device = ctypes.cast(run, c_void_p).value, (1, 0)
        try:
            yield
        finally:
            hook.value = 0
            del self.dlpack_device
            self._runner.host_share_memory(False)

    def _run_all(self):
        used = -(-self._used // _PAGE) * _PAGE
        self._runner.host_open_memory(used, True)
        try:
            if self._fault:
                fault, self._fault = self._fault, None
                raise fault
            self._compile()
            while self._queue:
                action, *arguments = self._queue.popleft()
                action(*arguments)
        except Exception:
            # After a fault only allocations go on, so that the next test can use the driver.
            self._queue = collections.deque(w for w in list(self._queue) if w[0] not in (self._run, self._checked))
            raise
        finally:
            self._runner.host_open_memory(used, False)

    @_one_at_a_time
    def sees_results(self, stream):
        return self._caught_up is None or stream in self._caught_up

    def device_of(self, address):
        return 0 if self._start <= address < self._start + self._used or self.dlpack_device[0] == 1 else -1

    def _send(self, stream, *work):
        if self._caught_up is not None and stream not in self._caught_up:
            raise DeviceFault(f"stream {stream} is not ordered after the work before it")
        self._caught_up = {stream}
        self._queue.append(work)

    def _compile(self):
        waiting, self._uncompiled = self._uncompiled, []
        for _, alike in itertools.groupby(waiting, lambda module: toolchain.prelude_of(module[0])):
            modules = list(alike)
            built = toolchain.compile_together([module[:2] for module in modules])
            for (_, _, functions), entries in zip(modules, built, strict=True):
                for function, entry in zip(functions, entries, strict=True):
                    function.entry = entry

    def _checked(self, addresses, size, action, *arguments):
        if not all(self._runner.host_is_allocated(address, size) for address in addresses):
            raise DeviceFault("a copy reaches unallocated memory")
        action(*arguments, size)

    def _run(self, function, arguments, blocks, threads, order):
        if fault := self._runner.host_launch(*function.entry, arguments, blocks, threads, order):
            raise DeviceFault(fault.decode())
        if blocks * threads == 1:
            self.on_one_thread[function.name] = max(self.on_one_thread[function.name], self._runner.host_touched())
