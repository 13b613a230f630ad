"""`ti.profiler`: after `ti.init(kernel_profiler=True)`, the time that each kernel's forward launches take."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from adcc.compiler.passes import Variant
from adcc.ir.diagnostics import Diagnostic, shown, warn_once
from adcc.lang import registry
from adcc.lang.dtypes import ArgumentError
from adcc.parse.trace import caller_span, error
from adcc.runtime.program import Program


@dataclass
class Stopwatch:
    is_on: bool = False
    launches: list[tuple[str, float]] = field(default_factory=list)  # in milliseconds

    def restart(self, is_on: bool) -> None:
        self.is_on = is_on
        self.launches.clear()

    def timed(self, name: str, program: Program) -> Callable[..., Any]:
        """The program's `launch`, with its time noted. Compiling does not count."""
        program.executable(Variant())

        def launch(*arguments: Any) -> Any:
            start = time.perf_counter()
            results = program.launch(*arguments)
            program.backend.synchronise()
            self.launches.append((name, (time.perf_counter() - start) * 1e3))
            return results

        return launch


stopwatch = Stopwatch()


class _Summary(NamedTuple):
    """Times are in milliseconds."""

    counter: int
    min: float
    max: float
    avg: float


def _launches() -> list[tuple[str, float]]:
    if not stopwatch.is_on:
        remedy = "pass `kernel_profiler=True` to `ti.init`"
        warn_once(Diagnostic("no-profiler", "the kernel profiler is off", caller_span(), remedy, "warning"))
    return stopwatch.launches


def query_kernel_profiler_info(name: str) -> _Summary:
    times = [spent for kernel, spent in _launches() if kernel == name]
    return _Summary(len(times), min(times), max(times), sum(times) / len(times)) if times else _Summary(0, 0, 0, 0)


def get_kernel_profiler_total_time() -> float:
    """In seconds."""
    return sum(spent for _, spent in _launches()) / 1e3


def clear_kernel_profiler_info() -> None:
    stopwatch.launches.clear()


def print_kernel_profiler_info(mode: str = "count") -> None:
    """Prints a line for each kernel, or with "trace" for each launch."""
    if mode not in ("count", "trace"):
        raise error("bad-option", f"{shown(mode)} is not a mode", 'use "count" or "trace"', ArgumentError)
    launches = _launches()
    if mode == "trace":
        print("".join(f"{spent:10.3f} ms  {name}\n" for name, spent in launches), end="")
    elif launches:
        summaries = {name: query_kernel_profiler_info(name) for name in dict(launches)}
        print("  total ms launches     min ms     avg ms     max ms  kernel")
        for name, (count, least, most, mean) in sorted(summaries.items(), key=lambda row: -row[1].counter * row[1].avg):
            print(f"{count * mean:10.3f} {count:8} {least:10.3f} {mean:10.3f} {most:10.3f}  {name}")


def print_memory_profiler_info() -> None:
    """Prints the memory that fields hold, with their derivatives."""
    storages = {field._storage for field in registry.live_fields()}
    size = sum(channel.nbytes for storage in storages for channel in storage.channels if channel is not None)
    print(f"fields hold {size:,} bytes")


def _nothing(*args: Any, **kwargs: Any) -> None:
    """Concerns Taichi's own compiler or NVIDIA's counters, so there is nothing to do."""


print_scoped_profiler_info = clear_scoped_profiler_info = _nothing
set_kernel_profiler_metrics = set_kernel_profiler_toolkit = get_predefined_cupti_metrics = CuptiMetric = _nothing


def collect_kernel_profiler_metrics(metric_list: Any = None) -> contextlib.nullcontext[None]:
    """NVIDIA's counters are not collected."""
    return contextlib.nullcontext()


__all__ = [
    "CuptiMetric", "clear_kernel_profiler_info", "clear_scoped_profiler_info", "collect_kernel_profiler_metrics",
    "get_kernel_profiler_total_time", "get_predefined_cupti_metrics", "print_kernel_profiler_info",
    "print_memory_profiler_info", "print_scoped_profiler_info", "query_kernel_profiler_info",
    "set_kernel_profiler_metrics", "set_kernel_profiler_toolkit",
]  # fmt: skip
