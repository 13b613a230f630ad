"""Solvers for assembled matrices. SciPy does the numerical work, or CuPy on a GPU."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from adcc.ir.diagnostics import Diagnostic, KernelError, shown
from adcc.ir.types import F32
from adcc.lang.dtypes import ArgumentError
from adcc.lang.linalg import implicit
from adcc.lang.linalg.matrices import SparseMatrix, float_type, like, vector_of
from adcc.lang.ndarrays import Ndarray, ScalarNdarray
from adcc.parse.trace import caller_span, error
from adcc.parse.values import describe
from adcc.runtime.config import settings
from adcc.tape.context import current

_ORDERINGS = {"AMD": "MMD_AT_PLUS_A", "COLAMD": "COLAMD"}


class _Library:
    """CuPy's sparse matrices have SciPy's interface, on its own arrays."""

    def __init__(self) -> None:
        cupy = sys.modules.get("cupy") if settings.options.arch == "cuda" else None
        package = "cupyx.scipy.sparse" if cupy else "scipy.sparse"
        try:
            self.sparse, self.linalg = map(importlib.import_module, (package, f"{package}.linalg"))
        except ImportError:
            message = "the solvers for assembled matrices need SciPy, which is not installed"
            raise error("missing-package", message, "run `pip install 'adcc[solvers]'`") from None
        self.send: Callable[[np.ndarray], Any] = cupy.asarray if cupy else np.asarray
        self.fetch: Callable[[Any], np.ndarray] = cupy.asnumpy if cupy else np.asarray

    def matrix(self, pattern: SparseMatrix, entries: np.ndarray) -> Any:
        rows, columns, values = map(self.send, (pattern._rows, pattern._columns, entries))
        return self.sparse.coo_matrix((values, (rows, columns)), shape=pattern.shape)


class _Assembled:
    """A matrix as it is now. What is `prepared` from it is made again if a replay has other entries."""

    def __init__(self, matrix: Any, prepare: Callable[[_Library, Any], Any]) -> None:
        self.matrix, self._prepare = _square(matrix) * 1.0, prepare
        self._entries: np.ndarray | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy prepares its own."""
        kept = {name: value for name, value in vars(self).items() if name not in ("library", "_prepared")}
        return kept | {"_entries": None}

    @cached_property
    def library(self) -> _Library:
        return _Library()

    def prepared(self) -> Any:
        entries = np.asarray(self.matrix._entries.to_numpy())
        if self._entries is None or entries.tobytes() != self._entries.tobytes():
            self._prepared = self._prepare(self.library, self.library.matrix(self.matrix, entries))
            self._entries = entries
        return self._prepared

    def apply(self, x: Ndarray, product: Ndarray) -> None:
        product.fill(0)
        self.matrix._multiply(x, product)

    def solve(self, b: Any, find: Callable[[np.ndarray], np.ndarray]) -> Any:
        dtype = self.matrix.dtype
        right, x = vector_of(b, self.matrix.n, dtype), ScalarNdarray(dtype, self.matrix.n)

        def solution() -> np.ndarray:
            return find(np.asarray(right.to_numpy())).astype(dtype.numpy)

        if implicit.is_followed():
            implicit.solve(self, right, x, solution)  # type: ignore[arg-type]
        else:
            x.from_numpy(solution())
        return like(b, x)


def _square(matrix: Any) -> SparseMatrix:
    if not isinstance(matrix, SparseMatrix) or matrix.n != matrix.m:
        given = f"a matrix of {matrix.shape}" if isinstance(matrix, SparseMatrix) else describe(matrix)
        raise error("shape-mismatch", f"a solver cannot take {given}", "pass a square `SparseMatrix`", ArgumentError)
    return matrix


class _Factorised(_Assembled):
    def inverse(self, b: np.ndarray, tolerance: float, *, transposed: bool) -> np.ndarray:
        if isinstance(factors := self.prepared(), str):
            raise error(
                "no-convergence", f"the matrix {factors}", "check `solver.info()`, and the assembly", KernelError
            )
        return self.library.fetch(factors.solve(self.library.send(b), trans="T" if transposed else "N"))


