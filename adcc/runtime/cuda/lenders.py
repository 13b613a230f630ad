"""Other libraries' arrays: the streams on which those work, and keeping an array until the GPU has done with it."""

import weakref
from collections import Counter, deque
from collections.abc import Callable

from adcc.runtime.cuda.driver import Driver


class Loan:
    """For as long as it lives, adcc may use the array."""


class Lenders:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._open: Counter[int] = Counter()  # loans, by stream
        self._ended: deque[tuple[int, object]] = deque()
        self._in_use: deque[tuple[Callable[[], bool], object]] = deque()

    @property
    def streams(self) -> list[int]:
        return list(self._open)

    @property
    def has_news(self) -> bool:
        return bool(self._ended or self._in_use)

    def borrow(self, stream: int, kept: object) -> Loan:
        loan = Loan()
        self._open[stream] += 1
        weakref.finalize(loan, self._ended.append, (stream, kept)).atexit = False
        return loan

    def settle(self, stream: int, flush: Callable[[], None]) -> None:
        """Lets go of the arrays whose loans have ended, once our stream has come past their last use."""
        if ended := [self._ended.popleft() for _ in range(len(self._ended))]:
            self._in_use.append((lambda: False, ended))  # in case a Ctrl-C comes now
            self._open -= Counter(theirs for theirs, _ in ended)
            flush()
            self._in_use[-1] = self._driver.mark(stream), ended
        while self._in_use and self._in_use[0][0]():
            self._in_use.popleft()
