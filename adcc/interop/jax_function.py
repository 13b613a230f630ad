"""What `to_jax` returns: host callbacks, under `custom_vjp` rules that reach second order.

JAX may repeat a callback, drop it, or run it late on another thread, so none can hand a record to another. The forward
one returns a digest of all that decided its result. The backward one looks that up among the latest calls, and failing
that runs forward again, which must give the same digest.
"""

from __future__ import annotations

import hashlib
import numbers
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adcc.interop.calls import Arrays, Call, lock
from adcc.interop.functions import FieldFunction, Function, Spec, Template, are_floats
from adcc.ir.types import FROM_NUMPY
from adcc.lang.dtypes import ArgumentError
from adcc.lang.trees import map_tree, nest, pick, split, spread
from adcc.parse.trace import error
from adcc.runtime.native import ieee_floats
from adcc.tape.snapshot import RandomState

_KEPT_CALLS = 64
_DIGEST = Spec((16,), np.dtype(np.uint8))


def wrap(function: Function) -> Callable[..., Any]:
    host = _Host(function)
    convertible = (np.ndarray, numbers.Real) if isinstance(function, FieldFunction) else np.ndarray

    def bridged(*args: Any, **kwargs: Any) -> Any:
        arguments = map_tree(lambda x: jnp.asarray(x) if isinstance(x, convertible) else x, function.bind(args, kwargs))
        template, inputs = split(arguments, jax.Array)
        for spec in function.field_specs:
            _check_type(spec.dtype)
        given = [Spec(array.shape, _check_type(array.dtype)) for array in inputs]
        outputs = _differentiable(host, template, given, function.results(template, given))(inputs)
        return nest(function.result_like(template), outputs)

    bridged.__name__ = bridged.__qualname__ = function.name
    return bridged


def _check_type(dtype: np.dtype) -> np.dtype:
    if dtype not in FROM_NUMPY:
        message = f"an array holds {dtype}, which kernels cannot use"
        raise error("bad-array", message, "convert it with `.astype(...)`", ArgumentError)
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        remedy = 'call `jax.config.update("jax_enable_x64", True)`, or use 32-bit fields'
        raise error("type-mismatch", f"a field holds {dtype}, which JAX has turned off", remedy, ArgumentError)
    return dtype


class _Host:
    """The side of the callbacks that has NumPy arrays."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._draws = RandomState()  # to be pure, every call draws the same random numbers
        self._latest: OrderedDict[bytes, Call] = OrderedDict()

    def evaluate(self, template: Template, inputs: Arrays) -> list[np.ndarray]:
        return self._forward(Call(self._function, template), inputs)

    def record(self, template: Template, inputs: Arrays, *, is_quiet: bool = False) -> list[np.ndarray]:
        """The digest, and then the outputs."""
        call, digest = Call(self._function, template), hashlib.sha256()

        def note(*facts: Any) -> None:
            for fact in facts:
                digest.update(np.ascontiguousarray(fact).data if isinstance(fact, np.ndarray) else repr(fact).encode())

        note(*inputs)
        with lock:
            outputs = self._forward(call, inputs, note=note, is_quiet=is_quiet)
            key = digest.digest()[: _DIGEST.shape[0]]
            self._latest[key] = call
            self._latest.move_to_end(key)
            if len(self._latest) > _KEPT_CALLS:
                self._latest.popitem(last=False)
        return [np.frombuffer(key, np.uint8), *outputs]

    def find(self, template: Template, digest: np.ndarray, inputs: Arrays) -> Call:
        key = digest.tobytes()
        with lock:
            if key not in self._latest and self.record(template, inputs, is_quiet=True)[0].tobytes() != key:
                message = f"`{self._function.name}`, or a field that it uses, has changed since the forward pass"
                raise error("impure", message, "make whatever changes one of its inputs")
            return self._latest[key]

    def _forward(self, call: Call, inputs: Arrays, **options: Any) -> list[np.ndarray]:
        with lock, self._draws.resumed():
            return call.forward(inputs, **options)


def _differentiable(
    host: _Host, template: Template, given: Sequence[Spec], results: Sequence[Spec]
) -> Callable[[list[jax.Array]], list[jax.Array]]:
    float_inputs, float_outputs = are_floats(given), are_floats(results)
    like_inputs, like_outputs = pick(float_inputs, given), pick(float_outputs, results)

    def derivative(method: Callable[..., Arrays], like: Sequence[Spec], digest: Any, *lists: Any) -> list[jax.Array]:
        return _callback(lambda key, *rest: method(host.find(template, key, rest[0]), *rest), like, digest, *lists)

    # The forward rule is itself differentiated when derivatives are nested, so it needs a rule too.
    @jax.custom_vjp
    def recorded(inputs: Any) -> Any:
        return _callback(lambda arrays: host.record(template, arrays), [_DIGEST, *results], inputs)

    def recorded_forward(inputs: Any) -> Any:
        outputs = recorded(inputs)
        return outputs, (outputs[0], inputs)

    @jax.custom_vjp
    def function(inputs: Any) -> Any:
        return _callback(lambda arrays: host.evaluate(template, arrays), results, inputs)

    def forward(inputs: Any) -> Any:
        digest, *outputs = recorded(inputs)
        return outputs, (digest, inputs)

    def backward(saved: Any, cotangents: Any) -> Any:
        return (spread(float_inputs, pull(*saved, pick(float_outputs, cotangents))),)

    @jax.custom_vjp
    def pull(digest: Any, inputs: Any, cotangents: Any) -> Any:
        return derivative(Call.pull, like_inputs, digest, inputs, cotangents)

    def pull_backward(saved: Any, tangents: Any) -> Any:
        digest, inputs, cotangents = saved
        curved = derivative(Call.pull, like_inputs, digest, inputs, cotangents, tangents)
        return None, spread(float_inputs, curved), derivative(Call.push, like_outputs, digest, inputs, tangents)

    recorded.defvjp(recorded_forward, lambda saved, cotangents: backward(saved, cotangents[1:]))
    function.defvjp(forward, backward)
    pull.defvjp(lambda *operands: (pull(*operands), operands), pull_backward)
    return function


def _callback(work: Callable[..., Arrays], results: Sequence[Spec], *operands: Any) -> list[jax.Array]:
    def on_host(*values: Any) -> Arrays:
        with ieee_floats():
            return work(*jax.tree.map(np.asarray, values))

    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(operands)):
        return [jnp.asarray(array) for array in on_host(*operands)]  # nothing to compile, and errors stay as they are
    shapes = [jax.ShapeDtypeStruct(*spec) for spec in results]
    return jax.pure_callback(on_host, shapes, *operands, vmap_method="sequential")
