"""Holds tangents to custom gradients.

Tangents go through a custom gradient's forward function. That is right only if its backward function is that
function's derivative, which a straight-through estimator's is not. So the run is also differentiated in reverse from
its first custom gradient on, and the two modes must agree along a random direction.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from adcc.ir.diagnostics import AdccError, Diagnostic
from adcc.ir.nodes import DUAL, GRAD
from adcc.runtime import memory
from adcc.runtime.storage import Storage
from adcc.tape.recorder import Recorder
from adcc.tape.snapshot import Snapshot
from adcc.tape.steps import Custom, Step

Pairs = Iterable[tuple[np.ndarray, np.ndarray]]

_MOST_ROWS = 256  # each costs a backward pass
_TOLERANCES = {2: 1e-1, 4: 1e-3, 8: 1e-7}  # by the size of the narrowest float


def random_weights(outputs: Sequence[Storage]) -> list[np.ndarray]:
    generator = np.random.default_rng(0)
    return [generator.uniform(0.5, 1.5, output.values.shape).astype(output.values.dtype) for output in outputs]


def modes_agree(storages: Iterable[Storage], forward: Pairs, reverse: Pairs) -> bool:
    """`forward` pairs the outputs' seeds with their tangents, and `reverse` the inputs' gradients with theirs."""
    terms = [np.multiply(*pair, dtype=float) for pair in forward] + [
        -np.multiply(*pair, dtype=float) for pair in reverse
    ]
    narrowest = min(storage.values.itemsize for storage in storages if storage.values.dtype.kind == "f")
    difference, size = sum(term.sum() for term in terms), sum(abs(term).sum() for term in terms)
    return not abs(difference) > _TOLERANCES[narrowest] * size


def disagreement(journal: Iterable[Step]) -> AdccError:
    customs = {step.name: step for step in journal if isinstance(step, Custom)}
    names = " or ".join(f"`{name}`" for name in customs)
    message = f"tangents through {names} do not agree with its backward function"
    remedy = (
        "use reverse mode, or `ti.ad.jacobian`; tangents need a forward function made of kernels, "
        "whose exact derivative the backward function is"
    )
    return AdccError(Diagnostic("cut-gradient", message, next(iter(customs.values())).span, remedy))


class Agreement:
    """For a recorder in forward mode, before it is opened."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._on_first_use = recorder, recorder.on_first_use
        self._tangents: dict[Storage, np.ndarray] | None = None  # as they were at the first custom gradient
        recorder.on_first_custom = self._start

    def _start(self) -> None:
        self._tangents = {}
        for storage in self._recorder.storages:
            self._keep_tangent(storage)
        self._after_first_use(self._keep_tangent)

    def _keep_tangent(self, storage: Storage) -> None:
        tangent = self._recorder.activity.carrier(storage).channels[DUAL]
        if tangent is not None and self._tangents is not None and tangent.any():
            self._tangents[storage] = memory.to_host(tangent)

    def _after_first_use(self, action: Callable[[Storage], None]) -> None:
        def on_first_use(storage: Storage) -> None:
            if self._on_first_use:
                self._on_first_use(storage)
            action(storage)

        self._recorder.on_first_use = on_first_use

    def check(self, outputs: Sequence[Storage], *, corrects: bool) -> None:
        """If it `corrects`, a few outputs get the tangents that the backward functions imply, in place of an error."""
        recorder = self._recorder
        has_only_tangents = any(s.channels[GRAD] is None and s.channels[DUAL] is not None for s in recorder.storages)
        if self._tangents is None or has_only_tangents:  # with which no backward function can work
            return
        outputs = list(dict.fromkeys(outputs))
        weights, tangents = random_weights(outputs), [memory.to_host(output.channel(DUAL)) for output in outputs]
        if modes_agree(recorder.storages, zip(weights, tangents, strict=True), self._in_reverse(outputs, weights)):
            return
        if not corrects or sum(tangent.size for tangent in tangents) > _MOST_ROWS:
            raise disagreement(recorder.journal)
        for output, tangent in zip(outputs, tangents, strict=True):
            for index in np.ndindex(tangent.shape):
                seed = np.zeros_like(tangent)
                seed[index] = 1
                tangent[index] = sum(
                    np.multiply(*pair, dtype=float).sum() for pair in self._in_reverse([output], [seed])
                )
        for output, tangent in zip(outputs, tangents, strict=True):
            output.channel(DUAL)[...] = tangent

    def _in_reverse(self, outputs: Sequence[Storage], seeds: Sequence[np.ndarray]) -> Pairs:
        recorder, activity = self._recorder, self._recorder.activity
        assert self._tangents is not None
        with Snapshot() as snapshot:

            def clear(storage: Storage) -> None:
                for channel in (GRAD, GRAD | DUAL) if storage.channels[GRAD] is not None else ():
                    storage.channel(channel)
                    snapshot.add(storage, [channel])
                    memory.zero(storage.channel(channel))

            self._after_first_use(clear)
            for storage in recorder.storages:
                clear(storage)
            for output, seed in zip(outputs, seeds, strict=True):
                output.channel(GRAD)[...] = seed
            recorder.backward()
            useful = [storage for storage in self._tangents if activity.is_useful(storage)]
            pairs = [(memory.to_host(activity.carrier(s).channel(GRAD)), self._tangents[s]) for s in useful]
        # What Python read before the first custom gradient has been given its gradient, and no more.
        return pairs + [(bar[0], activity.graph.states[node].dot) for node, bar in activity.graph.bars.items()]
