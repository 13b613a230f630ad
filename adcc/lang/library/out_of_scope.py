"""Stand-ins for the parts of Taichi that adcc leaves out. A file may name them; using one is an error."""

from __future__ import annotations

from typing import Any, NoReturn

from adcc.parse.trace import error

_REMEDIES = {
    "quantised types": "use a plain type such as `ti.f16` or `ti.u8`",
    "meshes": "keep vertices and their indices in fields",
    "textures": "use a field or an ndarray",
    "threads, warps and addresses": "write a parallel loop, and sum with `+=`",
    "compute graphs and ahead-of-time modules": "call the kernels from Python",
    "VTK files": "save `to_numpy()` with a VTK library",
}


class Absent:
    def __init__(self, name: str, topic: str) -> None:
        self._name, self._topic = name, topic

    def __repr__(self) -> str:
        return f"<{self._name}, which is out of adcc's scope>"

    def __getattr__(self, name: str) -> Absent:
        if name.startswith("_"):
            raise AttributeError(name)
        return Absent(f"{self._name}.{name}", self._topic)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        message = f"`{self._name}` is not available: {self._topic} are out of adcc's scope"
        raise error("unsupported", message, _REMEDIES[self._topic])

    __mro_entries__ = __call__


def _each(topic: str, names: str) -> list[Absent]:
    return [Absent(f"ti.{name}", topic) for name in names.split()]


BitpackedFields, quant = _each("quantised types", "BitpackedFields types.quant")
Mesh, MeshInstance, mesh_local, mesh_patch_idx = _each("meshes", "Mesh MeshInstance mesh_local mesh_patch_idx")
Format, Texture, rw_texture, texture = _each("textures", "Format Texture types.rw_texture types.texture")
get_addr, global_thread_idx = _each("threads, warps and addresses", "get_addr global_thread_idx")
DeviceCapability = Absent("ti.DeviceCapability", "compute graphs and ahead-of-time modules")
write_vtk = Absent("ti.tools.write_vtk", "VTK files")
