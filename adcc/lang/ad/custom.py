"""Decorators that replace or remove the gradient of a Python function's launches."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from adcc.lang.ad.python_state import PythonState
from adcc.lang.dtypes import ArgumentError
from adcc.lang.kernel import Kernel
from adcc.parse.trace import error
from adcc.parse.values import Tensor
from adcc.tape.context import current
from adcc.tape.recorder import Recorder
from adcc.tape.steps import launches

_Function = Callable[..., Any]
_REPLACED = "_adcc_gradient_is_replaced"


def grad_replaced(func: _Function) -> _Function:
    """On a tape, the function given to `grad_for` stands in for the adjoints of all that this one launches."""

    @functools.wraps(func, updated=())
    def replaced(*args: Any, **kwargs: Any) -> Any:
        context, forward = current(), functools.partial(_bound(func, args), **kwargs)
        if context is None:
            return forward()
        backward = replaced.grad  # type: ignore[attr-defined]
        if backward is None and context.needs_backward:
            remedy = f"define it under `@ti.ad.grad_for({func.__name__})`"
            raise error("no-backward", f"`{func.__name__}` has no backward function", remedy)
        kept = {name: _by_value(value) for name, value in kwargs.items()}
        backward = functools.partial(_bound(backward, tuple(map(_by_value, args))), **kept)
        if isinstance(context, Recorder) and context.needs_backward:
            return _call_keeping_python_state(context, forward, backward)
        return context.call_custom(forward, backward)

    vars(replaced).update({_REPLACED: True, "grad": None})
    return replaced


def _call_keeping_python_state(recorder: Recorder, forward: _Function, backward: _Function) -> Any:
    @functools.wraps(backward)
    def restoring() -> None:
        with state.restored():
            backward()

    first = len(recorder.journal)
    result = recorder.call_custom(forward, restoring)
    state = PythonState(launches(recorder.journal[first:]))
    return result


def grad_for(primal: _Function) -> Callable[[_Function], _Function]:
    """Marks the backward function of `primal`. It gets the same arguments, and the state that `primal` left."""
    if not getattr(primal, _REPLACED, False):
        name = getattr(primal, "__name__", primal)
        remedy = "decorate it with `@ti.ad.grad_replaced`"
        raise error("bad-arguments", f"the gradient of `{name}` is not replaceable", remedy, ArgumentError)

    def register(func: _Function) -> _Function:
        primal.grad = func  # type: ignore[attr-defined]
        return func

    return register


def no_grad(func: _Function) -> _Function:
    """All that the function writes counts as a constant."""

    @functools.wraps(func, updated=())
    def detached(*args: Any, **kwargs: Any) -> Any:
        context, call = current(), _bound(func, args)
        if context is None:
            return call(**kwargs)
        with context.detached():
            return call(**kwargs)

    return detached


def _by_value(argument: Any) -> Any:
    """Python may change a vector before the backward pass. One that is a field's element is the tape's to restore."""
    if isinstance(argument, Tensor) and isinstance(argument._entries, list):
        return argument._like(argument._shape, argument._entries[:])
    return argument


def _bound(func: _Function | None, args: tuple[Any, ...]) -> _Function:
    """A decorated method that is itself a kernel must be bound to its object."""
    if isinstance(func, Kernel) and args and func._owner is None and func._parameters[0].annotation is None:
        return functools.partial(func.__get__(args[0]), *args[1:])
    return functools.partial(func or (lambda *_, **__: None), *args)
