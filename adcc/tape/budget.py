"""How much memory a tape may hold."""

import math

from adcc.ir.diagnostics import AdccError
from adcc.parse.trace import error
from adcc.runtime.arch import backend_for
from adcc.runtime.config import settings
from adcc.tape.watch import Meter

PLAIN_SHARE = 8  # of a given limit, one part in this many is spent before checkpointing starts
_NEGLIGIBLE = 32 << 20


class Budget:
    """Without a `limit`, half of the memory that is available stands in for one, and is never an error."""

    def __init__(self, limit: int | None) -> None:
        self.is_strict = limit is not None
        self.limit = limit or 0
        self._mark: float = _NEGLIGIBLE if limit is None else limit // PLAIN_SHARE
        self._review = math.inf
        self.meter = Meter(self._mark, math.inf if limit is None else limit)

    def review_at(self, size: float) -> None:
        """The meter will also be high past this size, unless there is a limit."""
        self._review = math.inf if self.is_strict or self._mark == math.inf else size
        self.meter.set_mark(min(self._mark, self._review))

    def close(self) -> None:
        """The meter will never be high again."""
        self._mark = math.inf
        self.review_at(math.inf)

    def calls_for_checkpoints(self) -> bool:
        """Ask when the meter is high."""
        if self.meter.bytes > self._mark and not (self.is_strict or self.limit):
            self.limit = (backend_for(settings.options.arch).available_memory() + self.meter.bytes) // 2
            self._mark = self.limit // 2
            self.review_at(self._review)
        return self.meter.bytes > self._mark

    def too_small(self, least: int) -> AdccError:
        message = f"memory_limit is {self.limit} bytes, but this tape needs at least {least} bytes"
        remedy = f'pass memory_limit="{_rounded_up(least)}" or more; a higher limit recomputes less'
        return error("memory-limit", message, remedy)


def _rounded_up(size: int) -> str:
    unit, name = (2**20, "MB") if size >= 2**23 else (2**10, "KB")
    return f"{math.ceil(size / unit)}{name}"
