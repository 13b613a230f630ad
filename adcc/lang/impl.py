"""`ti.cfg` and `ti.lang.impl`: the options in force, where Taichi programs look for them."""

from adcc.ir.types import DType
from adcc.lang import session
from adcc.lang.dtypes import defaults
from adcc.runtime.config import settings


class _Configuration:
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


cfg = _Configuration()


def current_cfg() -> _Configuration:
    return cfg


get_runtime = current_cfg
