"""Random numbers under PyTorch. The simulation is linear, so a result says what its gradient must be."""

import pytest

import adcc as ti

torch = pytest.importorskip("torch")
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def ones():
    return torch.ones(3, dtype=torch.float64, requires_grad=True)


@pytest.fixture
def noisy(jitter):
    return ti.to_torch(jitter.run, inputs=[jitter.x], outputs=[jitter.x])


@pytest.mark.parametrize("is_reentrant, is_compiled", [(False, False), (True, False), (False, True)])
def test_checkpoint_meets_the_same_numbers(noisy, jitter, is_reentrant, is_compiled):
    def part(v):
        return (noisy(noisy(v)) * (1 + torch.rand_like(v))).square()

    def model(v):
        return checkpoint(part, checkpoint(part, v, use_reentrant=is_reentrant), use_reentrant=is_reentrant)

    f = torch.compile(model, fullgraph=True, backend="aot_eager") if is_compiled else model
    inputs = [ones(), ones()]
    results = [f(v) for v in inputs]
    jitter.shake()
    for v, y in zip(inputs, results, strict=True):
        y.sum().backward()
        torch.testing.assert_close(v.grad, 4 * y.detach(), rtol=1e-12, atol=0)


def test_calls_and_samples_differ(noisy):
    rows = torch.stack([noisy(ones()), noisy(ones()), *torch.vmap(noisy)(ones().expand(2, 3))])
    assert len(rows.unique()) == rows.numel()


def test_the_numbers_are_those_of_plain_launches_whatever_pytorchs_seed(noisy, jitter):
    rows = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        rows.append(noisy(ones()).tolist())
    torch.manual_seed(1)
    assert noisy(ones()).tolist() == rows[0]
    ti.init(default_fp=ti.f64)
    x = ti.field(float, shape=3)

    @ti.kernel
    def shake():
        for i in x:
            x[i] *= 0.5 + ti.random()

    for row in rows:
        x.fill(1), shake(), shake()
        assert x.to_numpy().tolist() == row


def test_a_simulation_that_draws_nothing_leaves_the_generator_alone(pendulum):
    before = torch.get_rng_state()
    ti.to_torch(pendulum.run, [pendulum.speed], [pendulum.place])(ones()).sum().backward()
    assert torch.equal(torch.get_rng_state(), before)


def test_forgotten_numbers_are_an_error(noisy, monkeypatch):
    monkeypatch.setattr("adcc.interop.torch_random._REMEMBERED", 2)
    y = checkpoint(noisy, ones(), use_reentrant=True)
    noisy(ones()), noisy(ones())
    with pytest.raises(ti.AdccError, match="are forgotten"):
        y.sum().backward()
