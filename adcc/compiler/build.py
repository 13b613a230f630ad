"""What the runtime needs from the pipeline, taken from the disk cache where it can be."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from adcc.compiler import cache, footprint, toolchain
from adcc.compiler.passes import Variant
from adcc.compiler.pipeline import Pipeline
from adcc.emit.llvm.target import host_target
from adcc.ir.nodes import Buffer, scratch
from adcc.ir.printer import fingerprint
from adcc.ir.types import I64

SYMBOL = "kernel"


class Build:
    """The key is the text of the front end's IR, which holds all that was compiled in, so a hit runs no pass.

    `interface` is the parsed kernel with stand-ins for the scratch cells that staging adds.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        parsed, options = pipeline.parsed, pipeline.options
        self._uses_cache = options.offline_cache
        if self._uses_cache:
            self._key = f"{_compiler()} {options.arch} {options.bounds} {options.deterministic} {options.chunk_work}"
            self._key += f" {fingerprint(parsed)}"
        outline = self._cached(
            "outline", lambda: b"[%d, %d]" % (len(pipeline.staged.buffers), len(pipeline.staged.stages))
        )
        buffers, self.stages = json.loads(outline)
        cells = [scratch("cell", I64) for _ in range(buffers - len(parsed.buffers))]
        self.interface = replace(parsed, buffers=(*parsed.buffers, *cells))

    def object_code(self, variant: Variant) -> bytes:
        def compile_() -> bytes:
            text = self.pipeline.llvm(variant, host_target(), SYMBOL)
            return toolchain.object_code(text, host_target())

        return self._cached(f"{variant.direction} {[*map(self._positions, variant[1:])]}", compile_)

    def footprint(self, followed: frozenset[Buffer] | None, *, on_host: bool) -> footprint.Footprint:
        """For the adjoint that follows these buffers or, with None, for no adjoint. Off the host, it loads nothing."""

        def describe() -> bytes:
            adjoints = None if followed is None else self.pipeline.adjoints_following(followed)
            return footprint.describe(self.pipeline.staged, adjoints, self.pipeline.steering, on_host=on_host)

        described = self._cached(f"footprint {on_host} {self._positions(followed)}", describe)
        return footprint.Footprint(self.interface, described)

    def _positions(self, buffers: frozenset[Buffer] | None) -> list[int] | None:
        return None if buffers is None else [k for k, buffer in enumerate(self.interface.buffers) if buffer in buffers]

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
    for folder in ("ir", "adjoint", "offload", "emit", "compiler"):
        for path in sorted((package / folder).rglob("*.py")):
            digest.update(path.read_bytes())
    return toolchain.fingerprint() + digest.hexdigest()
