import pickle
from functools import partial

import numpy as np
import pytest

import adcc as ti
from adcc.ir.diagnostics import AdccError
from adcc.tape.recorder import Recorder
from tests.support import close, complex_step, field, noise

N = 6
SOLVERS = ["cg", "bicgstab", "two kernels", "LLT", "LDLT", "LU", "sparse cg"]


@ti.data_oriented
class Rod:
    """Solves twice with a stiffness that changes in between. Only some solvers get a matrix that is not symmetric."""

    def __init__(self, solver, dtype=ti.f64):
        if solver not in SOLVERS[:3]:
            pytest.importorskip("scipy")
        ti.init(default_fp=dtype)
        self.solver, self.dtype, self.skew = solver, dtype, 0.4 * (solver in ("bicgstab", "two kernels", "LU"))
        self.k, self.f = field(noise(N), dtype=dtype), field(noise(N, seed=1), dtype=dtype)
        self.loss = field(0.0, dtype=dtype)
        self.b, self.u, self.strain = (ti.field(dtype, N) for _ in range(3))

    @ti.kernel
    def multiply(self, v: ti.template(), out: ti.template()):
        for i in v:
            out[i] = (3 + self.k[i] ** 2) * v[i] - (1 + self.skew) * v[(i + 1) % N] - v[(i + N - 1) % N]

    @ti.kernel
    def stretch(self, v: ti.template()):
        for i in v:
            self.strain[i] = self.k[i] * v[i]

    @ti.kernel
    def pull(self, v: ti.template(), out: ti.template()):
        for i in v:
            out[i] = 3 * v[i] + self.k[i] * self.strain[i] - (1 + self.skew) * v[(i + 1) % N] - v[(i + N - 1) % N]

    @ti.kernel
    def assemble(self, matrix: ti.types.sparse_matrix_builder()):
        for i in range(N):
            matrix[i, i] += 3
            matrix[i, i] += self.k[i] ** 2
            matrix[i, (i + 1) % N] -= 1 + self.skew
            matrix[i, (i + N - 1) % N] -= 1

    @ti.kernel
    def load(self):
        for i in self.b:
            self.b[i] = ti.sin(self.f[i]) + self.u[i] ** 2

    @ti.kernel
    def harden(self):
        for i in self.u:
            self.k[i] += 0.5 * self.u[i]
            self.loss[None] += self.u[i] ** 3

    def solve(self):
        linalg, tolerance = ti.linalg, 1e-13 if self.dtype == ti.f64 else 1e-6
        if self.solver == "two kernels":
            operator = linalg.LinearOperator(lambda v, out: (self.stretch(v), self.pull(v, out)))
            return linalg.MatrixFreeBICGSTAB(operator, self.b, self.u, tol=tolerance)
        if self.solver in SOLVERS[:2]:
            method = linalg.MatrixFreeCG if self.solver == "cg" else linalg.MatrixFreeBICGSTAB
            return method(linalg.LinearOperator(self.multiply), self.b, self.u, tol=tolerance)
        self.assemble(builder := linalg.SparseMatrixBuilder(N, N, max_num_triplets=4 * N, dtype=self.dtype))
        if self.solver == "sparse cg":
            return self.u.from_numpy(linalg.SparseCG(builder.build(), self.b, atol=tolerance).solve()[0])
        direct = linalg.SparseSolver(self.dtype, self.solver)
        direct.compute(builder.build())
        return self.u.from_numpy(direct.solve(self.b))

    def run(self):
        for _ in range(2):
            self.load()
            self.solve()
            self.harden()

    def twin(self, k, f=None):
        u, loss, ring = np.zeros(N), 0, np.roll(np.eye(N), 1, 1)
        for _ in range(2):
            matrix = np.diag(3 + k**2) - (1 + self.skew) * ring - ring.T
            u = np.linalg.solve(matrix, np.sin(noise(N, seed=1) if f is None else f) + u**2)
            k, loss = k + 0.5 * u, loss + (u**3).sum()
        return loss


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_solve_has_derivatives_by_its_right_side_and_its_matrix(solver):
    rod = Rod(solver)
    by_k, direction = complex_step(rod.twin, noise(N)), noise(N, seed=2)
    close(ti.ad.jvp(rod.run, rod.loss, wrt=rod.k, direction=direction), by_k @ direction, 1e-9)
    ahead, behind = (complex_step(rod.twin, noise(N) + step * direction) for step in (1e-5, -1e-5))
    close(ti.ad.hvp(rod.run, rod.loss, wrt=rod.k, direction=direction), (ahead - behind) / 2e-5, 1e-7)
    with ti.ad.Tape(rod.loss):
        rod.run()
    close(rod.loss, rod.twin(noise(N)))
    close(rod.k.grad, by_k, 1e-9)
    close(rod.f.grad, complex_step(lambda f: rod.twin(noise(N), f), noise(N, seed=1)), 1e-9)


