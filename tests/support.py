"""Helpers for the tests of the compiler's middle and back end."""

import linecache

import numpy as np

import adcc as ti
from adcc.compiler import toolchain
from adcc.compiler.passes import Variant
from adcc.ir.printer import format_kernel
from adcc.ir.verify import verify
from adcc.runtime import jit


def field(values, *, needs_grad=True, dtype=None):
    values = np.asarray(values)
    is_float = values.dtype.kind == "f"
    made = ti.field(dtype or (ti.f64 if is_float else ti.i32), values.shape, needs_grad=needs_grad and is_float)
    made.from_numpy(values)
    return made


def noise(*shape, seed=0):
    return np.random.default_rng(seed).uniform(0.2, 1.0, shape)


def product_of(step, kernel, *args, direction="forward"):
    """What the pipeline has made of the kernel after a step."""
    return kernel._specialise(*args)[0].pipeline.after(step, Variant(direction)).kernel


def dump(step, kernel, *args, direction="forward"):
    return format_kernel(verify(product_of(step, kernel, *args, direction=direction)))


def complex_step(function, at):
    """The gradient of an analytic function of a real array, exact to rounding."""
    at = np.asarray(at, float)
    slopes = np.zeros(at.shape)
    for index in np.ndindex(at.shape):
        moved = at.astype(complex)
        moved[index] += 1e-30j
        slopes[index] = np.imag(function(moved)) / 1e-30
    return slopes


def close(got, expected, tolerance=1e-11):
    got = got.to_numpy() if hasattr(got, "to_numpy") else got
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance, equal_nan=False)


def define(source, **names):
    """The kernel that the source defines, for tests that vary a kernel's text."""
    filename = f"<test kernel {hash(source)}>"
    linecache.cache[filename] = (len(source), None, [f"{line}\n" for line in source.splitlines()], filename)
    scope = {"ti": ti, **names}
    exec(compile(source, filename, "exec"), scope)
    return ti.kernel(scope["kernel"])


def load_llvm(text, *, cache):
    return jit.load_object(toolchain.host_object_code(text, cache=cache), cache=cache)
