"""Simulations as functions of PyTorch and JAX. Neither is imported until it is asked for."""
