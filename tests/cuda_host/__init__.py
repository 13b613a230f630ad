"""Runs the CUDA back end without a GPU, by replacing only the layer that calls CuPy. This is test equipment.

The emitted text is compiled unchanged by g++, and runs with real blocks, barriers and shuffles in a chosen order.
"""

import functools

from adcc.runtime.arch import backend_for
from adcc.runtime.cuda import driver as cupy_layer
from tests.cuda_host.driver import DeviceFault, HostDriver

__all__ = ["DeviceFault", "host_driver", "install"]

host_driver = functools.cache(HostDriver)


def install(order=2):
    """From now on, this process has a GPU."""
    cupy_layer.Driver = host_driver
    host_driver().order_of_threads = order
    return backend_for("cuda")
