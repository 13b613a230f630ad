"""One variant of a kernel as loaded machine code."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path

from adcc.emit.llvm.module import stage_symbol
from adcc.emit.llvm.target import host_target
from adcc.ir.fingerprint import fingerprint
from adcc.ir.nodes import Kernel
from adcc.runtime import cache, jit, native
from adcc.runtime.pipeline import Pipeline, Variant

_SYMBOL = "kernel"


class Executable:
    """`call(block)` runs all the stages and returns a status; the addresses are for native replay."""

    def __init__(self, pipeline: Pipeline, variant: Variant) -> None:
        options, steps = pipeline.options, pipeline.steps(variant, host_target(), _SYMBOL)
        kernel = next(product for name, product in steps if name == "portable")
        assert isinstance(kernel, Kernel)
        key = code = None
        if options.offline_cache:
            key = f"{_compiler()} {options.bounds} {options.deterministic} {options.chunk_work} {fingerprint(kernel)}"
            code = cache.get(key)
        if code is None:
            code = jit.object_code(str(dict(steps)["llvm"]), host_target())
            if key:
                cache.put(key, code)
        self.stages = len(kernel.stages)
        self._library = jit.load_object(code, cache=options.offline_cache)
        self.address = self._library.address(_SYMBOL)
        self.call = native.entry(self.address)

    def stage_address(self, stage: int) -> int:
        return self._library.address(stage_symbol(_SYMBOL, stage, self.stages))


@functools.cache
def _compiler() -> str:
    """Changes with the processor, with LLVM, and with any edit to the passes that cached code lets us skip."""
    package, digest = Path(__file__).parent.parent, hashlib.sha256()
    for path in sorted(path for folder in ("ir", "offload", "emit") for path in (package / folder).rglob("*.py")):
        digest.update(path.read_bytes())
    return jit.fingerprint() + digest.hexdigest()
