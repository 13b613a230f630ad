"""Shows a watcher what PyTorch's autograd does, from the moment that the program imports it."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Protocol
from unittest import mock


class Listener(Protocol):
    """Each method is given the work to do, and gives its result."""

    def applying(
        self, function: type, args: tuple[Any, ...], kwargs: dict[str, Any], work: Callable[[], Any]
    ) -> Any: ...

    def going_back(self, ctx: Any, given: tuple[Any, ...], work: Callable[[], Any]) -> Any:
        """For one `Function`'s backward."""

    def running_engine(self, keeps_graph: bool, work: Callable[[], Any]) -> Any: ...

    def running_gradcheck(self, work: Callable[[], Any]) -> Any: ...


class _Finder(MetaPathFinder):
    def __init__(self, on_import: Callable[[], None]) -> None:
        self._on_import, self._is_looking = on_import, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "torch" or self._is_looking:
            return None
        with mock.patch.object(self, "_is_looking", True):
            spec = importlib.util.find_spec(name)
        if spec is not None and (loader := spec.loader) is not None:
            load = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                load(module)
                self._on_import()

            loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


@contextmanager
def once_torch_is_loaded(action: Callable[[ExitStack], None]) -> Iterator[None]:
    """The action may put what undoes it on the stack."""
    with ExitStack() as undo:
        if sys.modules.get("torch"):
            action(undo)
        else:
            sys.meta_path.insert(0, finder := _Finder(lambda: action(undo)))
            undo.callback(sys.meta_path.remove, finder)
        yield


def install(listener: Listener, undo: ExitStack) -> None:
    autograd, checks = sys.modules["torch"].autograd, sys.modules["torch.autograd.gradcheck"]
    function, node = autograd.Function, autograd.function.BackwardCFunction
    forward, backward = function.apply.__func__, node.apply
    engine, gradcheck = autograd._engine_run_backward, checks._gradcheck_helper

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        return listener.applying(cls, args, kwargs, lambda: forward(cls, *args, **kwargs))

    def apply_backward(self: Any, *args: Any) -> Any:
        return listener.going_back(self, args, lambda: backward(self, *args))

    def run_engine(*args: Any, **kwargs: Any) -> Any:
        return listener.running_engine(bool(args[2]), lambda: engine(*args, **kwargs))

    def run_gradcheck(*args: Any, **kwargs: Any) -> Any:
        return listener.running_gradcheck(lambda: gradcheck(*args, **kwargs))

    for owner, name, replacement in (
        (function, "apply", classmethod(apply)),
        (node, "apply", apply_backward),
        (autograd, "_engine_run_backward", run_engine),
        (checks, "_gradcheck_helper", run_gradcheck),
    ):
        undo.enter_context(mock.patch.object(owner, name, replacement))
