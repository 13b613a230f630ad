"""The names that `dump-ir --stage` and `compile --emit` take. Imports nothing heavy, so that `--help` can list them."""

from collections.abc import Sequence

from adcc.driver.failures import bad_input

PORTABLE_STAGES = ("parse", "ir", "adjoint", "tangent", "offload")
OWN_STAGES = {"cpu": ("llvm", "asm"), "cuda": ("cuda", "ptx")}
STAGES = (*PORTABLE_STAGES, *OWN_STAGES["cpu"], *OWN_STAGES["cuda"])

_DEFAULT_KINDS = {"cpu": ("ll", "o", "h"), "cuda": ("cu", "h", "ptx", "cubin")}
_SHARED_KINDS = {"h": "h", "header": "h", "so": "so"}
_KINDS = {
    "cpu": {"ll": "ll", "llvm": "ll", "o": "o", "obj": "o", "s": "s", "asm": "s", **_SHARED_KINDS},
    "cuda": {"cu": "cu", "cuda": "cu", "ptx": "ptx", "cubin": "cubin", **_SHARED_KINDS},
}
_CHOICES = {"cpu": "ll, o, h, s and so, as in `--emit o,h`", "cuda": "cu, h, ptx, cubin and so, as in `--emit cu,h`"}


def stages_named(stage: str, arch: str | None) -> tuple[Sequence[str], str]:
    """The stages and the arch. A stage that only one arch has implies it."""
    arch = next((owner for owner, stages in OWN_STAGES.items() if stage in stages), arch or "cpu")
    return (*PORTABLE_STAGES, *OWN_STAGES[arch]) if stage == "all" else [stage], arch


def kinds_named(lists: Sequence[str], arch: str) -> list[str]:
    """The file suffixes that `--emit` asks for."""
    names = [name.lstrip(".").lower() for text in lists for name in text.replace(",", " ").split()]
    for name in names:
        if name not in _KINDS[arch]:
            owners = [f", or pass `--arch {other}`" for other, kinds in _KINDS.items() if name in kinds]
            raise bad_input(
                "bad-value", f"`--emit` cannot be `{name}`", f"choose among {_CHOICES[arch]}{''.join(owners)}"
            )
    return list(dict.fromkeys(_KINDS[arch][name] for name in names or _DEFAULT_KINDS[arch]))
