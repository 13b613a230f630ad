"""Input, of which there is none: after a few frames, a window acts as if the user had pressed Escape."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from adcc.ir.diagnostics import Diagnostic, warn_once
from adcc.parse.trace import caller_span

FRAMES = 5
_POLLS = 10_000  # ends a loop that waits for input without showing a frame


class EventType(enum.Enum):
    Move = 0
    Press = 1
    Release = 2


class Keys:
    SHIFT, CTRL, ALT, ESCAPE, RETURN, TAB = "Shift", "Control", "Alt", "Escape", "Return", "Tab"
    BACKSPACE, SPACE, CAPSLOCK = "BackSpace", " ", "Caps_Lock"
    UP, DOWN, LEFT, RIGHT = "Up", "Down", "Left", "Right"
    LMB, MMB, RMB, WHEEL, MOVE, EXIT = "LMB", "MMB", "RMB", "Wheel", "Motion", "WMClose"
    MOTION, PRESS, RELEASE = EventType


class Events:
    """What both kinds of window have."""

    @dataclass
    class Event:
        key: str = Keys.ESCAPE
        type: EventType = Keys.PRESS
        pos: tuple[float, float] = (0.5, 0.5)
        delta: tuple[int, int] = (0, 0)
        modifier: list[str] = field(default_factory=list)

    class EventFilter:
        """Matches any of the given keys, types and (type, key) pairs."""

        def __init__(self, *e_filter: Any) -> None:
            self._wanted = [tuple(one) if isinstance(one, list) else one for one in e_filter]

        def match(self, e: Events.Event) -> bool:
            return any(one in self._wanted for one in (e.key, e.type, (e.type, e.key)))

    def __init__(self) -> None:
        self.event: Events.Event | None = None
        self.key_pressed: set[str] = set()
        self.frame = self._polls = 0
        self._is_closed = self._has_told = False
        self._reported: set[str] = set()  # in this frame

    def _next_frame(self) -> None:
        self.frame += 1
        self._polls = 0
        self._reported.clear()

    def _is_over(self) -> bool:
        self._polls += 1
        is_over = self.frame >= FRAMES or self._polls > _POLLS
        if is_over and not self._has_told:
            self._has_told = True
            message = f"adcc has no display, so this window reports Escape after {FRAMES} frames"
            remedy = "for more, loop over a range of frames without asking for events"
            warn_once(Diagnostic("headless", message, caller_span(), remedy, "warning"))
        return is_over

    def close(self) -> None:
        self._is_closed = True

    @property
    def running(self) -> bool:
        return not (self._is_closed or self._is_over())

    @running.setter
    def running(self, value: bool) -> None:
        self._is_closed = not value

    def _pending(self) -> list[Events.Event]:
        keys = (Keys.ESCAPE, Keys.EXIT) if self._is_over() else ()
        return [self.Event(key) for key in keys if key not in self._reported]

    def has_key_event(self) -> bool:
        return bool(self._pending())

    def get_key_event(self) -> Events.Event:
        """The next event. It would wait for one, so it gives Escape at once."""
        event = (self._pending() or [self.Event()])[0]
        self._reported.add(event.key)
        self.key_pressed.add(event.key)
        return event

    def _events(self, *e_filter: Any) -> Iterator[Events.Event]:
        wanted = self.EventFilter(*e_filter)
        while self.has_key_event():
            event = self.get_key_event()
            if not e_filter or wanted.match(event):
                yield event

    def _take_event(self, *e_filter: Any) -> bool:
        for event in self._events(*e_filter):
            self.event = event
            return True
        return False

    def is_pressed(self, *keys: str) -> bool:
        return Keys.ESCAPE in keys and self._is_over()

    def get_cursor_pos(self) -> tuple[float, float]:
        return self.Event.pos
