"""Writes points and meshes as PLY files."""

from pathlib import Path
from typing import Any

import numpy as np

from adcc.ir.diagnostics import Diagnostic, shown, warn
from adcc.lang.dtypes import ArgumentError
from adcc.parse.trace import caller_span, error

_TYPES = {
    "char": "i1", "uchar": "u1", "short": "<i2", "ushort": "<u2", "int": "<i4", "uint": "<u4",
    "float": "<f4", "double": "<f8",
}  # fmt: skip
_CORNERS = {"tri": 3, "quad": 4}


class _Table:
    """The vertices or the faces. Each property has its header line and its columns."""

    def __init__(self, name: str, count: int) -> None:
        self.name, self.count = name, count
        self.properties: dict[str, tuple[str, list[np.ndarray]]] = {}

    def columns(self, key: str, data_type: str, data: Any) -> list[np.ndarray]:
        array = np.asarray(data).astype(_TYPES[data_type])
        if not self.count or not array.size or array.size % self.count:
            message = f"`{key}` has {array.size} numbers, but the {self.name} count is {self.count}"
            raise error("shape-mismatch", message, f"give the same number for each {self.name}", ArgumentError)
        return list(array.reshape(self.count, -1).T)

    def add(self, key: str, data_type: str, data: Any) -> None:
        if data_type not in _TYPES:
            message = f"PLY has no type {shown(data_type)}, so `{key}` is left out"
            warn(Diagnostic("bad-type", message, caller_span(), f"use one of {', '.join(_TYPES)}", "warning"))
            return
        columns = self.columns(key, data_type, data)
        for number, column in enumerate(columns, 1):
            name = key if len(columns) == 1 else f"{key}_{number}"
            self.properties[name] = f"property {data_type} {name}", [column]

    def header(self) -> list[str]:
        return [f"element {self.name} {self.count}", *(line for line, _ in self.properties.values())]

    def body(self, binary: bool) -> bytes:
        columns = [column for _, group in self.properties.values() for column in group]
        if binary:
            return np.rec.fromarrays(columns).tobytes()
        return "".join(" ".join(map(str, row)) + "\n" for row in zip(*columns, strict=True)).encode()


class PLYWriter:
    """Collects properties of vertices and faces, and exports them. `face_type` is "tri" or "quad"."""

    def __init__(
        self, num_vertices: int, num_faces: int = 0, face_type: str = "tri", comment: str = "created by PLYWriter"
    ) -> None:
        if num_vertices < 1 or num_faces < 0 or face_type not in _CORNERS:
            message = f"a mesh cannot have {num_vertices} vertices and {num_faces} faces of the type {shown(face_type)}"
            raise error("bad-argument", message, 'use at least one vertex, and "tri" or "quad"', ArgumentError)
        self._vertices, self._faces = _Table("vertex", num_vertices), _Table("face", num_faces)
        self._corners, self._comment = _CORNERS[face_type], comment

    def add_vertex_channel(self, key: str, data_type: str, data: Any) -> None:
        self._vertices.add(key, data_type, data)

    def _add_to_vertices(self, **channels: Any) -> None:
        for key, data in channels.items():
            self._vertices.add(key, "float", data)

    def add_vertex_pos(self, x: Any, y: Any, z: Any) -> None:
        self._add_to_vertices(x=x, y=y, z=z)

    def add_vertex_normal(self, nx: Any, ny: Any, nz: Any) -> None:
        self._add_to_vertices(nx=nx, ny=ny, nz=nz)

    def add_vertex_vel(self, vx: Any, vy: Any, vz: Any) -> None:
        self._add_to_vertices(vx=vx, vy=vy, vz=vz)

    def add_vertex_color(self, r: Any, g: Any, b: Any) -> None:
        self._add_to_vertices(red=r, green=g, blue=b)

    def add_vertex_alpha(self, alpha: Any) -> None:
        self._add_to_vertices(Alpha=alpha)

    def add_vertex_rgba(self, r: Any, g: Any, b: Any, a: Any) -> None:
        self._add_to_vertices(red=r, green=g, blue=b, Alpha=a)

    def add_vertex_id(self) -> None:
        self._vertices.add("id", "int", np.arange(self._vertices.count))

    def add_vertex_piece(self, piece: Any) -> None:
        self._vertices.add("piece", "int", piece)

    def add_faces(self, indices: Any) -> None:
        faces, columns = self._faces, self._faces.columns("indices", "int", indices)
        if len(columns) != self._corners:
            message = f"each face needs {self._corners} indices, but is given {len(columns)}"
            raise error("shape-mismatch", message, "check `face_type`", ArgumentError)
        counted = [np.full(faces.count, self._corners, np.uint8), *columns]
        faces.properties["vertex_indices"] = "property list uchar int vertex_indices", counted

    def add_face_channel(self, key: str, data_type: str, data: Any) -> None:
        self._faces.add(key, data_type, data)

    def add_face_id(self) -> None:
        self._faces.add("id", "int", np.arange(self._faces.count))

    def add_face_piece(self, piece: Any) -> None:
        self._faces.add("piece", "int", piece)

    def _export(self, path: Any, *, binary: bool) -> None:
        lacks_faces = self._faces.count and "vertex_indices" not in self._faces.properties
        if lacks_faces or not self._vertices.properties.keys() >= {"x", "y", "z"}:
            raise error("bad-argument", "the mesh is incomplete", "call `add_vertex_pos`, and `add_faces` for faces")
        tables = [table for table in (self._vertices, self._faces) if table.count]
        lines = ["ply", f"format {'binary_little_endian' if binary else 'ascii'} 1.0"]
        lines += [f"comment {line}" for line in self._comment.splitlines()]
        lines += [*(line for table in tables for line in table.header()), "end_header\n"]
        try:
            Path(path).write_bytes("\n".join(lines).encode() + b"".join(table.body(binary) for table in tables))
        except OSError as failure:
            raise error("bad-file", f"cannot write `{path}`: {failure}", "check the folder") from None

    def export(self, path: Any) -> None:
        self._export(path, binary=True)

    def export_ascii(self, path: Any) -> None:
        self._export(path, binary=False)

    def export_frame(self, series_num: int, path: Any) -> None:
        """Puts the number in the file's name, as in `mesh_000003.ply`."""
        self.export(_numbered(path, series_num))

    def export_frame_ascii(self, series_num: int, path: Any) -> None:
        self.export_ascii(_numbered(path, series_num))


def _numbered(path: Any, number: int) -> str:
    return f"{str(path).removesuffix('.ply')}_{number:06d}.ply"
