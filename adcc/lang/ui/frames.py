"""What is to be drawn, and Pillow's drawing of it. Positions run from 0 to 1 with y upward, and sizes are in pixels."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from adcc.ir.diagnostics import Diagnostic
from adcc.lang.container import Container, as_numpy
from adcc.lang.dtypes import ArgumentError
from adcc.lang.library.images import pillow
from adcc.lang.matrix import Matrix
from adcc.parse.source import bind_arguments
from adcc.parse.trace import caller_span, error
from adcc.runtime import memory

_FINER = 2  # shapes are drawn this much larger, which smooths their edges
_FARTHEST = 1e6  # pixels
_MOST_WAITING = 1 << 30  # bytes of a frame that is never shown


class _Copy:
    """A field's values, which stay where they are until they are drawn."""

    def __init__(self, field: Container) -> None:
        self.array = memory.copy(field._storage.channel(field._channel))


def _kept(value: Any) -> Any:
    """As it is now, since the script may change it before it saves the frame."""
    if isinstance(value, Container):
        return np.asarray(value.to_numpy()) if value._host else _Copy(value)
    if isinstance(value, np.ndarray | Matrix | list) or hasattr(value, "detach"):
        return np.array(as_numpy(value))
    return value


def _fetched(value: Any) -> Any:
    return memory.to_host(value.array) if isinstance(value, _Copy) else value


