"""Reads the logs in which device code leaves its errors, warnings and prints."""

import itertools
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from adcc.emit.abi import SLOT, ReportSite
from adcc.emit.cuda.module import END_OF_LOG, FAILURE_SLOTS, NOTE_SLOTS, REPORT_HEADER_SLOTS
from adcc.ir.diagnostics import Diagnostic, warn
from adcc.ir.messages import deliver

HEADER_BYTES = SLOT * REPORT_HEADER_SLOTS
REPORT_BYTES = HEADER_BYTES + SLOT * (FAILURE_SLOTS + NOTE_SLOTS)

_RECORD = struct.Struct("=Qq")


class Record(NamedTuple):
    """`task` is the same for all sites in one device function."""

    task: object
    iteration: int
    site: ReportSite
    numbers: tuple[Any, ...]


class Reports:
    """`read(offset, size)` gives bytes of the device's struct. `sites` gives the task and site of each number."""

    def __init__(self, read: Callable[[int, int], bytes], sites: Callable[[int], tuple[object, ReportSite]]) -> None:
        *_, failures, notes = struct.unpack(f"={REPORT_HEADER_SLOTS}Q", read(0, HEADER_BYTES))
        self._sites = sites
        self._overflowed = notes > NOTE_SLOTS
        self.failures = list(self._records(read(HEADER_BYTES, SLOT * min(failures, FAILURE_SLOTS))))
        self.notes = list(self._records(read(HEADER_BYTES + SLOT * FAILURE_SLOTS, SLOT * min(notes, NOTE_SLOTS))))

    def deliver(self, *, prints: bool) -> None:
        """In the order of the iterations, as on one thread of the CPU."""
        for _, records in itertools.groupby(self.notes, lambda record: record.task):
            for record in sorted(records, key=lambda record: record.iteration):
                if prints or record.site.message.level != "print":
                    deliver(record.site.message, record.site.span, record.numbers)
        if self._overflowed:
            message = f"one launch printed over {SLOT * NOTE_SLOTS >> 20} MiB of values, and the rest were dropped"
            warn(Diagnostic("lost-output", message, self.notes[-1].site.span, "print less in each launch", "warning"))
        if self.failures:
            first = min(self.failures, key=lambda record: record.iteration)
            deliver(first.site.message, first.site.span, first.numbers)

    def _records(self, log: bytes) -> Iterator[Record]:
        offset = 0
        while offset < len(log) and int.from_bytes(log[offset : offset + SLOT], "little") != END_OF_LOG:
            number, iteration = _RECORD.unpack_from(log, offset)
            task, site = self._sites(number)
            yield Record(task, iteration, site, struct.unpack_from(site.format, log, offset + _RECORD.size))
            offset += _RECORD.size + site.size