@pytest.mark.parametrize("solver", ["two kernels", "LU"])
def test_gradcheck_replays_a_solve(solver):
    rod = Rod(solver)
    report = ti.gradcheck(rod.run, rod.loss, strict=True, order=2)
    assert report.ok and not report.findings


@pytest.mark.parametrize("solver", ["cg", "bicgstab", "LLT"])
def test_single_precision(solver):
    rod = Rod(solver, ti.f32)
    with ti.ad.Tape(rod.loss):
        rod.run()
    close(rod.k.grad, complex_step(rod.twin, noise(N)), 2e-5)


def test_a_tape_keeps_nothing_of_the_iterations():
    ti.init(default_fp=ti.f64)
    b, u, loss, calls = field(noise(400)), field(np.zeros(400)), field(0.0), []

    @ti.kernel
    def laplace(v: ti.template(), out: ti.template()):
        for i in v:
            out[i] = 2 * v[i] - (v[i - 1] if i > 0 else 0) - (v[i + 1] if i < 399 else 0)

    operator = ti.linalg.LinearOperator(lambda v, out: calls.append(laplace(v, out)))
    with ti.ad.Tape(loss, memory_limit=20 * 400 * 8):
        ti.linalg.MatrixFreeCG(operator, b, u, tol=1e-9)
        loss[None] = u[7]
        forward = len(calls)
    assert 400 < forward < len(calls) < 2.2 * forward
    close(b.grad, np.linalg.inv(2 * np.eye(400) - np.eye(400, k=1) - np.eye(400, k=-1))[7], 1e-8)


def test_vector_fields_with_an_offset():
    ti.init(default_fp=ti.f64)
    b, u = (ti.Vector.field(2, float, (2, 2), offset=(-1, 3), needs_grad=True) for _ in range(2))
    loss, block = field(0.0), np.array([[2.0, 0.5], [0.5, 1.0]])

    @ti.kernel
    def multiply(v: ti.template(), out: ti.template()):
        for i, j in v:
            out[i, j] = (2 + i) * ti.Matrix([[2.0, 0.5], [0.5, 1.0]]) @ v[i, j]

    b.from_numpy(noise(2, 2, 2))
    with ti.ad.Tape(loss):
        ti.linalg.MatrixFreeCG(ti.linalg.LinearOperator(multiply), b, u, tol=1e-13)
        loss[None] = u[0, 4][1]
    close(u, noise(2, 2, 2) @ np.linalg.inv(block) / np.array([1, 2])[:, None, None])
    close(b.grad.to_numpy()[1, 1], np.linalg.inv(block)[1] / 2)


def test_not_converging_is_an_error_at_the_solve():
    rod = Rod("cg")
    with pytest.raises(AdccError, match="did not converge") as caught:
        ti.linalg.MatrixFreeCG(ti.linalg.LinearOperator(rod.multiply), rod.f, rod.u, maxiter=1)
    assert caught.value.diagnostic.span.file == __file__


def test_conjugate_gradients_on_a_skewed_matrix_give_no_wrong_gradient():
    rod = Rod("cg")
    rod.skew = 0.05
    with pytest.raises(AdccError, match="no-convergence"), ti.ad.Tape(rod.loss):
        rod.run()


def built(dense):
    rows, columns = np.nonzero(dense)
    triplets = ti.ndarray(ti.f64, 3 * len(rows))
    triplets.from_numpy(np.stack([rows, columns, dense[rows, columns]], 1).ravel())
    matrix = ti.linalg.SparseMatrix(*dense.shape, dtype=ti.f64)
    matrix.build_from_ndarray(triplets)
    return matrix


