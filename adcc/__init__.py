"""A compiler and gradient verifier for differentiable kernels."""
