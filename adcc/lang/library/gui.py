"""`ti.GUI` without a window. It draws nothing, and after a few frames acts as if the user had pressed Escape."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from adcc.ir.diagnostics import Diagnostic, warn
from adcc.parse.trace import caller_span

_FRAMES = 5
_POLLS = 10_000  # ends a loop that waits for input without showing a frame
_told: set[str] = set()


def say_headless() -> None:
    if not _told:
        _told.add("headless")
        message = f"adcc has no windows: nothing is drawn or saved, and `ti.GUI` reports Escape after {_FRAMES} frames"
        warn(Diagnostic("headless", message, caller_span(), "plot `to_numpy()` to see the results", "warning"))


def rgb_to_hex(c: Any) -> Any:
    """0xRRGGBB from red, green and blue between 0 and 1, which may be arrays."""
    red, green, blue = (np.clip(np.asarray(c[k]) * 255, 0, 255).astype(np.int32) for k in range(3))
    return red << 16 | green << 8 | blue


def hex_to_rgb(color: Any) -> tuple[Any, ...]:
    return tuple([(color >> shift & 255) / 255 for shift in (16, 8, 0)])


class _EventType(enum.Enum):
    Move = 0
    Press = 1
    Release = 2


class Keys:
    SHIFT, CTRL, ALT, ESCAPE, RETURN, TAB = "Shift", "Control", "Alt", "Escape", "Return", "Tab"
    BACKSPACE, SPACE, CAPSLOCK = "BackSpace", " ", "Caps_Lock"
    UP, DOWN, LEFT, RIGHT = "Up", "Down", "Left", "Right"
    LMB, MMB, RMB, WHEEL, MOVE, EXIT = "LMB", "MMB", "RMB", "Wheel", "Motion", "WMClose"
    MOTION, PRESS, RELEASE = _EventType


class GUI(Keys):
    """A window that is never opened."""

    @dataclass
    class Event:
        key: str = Keys.ESCAPE
        type: _EventType = Keys.PRESS
        pos: tuple[float, float] = (0.5, 0.5)
        delta: tuple[int, int] = (0, 0)
        modifier: list[str] = field(default_factory=list)

    class EventFilter:
        """Matches any of the given keys, types and (type, key) pairs."""

        def __init__(self, *e_filter: Any) -> None:
            self._wanted = [tuple(one) if isinstance(one, list) else one for one in e_filter]

        def match(self, e: GUI.Event) -> bool:
            return any(one in self._wanted for one in (e.key, e.type, (e.type, e.key)))

    @dataclass
    class WidgetValue:
        value: float = 0.0

    def __init__(
        self,
        name: str = "Taichi",
        res: Any = 512,
        background_color: int = 0,
        show_gui: bool = True,
        fullscreen: bool = False,
        fast_gui: bool = False,
    ) -> None:
        say_headless()
        self.name, self.background_color, self.fast_gui = name, background_color, fast_gui
        self.res = tuple(res) if np.iterable(res) else (res, res)
        self.img = np.zeros((*self.res, 4), np.float32)
        self.event: GUI.Event | None = None
        self.key_pressed: set[str] = set()
        self.fps_limit: float | None = 60
        self.frame = 0
        self._polls = 0
        self._closed = False
        self._reported: set[str] = set()  # in this frame

    def __enter__(self) -> GUI:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed = True

    def show(self, file: Any = None) -> None:
        """Ends a frame."""
        self.frame += 1
        self._polls = 0
        self._reported.clear()

    def _is_over(self) -> bool:
        self._polls += 1
        return self.frame >= _FRAMES or self._polls > _POLLS

    @property
    def running(self) -> bool:
        return not (self._closed or self._is_over())

    @running.setter
    def running(self, value: bool) -> None:
        self._closed = not value

    def _pending(self) -> list[GUI.Event]:
        keys = (self.ESCAPE, self.EXIT) if self._is_over() else ()
        return [self.Event(key) for key in keys if key not in self._reported]

    def has_key_event(self) -> bool:
        return bool(self._pending())

    def get_key_event(self) -> GUI.Event:
        """The next event. It would wait for one, so it gives Escape at once."""
        event = (self._pending() or [self.Event()])[0]
        self._reported.add(event.key)
        self.key_pressed.add(event.key)
        return event

    def get_events(self, *e_filter: Any) -> Iterator[GUI.Event]:
        """Takes the waiting events, and gives those that pass the filter."""
        wanted = self.EventFilter(*e_filter)
        while self.has_key_event():
            event = self.get_key_event()
            if not e_filter or wanted.match(event):
                yield event

    def get_event(self, *e_filter: Any) -> bool:
        """Whether a waiting event passes the filter. If so, `event` holds it."""
        for event in self.get_events(*e_filter):
            self.event = event
            return True
        return False

    def is_pressed(self, *keys: str) -> bool:
        return self.ESCAPE in keys and self._is_over()

    def get_cursor_pos(self) -> tuple[float, float]:
        return self.Event.pos

    def get_image(self) -> np.ndarray:
        """The background colour, as red, green, blue and alpha."""
        self.img[...] = (*hex_to_rgb(self.background_color), 1)
        return self.img

    def slider(self, text: str, minimum: float, maximum: float, step: float = 1) -> GUI.WidgetValue:
        return self.WidgetValue(minimum)

    def label(self, text: str) -> GUI.WidgetValue:
        return self.WidgetValue()

    def button(self, text: str, event_name: str | None = None) -> str:
        """The key of the event that a click would send."""
        return event_name or f"WidgetButton_{text}"

    def _draw(self, *args: Any, **kwargs: Any) -> None:
        """Draws nothing."""

    arrow = arrow_field = arrows = circle = circles = clear = contour = line = lines = point_field = _draw
    rect = set_image = text = triangle = triangles = vector_field = _draw
