"""`ti.ad`. `Tape` is here, above the other packages, because it can ask for the checker."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from adcc.ir.nodes import GRAD
from adcc.lang.ad.clearing import clear_all_gradients, clear_channel
from adcc.lang.ad.custom import grad_for, grad_replaced, no_grad
from adcc.lang.ad.forward import FwdMode
from adcc.lang.ad.functional import hessian, hvp, jacobian, jvp, vjp
from adcc.lang.ad.handlers import TapeHandler, handlers
from adcc.lang.ad.operands import refuse_nesting, scalar_loss
from adcc.lang.dtypes import ArgumentError
from adcc.parse.trace import error
from adcc.runtime import claims, native
from adcc.runtime.config import settings
from adcc.runtime.sizes import parse_size
from adcc.tape.recorder import Recorder

__all__ = [
    "FwdMode", "Tape", "clear_all_gradients", "grad_for", "grad_replaced", "hessian", "hvp", "jacobian", "jvp",
    "no_grad", "vjp",
]  # fmt: skip


def __dir__() -> list[str]:
    return __all__


class Tape:
    """Records the kernels launched inside its `with` block, and on leaving it differentiates `loss`.

    Entry zeroes the loss and, with `clear_gradients`, all fields' gradients. `validation` has no effect, since
    there are no rules to violate. The gradients of the fields in `grad_check` are checked as by `adcc.gradcheck`.
    Past `memory_limit` (bytes, or a text such as "64MB") the tape recomputes what it would have saved.
    """

    def __init__(
        self,
        loss: Any = None,
        clear_gradients: bool = True,
        validation: bool = False,
        grad_check: Sequence[Any] | None = None,
        memory_limit: int | str | None = None,
    ) -> None:
        self.loss = loss
        try:
            self._memory_limit = settings.options.memory_limit if memory_limit is None else parse_size(memory_limit)
        except ValueError as failure:
            remedy = 'give a number of bytes, or a text such as "64MB"'
            raise error("bad-option", f"bad `memory_limit`: {failure}", remedy, ArgumentError) from None
        self._clear_gradients = clear_gradients
        self._grad_check = grad_check
        self._recorder: Recorder | None = None
        self._open = ExitStack()
        self._was_entered = False

    def __enter__(self) -> Tape:
        refuse_nesting("a tape")
        if self._was_entered:
            raise error("tape-reused", "this tape has already been used", "make a new `ti.ad.Tape` for each pass")
        self._loss = scalar_loss(self.loss)
        self._was_entered = True
        claims.claim(self._loss)
        spared = clear_channel(GRAD) if self._clear_gradients else {}
        self._loss.values.fill(0)
        if self._loss.foreign:
            self._loss.channel(GRAD).fill(0)  # we cannot see writes to a tensor, so a seed is one that is not 0
        native.watch_interrupts()
        self._handler = handlers[-1] if handlers else TapeHandler()
        if self._grad_check and not handlers:
            from adcc.check.api import TapeChecker  # most programs never load the checker

            self._handler = TapeChecker(self._grad_check)
        self._recorder = self._handler.begin(self._loss, self._memory_limit)
        self._recorder.still_to_clear = spared
        self._open.enter_context(self._recorder.opened())
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._open.close()
        recorder, self._recorder = self._recorder, None
        if kind is None and recorder is not None:
            if self._loss.adopt_gradient:
                self._loss.adopt_gradient()
            recorder.adopt_gradients()
            seed = self._loss.channel(GRAD)
            if not (seed.any() if self._loss.foreign else self._loss in recorder.seeded):
                seed.fill(1)
            self._handler.end(self._loss, recorder)
