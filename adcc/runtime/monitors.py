"""Lets a profiler see where time and memory go. While none is listed, a launch pays for one test."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, Protocol

Activity = Literal["compile", "forward", "backward", "recompute"]


class Monitor(Protocol):
    def timing(self, activity: Activity, program: Any) -> AbstractContextManager[None]:
        """Around work for a `Program`. Activities nest."""

    def holding(self, owner: object, size: int) -> None:
        """A tape has saved this many bytes, and keeps them for as long as `owner` lives."""


monitors: list[Monitor] = []  # only the last is told


def timing(activity: Activity, program: Any) -> AbstractContextManager[None]:
    return monitors[-1].timing(activity, program) if monitors else nullcontext()
