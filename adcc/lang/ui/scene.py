"""`ti.ui.Scene`, drawn plainly: each particle, line and triangle has one colour, and the farthest go first."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from adcc.lang.ui.camera import Camera, unit
from adcc.lang.ui.colours import hex_to_rgb
from adcc.lang.ui.frames import Frame, Painter, recorded, rows

GREY = (0.5, 0.5, 0.5)
_RIM, _CORE = 0.7, 0.7  # a particle is a darker disc with a smaller one on it, so that neighbours can be told apart


class _Shapes(NamedTuple):
    """Of one, two or three corners each. A line's size is its width in pixels, and a particle's its radius in space."""

    corners: np.ndarray
    colours: np.ndarray
    sizes: Any = 0


class _Stage:
    """What a scene's calls are played to."""

    def __init__(self) -> None:
        self.shapes: list[_Shapes] = []
        self.lights: list[tuple[np.ndarray, np.ndarray]] = []
        self.ambient = np.zeros(3)


def _part(values: np.ndarray, offset: int, count: int | None) -> np.ndarray:
    return values[offset : None if count is None else offset + count]


def grouped_by(corners: int, count: int, indices: Any, ranges: tuple[Any, ...] = (0, None, 0, None)) -> np.ndarray:
    """The numbers of each shape's vertices. The ranges are a first vertex and a count, and the same of indices."""
    numbers = (
        _part(np.arange(count), *ranges[:2]) if indices is None else _part(np.ravel(indices), *ranges[2:]) + ranges[0]
    )
    return numbers[: len(numbers) // corners * corners].reshape(-1, corners).astype(int)


def colours_of(shapes: np.ndarray, color: Any, per_vertex_color: Any) -> np.ndarray:
    if per_vertex_color is None:
        return np.broadcast_to(rows(color, 3), (len(shapes), 3))
    return rows(per_vertex_color, 3)[shapes].mean(1)


def particles(
    to: _Stage,
    centers: Any,
    radius: float,
    color: Any = GREY,
    per_vertex_color: Any = None,
    per_vertex_radius: Any = None,
    index_offset: int = 0,
    index_count: int | None = None,
) -> None:
    points = rows(centers, 3)
    shapes = grouped_by(1, len(points), None, (index_offset, index_count))
    radii = radius if per_vertex_radius is None else np.ravel(per_vertex_radius)[shapes[:, 0]]
    to.shapes.append(_Shapes(points[shapes], colours_of(shapes, color, per_vertex_color), radii))


def lines(
    to: _Stage,
    vertices: Any,
    width: float,
    indices: Any = None,
    color: Any = GREY,
    per_vertex_color: Any = None,
    vertex_offset: int = 0,
    vertex_count: int | None = None,
    index_offset: int = 0,
    index_count: int | None = None,
) -> None:
    points = rows(vertices, 3)
    shapes = grouped_by(2, len(points), indices, (vertex_offset, vertex_count, index_offset, index_count))
    to.shapes.append(_Shapes(points[shapes], colours_of(shapes, color, per_vertex_color), width))


def mesh(
    to: _Stage,
    vertices: Any,
    indices: Any = None,
    normals: Any = None,
    color: Any = GREY,
    per_vertex_color: Any = None,
    two_sided: bool = False,
    vertex_offset: int = 0,
    vertex_count: int | None = None,
    index_offset: int = 0,
    index_count: int | None = None,
    show_wireframe: bool = False,
) -> None:
    points = rows(vertices, 3)
    shapes = grouped_by(3, len(points), indices, (vertex_offset, vertex_count, index_offset, index_count))
    if show_wireframe:
        shapes = shapes[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2)
    to.shapes.append(_Shapes(points[shapes], colours_of(shapes, color, per_vertex_color), 1))


def mesh_instance(
    to: _Stage,
    vertices: Any,
    indices: Any = None,
    normals: Any = None,
    color: Any = GREY,
    per_vertex_color: Any = None,
    two_sided: bool = False,
    transforms: Any = None,
    instance_offset: int = 0,
    instance_count: int | None = None,
    *ranges: Any,
    **options: Any,
) -> None:
    matrices = np.eye(4)[None] if transforms is None else np.reshape(transforms, (-1, 4, 4))
    for matrix in _part(matrices, instance_offset, instance_count):
        moved = rows(vertices, 3) @ matrix[:3, :3].T + matrix[:3, 3]
        mesh(to, moved, indices, normals, color, per_vertex_color, two_sided, *ranges, **options)


def point_light(to: _Stage, pos: Any, color: Any) -> None:
    to.lights.append((rows(pos, 3), rows(color, 3)))


def ambient_light(to: _Stage, color: Any) -> None:
    to.ambient = rows(color, 3)


class Scene:
    def __init__(self) -> None:
        self._frame, self._camera = Frame(), Camera()

    def set_camera(self, camera: Camera) -> None:
        self._camera = copy.copy(camera)

    particles, lines, mesh, mesh_instance = map(recorded, (particles, lines, mesh, mesh_instance))
    point_light, ambient_light = map(recorded, (point_light, ambient_light))

    def _take(self) -> Callable[[Painter], None]:
        """What draws it. The scene is empty afterwards."""
        frame, camera, self._frame = self._frame, self._camera, Frame()

        def draw(painter: Painter) -> None:
            frame.play(stage := _Stage())
            _draw(painter, stage, camera)

        return draw


def _lit(shapes: _Shapes, stage: _Stage, eye: np.ndarray) -> np.ndarray:
    """A triangle is lit on the side that the camera sees, a particle where it faces that, and a line not at all."""
    corners, centres = shapes.corners, shapes.corners.mean(1)
    if corners.shape[1] == 2:
        return shapes.colours
    normals = unit(eye - centres)
    if corners.shape[1] == 3:
        across = unit(np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0]))
        normals = across * np.sign((across * normals).sum(1, keepdims=True))
    facing = (((normals * unit(at - centres)).sum(1, keepdims=True), colour) for at, colour in stage.lights)
    return shapes.colours * (stage.ambient + sum(np.maximum(share, 0) * colour for share, colour in facing))


