"""The back end for each `arch`."""

import functools

from adcc.runtime.backend import Backend


@functools.cache
def backend_for(arch: str) -> Backend:
    """Raises an AdccError that says what is missing if `arch` is "cuda" and no kernel could run there."""
    if arch == "cpu":
        return Backend()
    from adcc.runtime.cuda.backend import CudaBackend

    return CudaBackend()
