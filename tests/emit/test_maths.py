"""The inline maths against NumPy's long double, compiled for this machine and for the plainest CPU of its kind."""

import ctypes
import functools

import numpy as np
import pytest

from adcc.compiler import toolchain
from adcc.emit.llvm import maths
from adcc.emit.llvm.target import host_target, named_target
from adcc.runtime import jit

ORACLES = {
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan2": np.arctan2,
    "pow": np.power,
    "fmod": np.fmod,
}
DTYPES = {32: np.float32, 64: np.float64}
TARGETS = {
    "host": host_target(),
    "plain": named_target("x86-64" if host_target().architecture == "x86_64" else "generic"),
}
SAMPLES = 20_000

OPERATIONS = [name for name in maths._FORMULAS if name != "wide_ratio"]  # those that the C library has too
every_function = pytest.mark.parametrize(("op", "bits"), [(op, bits) for op in OPERATIONS for bits in DTYPES])


def loop_text(op, bits, lanes):
    scalar = "float" if bits == 32 else "double"
    vector = scalar if lanes == 1 else f"<{lanes} x {scalar}>"
    arguments = ", ".join([f"{vector} %a", f"{vector} %b"][: ORACLES[op].nin])
    return f"""
define void @{op}{bits}(ptr %x, ptr %y, ptr %out, i64 %n) {{
entry:
  br label %loop
loop:
  %i = phi i64 [0, %entry], [%next, %loop]
  %a.at = getelementptr {scalar}, ptr %x, i64 %i
  %b.at = getelementptr {scalar}, ptr %y, i64 %i
  %out.at = getelementptr {scalar}, ptr %out, i64 %i
  %a = load {vector}, ptr %a.at, align 4
  %b = load {vector}, ptr %b.at, align 4
  %result = call {vector} @{maths.call_name(op, bits, lanes)}({arguments})
  store {vector} %result, ptr %out.at, align 4
  %next = add i64 %i, {lanes}
  %more = icmp ult i64 %next, %n
  br i1 %more, label %loop, label %done
done:
  ret void
}}"""


def module_text(lanes):
    parts = {}
    for op in OPERATIONS:
        for bits in DTYPES:
            parts |= maths.definitions(op, bits, lanes) | {f"{op}{bits}": loop_text(op, bits, lanes)}
    return "\n".join(parts.values())


@functools.cache
def library(lanes, target):
    return jit.load_object(toolchain.object_code(module_text(lanes), TARGETS[target]), cache=False)


def evaluate(op, arguments, lanes=8, target="host"):
    count, bits = len(arguments[0]), arguments[0].itemsize * 8
    padded = [np.resize(argument, count + -count % lanes) for argument in arguments]
    out = np.empty_like(padded[0])
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * 4)(library(lanes, target).address(f"{op}{bits}"))
    function(padded[0].ctypes.data, padded[-1].ctypes.data, out.ctypes.data, len(out))
    return out[:count]


def special_values(dtype):
    info = np.finfo(dtype)
    whole = 2.0**info.nmant
    middling = [0.25, 0.5, 1, 1.5, 2, 3, 10, 20, 6400, 1e6, 1e22, whole - 0.5, whole, whole + 1, 2 * whole - 1]
    limits = [info.smallest_subnormal, info.tiny, info.max]
    sizes = np.array([0, np.inf, *middling, *limits, *np.abs(np.log(limits))], dtype)
    sizes = np.concatenate([sizes, np.nextafter(sizes, dtype(0)), np.nextafter(sizes, dtype(np.inf))])
    return np.concatenate([sizes, -sizes, np.array([np.nan], dtype)])


