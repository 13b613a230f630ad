"""All that one replay gives, to compare with another's."""

from collections.abc import Sequence

import numpy as np

from adcc.check.replay.inputs import Input
from adcc.check.replay.replayer import Replayer, replay_tape
from adcc.runtime.storage import Storage

Outcomes = list[tuple[str, np.ndarray]]


def outcomes(
    replayer: Replayer, inputs: Sequence[Input], also: Sequence[Storage] = (), *, jitter: bool = False
) -> Outcomes:
    """By name: the results, the values of `also`, and the inputs' gradients. `jitter` moves each input's last bit."""
    replica, history, tape = replayer.replica, replayer.history, replay_tape()
    replayer.reset()
    moved = [(replica.values(item.storage), history.initial[item.storage]) for item in inputs if jitter]
    for values, _ in moved:
        values[...] = np.nextafter(values, values * 2)
    try:
        replayer.record(tape)
        found = [(history.name(s), replica.values(s)[seed != 0].astype(float)) for s, seed in history.seeds.items()]
        found += [(history.name(storage), replica.values(storage).astype(float).ravel()) for storage in also]
        replayer.backward(tape)
    finally:
        for values, initial in moved:
            values[...] = initial
    gradients = replica.gradients(item.storage for item in inputs)
    return found + [(f"{item.name}.grad", item.pick(gradients[item.storage])) for item in inputs]


def distance(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.nan_to_num(abs(a - b), nan=np.inf, posinf=np.inf).max(initial=0))
