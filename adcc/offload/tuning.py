"""What offload knows of the target."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    """`chunk_work` is the least cost that a chunk should have. Other limits follow it, so tests can shrink them all."""

    vector_bits: int
    deterministic: bool
    chunk_work: int

    @property
    def large_loop(self) -> int:
        """The fewest trips in all for which a loop nest is worth temporary memory or more code."""
        return self.chunk_work // 16

    @property
    def large_window(self) -> int:
        """The fewest elements that are too many to copy for each chunk without a thought."""
        return self.chunk_work // 58

    @property
    def wave(self) -> int:
        """How many elements the chunks' copies may always have at once."""
        return self.chunk_work * 8
