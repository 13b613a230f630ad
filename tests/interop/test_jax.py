"""Each result is compared with the same arithmetic written in JAX."""

import numpy as np
import pytest

import adcc as ti

jax = pytest.importorskip("jax")
jnp = jax.numpy

V = np.array([0.3, -0.8, 1.4])


@pytest.fixture(autouse=True)
def doubles():
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", before)


@pytest.fixture
def swing(pendulum):
    return ti.to_jax(pendulum.run, inputs=[pendulum.speed], outputs=[pendulum.place])


@pytest.fixture
def twin(pendulum):
    return lambda v: pendulum.twin(v, jnp.sin)[0]


def same(got, want):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-11, atol=1e-13), got, want)


def loss(f):
    return lambda v: jnp.sum(f(f(v)) ** 2)


BATCH = np.linspace(-1, 1, 240).reshape(80, 3)  # more calls than are kept, so that some are run again
TRANSFORMS = {
    "plain": lambda f: f(V),
    "grad": lambda f: jax.grad(loss(f))(V),
    "vmap of grad": lambda f: jax.jit(jax.vmap(jax.grad(loss(f)), 1))(BATCH.T),
    "grad of vmap": lambda f: jax.jit(jax.grad(loss(jax.vmap(f))))(BATCH),
    "grad of scan": lambda f: jax.grad(lambda v: jax.lax.scan(lambda c, _: (f(c), None), v, length=3)[0].sum())(V),
    "second order": lambda f: jax.jit(jax.jacrev(jax.grad(loss(f))))(V),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(swing, twin, pendulum, name):
    same(TRANSFORMS[name](swing), TRANSFORMS[name](twin))
    assert not pendulum.place.to_numpy().any() and not pendulum.speed.grad.to_numpy().any()


def test_state_that_changes_before_the_backward_pass(swing, twin, pendulum):
    pullback = jax.vjp(swing, V)[1]
    pendulum.pull[None] = 4.0
    same(pullback(V), jax.vjp(twin, V)[1](V))
    for v in BATCH:
        jax.vjp(swing, v)
    with pytest.raises(ti.AdccError, match="has changed since the forward pass"):
        pullback(V)


def test_random_numbers_are_the_same_in_every_call():
    x, y = (ti.field(float, shape=3, needs_grad=True) for _ in range(2))

    @ti.kernel
    def shake():
        for i in y:
            y[i] += x[i] * ti.random()

    f = ti.to_jax(shake, inputs=[x], outputs=[y])
    same(jax.grad(lambda v: f(v).sum())(V) * V, jax.jit(f)(V))


def test_a_kernel_with_integer_arrays(blend):
    f, where = ti.to_jax(blend, outputs=["out"]), jnp.array([2, 0, 2])
    functions = (lambda x, w, s: f(x, w, s, 0.5), lambda x, w, s: s * jnp.sin(0.5 * x[w]))
    same(*(jax.jit(jax.value_and_grad(lambda *a, g=g: g(*a).sum(), (0, 2)))(V, where, V**2) for g in functions))


def test_wrong_arguments(swing, blend):
    with pytest.raises(ti.AdccError, match=r"shape \(2,\)") as caught:
        jax.jit(swing)(V[:2])
    assert caught.value.diagnostic.span.file == __file__
    with pytest.raises(ti.AdccError, match="holds float32"):
        swing(V.astype(np.float32))
    with pytest.raises(ti.AdccError, match="`gain` is not an array parameter"):
        jax.jit(ti.to_jax(blend, outputs=["out"]))(V, np.arange(3), V, 0.5)
    jax.config.update("jax_enable_x64", False)
    with pytest.raises(ti.AdccError, match="jax_enable_x64"):
        swing(V)


def test_subnormal_numbers_survive_jit():
    @ti.kernel
    def round_trip(x: ti.types.ndarray(), out: ti.types.ndarray()):
        for i in x:
            out[i] = ti.log(ti.exp(x[i]))

    x = np.full(4, -90.0, np.float32)
    np.testing.assert_allclose(jax.jit(ti.to_jax(round_trip, outputs=["out"]))(x, 0 * x), x, rtol=1e-4)
