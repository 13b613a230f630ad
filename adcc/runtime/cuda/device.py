"""One GPU as adcc uses it. All work forms one sequence, so memory may be freed as soon as its last use is queued."""

import ctypes
import itertools
import threading
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from adcc.emit.abi import SLOT, ReportSite
from adcc.emit.cuda.module import LAUNCH, prelude
from adcc.ir.diagnostics import Diagnostic, KernelError
from adcc.offload.cuda.tasks import BLOCK
from adcc.parse.trace import caller_span
from adcc.runtime.config import settings
from adcc.runtime.cuda.driver import Driver
from adcc.runtime.cuda.reports import HEADER_BYTES, REPORT_BYTES, Reports

_LARGEST_ARENA = 8 << 30
_MOST_BLOCKS_FOR_A_MOVE = 1 << 16


class OutOfDeviceMemory(KernelError, MemoryError):
    """An allocation that the GPU has no room for."""


class Device:
    """Hold `lock` over launches that must not have another thread's between them."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.lock = threading.RLock()
        self._stream, self._stream_owner = 0, object()
        self._lenders: dict[int, object] = {}
        self._launch_numbers = itertools.cycle((0, 1))
        self._in_flight: dict[object, Mapping[int, tuple[object, ReportSite]]] = {}
        self._arena: tuple[object, int, int] = None, 0, 0
        self._report_owner, self._reports = self.allocate(REPORT_BYTES)
        self.clear(self._reports, HEADER_BYTES)

    # Memory

    def allocate(self, size: int) -> tuple[object, int]:
        """What keeps the memory alive, and its address."""
        try:
            return self.driver.allocate(max(size, 1))
        except MemoryError:
            free = self.driver.free_bytes()
            message = f"the GPU has no room for {size / 2**20:,.0f} MiB more: {free / 2**20:,.0f} MiB are free"
            remedy = "use smaller fields or fewer steps on a tape, or free the memory that other libraries hold"
            raise OutOfDeviceMemory(Diagnostic("out-of-memory", message, caller_span(), remedy)) from None

    def clear(self, address: int, size: int) -> None:
        if size:
            self.driver.clear(address, size, self._stream)

    def copy(self, destination: int, source: int, size: int) -> None:
        self.driver.copy(destination, source, size, self._stream)

    def upload(self, destination: int, source: int, size: int) -> None:
        if size:
            self.driver.upload(destination, source, size, self._stream)

    def download(self, destination: int, source: int, size: int) -> None:
        if size:
            self.driver.download(destination, source, size, self._stream)

    def move(self, items: int, arguments: bytes) -> None:
        self.driver.launch(
            self._mover, min(-(-items // BLOCK), _MOST_BLOCKS_FOR_A_MOVE), BLOCK, arguments, self._stream
        )

    @cached_property
    def _mover(self) -> Any:
        text = prelude() + Path(__file__).with_name("move.cu").read_text()
        return self.driver.load(text, ["adcc_move"], use_cache=settings.options.offline_cache)[0]

    # Streams

    def follow(self, stream: int, owner: object) -> None:
        """Goes on in the stream of a library that lends an array, so that its later work sees our results."""
        with self.lock:
            if stream != self._stream:
                self.driver.order(self._stream, stream)
            self._stream, self._stream_owner = stream, owner
            self._lenders[stream] = owner

    def release_lenders(self) -> None:
        """After a launch: arrays may have come from several streams, and only the last was followed."""
        while self._lenders:
            stream, _ = self._lenders.popitem()
            if stream != self._stream:
                self.driver.order(self._stream, stream)

    # Launches

    def expect_reports(self, module: object, sites: Mapping[int, tuple[object, ReportSite]]) -> None:
        """Also keeps the module loaded until the device has caught up."""
        self._in_flight[module] = sites

    def launch(self, function: Any, blocks: int, threads: int, first_site: int, arguments: bytes) -> None:
        header = LAUNCH.pack(self._reports, next(self._launch_numbers), first_site, *self._arena[1:])
        self.driver.launch(function, blocks, threads, header + arguments, self._stream)

    def empty_arena(self) -> None:
        """For a launch whose stacks grow. The first such launch sets aside a quarter of the free memory."""
        if self._arena[0] is None:
            size = min(self.driver.free_bytes() // 4, _LARGEST_ARENA)
            self._arena = *self.allocate(SLOT + size), size
        self.clear(self._arena[1], SLOT)

    def synchronise(self, *, prints: bool = True) -> None:
        self.driver.synchronise(self._stream)
        self.deliver_reports(prints=prints)

    def deliver_reports(self, *, prints: bool = True) -> None:
        """Prints, warns and raises for all launches so far. Call it when the device has just caught up."""
        with self.lock:
            sites = {number: site for known in self._in_flight.values() for number, site in known.items()}
            reports = Reports(self._read_reports, sites) if sites else None
            self._in_flight.clear()
            if reports and (reports.failures or reports.notes):
                self.clear(self._reports, HEADER_BYTES)
                reports.deliver(prints=prints)

    def _read_reports(self, offset: int, size: int) -> bytes:
        contents = ctypes.create_string_buffer(size)
        self.download(ctypes.addressof(contents), self._reports + offset, size)
        return contents.raw
