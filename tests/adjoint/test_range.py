"""Every rule, in both modes, over the whole range of f32 and f64: the product is right wherever the type holds it."""

import os

import mpmath as mp
import numpy as np
import pytest

import adcc as ti
from adcc.adjoint.rules import RULES
from tests.support import define, field

POINTS = int(os.environ.get("ADCC_SWEEP_POINTS", 1500))
ULPS = 24


def real_power(x, y):
    return mp.power(x, y) if x > 0 or y == mp.floor(y) else mp.nan


def by_base(x, y):
    return y * real_power(x, y) / x


def by_exponent(x, y):
    return real_power(x, y) * mp.log(x) if x > 0 else mp.nan


# An expression, and its partial derivatives by x and y. They are NaN outside its domain.
PARTIALS = {
    "x + y": (lambda x, y: 1, lambda x, y: 1),
    "x - y": (lambda x, y: 1, lambda x, y: -1),
    "-x": (lambda x, y: -1,),
    "x * y": (lambda x, y: y, lambda x, y: x),
    "x / y": (lambda x, y: 1 / y, lambda x, y: -x / y**2),
    "1 / x": (lambda x, y: -1 / x**2,),
    "x / 3": (lambda x, y: mp.mpf(1) / 3,),
    "ti.raw_mod(x, y)": (lambda x, y: 1, lambda x, y: -mp.sign(x / y) * mp.floor(abs(x / y))),
    "ti.abs(x)": (lambda x, y: mp.sign(x),),
    "ti.min(x, y)": (lambda x, y: int(x < y), lambda x, y: int(x >= y)),
    "ti.max(x, y)": (lambda x, y: int(x > y), lambda x, y: int(x <= y)),
    "ti.select(x > 0, x, y)": (lambda x, y: int(x > 0), lambda x, y: int(x <= 0)),
    "ti.cast(x, ti.f64)": (lambda x, y: 1,),
    "ti.sqrt(x)": (lambda x, y: 0.5 / mp.sqrt(x) if x > 0 else mp.nan,),
    "ti.exp(x)": (lambda x, y: mp.exp(x) if abs(x) < 1e6 else mp.nan,),
    "ti.log(x)": (lambda x, y: 1 / x if x > 0 else mp.nan,),
    "ti.sin(x)": (lambda x, y: mp.cos(x),),
    "ti.cos(x)": (lambda x, y: -mp.sin(x),),
    "ti.tan(x)": (lambda x, y: mp.sec(x) ** 2,),
    "ti.tanh(x)": (lambda x, y: mp.sech(x) ** 2 if abs(x) < 1e6 else 0,),
    "ti.asin(x)": (lambda x, y: 1 / mp.sqrt(1 - x**2) if abs(x) < 1 else mp.nan,),
    "ti.acos(x)": (lambda x, y: -1 / mp.sqrt(1 - x**2) if abs(x) < 1 else mp.nan,),
    "ti.atan2(x, y)": (lambda x, y: y / (x**2 + y**2), lambda x, y: -x / (x**2 + y**2)),
    "x ** y": (by_base, by_exponent),
    **{
        f"x ** {n}": (lambda x, y, n=n: by_base(x, mp.mpf(n)),)
        for n in (2, 3, 4, 7, 12, 40, -1, -2, -5, 1.5, -0.5, 0.25)
    },
}


def numbers(rng, dtype):
    """Of every size, with extra ones near 1, near the ends of the type, and where `exp` leaves it."""
    limits = np.finfo(dtype)
    least, most = limits.minexp - limits.nmant, limits.maxexp
    exponents = [
        rng.uniform(least, most, POINTS),
        rng.uniform(least, most, POINTS) / rng.integers(2, 12, POINTS),
        rng.uniform(-3, 3, POINTS),
        np.log2(rng.uniform(0.01, 1.6 * most, POINTS)),
        rng.choice([least, limits.minexp, most - 3], POINTS) + rng.uniform(0, 3, POINTS),
        np.log2(rng.integers(1, 6, POINTS)),
        rng.uniform(-1, 1, POINTS) * 2.0 ** rng.uniform(-limits.nmant, 0, POINTS),
    ]
    chosen = np.choose(rng.choice(7, POINTS, p=[0.3, 0.15, 0.15, 0.15, 0.1, 0.08, 0.07]), exponents)
    sizes = np.minimum(2.0 ** np.minimum(chosen, most - 1e-9), limits.max).astype(dtype)
    return sizes * rng.choice([-1, 1, 1], POINTS).astype(dtype)


