"""The end of the pipeline, for CUDA."""

from __future__ import annotations

from collections.abc import Iterator

from adcc.compiler import cache, nvrtc
from adcc.compiler.pipeline import Pipeline, Variant
from adcc.emit.cuda.module import emit_cuda
from adcc.ir.nodes import Kernel
from adcc.offload.cuda import DeviceKernel, offload


def steps(pipeline: Pipeline, variant: Variant, sm: int, symbol: str) -> Iterator[tuple[str, Kernel | str]]:
    """As `Pipeline.steps`. The "cuda" text leaves out the prelude, which is the same for all kernels."""
    yield from pipeline.portable_steps(variant)
    kernel = offloaded(pipeline, variant)
    yield "offload", kernel.flattened
    module = emit_cuda(kernel, symbol)
    yield "cuda", module.definitions
    yield "ptx", nvrtc.compile_source(module.text, sm).ptx


def offloaded(pipeline: Pipeline, variant: Variant) -> DeviceKernel:
    *_, (_, kernel) = pipeline.portable_steps(variant)
    options = pipeline.options
    return offload(kernel, deterministic=options.deterministic, check_indices=options.bounds == "error")


def cubin(text: str, sm: int, *, use_cache: bool) -> bytes:
    key = f"nvrtc {nvrtc.version()} {nvrtc.OPTIONS} sm_{sm}\n{text}"
    code = cache.get(key) if use_cache else None
    if code is None:
        code = nvrtc.compile_source(text, sm).cubin
        if use_cache:
            cache.put(key, code)
    return code
