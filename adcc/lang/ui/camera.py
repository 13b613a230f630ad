"""`ti.ui.Camera`. As in Taichi, its matrices multiply rows, and depth runs from 1 at the near plane to 0 at the far."""

import enum
from typing import Any

import numpy as np

from adcc.lang.matrix import Vector


class ProjectionMode(enum.Enum):
    Perspective = 0
    Orthogonal = 1


def unit(vectors: np.ndarray) -> np.ndarray:
    """Zero stays zero."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.where(lengths, lengths, 1)


def _setter(name: str) -> Any:
    def set_(self: "Camera", *value: Any, **named: Any) -> None:
        self._lens = self._lens | {name: value[0] if value else named[name]}  # a scene may hold a copy of the camera

    return set_


class Camera:
    def __init__(self) -> None:
        self.position(0, 0, 0)
        self.lookat(0, 0, 1)
        self.up(0, 1, 0)
        self._lens: dict[str, Any] = {"mode": ProjectionMode.Perspective, "fov": 45, "z_near": 0.1, "z_far": 1000}
        self._lens |= {"left": -1, "right": 1, "top": -1, "bottom": 1}

    def position(self, x: float, y: float, z: float) -> None:
        self.curr_position = Vector([float(x), float(y), float(z)])

    def lookat(self, x: float, y: float, z: float) -> None:
        self.curr_lookat = Vector([float(x), float(y), float(z)])

    def up(self, x: float, y: float, z: float) -> None:
        self.curr_up = Vector([float(x), float(y), float(z)])

    projection_mode, fov, z_near, z_far = map(_setter, ("mode", "fov", "z_near", "z_far"))
    left, right, top, bottom = map(_setter, ("left", "right", "top", "bottom"))

    def track_user_inputs(self, window: Any, *speeds: Any, **options: Any) -> None:
        """There are none."""

    def get_view_matrix(self) -> np.ndarray:
        eye = np.array(self.curr_position)
        back = unit(eye - np.array(self.curr_lookat))
        right = unit(np.cross(np.array(self.curr_up), back))
        view = np.eye(4)
        view[:3, :3] = np.stack([right, np.cross(back, right), back], 1)
        view[3, :3] = -eye @ view[:3, :3]
        return view.astype(np.float32)

    def get_projection_matrix(self, aspect: float) -> np.ndarray:
        lens, matrix = self._lens, np.zeros((4, 4), np.float32)
        near, far = lens["z_near"], lens["z_far"]
        if lens["mode"] is ProjectionMode.Perspective:
            matrix[1, 1] = 1 / np.tan(np.radians(lens["fov"]) / 2)
            matrix[0, 0] = matrix[1, 1] / aspect
            matrix[2:, 2:] = (near / (far - near), -1), (near * far / (far - near), 0)
        else:
            for axis, (low, high) in enumerate(((lens["left"], lens["right"]), (lens["top"], lens["bottom"]))):
                matrix[axis, axis], matrix[3, axis] = 2 / (high - low), (low + high) / (low - high)
            matrix[2:, 2:] = (1 / (far - near), 0), (far / (far - near), 1)
        return matrix