def seeds_for(rng, partials, dtype):
    """1, anything, or a number that brings the product into range."""
    limits, anything = np.finfo(dtype), numbers(rng, dtype)
    aimed = [
        float(abs(aim / partial)) if partial and mp.isfinite(partial) else 1
        for aim, partial in zip(numbers(rng, dtype).tolist(), partials, strict=True)
    ]
    aimed = np.clip(aimed, limits.smallest_subnormal, limits.max).astype(dtype)
    return np.choose(rng.integers(0, 3, POINTS), [np.ones(POINTS, dtype), anything, aimed])


@pytest.mark.parametrize("kind", [ti.f32, ti.f64], ids=str)
@pytest.mark.parametrize("expression", PARTIALS)
@mp.workprec(300)
def test_the_product_is_right_wherever_it_is_representable(expression, kind):
    ti.init(default_fp=kind)
    rng, dtype, limits = np.random.default_rng(len(expression)), kind.numpy, np.finfo(kind.numpy)
    points = numbers(rng, dtype), numbers(rng, dtype)
    p, q, out = (field(values, dtype=kind) for values in (*points, points[0]))
    run = define(f"def kernel():\n for i in out:\n  x, y = p[i], q[i]\n  out[i] = {expression}", p=p, q=q, out=out)
    for operand, partial in zip((p, q), PARTIALS[expression], strict=False):
        exact = [mp.mpf(partial(mp.mpf(float(x)), mp.mpf(float(y)))) for x, y in zip(*points, strict=True)]
        seeds = seeds_for(rng, exact, dtype)
        products = [slope * float(seed) for slope, seed in zip(exact, seeds, strict=True)]
        fit = [k for k, product in enumerate(products) if abs(product) < mp.mpf(float(limits.max)) * (1 - 1e-4)]
        assert len(fit) > POINTS // 8
        for differentiate in (ti.ad.vjp, ti.ad.jvp):
            got = differentiate(run, out, operand, seeds).tolist()
            wrong = [
                (points[0][k], points[1][k], seeds[k], got[k], float(products[k]))
                for k in fit
                if not abs(got[k] - products[k]) <= ULPS * float(limits.eps) * max(abs(products[k]), float(limits.tiny))
            ]
            assert not wrong, f"{differentiate.__name__}: {len(wrong)} are wrong; x, y, seed, got, true: {wrong[:4]}"


def test_the_sweep_covers_every_rule_that_a_program_can_use():
    p = field([1.0, 2.0], dtype=ti.f32)
    kernels = [define(f"def kernel():\n x, y = p[0], p[1]\n p[0] = {text}", p=p) for text in PARTIALS]
    used = {stmt.op for kernel in kernels for stmt in kernel._specialise()[0].kernel.walk()}
    assert set(RULES) - used == {"scale", "unscale", "ratio"}  # which only derivatives are made of


@pytest.mark.parametrize("square", ["p[None].norm() ** 2", "p[None].norm() * p[None].norm()", "p[None].norm_sqr()"])
def test_a_squared_distance_has_its_curvature_at_zero(square):
    ti.init(default_fp=ti.f64)
    p, loss = ti.Vector.field(2, float, (), needs_grad=True), field(0.0)
    bump = define(f"def kernel():\n loss[None] = ti.exp(-0.5 * ({square}))", p=p, loss=loss)
    np.testing.assert_allclose(ti.ad.hessian(bump, loss, wrt=p), -np.eye(2))