def _clipped(corners: np.ndarray) -> Iterator[np.ndarray]:
    """The parts of one line or triangle that lie beyond the near plane, in the projection's four coordinates."""
    beyond, kept = corners[:, 3] - corners[:, 2], []
    for k in range(len(corners)):
        if (beyond[k - 1] >= 0) != (beyond[k] >= 0) and (k or len(corners) > 2):
            kept.append(corners[k] + (corners[k - 1] - corners[k]) * beyond[k] / (beyond[k] - beyond[k - 1]))
        kept += [corners[k]] * bool(beyond[k] >= 0)
    for start in range(1, len(kept) - len(corners) + 2):
        yield np.array([kept[0], *kept[start : start + len(corners) - 1]])


def _draw(painter: Painter, stage: _Stage, camera: Camera) -> None:
    width, height = painter.size
    projection, batches = camera.get_projection_matrix(width / height), []
    for shapes in stage.shapes:
        corners = np.insert(shapes.corners, 3, 1, 2) @ camera.get_view_matrix() @ projection
        is_beyond = corners[..., 3] >= corners[..., 2]
        numbers = np.flatnonzero(is_beyond.all(1))
        cut = [(k, part) for k in np.flatnonzero(is_beyond.any(1) & ~is_beyond.all(1)) for part in _clipped(corners[k])]
        corners = np.concatenate([corners[numbers], *(part[None] for _, part in cut)])
        numbers = np.append(numbers, [k for k, _ in cut]).astype(int)
        sizes = np.broadcast_to(shapes.sizes, len(shapes.corners))[numbers] / 2
        if corners.shape[1] == 1:
            sizes = sizes * abs(projection[1, 1]) * height / corners[:, 0, 3]
        colours = _lit(shapes, stage, np.array(camera.curr_position))[numbers]
        batches.append(_Shapes(corners[..., :3] / corners[..., 3:], colours, sizes))
    owners = [(number, k) for number, batch in enumerate(batches) for k in range(len(batch.corners))]
    depths = np.concatenate([[], *(batch.corners[..., 2].min(1) for batch in batches)])
    order = (owners[k] for k in np.argsort(depths, kind="stable") if depths[k] >= 0)
    for number, run in itertools.groupby(order, lambda owner: owner[0]):
        at = [k for _, k in run]
        _paint(painter, _Shapes(*(column[at] for column in batches[number])))


def _paint(painter: Painter, shapes: _Shapes) -> None:
    points, colours, sizes = (shapes.corners[..., :2] + 1) / 2, shapes.colours, shapes.sizes
    if painter.shows_depth:  # in the three bytes of a colour
        colours = np.stack(hex_to_rgb(np.round(shapes.corners[..., 2].mean(1) * 0xFFFFFF).astype(int)), 1)
    if points.shape[1] == 3:
        painter.triangles(points, colours)
    elif points.shape[1] == 2:
        painter.lines(points[:, 0], points[:, 1], colours, sizes)
    else:
        shades = np.stack([colours * (1 if painter.shows_depth else _RIM), colours], 1).reshape(-1, 3)
        painter.discs(points[:, 0].repeat(2, 0), shades, np.outer(sizes, (1, _CORE)))
