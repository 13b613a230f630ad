import linecache
import textwrap

import pytest

import adcc as ti

# The body of a kernel whose last line is at fault, the error's code, and some of its text.
MISTAKES = [
    ("total[None] = totl[None]", "unknown-name", "did you mean `total`?"),
    ("if n:\n    inner = 1\nx[0] = inner", "unknown-name", "before that block"),
    ("x[0] = ti.sqroot(2.0)", "unknown-attribute", "did you mean `sqrt`?"),
    ("x[0] = vel[0].normalised()[0]", "unknown-attribute", "did you mean `normalized`?"),
    ("x[0] = vel[0].z", "unknown-attribute", "a vector of 2"),
    ("x[0] = Pair().frist", "unknown-attribute", "did you mean `first`?"),
    ("p = Pair(secnd=1)", "bad-arguments", "did you mean `second`?"),
    ("grid[n] = 1", "index-count", "`grid` has 2 axes, but is given 1 index"),
    ("total[0] = 1", "index-count", "`[None]`"),
    ("for i in grid: pass", "index-count", "ti.grouped"),
    ("x[n / 2] = 1", "bad-index", "not f32"),
    ("x[1:] = 1", "bad-index", "sliced"),
    ("vel[0][2] = 1", "out-of-bounds", "a vector of 2"),
    ("x[0] = n[0]", "index-count", "cannot be indexed"),
    ("x[0] = vel[0]", "shape-mismatch", "cannot assign a vector of 2 to a scalar"),
    ("vel[0] += ti.Vector([1, 2, 3])", "shape-mismatch", "a vector of 3"),
    ("v = vel[0] + ti.Vector([1, 2, 3])", "shape-mismatch", "cannot combine"),
    ("v = ti.Matrix.identity(float, 3) @ vel[0]", "shape-mismatch", "a 3x3 matrix by a vector of 2"),
    ("m = ti.Matrix([[1, 2], [3]])", "shape-mismatch", "different lengths"),
    ("a, b, c = vel[0]", "shape-mismatch", "2 values into 3"),
    ("v = vel[0] if n else Pair()", "type-mismatch", "on one path"),
    ("if vel[0] > 0: pass", "type-mismatch", ".any()"),
    ("x[0] = total + 1", "type-mismatch", "index it"),
    ("x[0] = 'one'", "type-mismatch", "a str"),
    ("x[0] = x[1] << 1", "bad-operand", "needs integers"),
    ("total += 1", "not-assignable", "`total[None]`"),
    ("N += 1", "not-assignable", "fixed at compile time"),
    ("TABLE[0] = 1", "not-assignable", "fixed at compile time"),
    ("ti.atomic_add(n + 1, 1)", "not-assignable", "temporary"),
    ("x[0] = math.sin(x[0])", "not-constant", "ti.sin"),
    ("x[0] = np.exp(x[0])", "not-constant", "ti.exp"),
    ("for i in ti.static(range(n)): pass", "not-constant", "compile-time"),
    ("y = [x, total][n]", "not-constant", "run-time index"),
    ("kept = []\nif n:\n    kept.append(n)", "not-constant", "list"),
    ("x[0] = math.sqrt(-1)", "python-error", "math domain error"),
    ("x[0] = ti.sin(1, 2)", "bad-arguments", "bad call of `ti.sin`"),
    ("x[0] = x(0)", "not-callable", "a field"),
    ("x[0] = double(1, 2)", "bad-arguments", "it takes (a)"),
    ("faulty(1)", "kernel-in-kernel", "@ti.func"),
    ("x[0] = unplaced[0]", "unplaced-field", "`unplaced`"),
    ("total.grad[None] = 1", "no-gradient", "needs_grad=True"),
    ("x.to_numpy()", "python-only", "from Python"),
    ("for i in n: pass", "not-iterable", "a scalar"),
    ("for i in ti.ndrange(2.5): pass", "bad-arguments", "integer"),
    ("import os", "unsupported", "`import`"),
    ("print(f'{x[0]:d}')", "bad-format", "f32"),
    ("ti.static_assert(N == 3, 'needs three')", "static-assertion", "needs three"),
    ("x[0] = ti.bit_cast(n, ti.f64)", "bad-type", "differ in width"),
    ("x[0] = 10**30", "bad-constant", "64 bits"),
    ("x[0] = 10**10**10", "bad-constant", "64 bits"),
    ("for i in ti.static(range(10**9)): pass", "too-large", "run-time loop"),
    ("v = [0 for _ in ti.ndrange(10**5, 10**5)]", "too-large", "run-time loop"),
    ("v = [0.0] * 10**10", "too-large", "run-time loop"),
    ("m = ti.Matrix.zero(float, 10**5, 10**5)", "too-large", "use a field"),
]


def failure(load, body, before=""):
    definitions = "@ti.func\ndef double(a):\n    return 2 * a\n" + textwrap.dedent(before)
    names = load(f"{definitions}\n@ti.kernel\ndef faulty(n: int):\n{textwrap.indent(body, '    ')}\n")
    with pytest.raises(ti.CompileError) as caught:
        names["faulty"](1)
    return caught.value.diagnostic


def line_of(span):
    return linecache.getline(span.file, span.line).strip()


@pytest.mark.parametrize(("body", "code", "text"), MISTAKES)
def test_mistake_is_reported_at_its_line(load, body, code, text):
    diagnostic = failure(load, body)
    assert diagnostic.code == code
    assert text in f"{diagnostic.message} {diagnostic.help}"
    assert line_of(diagnostic.span) == body.splitlines()[-1].strip()


def test_an_error_in_a_function_also_shows_its_call(load):
    diagnostic = failure(load, "x[0] = double(x)")
    assert line_of(diagnostic.span) == "return 2 * a"
    assert [line_of(span) for _, span in diagnostic.notes] == ["x[0] = double(x)"]


def test_endless_recursion(load):
    assert (
        failure(load, "forever(n)", "@ti.func\ndef forever(a):\n    return forever(a) + forever(a)").code == "recursion"
    )
    assert failure(load, "forever()", "def forever():\n    return forever()").code == "recursion"


def test_nested_unrolling_is_limited(load, monkeypatch):
    monkeypatch.setattr("adcc.parse.trace.MAX_STEPS", 5000)
    body = "for i in ti.static(range(999)):\n    for j in ti.static(range(999)):\n        x[0] += n"
    assert failure(load, body).code == "too-large"


def test_nesting_is_limited(load):
    body = "if n == 0:\n    pass\n" + "".join(f"elif n == {k}:\n    x[0] = {k}\n" for k in range(1, 150))
    assert failure(load, body).code == "too-deep"


def test_a_value_kept_by_python_cannot_leave_its_block(load):
    before = "kept = []\ndef keep(value):\n    kept.append(value)"
    diagnostic = failure(load, "if n:\n    keep(x[n])\nx[0] = kept[0]", before)
    assert (diagnostic.code, line_of(diagnostic.span)) == ("escaped-value", "keep(x[n])")


@pytest.mark.parametrize("signature", ["(n)", "(n: str)", "(*n: int)", "(n: 'missing')", "(n: tuple[int, list])"])
def test_bad_signature(load, signature):
    names = load(f"@ti.kernel\ndef faulty{signature}:\n    pass\n")
    with pytest.raises(ti.AdccError, match="bad-annotation"):
        names["faulty"]((1, []))


def test_kernels_work_after_an_error(load):
    failure(load, "for i in x:\n    x[i] = missing")
    assert ti.sqrt(4.0) == 2.0
    assert load("@ti.kernel\ndef fine() -> int:\n    return 3\n")["fine"]() == 3
