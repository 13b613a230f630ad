"""The options that decide how kernels are compiled and run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    arch: str = "cpu"  # or "cuda"
    deterministic: bool = True
    bounds: str = "error"
    threads: int | None = None
    offline_cache: bool = True
    seed: int = 0
    memory_limit: int | None = None  # for tapes that name none
    sparse_memory: float | None = None  # in GB, for the blocks of each pointer level
    chunk_work: int = 60_000  # simple operations that make a chunk worth a thread's while; tests shrink it
