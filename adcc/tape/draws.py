"""Random numbers in custom gradients."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from adcc.runtime.config import settings
from adcc.tape.usage import Launch


def with_same_draws(backward: Callable[[], object], draws: int, launches: Sequence[Launch]) -> None:
    """A backward function meets its forward function's random numbers, whether it launches again or calls `grad`."""
    counts: Counter[object] = Counter()
    for recording, inputs, _, _ in launches:
        if recording.program.kernel.seed is not None:
            *scalars, seed = inputs
            key = (recording.program, *scalars)
            counts[key] += 1
            recording.program.seeds.recall(scalars, seed, counts[key])
    later, settings.launches_with_random = settings.launches_with_random, draws
    try:
        backward()
    finally:
        settings.launches_with_random = later
