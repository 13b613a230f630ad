"""The options in force in this process."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from adcc.compiler.options import Options
from adcc.ir.diagnostics import warned
from adcc.runtime import native


@dataclass
class Stream:
    """Seeds for the launches that draw random numbers. `seed_of` gives that of the launch with a number, from 1."""

    seed_of: Callable[[int], int]
    launches: int = 0

    def next_seed(self) -> int:
        self.launches += 1
        return self.seed_of(self.launches)


class _PerThread(threading.local):
    stream: Stream | None = None


class Settings:
    """`overrides` come from the command line, and win over what a file passes to `init`."""

    def __init__(self) -> None:
        self.options = Options()
        self.overrides: dict[str, Any] = {}
        self.asked: dict[str, Any] = {}
        self.stream = Stream(lambda number: ((self.options.seed << 40) + number) % 2**64)
        self.named_seeds: OrderedDict[int, list[range]] = OrderedDict()  # parts of `stream` that may be drawn again
        self._this_thread = _PerThread()

    def configure(self, **requested: Any) -> None:
        """Starts afresh from the defaults."""
        known = {name: value for name, value in self.overrides.items() if name in Options.__dataclass_fields__}
        self.asked = requested | known
        self.options = replace(Options(), **self.asked)
        self.options = self.on_cuda(self.options) if self.options.arch == "cuda" else self.options
        self.stream.launches = 0
        self.named_seeds.clear()
        warned.clear()
        native.set_threads(self.options.threads)
        native.use_disk_cache(self.options.offline_cache)

    def on_cuda(self, options: Options) -> Options:
        """The options as they would be on a GPU, where the same bits must be asked for."""
        return replace(options, arch="cuda", deterministic=self.asked.get("deterministic", False))

    def next_seed(self) -> int:
        """A 64-bit key that is new for each launch, and the same from run to run."""
        return (self._this_thread.stream or self.stream).next_seed()

    @property
    def launches_with_random(self) -> int:
        return (self._this_thread.stream or self.stream).launches

    @launches_with_random.setter
    def launches_with_random(self, count: int) -> None:
        (self._this_thread.stream or self.stream).launches = count

    @contextmanager
    def drawing_from(self, stream: Stream) -> Iterator[None]:
        """In the block, this thread's launches take their seeds from another stream."""
        outer, self._this_thread.stream = self._this_thread.stream, stream
        try:
            yield
        finally:
            self._this_thread.stream = outer


settings = Settings()
