"""The back end for each `arch`."""

import functools

from adcc.runtime.backend import Backend

_cpu = Backend()


@functools.cache
def backend_for(arch: str) -> Backend:
    """Raises an AdccError that says what is missing if `arch` is "cuda" and no kernel could run there."""
    if arch == "cpu":
        return _cpu
    from adcc.runtime.cuda.backend import CudaBackend

    return CudaBackend()


def replace_cpu(backend: Backend) -> None:
    """For the rest of the process, before it has made any field."""
    global _cpu
    _cpu = backend
    backend_for.cache_clear()
