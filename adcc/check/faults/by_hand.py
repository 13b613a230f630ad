"""Races and NaNs in a backward pass that runs off a tape, where the sanitizer can watch each launch."""

import numpy as np

from adcc.check.faults.nonfinite import check_finite
from adcc.check.faults.sanitizer import Sanitizer
from adcc.check.replay.inputs import Entries
from adcc.check.replay.replayer import Replayer
from adcc.check.replay.replica import Replica
from adcc.check.report import Finding, finding
from adcc.ir.diagnostics import Span
from adcc.runtime.watchers import watched_by


def races_by_hand(replica: Replica) -> list[Finding]:
    return _sanitized(replica, Sanitizer(is_bad=None))


def check_by_hand(replica: Replica, gradients: Entries, place: Span | None) -> Finding | None:
    """As `check_finite`."""
    found, by_hand = check_finite(replica, {}, place), replica.history.by_hand
    if found or by_hand is None or all(np.isfinite(gradient).all() for gradient in gradients.values()):
        return found
    for found in _sanitized(replica, Sanitizer(finds_races=False, is_bad=lambda numbers: ~np.isfinite(numbers))):
        return found
    message = f"{by_hand.name} gives a gradient that is not finite, though no kernel made it so"
    return finding("non-finite", by_hand.span, message, "look at what Python computes")


def _sanitized(replica: Replica, sanitizer: Sanitizer) -> list[Finding]:
    replayer = Replayer(replica)
    replayer.reset()
    replayer.forward_by_hand()
    with watched_by(sanitizer):
        replayer.backward_by_hand()
    return sanitizer.findings
