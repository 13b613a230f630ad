"""What a program does off a tape, in a form that can be done again."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from types import FrameType
from typing import Any, NamedTuple

from adcc.chains.calls import reverse
from adcc.check.replay.off_tape import no_context
from adcc.ir.diagnostics import Span
from adcc.ir.nodes import GRAD
from adcc.parse.trace import is_go_between
from adcc.runtime.config import settings
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.tape.access import host_read, host_write
from adcc.tape.context import current
from adcc.tape.recorder import Recorder
from adcc.tape.steps import HostWrite

_DEEPEST = 24

Stack = tuple[Span, ...]  # the program's own lines, innermost first


def program_stack() -> Stack:
    lines: list[Span] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and len(lines) < _DEEPEST:
        if not is_go_between(frame.f_globals.get("__name__")):
            lines.append(Span(frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return tuple(lines)


@dataclass(eq=False)
class Link:
    """One call of a function under `grad_replaced` or `no_grad`, or of its `grad`."""

    again: Callable[[Callable[[], None]], object]
    is_detached: bool


class Roles(NamedTuple):
    """Whose gradients a launch `reads`, `sets` from other numbers and `wipes`. Floats flow from its `sources`."""

    reads: frozenset[Storage]
    sets: frozenset[Storage]
    wipes: frozenset[Storage]
    sources: frozenset[Storage]
    writes: frozenset[Storage]


@dataclass(eq=False, slots=True)
class Event:
    """One of this class itself only marks its link."""

    stack: Stack
    link: Link | None

    @property
    def caller(self) -> Span | None:
        return self.stack[0] if self.stack else None

    def play(self) -> None: ...


@dataclass(eq=False, slots=True)
class Launched(Event):
    """A launch or, if it `is_grad`, a call of `kernel.grad`. `drawn` is where the stream of seeds stood."""

    program: Program
    scalars: Sequence[Any]
    arrays: Sequence[Storage]
    roles: Roles
    drawn: int
    is_grad: bool

    @property
    def key(self) -> tuple[Any, ...]:
        origin = self.program.origin
        return origin.family or self.program, *self.scalars[: origin.explicit]

    def play(self) -> None:
        settings.launches_with_random = self.drawn
        (reverse if self.is_grad else Program.launch)(self.program, self.scalars, self.arrays)


@dataclass(eq=False, slots=True)
class Written(Event):
    """If Python had just read the `old` values, it counts as an addition, as it does for `kernel.grad`."""

    storage: Storage
    channel: int
    index: tuple[int, ...] | None
    value: Any
    old: Any
    is_zero: bool

    def play(self) -> None:
        storage, index, value, context = self.storage, self.index, self.value, current()
        if self.old is None or self.channel:
            host_write(storage, self.channel, index, value)
        elif isinstance(context, Recorder):
            context.record_write(HostWrite(context.use(storage), index, value, None, old=self.old))
        else:
            host_write(storage, 0, index, value + (host_read(storage, 0, index) - self.old))


@dataclass(eq=False, slots=True)
class Looked(Event):
    storage: Storage
    channel: int


@dataclass(eq=False, slots=True)
class Cleared(Event):
    storages: Iterable[Storage]

    def play(self) -> None:
        for storage in list(self.storages):
            if storage.channels[GRAD] is not None and not storage.foreign:
                host_write(storage, GRAD, None, 0)


def play(events: Iterable[Event], before: Callable[[Event], object] = lambda event: None) -> None:
    """In the present context. On a tape, which derives all adjoints itself, only `no_grad` matters of a link."""
    context = current()

    def run(some: Iterable[Event]) -> None:
        for event in some:
            before(event)
            event.play()

    def within_context(some: Iterable[Event]) -> None:
        with context.intercepting() if context else no_context():
            run(some)

    for link, group in groupby(events, lambda event: event.link):
        if link is None or (isinstance(context, Recorder) and not link.is_detached):
            run(group)
        elif isinstance(context, Recorder):
            with context.detached():
                run(group)
        else:
            with no_context():
                link.again(partial(within_context, group))
