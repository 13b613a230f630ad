import numpy as np
import pytest

import adcc as ti
from tests.support import close, complex_step, field, noise


@pytest.fixture
def swing():
    ti.init(default_fp=ti.f64)
    q, w, loss = field(noise(3)), field(noise(3, seed=1)), field(7.0)

    @ti.kernel
    def step():
        for i in q:
            w[i] -= 0.3 * ti.sin(q[i]) * q[(i + 1) % 3]
        for i in q:
            q[i] += 0.3 * w[i]
            loss[None] += q[i] ** 3

    def run():
        for _ in range(4):
            step()

    return run, q, w, loss


def twin(q, w=None):
    w, loss = noise(3, seed=1) if w is None else w, 0
    for _ in range(4):
        w = w - 0.3 * np.sin(q) * np.roll(q, -1)
        q = q + 0.3 * w
        loss = loss + (q**3).sum()
    return q, loss


def test_jacobian_jvp_and_vjp_of_state_that_is_overwritten(swing):
    run, q, w, _ = swing
    by_q = np.array([complex_step(lambda u, k=k: twin(u)[0][k], noise(3)) for k in range(3)])
    by_w = np.array([complex_step(lambda u, k=k: twin(noise(3), u)[0][k], noise(3, seed=1)) for k in range(3)])
    blocks = ti.ad.jacobian(run, q, wrt=(q, (w,)))
    close(blocks[0], by_q)
    close(blocks[1][0], by_w)
    close(ti.ad.jvp(run, q, wrt=w, direction=[1, 2, 3]), by_w @ [1, 2, 3])
    close(ti.ad.vjp(run, q, wrt=w, direction=[1, 2, 3]), [1, 2, 3] @ by_w)


def test_hessian_leaves_values_and_gradients_as_they_were(swing):
    run, q, w, loss = swing
    q.grad.fill(5)

    def gradient(at):
        return complex_step(lambda u: twin(u)[1], at)

    expected = [(gradient(noise(3) + step) - gradient(noise(3) - step)) / 2e-6 for step in 1e-6 * np.eye(3)]
    close(ti.ad.hessian(run, loss, q), expected, 1e-7)
    assert (q.to_numpy() == noise(3)).all()
    assert (w.to_numpy() == noise(3, seed=1)).all()
    assert loss[None] == 7
    close(q.grad, 5)


def test_second_order_goes_through_a_custom_gradient():
    ti.init(default_fp=ti.f64)
    x, loss = field([0.5, 2.0]), field(0.0)

    @ti.ad.grad_replaced
    @ti.kernel
    def cubes():
        for i in x:
            loss[None] += x[i] ** 3

    @ti.ad.grad_for(cubes)
    @ti.kernel
    def by_hand():
        for i in x:
            x.grad[i] += 3 * x[i] ** 2 * loss.grad[None]

    close(ti.ad.hessian(cubes, loss, x), np.diag([3, 12]))


def test_a_direction_of_the_wrong_form_is_explained(swing):
    run, q, w, loss = swing
    with pytest.raises(ti.AdccError, match="not nested like"):
        ti.ad.hvp(run, loss, (q, w), np.ones(3))
    with pytest.raises(ti.AdccError, match=r"must have \(3,\)"):
        ti.ad.hvp(run, loss, q, np.ones(4))


def test_writes_to_a_strided_array_are_undone():
    x, loss, counts = field([2.0]), field(0.0), np.ones(4)

    @ti.kernel
    def step(count: ti.types.ndarray()):
        count[1] += 1
        loss[None] += count[1] * x[0] ** 2

    close(ti.ad.hessian(lambda: step(counts[::2]), loss, x), [[4]])
    close(counts, 1)
