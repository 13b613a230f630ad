"""Compiles kernels with NVRTC and runs them on a GPU. Only `driver.py` touches CuPy, and only `nvrtc.py` NVRTC."""
