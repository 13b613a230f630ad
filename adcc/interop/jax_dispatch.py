"""Host callbacks that have finished by the time that JAX returns to Python.

JAX would run a callback late, on another thread, whenever an operand is not ready. A simulation would then see what
the program has done since to fields, arrays and Python's variables, and the program would see its fields in mid-call.
JAX has no switch for one computation, so a primitive marks those that hold such a callback, and JAX's executor of a
marked computation is replaced by one that waits. Other computations are left alone.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.dispatch import runtime_tokens
from jax._src.interpreters.pxla import ExecuteReplicated
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from adcc.interop.functions import Spec
from adcc.interop.isolation import refuse_open_tape
from adcc.ir.diagnostics import AdccError
from adcc.parse.trace import caller_span
from adcc.runtime import memory
from adcc.runtime.arch import backend_for
from adcc.runtime.config import settings
from adcc.runtime.native import ieee_floats

_MARK = object()
_failures: deque[AdccError] = deque(maxlen=8)  # XLA passes on only their text


def callback(work: Callable[..., Sequence[np.ndarray]], results: Sequence[Spec], *operands: Any) -> list[jax.Array]:
    """`work` gets the operands as NumPy's arrays or, if JAX shares adcc's GPU, as that's. They last while it runs."""
    gpu: Any = backend_for("cuda") if _shares_a_gpu() else None

    def run(values: Any, convert: Callable[[Any], Any]) -> Sequence[np.ndarray]:
        with ieee_floats():
            return work(*jax.tree.map(convert, values))

    def on_host(*values: Any) -> Sequence[np.ndarray]:
        with _noting_errors():
            return run(values, np.asarray)

    def on_gpu(context: Any, outputs: Any, *values: Any) -> None:
        borrow = functools.partial(gpu.borrow_by_dlpack, stream=_stream_of(context))
        with _noting_errors():
            for output, array in zip(outputs, run(values, borrow), strict=True):
                borrow(output)[...] = array

    shapes = [jax.ShapeDtypeStruct(*spec) for spec in results]
    # Under `jit`, even a call on constants must wait for its turn, or it would keep the fields that tracing saw.
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in [*jax.tree.leaves(operands), *_awaited.bind(np.False_)]):
        arrays = run(operands, (lambda leaf: gpu.borrow_by_dlpack(jnp.asarray(leaf))) if gpu else np.asarray)
        return [jnp.from_dlpack(a) if memory.on_device(a) else jnp.asarray(a) for a in arrays]  # nothing to compile
    with _own_errors():
        if not gpu:
            return _awaited.bind(*jax.pure_callback(on_host, shapes, *operands, vmap_method="sequential"))
        from jax.experimental.buffer_callback import buffer_callback

        return _awaited.bind(*buffer_callback(on_gpu, shapes, vmap_method="sequential")(*operands))


def _shares_a_gpu() -> bool:
    return settings.options.arch == "cuda" and jax.default_backend() == "gpu"


def _stream_of(context: Any) -> int:
    return context.stream


@contextmanager
def _noting_errors() -> Iterator[None]:
    try:
        yield
    except AdccError as failure:
        _failures.append(failure)
        raise


@contextmanager
def _own_errors() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as report:
        runtime_tokens.clear()  # or JAX reports it again at exit
        for failure in reversed(list(_failures)):
            if failure.diagnostic.message in str(report):
                _failures.clear()
                found = failure.diagnostic  # XLA's own thread has no line of the program on its stack
                raise (failure if found.span else type(failure)(replace(found, span=caller_span()))) from None
        raise


def _mark(context: Any, *values: Any) -> Sequence[Any]:
    context.module_context.add_keepalive(_MARK)
    return values


# The identity. Outside `jit` it waits itself.
_awaited = Primitive("adcc_awaited")
_awaited.multiple_results = True
_awaited.def_impl(lambda *values: jax.block_until_ready(list(values)))
_awaited.def_abstract_eval(lambda *values: values)
batching.primitive_batchers[_awaited] = lambda values, axes: (_awaited.bind(*values), axes)
mlir.register_lowering(_awaited, _mark)


class _Waiting(ExecuteReplicated):
    __slots__ = ()

    def __call__(self, *args: Any) -> Any:
        refuse_open_tape()  # a callback on another thread could not tell
        with _own_errors():
            return jax.block_until_ready(super().__call__(*args))


def _waiting_if_marked(initialise: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialise)
    def initialising(executor: Any, *args: Any, **kwargs: Any) -> None:
        initialise(executor, *args, **kwargs)
        if any(kept is _MARK for kept in executor.keepalive or ()):
            executor.__class__ = _Waiting
            executor.has_unordered_effects = True  # or later calls would go straight from C++ to XLA

    return initialising


ExecuteReplicated.__init__ = _waiting_if_marked(ExecuteReplicated.__init__)
