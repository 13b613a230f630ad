"""The rotations and homogeneous transforms of `ti.math`.

As in Taichi, the 4x4 rotations act on row vectors, `v @ M`, and the others on columns, `M @ v`.
"""

from typing import Any

from adcc.lang.library.shading import as_matrix, normalize
from adcc.lang.matrix import Matrix, Vector
from adcc.lang.ops import cos, sin


def _homogeneous(rows: Any, shift: tuple[Any, ...] = (0, 0, 0)) -> Any:
    return Matrix([*([*row, offset] for row, offset in zip(rows, shift, strict=True)), [0.0, 0.0, 0.0, 1.0]])


def vdir(ang: Any) -> Any:
    """The unit vector at this angle from the x axis."""
    return Vector([cos(ang), sin(ang)])


def rotation2d(ang: Any) -> Any:
    return Matrix.rotation2d(ang)


def translate(dx: Any, dy: Any, dz: Any) -> Any:
    return _homogeneous([[1, 0, 0], [0, 1, 0], [0, 0, 1]], (dx, dy, dz))


def scale(sx: Any, sy: Any, sz: Any) -> Any:
    return _homogeneous([[sx, 0, 0], [0, sy, 0], [0, 0, sz]])


def rot_by_axis(axis: Any, ang: Any) -> Any:
    """A turn about `axis`, which may have any length."""
    x, y, z = unit = normalize(as_matrix(axis, "rot_by_axis", 3))
    across = Matrix([[0, z, -y], [-z, 0, x], [y, -x, 0]])
    return _homogeneous(Matrix.diag(3, cos(ang)) + sin(ang) * across + (1 - cos(ang)) * unit.outer_product(unit))


def rot_yaw_pitch_roll(yaw: Any, pitch: Any, roll: Any) -> Any:
    """A roll about z, then a pitch about x, then a yaw about y."""
    (cy, sy), (cp, sp), (cr, sr) = vdir(yaw), vdir(pitch), vdir(roll)
    side, up, ahead = Vector([cy, 0, -sy]), Vector([sy * sp, cp, cy * sp]), Vector([sy * cp, -sp, cy * cp])
    return _homogeneous([cr * side + sr * up, cr * up - sr * side, ahead])


def rotation3d(ang_x: Any, ang_y: Any, ang_z: Any) -> Any:
    """`rot_yaw_pitch_roll(ang_z, ang_x, ang_y)`."""
    return rot_yaw_pitch_roll(ang_z, ang_x, ang_y)
