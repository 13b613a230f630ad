"""One variant of a kernel, loaded on the GPU. The runtime calls it just as it calls the CPU's machine code."""

from __future__ import annotations

import ctypes
import functools
import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

from adcc.emit.abi import CHANNELS, FAILED, SLOT, Layout, slot_format
from adcc.emit.cuda.module import emit_cuda, sum_bytes
from adcc.emit.cuda.names import identifier
from adcc.ir.effects import WRITES
from adcc.ir.messages import LOOSE_AT_A_TIE, deliver
from adcc.ir.nodes import Const, Role, Value
from adcc.ir.ops import evaluate
from adcc.ir.rewrite import pure_ancestors
from adcc.offload.cuda.tasks import LONG_FOR_ONE_THREAD, DeviceKernel, Task, on_one_thread
from adcc.runtime import memory
from adcc.runtime.config import settings
from adcc.runtime.cuda.device import Device
from adcc.runtime.reports import deferred, is_silenced

_ON_THE_HOST = 1 << 63
_Entry = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)

_module_numbers = itertools.count()
_host_storages: WeakValueDictionary[int, memory.Channels] = WeakValueDictionary()


def host_token(storage: memory.Channels) -> int:
    """Stands in a block of arguments for memory on the host, which each launch copies in and back."""
    _host_storages[id(storage)] = storage
    return _ON_THE_HOST | id(storage)


