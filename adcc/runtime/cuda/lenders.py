"""Other libraries' arrays: the streams on which those work, and keeping an array until the GPU has done with it."""

import weakref
from collections import Counter, deque
from collections.abc import Callable

from adcc.runtime.cuda.driver import Driver


class Loan:
    """For as long as it lives, the borrower may use the array."""


class Lenders:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._open: Counter[int] = Counter()  # loans, by stream
        self._ended: deque[tuple[int, object, bool]] = deque()
        self._in_use: deque[tuple[Callable[[], bool], object]] = deque()

    @property
    def streams(self) -> list[int]:
        return list(dict.fromkeys([*self._open, *(stream for stream, _, _ in self._ended.copy())]))

    @property
    def has_news(self) -> bool:
        return bool(self._ended or self._in_use)

    def borrow(self, stream: int, kept: object) -> Loan:
        loan = Loan()
        self._open[stream] += 1
        weakref.finalize(loan, self._ended.append, (stream, kept, True)).atexit = False
        return loan

    def lend(self, stream: int, kept: object) -> Loan:
        """For memory of ours. It is used again only after all that the stream has been sent when the loan ends."""
        loan = Loan()
        weakref.finalize(loan, self._ended.append, (stream, kept, False)).atexit = False
        return loan

    def settle(self, stream: int, join: Callable[[], None]) -> None:
        """Lets go of the arrays whose loans have ended, once our stream has come past their last use.

        `join` sends all work, and orders our stream after the `streams`.
        """
        if ended := list(self._ended.copy()):
            join()
            self._in_use.append((self._driver.mark(stream), ended))
            for _ in ended:
                theirs, _, was_open = self._ended.popleft()
                self._open -= Counter({theirs: was_open})
        while self._in_use and self._in_use[0][0]():
            self._in_use.popleft()
