"""The names that `dump-ir --stage` and `compile --emit` take. Imports nothing heavy, so that `--help` can list them."""

from __future__ import annotations

from collections.abc import Sequence

from adcc.driver.failures import bad_input
from adcc.driver.session import no_cuda

CPU_STAGES = ("parse", "ir", "adjoint", "tangent", "offload", "llvm", "asm")
CUDA_STAGES = ("cuda", "ptx")
DEFAULT_KINDS = ("ll", "o", "h")

_KINDS = {"ll": "ll", "llvm": "ll", "o": "o", "obj": "o", "h": "h", "header": "h", "s": "s", "asm": "s"}
_CUDA_KINDS = ("cu", "cuda", "ptx", "cubin")


def stages_named(stage: str) -> Sequence[str]:
    if stage in CUDA_STAGES:
        raise no_cuda(f"`--stage {stage}`", "use `--stage llvm` or `--stage asm`")
    return CPU_STAGES if stage == "all" else [stage]


def kinds_named(lists: Sequence[str]) -> list[str]:
    """The file suffixes that `--emit` asks for."""
    names = [name.lstrip(".").lower() for text in lists for name in text.replace(",", " ").split()]
    remedy = "choose among ll, o, h and s, as in `--emit o,h`"
    for name in names:
        if name in _CUDA_KINDS:
            raise no_cuda(f"`--emit {name}`", remedy)
        if name not in _KINDS:
            raise bad_input("bad-value", f"`--emit` cannot be `{name}`", remedy)
    return list(dict.fromkeys(_KINDS[name] for name in names or DEFAULT_KINDS))
