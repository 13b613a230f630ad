"""Krylov solvers for a matrix that is given as a kernel."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from adcc.ir.diagnostics import Diagnostic, KernelError
from adcc.lang.container import Container
from adcc.lang.dtypes import ArgumentError
from adcc.lang.fields import PlainField
from adcc.lang.linalg import implicit
from adcc.lang.linalg.vectors import blend, dot, move, norm
from adcc.lang.ndarrays import Ndarray, ScalarNdarray
from adcc.parse.trace import caller_span, error
from adcc.parse.values import describe
from adcc.tape.aside import nested
from adcc.tape.recorder import Recorder

Product = Callable[[Ndarray, Ndarray], None]
Method = Callable[[Product, "_Work"], Iterator[float]]


class LinearOperator:
    """`matvec_kernel(x, Ax)` stores the product of the matrix and `x` in `Ax`."""

    def __init__(self, matvec_kernel: Callable[[Any, Any], object]) -> None:
        self._matvec = matvec_kernel

    def matvec(self, x: Any, Ax: Any) -> None:
        if x.shape != Ax.shape:
            raise error(
                "shape-mismatch", f"the shapes {x.shape} and {Ax.shape} differ", "pass equal ones", ArgumentError
            )
        self._matvec(x, Ax)


def MatrixFreeCG(A: Any, b: Any, x: Any, tol: float = 1e-6, maxiter: int = 5000, quiet: bool = True) -> bool:
    """Conjugate gradients, for a symmetric matrix. From the `x` given, until `b - A x` is shorter than `tol`."""
    return _Solve(_conjugate_gradients, A, b, maxiter).run(x, tol, quiet)


def MatrixFreeBICGSTAB(A: Any, b: Any, x: Any, tol: float = 1e-6, maxiter: int = 5000, quiet: bool = True) -> bool:
    """The same for any matrix."""
    return _Solve(_stabilised_biconjugate_gradients, A, b, maxiter).run(x, tol, quiet)


class _Work:
    """The operator is compiled for `operand` and `product`, so these are kept from solve to solve."""

    def __init__(self, like: Container) -> None:
        self.operand, self.product = _alike(like), _alike(like)
        self.x, self.r, self.p, self.v, self.t, self.shadow = (
            ScalarNdarray(like.dtype, like._whole_shape) for _ in range(6)
        )


def _alike(like: Any) -> Any:
    if isinstance(like, Ndarray):
        return type(like)(like.dtype, like.shape, like.element_shape, like._matrix, needs_grad=True)
    offset = [start for start, _ in like._bounds()]
    return type(like)(like.dtype, like._element_shape, like._matrix, "operand")._declare(
        like.shape, offset, True, False
    )


class _Spares(threading.local):
    def __init__(self) -> None:
        self._by_form: dict[object, list[_Work]] = {}

    @contextmanager
    def lent(self, like: Container) -> Iterator[_Work]:
        """An operator may itself solve, so several may be in use."""
        form = type(like), like.dtype, like._element_shape, *like._bounds()
        spares = self._by_form[form] = [work for work in self._by_form.get(form, ()) if _is_alive(work.operand)]
        work = spares.pop() if spares else _Work(like)
        try:
            yield work
        finally:
            self._by_form[form].append(work)


def _is_alive(container: Container) -> bool:
    return not (isinstance(container, PlainField) and container._home.is_released)


_spares = _Spares()


class _Solve:
    def __init__(self, method: Method, operator: Any, b: Any, most: int) -> None:
        if not (isinstance(b, Container) and b.dtype.is_float and b.dtype.bits >= 32 and hasattr(operator, "matvec")):
            message = f"a matrix-free solver cannot take {describe(operator)} and {describe(b)}"
            raise error("type-mismatch", message, "pass a `LinearOperator`, and fields of f32 or f64", ArgumentError)
        self._method, self._operator, self._b, self._most, self._span = method, operator, b, most, caller_span()

    def run(self, x: Any, tolerance: float, quiet: bool) -> bool:
        if not isinstance(x, Container) or (x._whole_shape, x.dtype) != (self._b._whole_shape, self._b.dtype):
            raise error("shape-mismatch", "`b` and `x` differ in shape or type", "make them alike", ArgumentError)
        with _spares.lent(self._b) as work:
            self._work = work

            def iterate() -> Ndarray:
                move(work.x, x)
                self.apply(work.x, work.v)
                blend(work.r, self._b, -1.0, work.v)
                self._iterate(self.apply, tolerance, self._most, quiet)
                return work.x

            if implicit.is_followed():
                implicit.solve(self, self._b, x, lambda: iterate().to_numpy())
            else:
                move(x, iterate())
        return True

    def apply(self, x: Ndarray, product: Ndarray) -> None:
        move(self._work.operand, x)
        self._operator.matvec(self._work.operand, self._work.product)
        move(product, self._work.product)

    def _transposed(self) -> Product:
        """The operator's backward pass. Its operand is zero, so nothing else that it reads gets a gradient."""
        work, recorder = self._work, Recorder()
        self.apply(work.x, work.v)
        with nested(recorder):
            self._operator.matvec(work.operand, work.product)

        def multiply(x: Ndarray, product: Ndarray) -> None:
            move(work.product.grad, x)
            recorder.backward()
            move(product, work.operand.grad)
            for field in (work.operand, work.product):
                field.grad.fill(0)

        return multiply

    def inverse(self, b: np.ndarray, tolerance: float, *, transposed: bool) -> np.ndarray:
        work, transposes = self._work, transposed and self._method is not _conjugate_gradients
        work.r.from_numpy(b)
        work.x.fill(0)
        most = max(self._most, 10 * b.size)  # the program's own limit may rest on a good first guess
        self._iterate(self._transposed() if transposes else self.apply, tolerance, most, True)
        return work.x.to_numpy()

    def _iterate(self, multiply: Product, tolerance: float, most: int, quiet: bool) -> None:
        """From the work's `x`, whose residual is its `r`."""
        for count, length in enumerate(self._method(multiply, self._work)):
            if not quiet:
                print(f"iteration {count}: residual {length:.6e}")
            if length <= tolerance:
                return
            if count >= most or not math.isfinite(length):
                message = f"this solve did not converge: after {count} iterations the residual is {length:.3g}"
                remedy = "raise `maxiter` or `tol`; conjugate gradients need a symmetric, definite matrix"
                raise KernelError(
                    Diagnostic("no-convergence", f"{message}, and not {tolerance:.3g}", self._span, remedy)
                )