class SparseSolver:
    """A direct solver. As in Taichi, "LLT" and "LDLT" read only the lower triangle, and "LU" takes any matrix."""

    def __init__(self, dtype: Any = F32, solver_type: str = "LLT", ordering: str = "AMD") -> None:
        for given, known in ((solver_type, ("LLT", "LDLT", "LU")), (ordering, tuple(_ORDERINGS))):
            if given not in known:
                message = f"a sparse solver has no option {shown(given)}"
                raise error("bad-option", message, f"use one of {', '.join(known)}", ArgumentError)
        self.dtype, self._kind, self._ordering = float_type(dtype), solver_type, ordering
        self._system: _Factorised | None = None

    def analyze_pattern(self, sparse_matrix: Any) -> None:
        """`factorize` does that too."""
        _square(sparse_matrix)

    def factorize(self, sparse_matrix: Any) -> None:
        matrix = sparse_matrix if self._kind == "LU" else _square(sparse_matrix)._symmetric_from_below()
        self._system = _Factorised(matrix, partial(_factorise, self._kind, self._ordering))
        if current() is None:
            self._system.prepared()

    compute = factorize

    def info(self) -> bool:
        """Whether the factorisation succeeded."""
        return self._system is not None and not isinstance(self._system.prepared(), str)

    def solve(self, b: Any) -> Any:
        if self._system is None:
            raise error("bad-arguments", "this solver has no matrix yet", "call `compute` or `factorize` first")
        return self._system.solve(b, partial(self._system.inverse, tolerance=0, transposed=False))


def _factorise(kind: str, ordering: str, library: _Library, matrix: Any) -> Any:
    """The factors, or what is wrong with the matrix."""
    options = {"diag_pivot_thresh": 0, "options": {"SymmetricMode": True}} if kind == "LLT" else {}
    try:
        factors = library.linalg.splu(matrix.tocsc(), permc_spec=_ORDERINGS[ordering], **options)
    except RuntimeError:
        return "is singular"
    is_definite = kind != "LLT" or (
        bool((factors.perm_r == factors.perm_c).all()) and bool((factors.U.diagonal() > 0).all())
    )
    return factors if is_definite else 'is not positive definite, as "LLT" needs'


def _by_rows(library: _Library, matrix: Any) -> Any:
    return matrix.tocsr()


class _Iterated(_Assembled):
    def __init__(self, matrix: Any) -> None:
        super().__init__(matrix, _by_rows)
        self._span = caller_span()

    def iterate(self, b: np.ndarray, start: np.ndarray | None, tolerance: float, most: int) -> np.ndarray:
        """With the diagonal as a preconditioner."""
        library, matrix = self.library, self.prepared()
        diagonal = matrix.diagonal()
        scaling, first = (
            library.sparse.diags(1 / (diagonal + (diagonal == 0))),
            None if start is None else library.send(start),
        )
        with np.errstate(all="ignore"):
            x = library.linalg.cg(matrix, library.send(b), first, rtol=0, atol=tolerance, maxiter=most + 1, M=scaling)
        if x[1]:
            message = f"this solve did not converge in {most} iterations"
            remedy = "raise `max_iter` or `atol`; conjugate gradients need a symmetric, definite matrix"
            raise KernelError(Diagnostic("no-convergence", message, self._span, remedy))
        return library.fetch(x[0])

    def inverse(self, b: np.ndarray, tolerance: float, *, transposed: bool) -> np.ndarray:
        return self.iterate(b, None, tolerance, max(10 * b.size, 1000))


class SparseCG:
    """Conjugate gradients. As in Taichi, `atol` is relative to the length of `b`."""

    def __init__(self, A: Any, b: Any, x0: Any = None, max_iter: int = 50, atol: float = 1e-6) -> None:
        self._system, self._b, self._start, self._most, self._tolerance = _Iterated(A), b, x0, max_iter, atol

    def solve(self) -> tuple[Any, bool]:
        """The solution, and True: not converging is an error."""
        matrix = self._system.matrix
        start = None if self._start is None else np.asarray(vector_of(self._start, matrix.n, matrix.dtype).to_numpy())

        def find(b: np.ndarray) -> np.ndarray:
            return self._system.iterate(b, start, self._tolerance * float(np.linalg.norm(b)), self._most)

        return self._system.solve(self._b, find), True
