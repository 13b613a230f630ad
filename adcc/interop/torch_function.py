"""What `to_torch` returns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from adcc.interop import torch_autograd, torch_operator
from adcc.interop.functions import Function
from adcc.lang.trees import nest


def wrap(function: Function) -> Callable[..., Any]:
    key = torch_operator.register(function)

    def bridged(*args: Any, **kwargs: Any) -> Any:
        arguments = function.bind(args, kwargs)
        if not torch.compiler.is_compiling():
            outputs = torch_autograd.apply(function, arguments)
        elif torch_operator.accepts(arguments):
            outputs = torch_operator.apply(key, arguments)
        else:
            outputs = torch.compiler.disable(torch_autograd.apply)(function, arguments)
        return nest(function.result_like(arguments), outputs)

    bridged.__name__ = bridged.__qualname__ = function.name
    return bridged
