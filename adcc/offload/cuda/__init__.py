"""Offload for CUDA: parallel loops as grids."""
