"""One GPU as adcc uses it. All work forms one sequence, so memory may be reused as soon as its last use is queued."""

import ctypes
import functools
import itertools
import threading
import weakref
from array import array as Words
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from adcc.emit.abi import SLOT, ReportSite
from adcc.emit.cuda.module import support_text
from adcc.ir.diagnostics import Diagnostic, KernelError
from adcc.parse.trace import caller_span
from adcc.runtime import native
from adcc.runtime.config import settings
from adcc.runtime.cuda import dlpack, queue
from adcc.runtime.cuda.driver import Driver
from adcc.runtime.cuda.heap import Heap
from adcc.runtime.cuda.lenders import Lenders, Loan
from adcc.runtime.cuda.moves import move_block
from adcc.runtime.cuda.reports import HEADER_BYTES, REPORT_BYTES, Reports

_LARGEST_ARENA = 8 << 30
_SCRATCH_PAGE = 4 << 10
_SITE_BITS = 32
_API = list(queue.Api.__annotations__)


class OutOfDeviceMemory(KernelError, MemoryError):
    """An allocation that the GPU has no room for."""


@functools.cache
def natives() -> SimpleNamespace:
    """The functions of `queue.py`, and their `addresses`."""
    library, word = native.compiled(*queue.ENTRIES), ctypes.c_int64
    addresses = {entry.__name__: library.address(entry.__name__) for entry in queue.ENTRIES}
    types = {entry.__name__: ctypes.CFUNCTYPE(word, *[word] * entry.__code__.co_argcount) for entry in queue.ENTRIES}
    return SimpleNamespace(addresses=addresses, **{name: types[name](at) for name, at in addresses.items()})


