"""`ti.cfg` and `ti.lang.impl`: the options in force, where Taichi programs look for them."""

import enum
import functools
from typing import TYPE_CHECKING, Any

from adcc._paths import member
from adcc.ir.types import DType
from adcc.lang import registry, session
from adcc.lang.dtypes import defaults
from adcc.lang.util import in_taichi_scope
from adcc.runtime import native
from adcc.runtime.config import settings

Extension = enum.Enum("Extension", "adstack assertion bls data64 extfunc mesh quant quant_basic sparse")


class _Configuration:
    """Any other option is as `ti.init` was given it, or else false."""

    @property
    def arch(self) -> session.Arch:
        return session.cuda if settings.options.arch == "cuda" else session.cpu

    @property
    def default_fp(self) -> DType:
        return defaults.fp

    @property
    def default_ip(self) -> DType:
        return defaults.ip

    @property
    def random_seed(self) -> int:
        return settings.options.seed

    @property
    def cpu_max_num_threads(self) -> int:
        return native.threads()

    def __getattr__(self, name: str) -> Any:
        if name not in session.OPTIONS:
            raise AttributeError(f"`ti.init` has no option {name!r}")
        return registry.init_options.get(name, False)

    sync = staticmethod(session.sync)


cfg = _Configuration()


def current_cfg() -> _Configuration:
    return cfg


get_runtime = current_cfg
inside_kernel = in_taichi_scope


def is_extension_supported(arch: Any, extension: Any) -> bool:
    return extension.name not in ("mesh", "quant", "quant_basic")


def is_arch_supported(arch: Any) -> bool:
    return not session.choose([arch])[1]


# Where Taichi programs ask which back ends and windows they may use, and find the class of `ti.f32`.
CORE: dict[str, Any] = {"GGUI_AVAILABLE": True, "DataType": DType, "Arch": session.Arch, "Extension": Extension}
CORE |= {f"with_{arch.name}": lambda *args: False for arch in session.gpu}
CORE["is_extension_supported"] = is_extension_supported

if not TYPE_CHECKING:
    __getattr__ = functools.partial(member, __name__)
