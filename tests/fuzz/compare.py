"""Holds every way of running one random program to the oracle."""

import linecache
import random
import re
import warnings

import numpy as np

import adcc as ti
from adcc.emit.llvm.target import host_target
from adcc.ir.interpret import interpret
from adcc.ir.nodes import Role
from adcc.ir.verify import verify
from adcc.runtime import native
from adcc.runtime.config import settings
from adcc.runtime.context import Context
from adcc.runtime.pipeline import Variant
from tests.fuzz.oracle import Oracle, TooClose

_STEEPEST = 1e4


class Unsuitable(Exception):
    """Rounding could decide this program's result, so it proves nothing."""


class Interpreting(Context):
    """Runs launches on the reference interpreter, as the IR stands after one step of the pipeline."""

    def __init__(self, step):
        super().__init__()
        self.step = step
        self.products = {}

    def launch(self, program, scalars, arrays):
        kernel = self.product(program, "forward")
        bound = program.fields | dict(zip((b for b in kernel.buffers if b.role is Role.ARRAY), arrays, strict=True))
        memory = {buffer: storage.values for buffer, storage in bound.items()}
        results = interpret(kernel, memory, scalars)
        if self.step == "offload":  # the interpreter notices chunks that race, whatever the state
            memory = {buffer: values.copy() for buffer, values in memory.items()}
            memory |= {buffer.grad: np.ones_like(values) for buffer, values in memory.items()}
            with np.errstate(all="ignore"):
                interpret(self.product(program, "adjoint"), memory, scalars)
        return results

    def product(self, program, direction):
        if (program, direction) not in self.products:
            steps = program.pipeline.steps(Variant(direction), host_target())
            self.products[program, direction] = verify(next(ir for name, ir in steps if name == self.step))
        return self.products[program, direction]


class Loaded:
    """A generated program, defined with adcc, with seeded starting values. Call `ti.init` first."""

    def __init__(self, source, seed, filename="<random program>"):
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
        names = {"ti": ti, "__name__": "random_program"}
        exec(compile(source, filename, "exec"), names)
        self.data, self.run, self.loss = names["DATA"], names["run"], names["loss"]
        self.rng = np.random.default_rng(seed)
        self.start = {name: self._initial(name, item.to_numpy()) for name, item in self.data.items()}
        self.inputs = [name for name in self.data if name not in ("c", "table", "shuffle")]
        self.reset()

    def _initial(self, name, like):
        if like.dtype.kind == "i":
            return (
                self.rng.permutation(like.size) if name == "shuffle" else self.rng.integers(0, 7, like.size)
            ).astype("i4")
        return like * 0 if name == "loss" else self.rng.uniform(-1, 1, like.shape)

    def reset(self):
        for name, item in self.data.items():
            item.from_numpy(self.start[name])

    def random_direction(self):
        return {name: self.rng.uniform(-1, 1, self.start[name].shape) for name in self.inputs}

    def values(self):
        return {name: item.to_numpy() for name, item in self.data.items()}

    def gradients(self, weights, repeats=1, memory_limit=None):
        self.reset()
        with ti.ad.Tape(self.loss, memory_limit=memory_limit):
            for _ in range(repeats):
                self.run()
            for name in self.inputs:
                self.data[name].grad.from_numpy(weights[name])
        return {name: self.data[name].grad.to_numpy() for name in self.inputs}

    def along(self, function, outputs, direction):
        self.reset()
        inputs = [self.data[name] for name in self.inputs]
        slopes = function(self.run, outputs or inputs, inputs, [direction[name] for name in self.inputs])
        return dict(zip(self.inputs, slopes, strict=True))


def compare(source, seed, *, thorough=False):
    """Raises AssertionError on a disagreement. `thorough` adds second order, limits and each step's IR."""
    choices = random.Random(seed)
    bounds = choices.choice(["error"] * 9 + ["warn"])
    settings.overrides["chunk_work"] = choices.choice([8, 60, 60_000])  # small chunks reach every strategy
    try:
        ti.init(default_fp=ti.f64, offline_cache=False, cpu_max_num_threads=1, bounds=bounds)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            _compare(Loaded(source, seed), Oracle(source), thorough)
    except TooClose:
        raise Unsuitable from None
    finally:
        del settings.overrides["chunk_work"]


def _compare(program, oracle, thorough):
    direction, weights = program.random_direction(), program.random_direction()
    values, slopes = oracle.run(program.start, direction)
    if max(np.abs(slope).max() for slope in slopes.values()) > _STEEPEST:
        raise Unsuitable

    gradients = program.gradients(weights)
    compiled = program.values()
    _agree("compiled values", compiled, values)
    _agree("reverse mode", {"": _dot(gradients, direction)}, {"": _dot(slopes, weights)})
    tangents = program.along(ti.ad.jvp, None, direction)
    _agree("forward mode", tangents, slopes)
    _agree("reverse against forward mode", {"": _dot(gradients, direction)}, {"": _dot(tangents, weights)})

    native.set_threads(3)
    again = program.gradients(weights)
    assert _bits(again, program.values()) == _bits(gradients, compiled), "the bits depend on the number of threads"

    has_chunks = settings.options.chunk_work < 100
    for step in ["parse", *["ir"] * thorough, *["offload"] * (thorough or has_chunks)]:
        program.reset()
        with Interpreting(step).opened():
            program.run()
        _agree(f"the interpreter after {step}", program.values(), compiled)
    if thorough:
        _compare_second_order(program, oracle, direction, weights)
        _compare_under_limit(program, weights)


def least_limit(differentiate):
    """What a tape says it needs, or 1 if it saves nothing."""
    try:
        differentiate(1)
    except ti.AdccError as error:
        return int(re.search(r"at least (\d+) bytes", error.diagnostic.message)[1])
    return 1


def _compare_under_limit(program, weights):
    def differentiate(limit):
        return _bits(program.gradients(weights, 12, limit), program.values())

    least = least_limit(differentiate)
    assert differentiate(least) == differentiate(2 * least) == differentiate(None), "the bits depend on the limit"


def _compare_second_order(program, oracle, u, v):
    u, v = ({**direction, "loss": 0 * direction["loss"]} for direction in (u, v))

    def difference(step):
        ends = [{**program.start, **{k: program.start[k] + h * v[k] for k in v}} for h in (step, -step)]
        above, below = (oracle.run(start, u)[1]["loss"] for start in ends)
        return (above - below) / (2 * step)

    expected = difference(1e-6)
    if abs(expected - difference(3e-7)) < 1e-7 * (1 + abs(expected)):  # else a kink lies between
        _agree("second order", {"": _dot(program.along(ti.ad.hvp, program.loss, v), u)}, {"": expected}, 1e-6)


def _dot(a, b):
    return sum(np.sum(a[name] * b[name]) for name in b)


def _bits(*groups):
    return [array.tobytes() for group in groups for array in group.values()]


def _agree(what, got, expected, tolerance=1e-9):
    for name, array in expected.items():
        np.testing.assert_allclose(got[name], array, tolerance, tolerance, equal_nan=False, err_msg=f"{what} {name}")
