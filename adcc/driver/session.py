"""The options that all commands share."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Session:
    """None leaves the choice to the file's `ti.init`."""

    arch: str | None = None
    threads: int | None = None
    deterministic: bool | None = None
    bounds: str | None = None
    memory_limit: int | None = None
    timeout: float | None = None
    quiet: bool = False
    verbose: bool = False
    module: str | None = None  # the name after `-m`, if the file was found by that
    script_args: tuple[str, ...] = ()

    @property
    def overrides(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in ("arch", "threads", "deterministic", "bounds", "memory_limit")}
        return {name: value for name, value in values.items() if value is not None}
