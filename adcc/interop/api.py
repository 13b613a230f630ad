"""`ti.to_torch` and `ti.to_jax`."""

import importlib.util
from collections.abc import Callable
from typing import Any

from adcc.interop.bridged import Bridged
from adcc.interop.functions import make_function
from adcc.ir.diagnostics import AdccError, Diagnostic
from adcc.parse.trace import caller_span


class MissingPackage(AdccError, ModuleNotFoundError):
    pass


def to_torch(run: Callable[..., Any], inputs: Any = None, outputs: Any = None) -> Callable[..., Any]:
    """Makes a differentiable PyTorch function, which leaves every field as it found it.

    With fields as `inputs` and `outputs`, it takes a tensor for each input, calls `run()`, and returns the outputs.
    With a kernel, and the names of the arrays that it writes as `outputs`, it takes the kernel's arguments and
    returns new tensors for those arrays. Several outputs come as a tuple.
    """
    function = make_function(run, inputs, outputs)
    _require("torch")
    from adcc.interop.torch_function import wrap

    return Bridged(wrap(function), to_torch, run, inputs, outputs)


def to_jax(run: Callable[..., Any], inputs: Any = None, outputs: Any = None) -> Callable[..., Any]:
    """Like `to_torch`, for JAX's `jit`, `grad` and `vmap`. If `run` draws random numbers, pass each call a `key=`."""
    function = make_function(run, inputs, outputs)
    _require("jax")
    from adcc.interop.jax_function import wrap

    return Bridged(wrap(function), to_jax, run, inputs, outputs)


def _require(package: str) -> None:
    if importlib.util.find_spec(package) is None:
        message, remedy = f"`to_{package}` needs the package `{package}`", f"pip install {package}"
        failure = MissingPackage(Diagnostic("missing-package", message, caller_span(), remedy))
        failure.name = package
        raise failure