def test_arithmetic_on_sparse_matrices():
    a, b = (noise(4, 5, seed=seed) * (noise(4, 5, seed=seed + 2) > 0.6) for seed in (0, 1))
    A, B = built(a), built(b)
    A[3, 0] = a[3, 0] = 7
    for got, expected in [(A + B, a + b), (A - B, a - b), (A * B, a * b), (2 * A, 2 * a), (A @ B.transpose(), a @ b.T)]:
        close(np.array([got[at] for at in np.ndindex(got.shape)]), expected.ravel())
    close(A @ noise(5), a @ noise(5))
    with pytest.raises(AdccError, match="shape-mismatch"):
        A @ B


@pytest.mark.parametrize(("kind", "matrix"), [("LU", [[1.0, 2], [2, 4]]), ("LLT", [[1.0, 2], [2, 1]])])
def test_a_failed_factorisation_is_an_error_to_solve_with(kind, matrix):
    pytest.importorskip("scipy")
    solver = ti.linalg.SparseSolver(ti.f64, kind)
    solver.compute(built(np.array(matrix)))
    assert not solver.info()
    with pytest.raises(AdccError, match="no-convergence"):
        solver.solve(np.ones(2))


@pytest.mark.parametrize(("size", "room", "code"), [(N, 5, "out-of-room"), (N - 1, 99, "out-of-bounds")])
def test_a_builder_refuses_what_does_not_fit(size, room, code):
    with pytest.raises(AdccError, match=code):
        Rod("cg").assemble(ti.linalg.SparseMatrixBuilder(size, size, max_num_triplets=room))


def test_twelve_by_twelve_with_pivoting():
    ti.init(default_fp=ti.f64)
    a, loss, start = ti.Matrix.field(12, 12, float, (), needs_grad=True), field(0.0), noise(12, 12)
    start[0, 0] = 0

    @ti.kernel
    def measure():
        loss[None] = ti.solve(a[None], ti.Vector(range(12)) * 1.0)[3] + a[None].inverse()[2, 5] + a[None].determinant()

    def twin(m):
        return np.linalg.solve(m, np.arange(12.0))[3] + np.linalg.inv(m)[2, 5] + np.linalg.det(m)

    a.from_numpy(start)
    with ti.ad.Tape(loss):
        measure()
    close(loss, twin(start), 1e-10)
    close(a.grad, complex_step(twin, start), 1e-8)


def test_replays_solve_with_the_python_values_of_their_time():
    torch = pytest.importorskip("torch")
    ti.init(default_fp=ti.f64)
    k, b, u, step = field(noise(3)), field(np.ones(3)), field(np.zeros(3)), {}

    @ti.kernel
    def scale(v: ti.template(), out: ti.template()):
        for i in v:
            out[i] = (1 + step["size"] * k[i] ** 2) * v[i]

    def run():
        for step["size"] in (1.0, 2.0):
            ti.linalg.MatrixFreeCG(ti.linalg.LinearOperator(scale), b, u, tol=1e-13)
            b.copy_from(u)

    bridged, x = ti.to_torch(run, [k], [u]), torch.tensor(noise(3), requires_grad=True)
    assert torch.autograd.gradcheck(bridged, x, check_forward_ad=True) and torch.autograd.gradgradcheck(bridged, x)


def test_second_order_on_a_tape_that_recomputes(monkeypatch):
    def product(limit):
        monkeypatch.setattr("adcc.lang.ad.functional.Recorder", partial(Recorder, memory_limit=limit))
        ti.init(default_fp=ti.f64)
        k, b, u, loss = field(noise(500)), field(np.ones(500)), field(np.zeros(500)), field(0.0)

        @ti.kernel
        def scale(v: ti.template(), out: ti.template()):
            for i in v:
                out[i] = (1 + k[i]) * v[i]

        @ti.kernel
        def stir():
            for i in b:
                b[i] = ti.sin(b[i]) + 0.1 * u[i]
                loss[None] += b[i] ** 2

        def run():
            for _ in range(2):
                ti.linalg.MatrixFreeCG(ti.linalg.LinearOperator(scale), b, u, tol=1e-12)
                for _ in range(300):
                    stir()

        return ti.ad.hvp(run, loss, k, noise(500, seed=1))

    close(product(1 << 20), product(None), 1e-9)


def test_a_copied_solver_solves():
    pytest.importorskip("scipy")
    solver = ti.linalg.SparseSolver(ti.f64, "LU")
    solver.compute(built(noise(3, 3)))
    close(pickle.loads(pickle.dumps(solver)).solve(np.ones(3)), np.linalg.solve(noise(3, 3), np.ones(3)))
