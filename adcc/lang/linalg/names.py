"""The members of `ti.linalg`."""

from adcc.lang.linalg.matrices import SparseMatrix, SparseMatrixBuilder
from adcc.lang.linalg.matrix_free import LinearOperator, MatrixFreeBICGSTAB, MatrixFreeCG
from adcc.lang.linalg.solvers import SparseCG, SparseSolver

__all__ = [
    "LinearOperator", "MatrixFreeBICGSTAB", "MatrixFreeCG", "SparseCG", "SparseMatrix", "SparseMatrixBuilder",
    "SparseSolver",
]  # fmt: skip
