"""Derivatives of whole programs, as NumPy arrays. Each function leaves all fields and arrays as it found them.

`run` is a function of no arguments that launches kernels. `wrt` and `outputs` are fields, ndarrays or tensors,
or nested tuples of them; directions and results are nested in the same way.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from adcc.ir.nodes import DUAL, GRAD
from adcc.lang.ad.operands import differentiable, refuse_nesting, scalar_loss, shaped_like
from adcc.lang.dtypes import ArgumentError
from adcc.lang.trees import leaves, nest
from adcc.parse.trace import error
from adcc.runtime import memory
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.runtime.watchers import differentiating
from adcc.tape.agreement import Agreement, disagreement, modes_agree
from adcc.tape.recorder import Recorder
from adcc.tape.seeds import seed_loss
from adcc.tape.snapshot import Snapshot
from adcc.tape.steps import Custom

Run = Callable[[], object]


def jvp(run: Run, outputs: Any, wrt: Any, direction: Any) -> Any:
    """The derivative of the outputs' final values as the inputs move along `direction`."""
    results = _storages(outputs, "output", forward=True)
    _announce("jvp", run, _storages(wrt, "input", forward=True), results)
    with _trial(results, duals=True, reverses=False) as tape:
        _seed(tape, DUAL, wrt, direction, "input", forward=True)
        agreement = Agreement(tape)
        _record(tape, run)
        agreement.check(results, corrects=True)
        return nest(outputs, _contents(results, DUAL))


def vjp(run: Run, outputs: Any, wrt: Any, direction: Any) -> Any:
    """The gradient of the sum of the outputs' final values, weighted by `direction`."""
    inputs = _storages(wrt, "input")
    _announce("vjp", run, inputs, _storages(outputs, "output"))
    with _trial(inputs) as tape:
        _record(tape, run)
        _seed(tape, GRAD, outputs, direction, "output")
        tape.backward()
        return nest(wrt, _contents(inputs, GRAD))


def jacobian(run: Run, outputs: Any, wrt: Any) -> Any:
    """For each output and then each input, an array whose shape is the output's followed by the input's."""
    inputs, results = _storages(wrt, "input"), _storages(outputs, "output")
    _announce("jacobian", run, inputs, results)
    with _trial([*inputs, *results]) as tape:
        _record(tape, run)

        def row(output: Storage, index: tuple[int, ...]) -> list[np.ndarray]:
            for storage in tape.storages:
                if (gradient := storage.channels[GRAD]) is not None:
                    memory.zero(gradient)
            output.channel(GRAD)[index] = 1
            tape.backward()
            return _contents(inputs, GRAD)

        return nest(outputs, [nest(wrt, _stack(output, inputs, row)) for output in results])


def hvp(run: Run, loss: Any, wrt: Any, direction: Any) -> Any:
    """The loss's Hessian times `direction`. As on a tape, the loss starts at zero."""
    inputs = _storages(wrt, "input")
    _announce("hvp", run, inputs, [scalar_loss(loss)])
    return nest(wrt, _hessian_times(run, loss, inputs, lambda tape: _seed(tape, DUAL, wrt, direction, "input")))


def hessian(run: Run, loss: Any, wrt: Any) -> Any:
    """For each pair of inputs, an array whose shape is the first's followed by the second's.

    It calls `run` once for each number in `wrt`.
    """
    inputs = _storages(wrt, "input")
    _announce("hessian", run, inputs, [scalar_loss(loss)])

    def row(first: Storage, index: tuple[int, ...]) -> list[np.ndarray]:
        return _hessian_times(run, loss, inputs, lambda tape: first.channel(DUAL).__setitem__(index, 1))

    return nest(wrt, [nest(wrt, _stack(first, inputs, row)) for first in inputs])


def _hessian_times(run: Run, loss: Any, inputs: list[Storage], seed: Callable[[Recorder], None]) -> list[np.ndarray]:
    total = scalar_loss(loss)
    with _trial([total, *inputs], duals=True) as tape:
        total.values.fill(0)
        seed(tape)
        directions = _contents(inputs, DUAL)
        _record(tape, run)
        seed_loss(tape, total)
        seeded = list({total, *tape.seeded})
        forward = zip(_contents(seeded, GRAD), _contents(seeded, DUAL), strict=True)
        tape.backward()
        reverse = zip(_contents(inputs, GRAD), directions, strict=True)
        if any(isinstance(step, Custom) for step in tape.journal) and not modes_agree(tape.storages, forward, reverse):
            raise disagreement(tape.journal)
        return _contents(inputs, GRAD | DUAL)


@contextmanager
def _trial(storages: Sequence[Storage], *, duals: bool = False, reverses: bool = True) -> Iterator[Recorder]:
    tangents = Program.buffers_with_duals if duals else None
    with Snapshot() as snapshot:
        tape = Recorder(tangents=tangents, reverses=reverses, on_first_use=snapshot.isolate)
        for storage in storages:
            tape.use(storage)
        yield tape


def _announce(name: str, run: Run, inputs: Sequence[Storage], outputs: Sequence[Storage]) -> None:
    def recording(tape: Recorder, begin: Run) -> tuple[Sequence[Storage], Sequence[Storage]]:
        for storage in (*inputs, *outputs):
            tape.use(storage)
        begin()
        _record(tape, run)
        return inputs, outputs

    refuse_nesting("this function")
    has_gradients = all(storage.channels[GRAD] is not None for storage in (*inputs, *outputs))
    differentiating(f"`ti.ad.{name}`", recording if has_gradients else None)


def _record(tape: Recorder, run: Run) -> None:
    with tape.opened():
        run()


def _seed(tape: Recorder, channel: int, operands: Any, direction: Any, role: str, *, forward: bool = False) -> None:
    if isinstance(operands, tuple | list):
        if not isinstance(direction, tuple | list) or len(direction) != len(operands):
            message = f"the direction is not nested like the {role}s"
            raise error("shape-mismatch", message, f"give a tuple of {len(operands)} here", ArgumentError)
        for pair in zip(operands, direction, strict=True):
            _seed(tape, channel, *pair, role, forward=forward)
    else:
        storage = differentiable(operands, role, forward=forward)
        tape.use(storage)
        seeds = storage.channel(channel)
        seeds[...] = memory.to_host(seeds) + shaped_like(direction, storage, "direction")


def _storages(operands: Any, role: str, *, forward: bool = False) -> list[Storage]:
    return [differentiable(operand, role, forward=forward) for operand in leaves(operands)]


def _contents(storages: Sequence[Storage], channel: int) -> list[np.ndarray]:
    return [memory.to_host(storage.channel(channel)) for storage in storages]


def _stack(
    outer: Storage, inputs: Sequence[Storage], row: Callable[[Storage, tuple[int, ...]], list[np.ndarray]]
) -> list[np.ndarray]:
    blocks = [np.zeros(outer.values.shape + inner.values.shape, inner.values.dtype) for inner in inputs]
    for index in np.ndindex(outer.values.shape):
        for block, part in zip(blocks, row(outer, index), strict=True):
            block[index] = part
    return blocks
