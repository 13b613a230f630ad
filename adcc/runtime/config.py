"""The options in force in this process."""

from dataclasses import replace
from typing import Any

from adcc.compiler.options import Options
from adcc.runtime import native


class Settings:
    """`overrides` come from the command line, and win over what a file passes to `init`."""

    def __init__(self) -> None:
        self.options = Options()
        self.overrides: dict[str, Any] = {}
        self.asked: dict[str, Any] = {}
        self.warned: set[object] = set()
        self.launches_with_random = 0

    def configure(self, **requested: Any) -> None:
        """Starts afresh from the defaults."""
        known = {name: value for name, value in self.overrides.items() if name in Options.__dataclass_fields__}
        self.asked = requested | known
        self.options = replace(Options(), **self.asked)
        self.options = self.on_cuda(self.options) if self.options.arch == "cuda" else self.options
        self.launches_with_random = 0
        self.warned.clear()
        native.set_threads(self.options.threads)
        native.use_disk_cache(self.options.offline_cache)

    def on_cuda(self, options: Options) -> Options:
        """The options as they would be on a GPU, where the same bits must be asked for."""
        return replace(options, arch="cuda", deterministic=self.asked.get("deterministic", False))

    def next_seed(self) -> int:
        """A 64-bit key that is new for each launch, and the same from run to run."""
        self.launches_with_random += 1
        return ((self.options.seed << 40) + self.launches_with_random) % 2**64


settings = Settings()
