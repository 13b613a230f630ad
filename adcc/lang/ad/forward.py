"""Forward mode."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from adcc.ir.nodes import DUAL
from adcc.lang.ad.clearing import clear_channel
from adcc.lang.ad.operands import differentiable, refuse_nesting, shaped_like
from adcc.lang.dtypes import ArgumentError
from adcc.parse.trace import error
from adcc.runtime import memory
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.runtime.watchers import differentiating
from adcc.tape.agreement import Agreement
from adcc.tape.recorder import Recorder


def _clear_tangent(storage: Storage) -> None:
    """Entry cannot reach arrays, or the fields that another thread used last."""
    if (tangent := storage.channels[DUAL]) is not None:
        memory.zero(tangent)


class FwdMode:
    """Kernels launched inside its `with` block also leave, in each field's `dual`, the derivative along `seed`.

    `seed` has a number for each of `param`'s, and may be left out if there is only one.
    """

    def __init__(self, loss: Any, param: Any, seed: Any = None, clear_gradients: bool = True) -> None:
        self.loss = list(loss) if isinstance(loss, list | tuple) else [loss]
        self.param = param
        self.seed = seed
        self._clear_gradients = clear_gradients
        self._open = ExitStack()

    def __enter__(self) -> FwdMode:
        refuse_nesting("forward mode")
        differentiating("`FwdMode`", None)
        outputs = [differentiable(output, "loss", forward=True) for output in self.loss]
        param = differentiable(self.param, "parameter", forward=True)
        if self.seed is None and param.values.size != 1:
            message = f"the parameter has {param.values.size} numbers, so forward mode needs a direction"
            raise error("bad-arguments", message, "pass `seed=`, with one number for each", ArgumentError)
        seed = shaped_like(1.0 if self.seed is None else self.seed, param, "seed")
        clear = _clear_tangent if self._clear_gradients else None
        recorder = Recorder(tangents=Program.buffers_with_duals, reverses=False, on_first_use=clear)
        if self._clear_gradients:
            clear_channel(DUAL)
        for storage in (*outputs, param):
            recorder.use(storage).channel(DUAL)
        param.channel(DUAL)[...] = seed
        if param not in outputs:
            self._open.callback(param.channel(DUAL).fill, 0)
        agreement = Agreement(recorder)
        self._open.push(lambda kind, *_: agreement.check(outputs, corrects=False) if kind is None else None)
        self._open.enter_context(recorder.opened())
        return self

    def __exit__(self, *details: Any) -> None:
        self._open.__exit__(*details)