def _quotient(a: float, b: float) -> float:
    """NaN where the method breaks down."""
    return a / b if b else math.nan


def _conjugate_gradients(multiply: Product, work: _Work) -> Iterator[float]:
    x, r, p, v = work.x, work.r, work.p, work.v
    move(p, r)
    square = dot(r, r)
    while True:
        yield math.sqrt(square)
        multiply(p, v)
        step = _quotient(square, dot(p, v))
        blend(x, x, step, p)
        blend(r, r, -step, v)
        before, square = square, dot(r, r)
        blend(p, r, _quotient(square, before), p)


def _stabilised_biconjugate_gradients(multiply: Product, work: _Work) -> Iterator[float]:
    x, r, p, v, t, shadow = work.x, work.r, work.p, work.v, work.t, work.shadow
    overlap = omega = 0.0
    while True:
        yield (length := norm(r))
        if not (overlap and omega):  # at the start, and after a breakdown
            move(shadow, r)
            move(p, r)
            overlap = length**2
        multiply(p, v)
        step = _quotient(overlap, dot(shadow, v))
        blend(x, x, step, p)
        blend(r, r, -step, v)
        multiply(r, t)
        omega = dot(t, r) / (dot(t, t) or 1)
        blend(x, x, omega, r)
        blend(r, r, -omega, t)
        before, overlap = overlap, dot(shadow, r)
        if omega:
            blend(p, p, -omega, v)
            blend(p, r, overlap / before * step / omega, p)