class Frame:
    def __init__(self) -> None:
        self._calls: list[Callable[[Any], None]] = []
        self._bytes = 0

    def add(self, draw: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """`draw` will get a painter, and these arguments with NumPy arrays in place of fields."""
        kept, named, span = [*map(_kept, args)], {name: _kept(value) for name, value in kwargs.items()}, caller_span()

        def call(painter: Any) -> None:
            try:
                with np.errstate(all="ignore"):
                    draw(painter, *map(_fetched, kept), **{name: _fetched(value) for name, value in named.items()})
            except (ValueError, IndexError, TypeError) as failure:
                message = f"this cannot be drawn: {failure}"
                raise ArgumentError(Diagnostic("bad-arguments", message, span, "check the shapes")) from None

        self._calls.append(call)
        self._bytes += 512 + sum(getattr(getattr(value, "array", value), "nbytes", 0) for value in kept)
        if self._bytes > _MOST_WAITING:
            raise error("too-large", "over 1 GiB has been drawn in one frame", "call `show()` after each frame")

    def clear(self) -> None:
        self._calls, self._bytes = [], 0

    def play(self, painter: Any) -> None:
        for call in self._calls:
            call(painter)


def recorded(draw: Any) -> Callable[..., None]:
    """Makes a method of a function of a painter. Calling it only adds to the object's `_frame`."""
    signature = inspect.signature(draw)

    @functools.wraps(draw)
    def method(self: Any, *args: Any, **kwargs: Any) -> None:
        bind_arguments(draw.__name__, signature, (None, *args), kwargs, ArgumentError)
        self._frame.add(draw, *args, **kwargs)

    return method


def rows(values: Any, width: int) -> np.ndarray:
    """The first so many components of each vector."""
    array = np.asarray(values, float)
    return array.reshape(-1, array.shape[-1])[:, :width]


class Painter:
    """Its `pixels` are indexed [x, y], with red, green, blue and alpha last."""

    def __init__(self, size: tuple[int, ...], background: Any, *, shows_depth: bool = False) -> None:
        self.size, self.shows_depth = size, shows_depth
        self._scale = 1 if shows_depth else _FINER
        self._pixels = np.ones((*size, 4), np.float32)
        self._pixels[..., :3] = background
        self._layer: Any = None

    @property
    def pixels(self) -> np.ndarray:
        if self._layer is not None:
            layer, self._layer = (
                np.asarray(self._layer.convert("RGBa").reduce(self._scale))[::-1].swapaxes(0, 1) / 255,
                None,
            )
            self._pixels[..., :3] = self._pixels[..., :3] * (1 - layer[..., 3:]) + layer[..., :3]
        return self._pixels

    @property
    def _pen(self) -> Any:
        if self._layer is None:
            self._layer = pillow().new("RGBA", [self._scale * extent for extent in self.size])
        return importlib.import_module("PIL.ImageDraw").Draw(self._layer)

    def image(self, values: np.ndarray) -> None:
        """Stretched over the frame. Integers span their type's range, and one channel is grey."""
        array = np.atleast_3d(values if values.dtype.kind in "fb" else values / np.iinfo(values.dtype).max)
        array = array.reshape(*array.shape[:2], -1)
        array = array[np.ix_(*(np.arange(new) * old // new for new, old in zip(self.size, array.shape, strict=False)))]
        self._layer, self._pixels[...] = None, (0, 0, 0, 1)
        self._pixels[..., : 3 if array.shape[2] == 1 else array.shape[2]] = array

    def _each(self, points: np.ndarray, colours: Any, sizes: Any = 0) -> Iterator[tuple[list[float], Any, float]]:
        """The shapes that can be drawn: the corners of each in the layer, its colour and its size."""
        corners = (points * (1, -1) + (0, 1)) * np.multiply(self.size, self._scale) - 0.5
        bytes_ = np.nan_to_num(np.clip(np.broadcast_to(colours, (len(points), 3)), 0, 1) * 255 + 0.5).astype(int)
        scaled = np.broadcast_to(np.ravel(sizes), len(points)) * self._scale
        good = (np.abs(corners) < _FARTHEST).all((1, 2)) & (scaled >= 0) & (scaled < _FARTHEST)
        flat = corners.reshape(len(points), 2 * points.shape[1])
        return zip(flat[good].tolist(), map(tuple, bytes_[good].tolist()), scaled[good].tolist(), strict=True)

    def discs(self, centres: np.ndarray, colours: Any, radii: Any) -> None:
        pen = self._pen
        for (x, y), colour, radius in self._each(centres[:, None], colours, radii):
            reach = max(radius - 0.5, 0)
            pen.ellipse([round(x - reach), round(y - reach), round(x + reach), round(y + reach)], colour)

    def lines(self, starts: np.ndarray, ends: np.ndarray, colours: Any, radii: Any) -> None:
        pen = self._pen
        for corners, colour, radius in self._each(np.stack([starts, ends], 1), colours, radii):
            pen.line([round(number) for number in corners], colour, max(round(2 * radius), 1))
        if np.max(radii, initial=0) > 1:
            for tips in (starts, ends):
                self.discs(tips, colours, radii)

    def triangles(self, corners: np.ndarray, colours: Any) -> None:
        pen = self._pen
        for points, colour, _ in self._each(corners, colours):
            pen.polygon(points, colour)

    def text(self, content: str, corner: np.ndarray, colour: Any, size: float) -> None:
        for point, fill, height in self._each(corner[:, None], colour, size):
            self._pen.text(point, content, fill, font_size=0.8 * height)

    def arrows(
        self, starts: np.ndarray, steps: np.ndarray, colours: Any, radii: Any, tip: float, degrees: float
    ) -> None:
        ends = starts + steps
        self.lines(starts, ends, colours, radii)
        for angle in np.radians([180 - degrees, 180 + degrees]):
            turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
            self.lines(ends, ends + tip * steps @ turn, colours, radii)

    def vector_field(self, vectors: np.ndarray, spacing: int, longest: float, colour: Any, radius: float) -> None:
        lengths = np.linalg.norm(vectors, axis=-1)
        starts = np.stack(np.meshgrid(*(np.arange(0, n, spacing) / n for n in lengths.shape), indexing="ij"), -1)
        steps = vectors[::spacing, ::spacing] * longest / (lengths.max() or 1)
        self.arrows(rows(starts, 2), rows(steps, 2), colour, radius, 0.2, 45)

    def contour(self, values: np.ndarray, colour_map: str, *, normalise: bool) -> None:
        try:
            colours = importlib.import_module("matplotlib").colormaps[colour_map]
        except ImportError:
            raise error("missing-package", "a contour needs Matplotlib", "run `pip install 'adcc[plots]'`") from None
        self.image(colours((values - values.min()) / (np.ptp(values) or 1) if normalise else values.astype(float)))