class DeviceExecutable:
    """`call` only queues the work, unless the kernel prints, judges stored factors or is given memory on the host."""

    def __init__(self, device: Device, kernel: DeviceKernel, direction: str, *, use_cache: bool) -> None:
        self._device, self._kernel, self._layout = device, kernel, Layout(kernel.kernel)
        module = emit_cuda(kernel, f"{identifier(kernel.kernel.name.removesuffix('.grad'))}_{direction}")
        names = list(module.functions.values())
        functions = device.driver.load(module.text, names, use_cache=use_cache) if names else []
        self._functions = dict(zip(module.functions, functions, strict=True))
        self._first_site = next(_module_numbers) << 32
        self._sites = {self._first_site + number: site for number, site in enumerate(module.sites)}
        self._block_bytes = struct.calcsize(self._layout.format)
        self._pack_temporaries = struct.Struct(f"={module.temporaries}Q").pack
        self._no_temporaries = [0] * module.temporaries
        self._first_addresses = struct.Struct("=" + "Q24x" * len(self._layout.fields + self._layout.arrays)).unpack_from
        self._stages = [_Stage(tasks, self._layout) for tasks in kernel.stages]
        self._entries: dict[int | None, Any] = {}

    def call(self, block: bytes) -> int:
        self._run(self._stages, block, is_silenced(block))
        return 0

    @functools.cached_property
    def address(self) -> int:
        return self._entry(None, self._stages)

    def stage_address(self, stage: int) -> int:
        return self._entry(stage, self._stages[stage : stage + 1])

    def _entry(self, key: int | None, stages: Sequence[_Stage]) -> int:
        """A C function, for native replay. No exception can cross that, so one waits in `deferred`."""

        def run(block: int) -> int:
            try:
                self._run(stages, ctypes.string_at(block, self._block_bytes), is_silenced(block))
            except BaseException as error:
                deferred[:] = [error]
                return FAILED
            return 0

        if key not in self._entries:
            self._entries[key] = _Entry(run)
        return ctypes.cast(self._entries[key], ctypes.c_void_p).value or 0

    def _run(self, stages: Sequence[_Stage], block: bytes, is_repeat: bool) -> None:
        device = self._device
        with device.lock:
            device.expect_reports(self, self._sites)
            addresses = self._first_addresses(block)
            uses_host_memory = max(addresses, default=0) >= _ON_THE_HOST
            if uses_host_memory:
                self._run_on_copies(stages, bytearray(block), addresses)
            else:
                self._launch(stages, block)
            device.release_lenders()
            if uses_host_memory or any(stage.waits for stage in stages):
                device.synchronise(prints=not is_repeat)

    def _launch(self, stages: Sequence[_Stage], block: bytes) -> None:
        device = self._device
        for stage in stages:
            grids, sizes = stage.plan(block)
            held = {buffer: device.allocate(size) for buffer, size in sizes.items()}
            for (task, temporaries, has_stack), blocks in zip(stage.tasks, grids, strict=True):
                if not blocks:
                    continue
                for buffer in task.sums:
                    device.clear(held[buffer][1], sizes[buffer])
                if has_stack:
                    device.empty_arena()
                addresses = [held[buffer][1] for buffer in temporaries] + self._no_temporaries[len(temporaries) :]
                arguments = block + self._pack_temporaries(*addresses)
                device.launch(self._functions[task], blocks, task.threads, self._first_site, arguments)

    def _run_on_copies(self, stages: Sequence[_Stage], block: bytearray, addresses: Sequence[int]) -> None:
        device, copies = self._device, []
        for buffer in dict.fromkeys(buffer for stage in stages for buffer in stage.buffers):
            offset = self._layout.offset(buffer)
            token = addresses[offset // (CHANNELS * SLOT)]
            if token >= _ON_THE_HOST:
                array = _host_storages[token - _ON_THE_HOST].channel(buffer.channel)
                size = memory.reach(array.shape, array.strides, array.itemsize) if array.size else 0
                owner, address = device.allocate(size)
                device.upload(address, array.ctypes.data, size)
                struct.pack_into("=Q", block, offset, address)
                copies.append((owner, buffer, array.ctypes.data, address, size))
        self._launch(stages, bytes(block))
        for _, buffer, original, address, size in copies:
            if any(buffer in stage.written for stage in stages):
                device.download(original, address, size)


class _Stage:
    """`plan(block)` gives the number of blocks for each task, and the bytes of each temporary."""

    def __init__(self, tasks: Sequence[Task], layout: Layout) -> None:
        self.tasks = [(task, task.temporaries, task.has_growing_stack) for task in tasks]
        stmts = [stmt for task in tasks for stmt in task.walk()]
        # A valid program can have its derivative refused, and must be able to catch that where it asked for it.
        self.waits = any(stmt.op == "print" or stmt.attr in LOOSE_AT_A_TIE.values() for stmt in stmts)
        self.buffers = [stmt.target for stmt in stmts if stmt.buffer and stmt.buffer.role in (Role.FIELD, Role.ARRAY)]
        self.written = {stmt.buffer for stmt in stmts if stmt.op in WRITES}
        self._sums = {buffer for task in tasks for buffer in task.sums}
        self._temporaries = [buffer for task in tasks for buffer in task.temporaries]
        wanted = [value for task in tasks for value in (task.blocks, task.serial_trips) if value]
        wanted += [extent for buffer in self._temporaries for extent in buffer.shape]
        self._steps = list(dict.fromkeys(step for value in wanted for step in pure_ancestors(value, lambda _: False)))
        used = {*wanted, *(arg for step in self._steps for arg in step.args)}
        self._inputs = [value for value in layout.inputs if value in used]
        self._offsets = [layout.input_offset(value) for value in self._inputs]
        self._plan = functools.lru_cache(maxsize=64)(self._work_out)

    def plan(self, block: bytes) -> tuple[list[int], dict[Any, int]]:
        return self._plan(*[block[offset : offset + SLOT] for offset in self._offsets])

    def _work_out(self, *slots: bytes) -> tuple[list[int], dict[Any, int]]:
        number = self._evaluate(slots)
        for task, _, _ in self.tasks:
            if task.serial_trips and number(task.blocks) and number(task.serial_trips) >= LONG_FOR_ONE_THREAD:
                _warn_of_one_thread(task)
        sizes = {}
        for buffer in self._temporaries:
            sizes[buffer] = sum_bytes(buffer.dtype) if buffer in self._sums else buffer.dtype.numpy.itemsize
            for extent in buffer.shape:
                sizes[buffer] *= number(extent)
        return [number(task.blocks) for task, _, _ in self.tasks], sizes

    def _evaluate(self, slots: Sequence[bytes]) -> Callable[[Value], Any]:
        known = {
            value: struct.unpack(f"={slot_format(value.dtype)}", slot)[0]
            for value, slot in zip(self._inputs, slots, strict=True)
        }

        def number(value: Value) -> Any:
            return value.value if isinstance(value, Const) else known[value]

        for step in self._steps:
            operands = [number(arg) for arg in step.args]
            try:
                known[step.result] = evaluate(step.op, operands, step.args[-1].dtype, step.result.dtype)
            except ZeroDivisionError:
                # The launch reports it, unless a branch avoids it. Until then, device code divides by 1.
                known[step.result] = evaluate(step.op, [operands[0], 1], step.args[-1].dtype, step.result.dtype)
        return number


def _warn_of_one_thread(task: Task) -> None:
    loop = task.serial_loop
    if loop is not None and ("one-thread", loop.span) not in settings.warned:
        settings.warned.add(("one-thread", loop.span))
        deliver(on_one_thread(loop), loop.span, ())
