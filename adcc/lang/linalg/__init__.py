"""`ti.linalg`: sparse matrices, and solvers that have their implicit gradients."""
