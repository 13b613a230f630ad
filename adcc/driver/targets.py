"""The processor that `--cpu` names."""

import platform

from adcc.driver.failures import bad_input
from adcc.emit.llvm.target import Target, named_target


def target_named(cpu: str) -> Target:
    """ "portable" runs on every processor of this machine's architecture."""
    if cpu == "portable":
        cpu = "generic" if platform.machine().lower() in ("arm64", "aarch64") else "x86-64"
    try:
        return named_target(cpu)
    except ValueError as failure:
        problem, _, choices = str(failure).partition("; choose one of ")
        raise bad_input("bad-value", problem, choices and f"choose one of portable, native, {choices}") from None
