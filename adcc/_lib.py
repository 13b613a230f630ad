"""`ti._lib.core`, where Taichi programs ask which back ends and windows they may use."""

from types import SimpleNamespace

_BACK_ENDS = ("amdgpu", "cuda", "dx11", "dx12", "metal", "opengl", "vulkan")
core = SimpleNamespace(GGUI_AVAILABLE=False, **{f"with_{name}": lambda *args: False for name in _BACK_ENDS})
