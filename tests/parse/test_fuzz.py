"""Mutates valid kernels. The front end must accept each mutant, as valid IR, or give a diagnostic."""

import ast
import copy
import linecache
import os
import random
import warnings

import numpy as np
import pytest

import adcc as ti
from adcc.ir.verify import verify

SETTING = """
import math
import numpy as np
import adcc as ti
N, TABLE, NAMES = 4, np.array([1.0, 2.0, 3.0]), {"a": 1}
x = ti.field(float, N, needs_grad=True)
grid = ti.field(ti.u8, (N, N), offset=(-1, 0))
flags = ti.field(bool, N)
vel = ti.Vector.field(2, ti.f64, N)
total = ti.field(float, ())
Body = ti.types.struct(mass=float, at=ti.math.vec2)
bodies = Body.field(shape=N)
"""
PROGRAM = """
@ti.func
def bounce(v, limit: float, hits: ti.template()):
    for k in ti.static(range(2)):
        if v[k] > limit:
            hits += 1
            return -v, k
    while v.norm() > 1 and hits < 9:
        v *= 0.5
        if (size := v.sum()) < 0:
            break
    return v, -1

@ti.kernel
def step(n: int, data: ti.types.ndarray(ndim=2), rest: tuple[float, ti.template()]) -> float:
    count, (gain, other) = 0, rest
    ti.loop_config(serialize=False)
    for i in vel:
        if not flags[i] or i in (1, 2):
            continue
        vel[i], axis = bounce(vel[i].yx, gain * TABLE[1], count)
        m = ti.Matrix([[1.0, x[i]], [ti.random(), math.pi]]).inverse() @ ti.Matrix.identity(float, 2)
        m[axis, :] += [w * 2 for w in m[0, :]]
        bodies[i].at.x -= m.trace() if 0 < n <= i else ti.atomic_max(other[i], x.grad[i])
    for I in ti.grouped(ti.ndrange((1, n), data.shape[1])):
        grid[I] ^= int(data[I] // 2) ** n << 1
        b: Body = Body(mass=ti.cast(I[0], ti.f16), at=bodies[I.y].at)
        total[None] += max(b.mass, NAMES["a"]) % 3
    parts = [count, ti.select(n > 0, 1, 2.5)]
    parts.append(abs(n))
    for j in range(n, 0, -2):
        assert j != 7, f"bad {j:d}"
        print(parts[j], "%d" % j, end="")
    return total[None] / count
"""
SPARE = "None, True, -1, 0, 1e400, 2**40, 'a', ..., (), [], {}, [[]], 1j, ti, ti.f32, float, Body, step, bodies, vel[n]"


def mutate(tree, rng):
    """Replaces, removes or repeats one statement, expression or operator, with parts of the same program."""
    spare = ast.parse(SPARE).body[0].value.elts
    bodies = [node for function in tree.body for stmt in function.body for node in ast.walk(stmt)]
    parent = rng.choice([node for node in [*bodies, *tree.body] if node._fields and not isinstance(node, ast.Name)])
    name = "body" if parent in tree.body else rng.choice(parent._fields)
    old = getattr(parent, name)

    def like(node):
        kinds = (ast.stmt, ast.expr, ast.operator, ast.cmpop, ast.boolop, ast.unaryop, ast.keyword, ast.comprehension)
        kind = next((kind for kind in kinds if isinstance(node, kind)), None)
        if kind is None:
            return rng.choice([n.attr for n in bodies if isinstance(n, ast.Attribute)]) if name == "attr" else node
        if kind is ast.operator:
            return rng.choice(ast.operator.__subclasses__())()
        pool = spare if kind is ast.expr and rng.random() < 0.3 else [n for n in bodies if isinstance(n, kind)]
        return copy.deepcopy(rng.choice(pool))

    if isinstance(old, list) and old:
        k = rng.randrange(len(old))
        old[k : k + 1] = rng.choice([[], [like(old[k])], [like(old[k])], [old[k], like(old[k])]])
    else:
        setattr(parent, name, like(old))


def mutant(seed):
    rng = random.Random(seed)
    while True:
        tree = ast.parse(PROGRAM)
        for _ in range(rng.randint(1, 2) if seed else 0):
            mutate(tree, rng)
        try:
            text = ast.unparse(tree) + "\n"
            return text, compile(text, "<mutant>", "exec")
        except (SyntaxError, ValueError, IndexError, AttributeError):
            continue


def outcome(seed, names):
    text, code = mutant(seed)
    linecache.cache["<mutant>"] = (len(text), None, text.splitlines(keepends=True), "<mutant>")
    exec(code, names)
    try:
        program, _, _ = names["step"]._specialise(3, np.zeros((4, 4)), (0.5, names["x"]))
        verify(program.kernel)
    except ti.CompileError as failure:
        assert failure.diagnostic.span.file == "<mutant>", text
        assert failure.diagnostic.code != "escaped-value", text
        return failure.diagnostic.code
    except Exception:
        pytest.fail(f"seed {seed}:\n{text}")
    return "accepted"


def test_mutants_are_accepted_or_diagnosed():
    names = {"__name__": "mutant"}
    exec(SETTING, names)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        outcomes = [outcome(seed, names) for seed in range(int(os.environ.get("ADCC_MUTANTS", 400)))]
    assert outcomes[0] == "accepted"
    assert 0.1 < outcomes.count("accepted") / len(outcomes) < 0.9
