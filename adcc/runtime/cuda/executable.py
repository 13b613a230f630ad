"""One variant of a kernel, loaded on the GPU. The runtime calls it just as it calls the CPU's machine code."""

from __future__ import annotations

import ctypes
import functools
import struct
import weakref
from collections.abc import Sequence

from adcc.compiler.toolchain import host_object_code
from adcc.emit.abi import CHANNELS, SLOT, Layout
from adcc.emit.cuda.module import emit_cuda
from adcc.emit.cuda.names import identifier
from adcc.emit.llvm.launchers import SYMBOL, WHOLE, Link, Request, emit_launchers
from adcc.emit.llvm.module import stage_symbol
from adcc.ir.effects import WRITES
from adcc.ir.messages import LOOSE_AT_A_TIE, deliver
from adcc.ir.nodes import Role
from adcc.offload.cuda.plans import plan
from adcc.offload.cuda.tasks import DeviceKernel, Task, on_one_thread
from adcc.runtime import memory, native
from adcc.runtime.cuda.device import Device, natives
from adcc.runtime.linker import Library
from adcc.runtime.reports import deferred, is_silenced, raise_failure, silenced

_ON_THE_HOST = 1 << 63

_host_storages: weakref.WeakValueDictionary[int, memory.Channels] = weakref.WeakValueDictionary()


def host_token(storage: memory.Channels) -> int:
    """Stands in a block of arguments for memory on the host, which each launch copies in and back."""
    _host_storages[id(storage)] = storage
    return _ON_THE_HOST | id(storage)


@functools.lru_cache(maxsize=256)  # many kernels have the same grids and the same size of block
def _object_code(text: str, use_cache: bool) -> bytes:
    return host_object_code(text, cache=use_cache, quick=True)


class DeviceExecutable:
    """`call` only queues the work, unless the kernel prints, judges stored factors or is given memory on the host."""

    uses_threads = False

    def __init__(self, device: Device, kernel: DeviceKernel, direction: str, *, use_cache: bool) -> None:
        self._device, self._kernel, self._layout = device, kernel, Layout(kernel.kernel)
        module = emit_cuda(kernel, f"{identifier(kernel.kernel.name.removesuffix('.grad'))}_{direction}")
        names = list(module.functions.values())
        functions = device.driver.load(module.text, names, use_cache=use_cache) if names else []
        plans, waits = [plan(tasks) for tasks in kernel.stages], [_waits(tasks) for tasks in kernel.stages]
        text = emit_launchers(self._layout, plans, waits, module.temporaries)
        native.use_disk_cache(use_cache)
        native.watch_interrupts()
        self._library = Library(_object_code(text, use_cache), natives().addresses)
        serve = weakref.WeakMethod(self._serve)
        self._python = lambda *request: serve()(*request), deferred  # type: ignore[misc]
        self._links = (ctypes.c_uint64 * (len(Link) + len(names))).from_address(self._library.address("links"))
        first_site = device.register(self, functions, module.sites)
        self._links[:] = [device.queue, id(self._python), first_site, False, *[function.ptr for function in functions]]
        self.address = self._library.address(SYMBOL)
        self.call = native.entry(self.address)

    def stage_address(self, stage: int) -> int:
        return self._library.address(stage_symbol(SYMBOL, stage, len(self._kernel.stages)))

    def _serve(self, request: int, a: int, b: int) -> None:
        if request == Request.COPY:
            self._run_on_copies(a, b)
        elif request == Request.MAKE_ROOM:
            self._device.make_room(a, for_stacks=bool(b))
        elif request == Request.WAIT:
            self._device.synchronise(prints=not is_silenced(a))
        else:
            self._links[Link.HAS_WARNED] = True
            _warn_of_one_thread(list(self._kernel.tasks())[a])

    def _run_on_copies(self, stage: int, given: int) -> None:
        device, layout = self._device, self._layout
        block = bytearray(ctypes.string_at(given, struct.calcsize(layout.format)))
        words = memoryview(block)[: layout.scratch_offset].cast("Q")
        tokens = words.tolist()
        for number in (number for number, token in enumerate(tokens) if token >= _ON_THE_HOST):
            words[number] = 0
        tasks = self._kernel.tasks() if stage == WHOLE else self._kernel.stages[stage]
        uses = [s for task in tasks for s in task.walk() if s.buffer and s.buffer.role in (Role.FIELD, Role.ARRAY)]
        copies = {}
        for buffer in dict.fromkeys(stmt.target for stmt in uses):
            number = layout.offset(buffer) // SLOT
            if (token := tokens[number - number % CHANNELS]) >= _ON_THE_HOST:
                array = _host_storages[token - _ON_THE_HOST].channel(buffer.channel)
                size = memory.reach(array.shape, array.strides, array.itemsize) if array.size else 0
                owner, words[number] = device.allocate(size)
                device.upload(words[number], array.ctypes.data, size)
                copies[buffer] = owner, array.ctypes.data, words[number], size
        on_copies, is_repeat = bytes(block), is_silenced(given)
        with silenced(on_copies, is_repeat):
            if status := native.entry(self.address if stage == WHOLE else self.stage_address(stage))(on_copies):
                raise_failure(status, on_copies)
        try:
            device.synchronise(prints=not is_repeat)
        finally:
            for buffer in copies.keys() & {stmt.target for stmt in uses if stmt.op in WRITES}:
                device.download(*copies[buffer][1:])


def _waits(tasks: Sequence[Task]) -> bool:
    """A valid program can have its derivative refused, and must be able to catch that where it asked for it."""
    return any(stmt.op == "print" or stmt.attr in LOOSE_AT_A_TIE.values() for task in tasks for stmt in task.walk())


def _warn_of_one_thread(task: Task) -> None:
    if (loop := task.serial_loop) is not None:
        deliver(on_one_thread(loop), loop.span, ())
