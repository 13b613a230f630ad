"""Decorators that replace or remove the gradient of a Python function's launches."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from adcc.chains.functions import Link
from adcc.chains.scopes import Scope
from adcc.lang import registry
from adcc.lang.ad.python_state import Contents, PythonState
from adcc.lang.dtypes import ArgumentError
from adcc.lang.kernel import Kernel
from adcc.parse.trace import error
from adcc.parse.values import Tensor
from adcc.runtime.watchers import linking, watchers
from adcc.tape.context import current
from adcc.tape.recorder import Recorder
from adcc.tape.steps import Custom, launches

_Function = Callable[..., Any]
_LINK, _INNER = "_adcc_link", "_adcc_backward"
TANGENTS = "_adcc_tangents"  # on a function of adcc's own under `grad_replaced`: see `Custom.set_tangents`


def grad_replaced(func: _Function) -> _Function:
    """On a tape, the function given to `grad_for` stands in for the adjoints of all that this one launches."""

    link, function = Link(getattr(func, "__name__", "function")), _unbound(func)

    @functools.wraps(func, updated=())
    def replaced(*args: Any, **kwargs: Any) -> Any:
        context = current()
        if context is None:
            return _call(link, function, args, kwargs) if watchers else link.call(function, args, kwargs)
        forward, backward = functools.partial(_bound(func, args), **kwargs), replaced.grad  # type: ignore[attr-defined]
        if backward is None and context.needs_backward and not context.duals:
            remedy = f"define it under `@ti.ad.grad_for({func.__name__})`"
            raise error("no-backward", f"`{func.__name__}` has no backward function", remedy)
        kept = {name: _by_value(value) for name, value in kwargs.items()}
        backward = functools.partial(_bound(getattr(backward, _INNER, backward), tuple(map(_by_value, args))), **kept)
        if isinstance(context, Recorder) and context.needs_backward:
            tangents = (own := getattr(replaced, TANGENTS, None)) and functools.partial(own, *args, **kwargs)
            return _call_keeping_state(context, forward, backward, tangents, Contents([*args, *kwargs.values()]))
        return context.call_custom(forward, backward)

    vars(replaced).update({_LINK: link, "grad": None})
    registry.add_replaced(replaced)
    return replaced


def _call(link: Link, function: _Function, args: tuple[Any, ...], kwargs: Any, is_detached: bool = False) -> Any:
    with linking(lambda work: link.call(lambda *_: work(), args, {}), is_detached=is_detached):
        return link.call(function, args, kwargs)


def _unbound(func: _Function) -> _Function:
    return (lambda *args, **kwargs: _bound(func, args)(**kwargs)) if isinstance(func, Kernel) else func


def _call_keeping_state(
    recorder: Recorder, forward: _Function, backward: _Function, tangents: _Function | None, arguments: Contents
) -> Any:
    def scoped() -> Any:
        with scope.restarted().opened():
            return forward()

    def restoring(function: _Function = backward) -> None:
        with state.restored(), arguments.restored(), Scope(scope).opened():
            function()

    vars(scoped)["__wrapped__"], vars(restoring)["__wrapped__"] = forward, backward  # for their names and lines
    first, scope = len(recorder.journal), Scope()
    result = recorder.call_custom(scoped, restoring)
    state = PythonState(launches(recorder.journal[first:]))
    arguments.forget_results()
    if tangents and isinstance(step := recorder.journal[-1], Custom):
        step.set_tangents = functools.partial(restoring, tangents)
    return result


def grad_for(primal: _Function) -> Callable[[_Function], _Function]:
    """Marks the backward function of `primal`. It gets the same arguments, and the state that `primal` left."""
    link: Link | None = getattr(primal, _LINK, None)
    if link is None:
        name = getattr(primal, "__name__", primal)
        remedy = "decorate it with `@ti.ad.grad_replaced`"
        raise error("bad-arguments", f"the gradient of `{name}` is not replaceable", remedy, ArgumentError)

    def register(func: _Function) -> _Function:
        @functools.wraps(func, updated=())
        def grad(*args: Any, **kwargs: Any) -> Any:
            call = functools.partial(_bound(func, args), **kwargs)
            if current() is not None:
                return call()
            with linking(functools.partial(link.backward, args)):
                return link.backward(args, call)

        setattr(grad, _INNER, func)
        primal.grad = grad  # type: ignore[attr-defined]
        return func

    return register


def has_backward_function(function: Any) -> bool:
    return hasattr(function.grad, _INNER)


def no_grad(func: _Function) -> _Function:
    """All that the function writes counts as a constant."""
    link, function = Link(getattr(func, "__name__", "function")), _unbound(func)

    @functools.wraps(func, updated=())
    def detached(*args: Any, **kwargs: Any) -> Any:
        context = current()
        if context is None:
            return _call(link, function, args, kwargs, True) if watchers else link.call(function, args, kwargs)
        with context.detached():
            return _bound(func, args)(**kwargs)

    def grad(*args: Any, **kwargs: Any) -> None:
        if current() is None:
            with linking(lambda _: link.cut(args)):
                link.cut(args)

    detached.grad = grad  # type: ignore[attr-defined]
    registry.add_replaced(detached)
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
