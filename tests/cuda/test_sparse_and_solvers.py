import adcc as ti
from tests.cuda_host.fuzz import compare
from tests.lang.test_sparse import Cloud
from tests.support import close, field, noise


def test_a_huge_grid(gpu):
    Cloud().check()


def test_a_random_sparse_program(gpu):
    compare(1, gpu, "sparse")


def test_a_matrix_free_solve(gpu):
    diagonal, b, x, loss = field(noise(4)), field(noise(4, seed=1)), field(noise(4)), field(0.0)

    @ti.kernel
    def scale(v: ti.template(), out: ti.template()):
        for i in v:
            out[i] = diagonal[i] * v[i]

    with ti.ad.Tape(loss):
        ti.linalg.MatrixFreeCG(ti.linalg.LinearOperator(scale), b, x, tol=1e-13)
        loss[None] = x[0] + x[1] + x[2] + x[3]
    close(diagonal.grad, -noise(4, seed=1) / noise(4) ** 2)
