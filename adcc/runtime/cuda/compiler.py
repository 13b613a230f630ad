"""The end of the pipeline, for CUDA."""

from __future__ import annotations

from adcc.offload.cuda import DeviceKernel, offload
from adcc.runtime import cache
from adcc.runtime.cuda import nvrtc
from adcc.runtime.pipeline import Pipeline, Variant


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
