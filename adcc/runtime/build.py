"""What the runtime needs from the pipeline, taken from the disk cache where it can be."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from adcc.emit.abi import can_warn
from adcc.emit.llvm.module import stage_symbol
from adcc.emit.llvm.target import host_target
from adcc.ir.fingerprint import fingerprint
from adcc.ir.nodes import scratch
from adcc.ir.types import I64
from adcc.runtime import cache, footprint, jit, native
from adcc.runtime.pipeline import Pipeline, Variant

_SYMBOL = "kernel"

# LLVM keeps some memory for each load, even after unloading, and programs that reset often load the same code again.
_load_once = functools.lru_cache(maxsize=256)(jit.load_object)


class Executable:
    """Loaded machine code. `call(block)` runs all the stages and returns a status; addresses are for native replay."""

    def __init__(self, library: jit.Library, stages: int) -> None:
        self._library = library
        self._stages = stages
        self.address = library.address(_SYMBOL)
        self.call = native.entry(self.address)

    def stage_address(self, stage: int) -> int:
        return self._library.address(stage_symbol(_SYMBOL, stage, self._stages))


class Build:
    """The key is the front end's IR, which holds every called function and captured value, so a hit runs no pass.

    `interface` is the parsed kernel with stand-ins for the scratch cells that staging adds.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        parsed, options = pipeline.parsed, pipeline.options
        self._uses_cache = options.offline_cache
        if self._uses_cache:
            self._key = f"{_compiler()} {options.arch} {options.bounds} {options.deterministic} {options.chunk_work}"
            self._key += f" {fingerprint(parsed)}"
        outline = self._cached(
            "outline", lambda: b"[%d, %d]" % (len(pipeline.staged.buffers), len(pipeline.staged.stages))
        )
        buffers, self._stages = json.loads(outline)
        cells = [scratch("cell", I64) for _ in range(buffers - len(parsed.buffers))]
        self.interface = replace(parsed, buffers=(*parsed.buffers, *cells))

    def executable(self, variant: Variant) -> Executable:
        def compile_() -> bytes:
            text = dict(self._pipeline.steps(variant, host_target(), _SYMBOL))["llvm"]
            return jit.object_code(str(text), host_target())

        duals = None if variant.duals is None else [buffer in variant.duals for buffer in self.interface.buffers]
        code = self._cached(f"{variant.direction} {duals}", compile_)
        # Whether a warning has been given is kept in the loaded code, so code that can warn is loaded afresh.
        load = jit.load_object if can_warn(code) else _load_once
        return Executable(load(code, cache=self._uses_cache), self._stages)

    def footprint(self, *, with_adjoint: bool) -> footprint.Footprint:
        def describe() -> bytes:
            return footprint.describe(self._pipeline.staged, self._pipeline.stage_adjoints if with_adjoint else None)

        return footprint.Footprint(self.interface, self._cached(f"footprint {with_adjoint}", describe))

    def _cached(self, name: str, compute: Callable[[], bytes]) -> bytes:
        if not self._uses_cache:
            return compute()
        data = cache.get(f"{self._key} {name}")
        if data is None:
            data = compute()
            cache.put(f"{self._key} {name}", data)
        return data


@functools.cache
def _compiler() -> str:
    """Changes with the processor, with LLVM, and with any edit to the code that a hit lets us skip."""
    package, digest = Path(__file__).parent.parent, hashlib.sha256()
    for folder in ("ir", "adjoint", "offload", "emit", "runtime"):
        for path in sorted((package / folder).rglob("*.py")):
            digest.update(path.read_bytes())
    return jit.fingerprint() + digest.hexdigest()