class Device:
    largest_stretch = 4 << 20  # of the memory that a tape takes at once, for many small copies
    least_logged_box = 16 << 20  # a tape copies a smaller one sooner than it can wait to hear of its elements

    def __init__(self, driver: Driver) -> None:
        self.driver, self._lock = driver, threading.RLock()
        self._heap, self._lenders = Heap(driver, self.flush), Lenders(driver)
        self._lender_words, self._stream_owner = Words("q"), object()
        self._module_numbers = itertools.count()
        self._modules: dict[int, tuple[object, Sequence[tuple[object, ReportSite]]]] = {}
        self._dropped_modules: deque[int] = deque()
        self._has_unread = False
        self._workspace: object = None
        self._arena: object = None
        self._page: tuple[object, int, int] = None, 0, 0  # its owner, and what is left of it
        self._api = queue.Api(*[ctypes.cast(driver.library[name], ctypes.c_void_p).value for name in _API])
        self._orders, self._known = (
            Words("q", bytes(SLOT * words)) for words in (queue.ROOM, queue.MOST_KNOWN * queue.KNOWN_WORDS)
        )
        self._mutex = Words("q", bytes(64))  # as PTHREAD_MUTEX_INITIALIZER has it
        self._report_owner, self._reports = driver.allocate(REPORT_BYTES)
        handles = (
            ctypes.addressof(self._api),
            driver.context,
            driver.side_stream,
            driver.event,
            self._mutex.buffer_info()[0],
        )
        self._queue = queue.Queue(*handles, self._orders.buffer_info()[0], self._known.buffer_info()[0], self._reports)
        self.queue = ctypes.addressof(self._queue)
        self._move = native.entry(natives().addresses["move"])
        self._clear(self._reports, HEADER_BYTES)

    # Memory

    def allocate(self, size: int) -> tuple[object, int]:
        """What keeps the memory alive, and its address."""
        with self._lock:
            try:
                return self._heap.allocate(max(size, 1))
            except MemoryError:
                free = self.free_bytes()
        message = f"the GPU has no room for {size / 2**20:,.0f} MiB more: {free / 2**20:,.0f} MiB are free"
        remedy = "use smaller fields or fewer steps on a tape, or free the memory that other libraries hold"
        raise OutOfDeviceMemory(Diagnostic("out-of-memory", message, caller_span(), remedy))

    def scratch(self, size: int) -> tuple[object, int]:
        """A few zeroed words. Many launches share a page, and so its clearing."""
        with self._lock:
            owner, start, stop = self._page
            if start + size > stop:
                owner, start = self.allocate(room := max(size, _SCRATCH_PAGE))
                self._clear(start, room)
                stop = start + room
            self._page = owner, start + size, stop
            return owner, start

    def free_bytes(self) -> int:
        with self._lock:
            return self.driver.free_bytes() + self._heap.spare_bytes

    def make_room(self, size: int, *, for_stacks: bool = False) -> None:
        """For a stage's temporaries. The first one whose stacks grow sets aside a quarter of the free memory."""
        with self._lock:
            now = self._queue
            room = [now.workspace, now.workspace_bytes, now.arena, now.arena_bytes]
            kept = [self._workspace, self._arena]
            if (size := size % 2**64) > now.workspace_bytes:
                room[1] = max(size, now.workspace_bytes * 3 // 2)
                kept[0], room[0] = self.allocate(min(room[1], 2**62))
            if for_stacks and not now.arena:
                room[3] = min(self.free_bytes() // 4, _LARGEST_ARENA)
                kept[1], room[2] = self.allocate(SLOT + room[3])
            natives().set_room(self.queue, *room)
            self._workspace, self._arena = kept

    def give_back(self) -> None:
        """Frees all that only serves to make later work quicker, and leaves the lenders' streams."""
        with self._lock:
            self.synchronise()
            natives().set_room(self.queue, 0, 0, 0, 0)
            natives().forget_graphs(self.queue)
            self._workspace, self._arena, self._page = None, None, (None, 0, 0)
            self._follow(0, None)
            self._heap.shrink(0)
            self.driver.give_back()

    @functools.cached_property
    def mover(self) -> tuple[int, int]:
        """A C function, and the word with which the block that it takes must start. See `moves.py`."""
        text = support_text("prelude.cuh") + support_text("move.cu")
        (self._mover,) = self.driver.load(text, ["adcc_move"], use_cache=settings.options.offline_cache)
        self._queue.mover = self._mover.ptr
        return natives().addresses["move"], self.queue

    def _clear(self, address: int, size: int) -> None:
        self._move(move_block(self.queue, address, 0, 1, [size], [1], [0]))

    def upload(self, destination: int, source: int, size: int) -> None:
        if size:
            with self._lock:
                self.flush()
                self.driver.upload(destination, source, size, self._queue.stream)
                self.flush()  # for the lenders

    def download(self, destination: int, source: int, size: int) -> None:
        """Prints, warns and raises for all launches so far."""
        self._wait(functools.partial(self.driver.download, destination, source, size), prints=True)

    # The queue

    def flush(self) -> None:
        natives().flush(self.queue)

    @contextmanager
    def holding(self, *, is_firm: bool) -> Iterator[None]:
        """This thread's work goes in long batches. If it `is_firm`, no other library may be called meanwhile."""
        thread, now = threading.get_ident(), self._queue
        outer = (thread, now.is_firm) if now.holder == thread else (0, False)
        if not (is_firm or outer[0]):
            self._page = None, 0, 0
            self._settle_loans()
        try:
            natives().hold(self.queue, thread, is_firm)
            yield
        finally:
            natives().hold(self.queue, *outer)

    def borrow(self, array: object, stream: int | None = None, stream_owner: object = None) -> Loan:
        """Goes on in the stream of the array's library, so that its later work sees our results."""
        with self._lock:
            if stream is None:
                stream, stream_owner = self._queue.stream, self._stream_owner
            loan = self._lenders.borrow(stream, (array, stream_owner))
            self._lenders.settle(self._queue.stream, self._join)
            self._follow(stream, stream_owner)
            return loan

    def export(self, array: Any, stream: int | None) -> object:
        """A DLPack capsule, for a library that works on this stream. A negative one asks for no order."""
        with self._lock:
            if stream is None or stream >= 0:
                stream = 0 if stream in (None, dlpack.LEGACY_DEFAULT_STREAM) else stream
                self._follow(stream or 0, self._stream_owner if stream == self.stream else None)
            self.flush()
            return dlpack.capsule_of(array, self._lenders.lend(self.stream, array), self.dlpack_device)

    @property
    def dlpack_device(self) -> tuple[int, int]:
        return self.driver.dlpack_device

    @property
    def stream(self) -> int:
        return self._queue.stream

    def _follow(self, stream: int, owner: object) -> None:
        words = Words("q", self._lenders.streams)
        if words != self._lender_words or stream != self._queue.stream:
            natives().follow(self.queue, stream, *words.buffer_info())
            self._lender_words = words
        self._stream_owner = owner

    def _join(self) -> None:
        self._follow(self.stream, self._stream_owner)
        self.flush()

    def _settle_loans(self) -> None:
        if self._lenders.has_news:
            with self._lock:
                self._lenders.settle(self._queue.stream, self._join)
                self._follow(self._queue.stream, self._stream_owner)

    # Reports

    def register(self, owner: object, functions: object, sites: Sequence[tuple[object, ReportSite]]) -> int:
        """Keeps a module loaded until its owner has died and the device has caught up. Returns its first site."""
        self._modules[number := next(self._module_numbers)] = functions, sites
        weakref.finalize(owner, self._dropped_modules.append, number).atexit = False
        return number << _SITE_BITS

    def synchronise(self, *, prints: bool = True) -> None:
        self._wait(self.driver.synchronise, prints=prints)

    def _wait(self, wait: Callable[[int], None], *, prints: bool) -> None:
        with self._lock:
            now, dropped = self._queue, len(self._dropped_modules)
            self._settle_loans()
            self._has_unread, now.may_report = self._has_unread or now.may_report, False
            self.flush()
            if code := now.error:
                now.error = 0
                raise self.driver.failure(code)
            wait(now.stream)
            self._settle_loans()
            reports = Reports(self._read_reports, self._site) if self._has_unread else None
            self._has_unread = False
            for _ in range(dropped):
                del self._modules[self._dropped_modules.popleft()]
            if reports and (reports.failures or reports.notes):
                self._clear(self._reports, HEADER_BYTES)
                reports.deliver(prints=prints)

    def _site(self, number: int) -> tuple[object, ReportSite]:
        return self._modules[number >> _SITE_BITS][1][number % 2**_SITE_BITS]

    def _read_reports(self, offset: int, size: int) -> bytes:
        contents = ctypes.create_string_buffer(size)
        if size:
            self.driver.download(ctypes.addressof(contents), self._reports + offset, size, self._queue.stream)
        return contents.raw
