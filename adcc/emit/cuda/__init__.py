"""Offloaded IR as CUDA C++."""