@np.errstate(all="ignore")
def inputs(op, bits, count=SAMPLES):
    """Special values, arbitrary bit patterns, ordinary numbers, and the hard cases of each function."""
    rng, dtype = np.random.default_rng(bits), DTYPES[bits]
    uniform = functools.partial(rng.uniform, size=count)
    exponents = np.log(np.finfo(dtype).smallest_subnormal) * uniform(-1, 1)
    near_one = 1 + uniform(-1, 1) * 2 ** uniform(-np.finfo(dtype).nmant, 0)
    special = special_values(dtype)
    anything = np.frombuffer(rng.bytes(2 * count * bits // 8), dtype).reshape(2, count)
    if ORACLES[op].nin == 1:
        turns = np.concatenate([np.arange(5000), rng.integers(700_000, size=count)]) * np.arccos(np.longdouble(0))
        xs = [special, anything[0], uniform(-1, 1), uniform(-8, 8), uniform(-7e3, 7e3), exponents, near_one, turns]
        return [np.concatenate([x.astype(dtype) for x in xs])]
    base, step = uniform(0.5, 2), anything[1] * uniform(0, 1).astype(dtype)
    pairs = [
        (np.repeat(special, len(special)), np.tile(special, len(special))),
        anything,
        (uniform(-8, 8), uniform(-8, 8)),
        (uniform(-30, 30), uniform(-30, 30).round()),
        (base, exponents / np.log(base)),
        (near_one, exponents / np.log(near_one)),
        (abs(anything[0]), uniform(-1, 1)),
        (step * (2 ** uniform(0, 27)).round(), step),
    ]
    return [np.concatenate([x.astype(dtype) for x in xs]) for xs in zip(*pairs, strict=True)]


@np.errstate(all="ignore")
def ulp_errors(op, arguments, got):
    """Infinite wherever a NaN, an infinity or a sign is wrong."""
    info = np.finfo(got.dtype)
    exact = ORACLES[op](*((argument * 1).astype(np.longdouble) for argument in arguments))
    nearest = exact.astype(got.dtype)
    ulp = np.maximum(np.ldexp(np.longdouble(1), np.frexp(exact)[1] - 1 - info.nmant), info.smallest_subnormal)
    errors = np.where(np.isfinite(nearest) & (exact != 0), abs(got - exact) / ulp, np.where(got == nearest, 0, np.inf))
    errors[np.isnan(got) | (np.signbit(got) != np.signbit(nearest))] = np.inf
    errors[np.isnan(got) & np.isnan(exact)] = 0
    return errors


@every_function
@pytest.mark.parametrize("target", TARGETS)
def test_within_three_ulp(op, bits, target):
    if bits == 64 and np.finfo(np.longdouble).nmant < 63:
        pytest.skip("long double is no wider than double here")
    arguments = inputs(op, bits)
    errors = ulp_errors(op, arguments, evaluate(op, arguments, target=target))
    worst = errors.argmax()
    assert errors[worst] <= (0 if op == "fmod" else 3), [argument[worst] for argument in arguments]


@every_function
def test_a_lane_depends_on_neither_the_width_nor_its_neighbours(op, bits):
    arguments = inputs(op, bits, 2000)
    order = np.random.default_rng(0).permutation(len(arguments[0]))
    expected = evaluate(op, arguments, lanes=1)[order]
    for lanes in (2, 4, 8, 16, 32):
        got = evaluate(op, [argument[order] for argument in arguments], lanes)
        assert np.array_equal(np.isnan(got), np.isnan(expected))
        assert got[~np.isnan(got)].tobytes() == expected[~np.isnan(got)].tobytes()


@pytest.mark.parametrize("bits", DTYPES)
@pytest.mark.parametrize("target", TARGETS)
def test_whole_powers_are_exact(bits, target):
    limit = 2 ** (np.finfo(DTYPES[bits]).nmant + 1)
    cases = [(x, y, x**y) for x in range(-3000, 3000) for y in range(53) if abs(x**y) < limit]
    x, y, expected = np.array(cases, DTYPES[bits]).T
    assert np.array_equal(evaluate("pow", [x, y], target=target), expected)


@pytest.mark.parametrize("bits", DTYPES)
@pytest.mark.parametrize(
    ("op", "x", "expected"),
    [("exp", 0, 1), ("log", 1, 0), ("cos", 0, 1), ("tanh", 50, 1), ("asin", 1, np.pi / 2), ("acos", -1, np.pi)],
)
def test_landmarks_are_exact(op, x, expected, bits):
    assert evaluate(op, [np.array([x], DTYPES[bits])])[0] == DTYPES[bits](expected)


@pytest.mark.parametrize(
    ("cpu", "lanes", "fused"), [("skylake-avx512", 16, "vfmadd"), ("haswell", 8, "vfmadd"), ("neoverse-n1", 4, "fmla")]
)
def test_builds_for_other_processors(cpu, lanes, fused):
    assert fused in toolchain.assembly(module_text(lanes), named_target(cpu))


def test_unknown_function():
    with pytest.raises(ValueError, match="no erf"):
        maths.definitions("erf", 32, 8)
