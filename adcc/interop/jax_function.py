"""What `to_jax` returns: host callbacks, under `custom_vjp` rules that reach second order."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adcc.interop.calls import Arrays, Call
from adcc.interop.functions import FieldFunction, Function, Spec, Template, are_floats
from adcc.interop.jax_dispatch import callback
from adcc.interop.jax_records import DIGEST, Operands, Records
from adcc.ir.types import FROM_NUMPY
from adcc.lang.dtypes import ArgumentError
from adcc.lang.trees import map_tree, nest, pick, split, spread
from adcc.parse.trace import error
from adcc.parse.values import describe


def wrap(function: Function) -> Callable[..., Any]:
    records = Records(function)
    convertible = (np.ndarray, numbers.Real) if isinstance(function, FieldFunction) else np.ndarray

    def bridged(*args: Any, **kwargs: Any) -> Any:
        is_the_kernels = "key" in function.parameter_names[len(args) :]
        key = None if is_the_kernels else _words_of(kwargs.pop("key", None))
        arguments = map_tree(lambda x: jnp.asarray(x) if isinstance(x, convertible) else x, function.bind(args, kwargs))
        template, inputs = split(arguments, jax.Array)
        for spec in function.field_specs:
            _check_type(spec.dtype)
        given = [Spec(array.shape, _check_type(array.dtype)) for array in inputs]
        outputs = _differentiable(records, template, given, function.results(template, given))(Operands(inputs, key))
        return nest(function.result_like(template), outputs)

    bridged.__name__ = bridged.__qualname__ = function.name
    return bridged


def _words_of(key: Any) -> jax.Array | None:
    """The same for a typed key and for its raw form."""
    if key is None:
        return None
    is_array = isinstance(key, (jax.Array, np.ndarray))
    words = jax.random.key_data(key) if is_array and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) else key
    if is_array and words.dtype == np.uint32 and words.ndim == 1 and words.size:
        return jnp.asarray(words)
    found = f"an array of {key.dtype}{list(key.shape)}" if is_array else describe(key)
    remedy = "pass `jax.random.key(seed)`; for several keys, use `jax.vmap`"
    raise error("bad-arguments", f"`key` must be one random key, but is {found}", remedy, ArgumentError)


def _check_type(dtype: np.dtype) -> np.dtype:
    if dtype not in FROM_NUMPY:
        message = f"an array holds {dtype}, which kernels cannot use"
        raise error("bad-array", message, "convert it with `.astype(...)`", ArgumentError)
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        remedy = 'call `jax.config.update("jax_enable_x64", True)`, or use 32-bit fields'
        raise error("type-mismatch", f"a field holds {dtype}, which JAX has turned off", remedy, ArgumentError)
    return dtype


def _differentiable(
    records: Records, template: Template, given: Sequence[Spec], results: Sequence[Spec]
) -> Callable[[Operands], list[jax.Array]]:
    float_inputs, float_outputs = are_floats(given), are_floats(results)
    like_inputs, like_outputs = pick(float_inputs, given), pick(float_outputs, results)

    def derivative(method: Callable[..., Arrays], like: Sequence[Spec], *arguments: Any) -> list[jax.Array]:
        def work(digest: np.ndarray, operands: Operands, *rest: Arrays) -> Arrays:
            return method(records.find(template, digest, operands), operands.inputs, *rest)

        return callback(work, like, *arguments)

    def by_operands(derivatives: Sequence[jax.Array]) -> Operands:
        return Operands(spread(float_inputs, derivatives), None)

    # The forward rule is itself differentiated when derivatives are nested, so it needs a rule too.
    @jax.custom_vjp
    def recorded(operands: Operands) -> Any:
        return callback(lambda arrays: records.record(template, arrays), [DIGEST, *results], operands)

    def recorded_forward(operands: Operands) -> Any:
        outputs = recorded(operands)
        return outputs, (outputs[0], operands)

    @jax.custom_vjp
    def function(operands: Operands) -> Any:
        return callback(lambda arrays: records.evaluate(template, arrays), results, operands)

    def forward(operands: Operands) -> Any:
        digest, *outputs = recorded(operands)
        return outputs, (digest, operands)

    def backward(saved: Any, cotangents: Any) -> Any:
        return (by_operands(pull(*saved, pick(float_outputs, cotangents))),)

    @jax.custom_vjp
    def pull(digest: Any, operands: Operands, cotangents: Any) -> Any:
        return derivative(Call.pull, like_inputs, digest, operands, cotangents)

    def pull_backward(saved: Any, tangents: Any) -> Any:
        digest, operands, cotangents = saved
        curved = derivative(Call.pull, like_inputs, digest, operands, cotangents, tangents)
        return None, by_operands(curved), derivative(Call.push, like_outputs, digest, operands, tangents)

    recorded.defvjp(recorded_forward, lambda saved, cotangents: backward(saved, cotangents[1:]))
    function.defvjp(forward, backward)
    pull.defvjp(lambda *arguments: (pull(*arguments), arguments), pull_backward)
    return function
