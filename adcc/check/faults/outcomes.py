"""All that one replay gives, to compare with another's."""

from collections.abc import Sequence

import numpy as np

from adcc.check.replay.inputs import Input, gradients_of
from adcc.check.replay.replayer import Replayer
from adcc.runtime.storage import Storage

Outcomes = list[tuple[str, np.ndarray]]


def outcomes(
    replayer: Replayer, inputs: Sequence[Input], also: Sequence[Storage] = (), *, jitter: bool = False
) -> Outcomes:
    """By name: the results, the values of `also`, and the inputs' gradients. `jitter` moves each input's last bit."""
    replica, history, found = replayer.replica, replayer.history, Outcomes()
    replayer.reset()
    moved = [(values := replica.values(item.storage), values.copy()) for item in inputs if jitter]
    for values, _ in moved:
        values[...] = np.nextafter(values, values * 2)

    def note_results() -> None:
        found.extend((history.name(s), replica.values(s)[seed != 0].astype(float)) for s, seed in history.seeds.items())
        found.extend((history.name(storage), replica.values(storage).astype(float).ravel()) for storage in also)

    try:
        replayer.differentiate(note_results)
    finally:
        for values, initial in moved:
            values[...] = initial
    return found + [(f"{item.name}.grad", gradient) for item, gradient in gradients_of(replica, inputs).items()]


def distance(a: np.ndarray, b: np.ndarray) -> float:
    if np.array_equal(a, b):
        return 0.0
    return float(np.nan_to_num(abs(a - b), nan=np.inf, posinf=np.inf).max(initial=0))
