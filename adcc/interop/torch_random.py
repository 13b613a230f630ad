"""Ties a call's random numbers to the state of PyTorch's generator, which `torch.utils.checkpoint` puts back.

A call that draws any takes one number from that generator, but only as its name. A new name gets the next seeds of
adcc's own stream, and a known one gets those that it had. So a run is reproducible even if PyTorch was never seeded.
"""

import torch

from adcc.parse.trace import error
from adcc.runtime.config import settings

_REMEMBERED = 1 << 16


class Draws:
    """Gives the seed of one call's launch with this number, from 1."""

    def __init__(self) -> None:
        self._runs: list[range] | None = None

    def __call__(self, number: int) -> int:
        if self._runs is None:
            self._runs = _seeds_of(int(torch.empty((), dtype=torch.int64, device="cpu").random_()))
        runs = self._runs
        for run in runs:
            if number <= len(run):
                return run[number - 1]
            number -= len(run)
        seed = settings.stream.next_seed()
        runs.append(range(runs.pop().start if runs and runs[-1].stop == seed else seed, seed + 1))
        return seed


def _seeds_of(name: int) -> list[range]:
    known = settings.named_seeds
    if name not in known and len(known) >= _REMEMBERED:
        if torch._C._current_graph_task_id() != -1:  # in a backward pass, so this is probably a recomputation
            message = f"the random numbers of this call are forgotten, since {_REMEMBERED} later calls drew some"
            raise error("random-replay", message, "take more steps in each call, or pass the noise as an input")
        known.popitem(last=False)
    return known.setdefault(name, [])
