"""Sparse layouts. Kernels are translated as if every field were dense, and then lowered to pools and index tables."""
