"""What a call keeps for its backward pass, and for how long. Gradients are compared with PyTorch's own."""

import numpy as np
import pytest

import adcc as ti

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def tensor():
    return torch.tensor([0.3, -0.8, 1.4], dtype=torch.float64, requires_grad=True)


def same(got, want):
    torch.testing.assert_close(got, want, rtol=1e-11, atol=1e-13)


def slope(y, x, **options):
    return torch.autograd.grad(y.square().sum(), x, **options)[0]


@pytest.fixture
def swing(pendulum):
    return ti.to_torch(pendulum.run, inputs=[pendulum.speed], outputs=[pendulum.place])


@pytest.fixture
def twin(pendulum):
    return lambda v: pendulum.twin(v, torch.sin, steps=pendulum.steps)[0]


@pytest.mark.parametrize(
    "transform, calls",
    [
        (lambda f, v: slope(f(f(v)), v), 2),
        (lambda f, v: torch.autograd.functional.jacobian(f, v), 1),
        (lambda f, v: torch.func.jacrev(f)(v.detach()), 1),
        (lambda f, v: slope(torch.vmap(f)(torch.stack([v, 2 * v])), v), 2),
        (lambda f, v: torch.vmap(torch.func.grad(lambda u: f(u).sum()))(torch.stack([v, 2 * v]).detach()), 2),
        (lambda f, v: slope(torch.compile(lambda u: f(f(u).cos()), fullgraph=True, backend="aot_eager")(v), v), 2),
    ],
)
def test_a_gradient_runs_forward_once(swing, twin, launched, transform, calls):
    same(transform(swing, tensor()), transform(twin, tensor()))
    assert launched == [True] * 6 * calls


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_call_that_needs_no_gradient_has_no_adjoints(swing, launched, is_compiled):
    f = torch.compile(lambda v: swing(v), fullgraph=True, backend="aot_eager") if is_compiled else swing
    with torch.no_grad():
        f(tensor())
    f(tensor().detach())
    assert launched == [False] * 12


def test_a_tape_lives_as_long_as_the_saved_tensors(swing, tapes):
    v = tensor()
    y = swing(v)
    slope(y, v, retain_graph=True)
    assert len(tapes) == 1
    slope(y, v)
    assert not tapes
    for f in (swing, lambda v: torch.vmap(swing)(v[None])):
        y = f(v)
        assert len(tapes) == 1
        del y
        assert not tapes


@pytest.mark.parametrize("limit, most", [(None, 1000), (800_000, 100)])
def test_a_thousand_calls_share_one_allowance(swing, twin, pendulum, tapes, launched, limit_memory, limit, most):
    limit_memory(limit)
    pendulum.steps, v = 1, tensor()
    got = want = v
    for _ in range(1000):
        got, want = got + 0.01 * swing(got).cos(), want + 0.01 * twin(want).cos()
    kept = len(tapes)
    assert most // 10 < kept <= most
    same(slope(got, v), slope(want, v))
    assert len(launched) == 2000 - kept and not tapes


def test_checkpointed_tapes_repeat_in_any_order(swing, twin, pendulum, tapes, limit_memory):
    limit_memory(4000)
    pendulum.steps, v = 300, tensor() / 4
    calls = [(swing(v * scale), twin(v * scale)) for scale in (1.0, 0.5)]
    assert len(tapes) == 1
    pendulum.pull[None] = 7.0
    for number in (1, 1, 0):
        same(*(slope(y, v, retain_graph=True) for y in calls[number]))
    del calls
    assert not tapes


def test_results_can_be_changed_without_harm_to_the_tape(launched):
    @ti.kernel
    def step(x: ti.types.ndarray(), out: ti.types.ndarray()):
        for i in x:
            out[i] = ti.sin(x[i])
        for i in x:
            out[i + 3] = out[i] ** 2

    v = tensor()
    y = ti.to_torch(step, outputs=["out"])(v, v.new_zeros(6))
    total = y.mul_(2).sum()
    first, second = (torch.autograd.grad(scale * total, v, retain_graph=True)[0] for scale in (1, 3))
    same(first, 2 * v.cos() + 4 * v.sin() * v.cos())
    same(second, 3 * first)
    assert len(launched) == 1


def test_an_input_that_a_hook_saved_elsewhere_may_change(blend):
    v, where = tensor(), torch.arange(3)
    x = v * 1
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.clone() if t.ndim else t, lambda t: t):
        y = ti.to_torch(blend, outputs=["out"])(x, where, torch.ones_like(v))
    x.detach().zero_()
    same(slope(y, v), slope((2 * v).sin(), v))


def test_a_backward_function_with_memory_of_its_own_can_repeat():
    x, y, spare = (ti.ndarray(float, shape=3, needs_grad=True) for _ in range(3))
    weights = np.array([1.0, 2.0, 3.0])

    @ti.kernel
    def add(source: ti.types.ndarray(), w: ti.types.ndarray(), target: ti.types.ndarray()):
        for i in source:
            target[i] += w[i] * source[i]

    forward = ti.ad.grad_replaced(lambda: add(x, weights, y))

    @ti.ad.grad_for(forward)
    def backward():
        add(y.grad, weights, spare)
        add(spare, weights, x.grad)

    v = tensor()
    out = ti.to_torch(forward, [x], [y])(v)
    weights[:] = 5
    spare.grad.fill(2), x.grad.fill(3)
    for _ in range(3):
        same(torch.autograd.grad(out.sum(), v, retain_graph=True)[0], v.new_tensor([1.0, 4.0, 9.0]))
    assert [set(a.to_numpy()) for a in (spare, spare.grad, x.grad)] == [{0}, {2}, {3}] and set(weights) == {5}
