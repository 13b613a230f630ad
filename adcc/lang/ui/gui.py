"""`ti.GUI`. Positions run from 0 to 1, sizes are in pixels, and colours are 0xRRGGBB."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from adcc.lang.library.images import imwrite
from adcc.lang.ui.colours import hex_to_rgb
from adcc.lang.ui.events import Events, Keys
from adcc.lang.ui.frames import Frame, Painter, recorded, rows

_WHITE = 0xFFFFFF


def _rgb(colours: Any) -> np.ndarray:
    return np.stack(hex_to_rgb(np.ravel(colours).astype(np.int64)), -1)


def _solid(radius: Any) -> np.ndarray:
    """Taichi fades a shape's outermost pixel, so that it looks this much smaller."""
    return np.maximum(np.subtract(radius, 0.5), np.multiply(radius, 0.55))


def _grid(shape: tuple[int, ...], bound: float) -> np.ndarray:
    axes = (np.linspace(bound / n, 1 - bound / n, n) for n in shape[:2])
    return rows(np.stack(np.meshgrid(*axes, indexing="ij"), -1), 2)


def circles(
    to: Painter, pos: Any, radius: Any = 1, color: Any = _WHITE, palette: Any = None, palette_indices: Any = None
) -> None:
    colours = color if palette is None else np.asarray(palette)[np.asarray(palette_indices, int)]
    to.discs(rows(pos, 2), _rgb(colours), _solid(radius))


def circle(to: Painter, pos: Any, color: Any = _WHITE, radius: Any = 1) -> None:
    circles(to, pos, radius, color)


def lines(to: Painter, begin: Any, end: Any, radius: Any = 1, color: Any = _WHITE) -> None:
    to.lines(rows(begin, 2), rows(end, 2), _rgb(color), _solid(radius))


def triangles(to: Painter, a: Any, b: Any, c: Any, color: Any = _WHITE) -> None:
    to.triangles(np.stack([rows(corner, 2) for corner in (a, b, c)], 1), _rgb(color))


def rect(to: Painter, topleft: Any, bottomright: Any, radius: Any = 1, color: Any = _WHITE) -> None:
    (left, top), (right, bottom) = topleft, bottomright
    corners = np.array([(left, top), (right, top), (right, bottom), (left, bottom)])
    lines(to, corners, np.roll(corners, 1, 0), radius, color)


def arrows(
    to: Painter,
    orig: Any,
    direction: Any,
    radius: Any = 1,
    color: Any = _WHITE,
    tip_scale: float = 0.2,
    angle: float = 45,
) -> None:
    to.arrows(rows(orig, 2), rows(direction, 2), _rgb(color), _solid(radius), tip_scale, angle)


def text(to: Painter, content: Any, pos: Any, font_size: float = 15, color: Any = _WHITE) -> None:
    to.text(str(content), rows(pos, 2), _rgb(color), font_size)


def point_field(to: Painter, radius: Any, color: Any = _WHITE, bound: float = 0.5) -> None:
    circles(to, _grid(radius.shape, bound), radius, color)


def arrow_field(
    to: Painter, direction: Any, radius: Any = 1, color: Any = _WHITE, bound: float = 0.5, **tips: Any
) -> None:
    arrows(to, _grid(direction.shape, bound), direction, radius, color, **tips)


def vector_field(to: Painter, vector_field: Any, arrow_spacing: int = 5, color: Any = _WHITE) -> None:
    to.vector_field(vector_field, arrow_spacing, 0.1, _rgb(color), 0.5)


def contour(to: Painter, scalar_field: Any, normalize: bool = False) -> None:
    to.contour(scalar_field, "plasma", normalise=normalize)


class GUI(Keys, Events):
    """A window that is never opened."""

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
        super().__init__()
        self.name, self.background_color, self.fast_gui = name, background_color, fast_gui
        self.res = tuple(map(int, res)) if np.iterable(res) else (int(res), int(res))
        self.fps_limit: float | None = 60
        self._frame, self._background = Frame(), background_color

    def __enter__(self) -> GUI:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def show(self, file: Any = None) -> None:
        """Ends a frame, and saves it if given a file."""
        if file is not None:
            imwrite(self.get_image()[..., :3], file)
        self._next_frame()
        self.clear()

    def clear(self, color: int | None = None) -> None:
        self._frame.clear()
        self._background = self.background_color if color is None else color

    def get_image(self) -> np.ndarray:
        """What has been drawn so far, as red, green, blue and alpha."""
        painter = Painter(self.res, hex_to_rgb(self._background))
        self._frame.play(painter)
        return painter.pixels

    img = property(get_image)

    def set_image(self, img: Any) -> None:
        self._frame.clear()
        self._frame.add(Painter.image, img)

    circle, circles, rect, text, contour = map(recorded, (circle, circles, rect, text, contour))
    point_field, arrow_field, vector_field = map(recorded, (point_field, arrow_field, vector_field))
    line = lines = recorded(lines)
    triangle = triangles = recorded(triangles)
    arrow = arrows = recorded(arrows)

    def get_events(self, *e_filter: Any) -> Iterator[Events.Event]:
        """Takes the waiting events, and gives those that pass the filter."""
        return self._events(*e_filter)

    def get_event(self, *e_filter: Any) -> bool:
        """Whether a waiting event passes the filter. If so, `event` holds it."""
        return self._take_event(*e_filter)

    def slider(self, text: str, minimum: float, maximum: float, step: float = 1) -> GUI.WidgetValue:
        return self.WidgetValue(minimum)

    def label(self, text: str) -> GUI.WidgetValue:
        return self.WidgetValue()

    def button(self, text: str, event_name: str | None = None) -> str:
        """The key of the event that a click would send."""
        return event_name or f"WidgetButton_{text}"
