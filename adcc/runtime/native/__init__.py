"""The support library that kernels link against, and Python's handles on it.

Kernels may import:

    i32 @adcc_parallel(ptr fn, ptr env, i64 chunks)     runs every `i32 fn(ptr env, i64 chunk)`; the largest status
    void @adcc_report(ptr args, ptr site, ptr values)   calls the handler given to `set_reporter`, from any thread
    @adcc_interrupted = external global i32             nonzero from Ctrl-C until Python has seen it
    @adcc_threads = external global i64                 how many threads share the chunks
"""

from adcc.runtime.linker import keep_for_ever
from adcc.runtime.native.calls import INTERRUPTED, Replay, contents_address, entry, ieee_floats
from adcc.runtime.native.library import compiled, set_reporter, set_threads, support, threads, use_disk_cache
from adcc.runtime.native.signals import acknowledge_interrupt, keep_watching_interrupts, watch_interrupts
from adcc.runtime.native.views import address, copy, copy_call, zero, zero_call


def kernel_imports() -> dict[str, int]:
    """The addresses of the symbols above, ready for use."""
    library = support()
    watch_interrupts()
    names = "adcc_parallel", "adcc_report", "adcc_interrupted", "adcc_threads"
    return {name: library.address(name) for name in names}
