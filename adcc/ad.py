"""`ti.ad`. `Tape` is here, above the other packages, because it can ask for the checker."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

from adcc.ir.nodes import GRAD
from adcc.lang.ad.clearing import clear_all_gradients, clear_channel
from adcc.lang.ad.custom import grad_for, grad_replaced, no_grad
from adcc.lang.ad.forward import FwdMode
from adcc.lang.ad.functional import hessian, hvp, jacobian, jvp, vjp
from adcc.lang.ad.handlers import TapeHandler, handlers
from adcc.lang.ad.operands import refuse_nesting, scalar_loss, torch_parameters
from adcc.lang.arrays import as_storage
from adcc.lang.dtypes import ArgumentError
from adcc.parse.trace import error
from adcc.runtime import claims, native
from adcc.runtime.config import settings
from adcc.runtime.sizes import parse_size
from adcc.tape.recorder import Recorder
from adcc.tape.seeds import leftovers_aside, seed_loss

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
    The gradient crosses PyTorch's operations, and is added to the `.grad` of the tensors in `parameters`.
    """

    def __init__(
        self,
        loss: Any = None,
        clear_gradients: bool = True,
        validation: bool = False,
        grad_check: Sequence[Any] | None = None,
        memory_limit: int | str | None = None,
        parameters: Iterable[Any] | None = None,
    ) -> None:
        self.loss = loss
        try:
            self._memory_limit = settings.options.memory_limit if memory_limit is None else parse_size(memory_limit)
        except ValueError as failure:
            remedy = 'give a number of bytes, or a text such as "64MB"'
            raise error("bad-option", f"bad `memory_limit`: {failure}", remedy, ArgumentError) from None
        self._clear_gradients = clear_gradients
        self._grad_check = grad_check
        self._parameters = [] if parameters is None else torch_parameters(parameters)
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
        self._loss.channel(GRAD).fill(0)
        native.watch_interrupts()
        self._handler = handlers[-1] if handlers else TapeHandler()
        if self._grad_check and not handlers:
            from adcc.check.api import TapeChecker  # most programs never load the checker

            self._handler = TapeChecker(self._grad_check)
        self._recorder = self._handler.begin(self._loss, self._memory_limit)
        self._recorder.still_to_clear, self._recorder.notes_zeros = spared, type(self._handler) is TapeHandler
        self._recorder.use(self._loss)
        if self._parameters:
            self._recorder.torch.parameters = self._parameters
            for parameter in self._parameters if self._recorder.torch.is_explicit else ():
                self._recorder.use(as_storage(parameter))
        self._open.enter_context(self._recorder.opened())
        return self

    def __exit__(self, kind: type[BaseException] | None, failure: Any, traceback: Any) -> None:
        recorder, self._recorder = self._recorder, None
        self._open.__exit__(kind, failure, traceback)
        if kind is None and recorder is not None:
            if self._parameters and not recorder.torch.has_returns and not recorder.tensors:
                message = "no tensor that requires a gradient entered the tape, so none can reach its `parameters`"
                remedy = "run the network, and `from_torch` its result, inside the block and outside `torch.no_grad`"
                raise error("cut-gradient", message, remedy)
            recorder.adopt_gradients()
            with leftovers_aside(recorder, self._loss):
                seed_loss(recorder, self._loss)
                self._handler.end(self._loss, recorder)
