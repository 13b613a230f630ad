"""`ti.ui.Window` and its canvas. Positions run from 0 to 1, and sizes are shares of the window's height."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from adcc.lang.library.images import imwrite
from adcc.lang.ui.events import Events
from adcc.lang.ui.frames import Frame, Painter, recorded, rows
from adcc.lang.ui.scene import GREY, Scene, colours_of, grouped_by


def circles(
    to: Painter,
    centers: Any,
    radius: float,
    color: Any = GREY,
    per_vertex_color: Any = None,
    per_vertex_radius: Any = None,
) -> None:
    points, radii = rows(centers, 2), radius if per_vertex_radius is None else per_vertex_radius
    to.discs(points, colours_of(grouped_by(1, len(points), None), color, per_vertex_color), radii * to.size[1])


def lines(
    to: Painter, vertices: Any, width: float, indices: Any = None, color: Any = GREY, per_vertex_color: Any = None
) -> None:
    points = rows(vertices, 2)
    shapes = grouped_by(2, len(points), indices)
    to.lines(*points[shapes.T], colours_of(shapes, color, per_vertex_color), width * to.size[1] / 2)  # type: ignore[call-arg]


def triangles(to: Painter, vertices: Any, color: Any = GREY, indices: Any = None, per_vertex_color: Any = None) -> None:
    points = rows(vertices, 2)
    shapes = grouped_by(3, len(points), indices)
    to.triangles(points[shapes], colours_of(shapes, color, per_vertex_color))


def set_image(to: Painter, img: Any) -> None:
    to.image(img)


def contour(to: Painter, scalar_field: Any, cmap_name: str = "plasma", normalize: bool = False) -> None:
    to.contour(scalar_field, cmap_name, normalise=normalize)


def vector_field(
    to: Painter,
    vector_field: Any,
    arrow_spacing: int = 5,
    scale: float = 0.1,
    width: float = 0.002,
    color: Any = (0, 0, 0),
) -> None:
    to.vector_field(vector_field, arrow_spacing, scale, rows(color, 3), width * to.size[1] / 2)


class Canvas:
    def __init__(self) -> None:
        self._frame, self._background = Frame(), (0.0, 0.0, 0.0)
        self._scenes: list[Callable[[Painter], None]] = []

    def set_background_color(self, color: Any) -> None:
        self._background = float(color[0]), float(color[1]), float(color[2])

    circles, lines, triangles = map(recorded, (circles, lines, triangles))
    set_image, contour, vector_field = map(recorded, (set_image, contour, vector_field))

    def scene(self, scene: Scene) -> None:
        self._scenes.append(scene._take())
        self._frame.add(self._scenes[-1])


class Gui:
    """Widgets that nobody touches, and that are not drawn."""

    @contextmanager
    def sub_window(self, name: str, x: float, y: float, width: float, height: float) -> Iterator[Gui]:
        yield self

    def begin(self, name: str, x: float, y: float, width: float, height: float) -> None:
        pass

    def end(self) -> None:
        pass

    def text(self, text: str, color: Any = None) -> None:
        pass

    def button(self, text: str) -> bool:
        return False

    def checkbox(self, text: str, old_value: Any, minimum: Any = None, maximum: Any = None) -> Any:
        return old_value

    slider_int = slider_float = color_edit_3 = checkbox


class Window(Events):
    """One that is never opened."""

    def __init__(
        self, name: str, res: Any, vsync: bool = False, show_window: bool = True, fps_limit: int = 1000, pos: Any = None
    ) -> None:
        super().__init__()
        self._size, self._is_shown = tuple(map(int, res)), show_window
        self._canvas, self._scene, self.GUI = Canvas(), Scene(), Gui()

    def get_canvas(self) -> Canvas:
        return self._canvas

    def get_scene(self) -> Scene:
        return self._scene

    def get_gui(self) -> Gui:
        return self.GUI

    def get_window_shape(self) -> tuple[int, ...]:
        return self._size

    def get_events(self, tag: Any = None) -> list[Events.Event]:
        return list(self._events(*[tag] * (tag is not None)))

    def get_event(self, tag: Any = None) -> bool:
        return self._take_event(*[tag] * (tag is not None))

    def show(self) -> None:
        """Ends a frame."""
        self._next_frame()
        self._canvas._frame.clear()
        self._canvas._scenes.clear()

    destroy = Events.close

    def get_image_buffer_as_numpy(self) -> np.ndarray:
        """Red, green, blue and alpha. With `show_window=False` this ends the frame, as in Taichi."""
        painter = Painter(self._size, self._canvas._background)
        self._canvas._frame.play(painter)
        if not self._is_shown:
            self.show()
        return painter.pixels

    def save_image(self, filename: Any) -> None:
        imwrite(self.get_image_buffer_as_numpy()[..., :3], filename)

    def get_depth_buffer_as_numpy(self) -> np.ndarray:
        """1 at the camera's near plane, and 0 at its far one and where there is nothing."""
        painter = Painter(self._size, 0, shows_depth=True)
        with np.errstate(all="ignore"):
            for draw in self._canvas._scenes:
                draw(painter)
        return (np.round(painter.pixels[..., :3] * 255.0) @ (1 << 16, 1 << 8, 1) / 0xFFFFFF).astype(np.float32)

    def get_depth_buffer(self, depth: Any) -> None:
        depth.from_numpy(self.get_depth_buffer_as_numpy())
