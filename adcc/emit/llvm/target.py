"""The processor that CPU code is generated for."""

import functools
import os
from dataclasses import dataclass

import llvmlite.binding as llvm

# Vector width by architecture and CPU. LLVM cannot be asked: it takes any name and only warns on stderr.
_CPUS = {
    "x86_64": {
        **dict.fromkeys(["x86-64", "x86-64-v2", "core2", "nehalem", "westmere", "sandybridge", "ivybridge"], 128),
        **dict.fromkeys(["x86-64-v3", "haswell", "broadwell", "skylake", "alderlake", "raptorlake"], 256),
        **dict.fromkeys(["meteorlake", "arrowlake", "znver1", "znver2", "znver3"], 256),
        **dict.fromkeys(["x86-64-v4", "skylake-avx512", "cascadelake", "icelake-client", "icelake-server"], 512),
        **dict.fromkeys(["tigerlake", "sapphirerapids", "emeraldrapids", "graniterapids", "znver4", "znver5"], 512),
    },
    "aarch64": {
        **dict.fromkeys(["generic", "cortex-a53", "cortex-a72", "cortex-a76", "cortex-a78", "ampere1", "grace"], 128),
        **dict.fromkeys(["neoverse-n1", "neoverse-n2", "neoverse-v1", "neoverse-v2"], 128),
        **dict.fromkeys(["apple-m1", "apple-m2", "apple-m3", "apple-m4"], 128),
    },
}


@dataclass(frozen=True)
class Target:
    """An LLVM triple, CPU name and feature string, and the width of that CPU's vector registers."""

    triple: str
    cpu: str
    features: str
    vector_bits: int

    @property
    def architecture(self) -> str:
        return _architecture(self.triple)


@functools.cache
def host_target() -> Target:
    """This machine's processor, or the lesser one that the environment variable ADCC_CPU names."""
    has = llvm.get_host_cpu_features()
    bits = 512 if has.get("avx512vl") else 256 if has.get("avx2") else 128
    host = _tuned(llvm.get_process_triple(), llvm.get_host_cpu_name(), has.flatten(), bits)
    name = os.environ.get("ADCC_CPU", "")
    if name in ("", "native"):
        return host
    chosen = named_target(name)
    if chosen.triple != host.triple or chosen.vector_bits > host.vector_bits:
        raise ValueError(f"ADCC_CPU is {name!r}, but this machine ({host.cpu}) cannot run code for that CPU")
    return chosen


def named_target(cpu: str, triple: str | None = None) -> Target:
    """The target for an LLVM CPU name. The triple defaults to this machine's, or Linux for another architecture."""
    if cpu == "native" and triple is None:
        return host_target()
    if triple is None:
        triple = _default_triple(cpu)
    known = _CPUS.get(_architecture(triple))
    if known is None:
        raise ValueError(f"unknown architecture in {triple!r}; choose one of {', '.join(_CPUS)}")
    if cpu not in known:
        raise ValueError(f"unknown CPU {cpu!r} for {triple}; choose one of {', '.join(sorted(known))}")
    return _tuned(triple, cpu, "", known[cpu])


def _default_triple(cpu: str) -> str:
    host = llvm.get_process_triple()
    for architecture, known in _CPUS.items():
        if cpu in known and architecture != _architecture(host):
            return f"{architecture}-unknown-linux-gnu"
    return host


def _architecture(triple: str) -> str:
    name = triple.partition("-")[0]
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(name, name)


def _tuned(triple: str, cpu: str, features: str, vector_bits: int) -> Target:
    if vector_bits == 256:
        # Otherwise LLVM expands a masked gather into a branch per lane, which is slow to compile and to run.
        features = f"{features},+fast-gather".lstrip(",")
    return Target(triple, cpu, features, vector_bits)
