"""The gradient of a solve, with nothing kept of how its solution was found.

The solution enters the tape as a constant, and then takes steps of `x += L(b - A x)`, where L is the inverse of A as it
is now. They change no value. The residual is ordinary launches, so the gradient reaches whatever b and A depend on, and
L's is one more solve. One step makes the first derivative right, and two the second. The other step's solve has nothing
left to do, unless L was not A's inverse, which is thereby noticed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from adcc.ir.diagnostics import Diagnostic, KernelError
from adcc.ir.nodes import DUAL, GRAD
from adcc.ir.types import FROM_NUMPY
from adcc.lang.ad.custom import TANGENTS, grad_for, grad_replaced
from adcc.lang.linalg.vectors import blend, move
from adcc.lang.ndarrays import Ndarray, workspace
from adcc.parse.trace import caller_span
from adcc.tape.access import host_read, host_write
from adcc.tape.aside import aside
from adcc.tape.context import current, read, write

# By the size of a float: how closely a derivative is solved for, and what may be left for the other step.
_TOLERANCES = {4: (1e-6, 1e-2), 8: (1e-12, 1e-5)}


class System(Protocol):
    def apply(self, x: Ndarray, product: Ndarray) -> None:
        """By launches that a tape can follow."""

    def inverse(self, b: np.ndarray, tolerance: float, *, transposed: bool) -> np.ndarray:
        """Leaves a residual no longer than the tolerance."""


def is_followed() -> bool:
    """Whether a tape or forward mode is open. Even where it takes no derivative, it is spared the iterations."""
    return (context := current()) is not None and not context.is_off_tape


def solve(system: System, b: Any, x: Any, find: Callable[[], np.ndarray]) -> None:
    """Puts in `x` what `find` gives, with the derivative of the solution for `b`."""
    with aside():
        found = find()
    dtype = FROM_NUMPY[found.dtype]
    guess, product = (workspace(dtype, found.shape) for _ in range(2))
    steps = _Steps(system, *(workspace(dtype, found.shape, needs_grad=True) for _ in range(2)))
    guess.from_numpy(found)
    for number in range(2):
        system.apply(guess, product)
        blend(steps.residual, b, -1.0, product)
        _linear_solve(steps, number)
        blend(guess, guess, 1.0, steps.change)
    move(x, guess)


class _Steps:
    def __init__(self, system: System, residual: Ndarray, change: Ndarray) -> None:
        self.system, self.residual, self.change = system, residual, change
        self.span = caller_span()
        self.first_residual: np.ndarray | None = None
        self.lengths: dict[int, float] = {}  # by channel: of the right side of the step that was taken first

    def solved(self, b: np.ndarray, channel: int, *, is_first: bool) -> np.ndarray:
        length, (tolerance, slack) = float(np.sqrt(np.square(b, dtype=float).sum())), _TOLERANCES[b.itemsize]
        if is_first:
            self.lengths[channel] = length
        elif channel in (GRAD, DUAL) and length > slack * self.lengths[channel] > 0:
            message = (
                "the derivative of this solve fails its own check: the matrix is nearly singular, or not symmetric"
            )
            remedy = "use f64, or a solver for matrices that are not symmetric: `MatrixFreeBICGSTAB` or `LU`"
            raise KernelError(Diagnostic("no-convergence", message, self.span, remedy))
        tolerance *= max(length, self.lengths[channel])
        if not np.isfinite(length):
            return np.full_like(b, np.nan)
        if length <= tolerance:
            return np.zeros_like(b)
        with aside():
            return self.system.inverse(b, tolerance, transposed=bool(channel & GRAD))


@grad_replaced
def _linear_solve(steps: _Steps, number: int) -> None:
    """A replay on other inputs has another residual, and so comes to their solution."""
    context, residual, change = current(), steps.residual._storage, steps.change._storage
    steps.system.apply(steps.residual, steps.change)  # so that the tape keeps the Python values that the matrix reads
    values = host_read(residual, 0)
    steps.first_residual = values if steps.first_residual is None else steps.first_residual
    host_write(change, 0, None, steps.solved(values - steps.first_residual, 0, is_first=not number))
    if context is not None and context.duals:
        host_write(change, DUAL, None, steps.solved(host_read(residual, DUAL), DUAL, is_first=not number))


@grad_for(_linear_solve)
def _transposed_solve(steps: _Steps, number: int) -> None:
    context, residual, change = current(), steps.residual._storage, steps.change._storage
    channels = (GRAD, GRAD | DUAL) if context is not None and context.duals else (GRAD,)
    found = [steps.solved(host_read(change, channel), channel, is_first=bool(number)) for channel in channels]
    for channel, gradient in zip(channels, found, strict=True):
        host_write(residual, channel, None, gradient)
        host_write(change, channel, None, 0)


def _solve_for_tangents(steps: _Steps, number: int) -> None:
    residual, change = steps.residual._storage, steps.change._storage
    if residual.channels[DUAL] is not None:
        write(change, DUAL, None, steps.solved(read(residual, DUAL, None), DUAL, is_first=not number))


setattr(_linear_solve, TANGENTS, _solve_for_tangents)
