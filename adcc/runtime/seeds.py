"""What the tape and the checker still call. An adjoint now gets its launch's seed among its inputs."""

from collections.abc import Sequence
from typing import Any


class Seeds:
    def adopt(self, other: "Seeds", scalars: Sequence[Any]) -> None:
        """Does nothing."""

    def recall(self, scalars: Sequence[Any], seed: int, launches: int) -> None:
        """Does nothing."""
