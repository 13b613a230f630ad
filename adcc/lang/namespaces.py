"""The members of those of Taichi's modules that are too small for a file, or out of scope."""

from types import SimpleNamespace

from adcc.lang.kernel import real_func
from adcc.lang.library.gui import Keys
from adcc.lang.library.out_of_scope import Absent

experimental = SimpleNamespace(real_func=real_func)

# Where Taichi programs ask which back ends and windows they may use.
_BACK_ENDS = ("amdgpu", "cuda", "dx11", "dx12", "metal", "opengl", "vulkan")
_lib = SimpleNamespace(core=SimpleNamespace(GGUI_AVAILABLE=False))
vars(_lib.core).update({f"with_{name}": lambda *args: False for name in _BACK_ENDS})

aot, graph = (Absent(name, "compute graphs and ahead-of-time modules") for name in ("ti.aot", "ti.graph"))
linalg = Absent("ti.linalg", "sparse matrices and their solvers")
simt = Absent("ti.simt", "threads, warps and addresses")
sparse = Absent("ti.sparse", "sparse layouts")
ui = Absent("ti.ui", "windows")
vars(ui).update({name: key for name, key in vars(Keys).items() if name.isupper()})
