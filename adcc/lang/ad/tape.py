"""Reverse mode."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from adcc.ir.nodes import GRAD
from adcc.lang import registry
from adcc.lang.ad.operands import refuse_nesting, scalar_loss
from adcc.lang.dtypes import ArgumentError
from adcc.parse.trace import error
from adcc.runtime import claims, native
from adcc.runtime.config import settings
from adcc.runtime.sizes import parse_size
from adcc.runtime.storage import Storage
from adcc.tape import recorder as recording


def clear_all_gradients() -> None:
    """Zeroes the gradient of every field but those that another live thread's tape used last. Arrays keep theirs."""
    clear_channel(GRAD)


def clear_channel(channel: int) -> dict[Storage, int]:
    """Returns what it left, because another thread is using it."""
    return claims.clear_unclaimed([field._storage for field in registry.live_fields()], channel)


class Hooks:
    """How tapes record and end. The command line replaces `hooks` to watch, check or stop a script."""

    def begin(self, tape: Tape) -> recording.Tape:
        """The recorder for a block that is being entered. The loss and the gradients are already zeroed."""
        return recording.Tape()

    def end(self, tape: Tape, recorder: recording.Tape) -> None:
        """Called when a block ends without an exception. The recorder is closed and the seed is set."""
        recorder.backward()


hooks = Hooks()

# The checker is built on this package, so it is a plug-in here: nothing loads it until a tape asks for it.
_CHECKER = "adcc.check.api"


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
        self._recorder: recording.Tape | None = None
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
        self._hooks = hooks
        if self._grad_check and type(hooks) is Hooks:
            self._hooks = importlib.import_module(_CHECKER).CheckingHooks(self._grad_check)
        self._recorder = self._hooks.begin(self)
        self._recorder.still_to_clear = spared
        self._recorder.set_memory_limit(self._memory_limit)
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
            self._hooks.end(self, recorder)
