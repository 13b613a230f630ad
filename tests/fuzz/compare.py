"""Holds every way of running one random program to the oracle."""

import contextlib
import linecache
import random
import re
import warnings
from typing import NamedTuple
from unittest import mock

import numpy as np

import adcc as ti
from adcc.compiler.passes import Variant
from adcc.ir.diagnostics import AdccWarning, KernelError
from adcc.ir.nodes import GRAD, Role
from adcc.ir.verify import verify
from adcc.lang import express
from adcc.runtime import native
from adcc.runtime.config import settings
from adcc.tape.context import Context
from tests.fuzz import features, strategies
from tests.fuzz.chains import PUTS_BACK, chain_gradients, generate_chain, is_ambiguous
from tests.fuzz.flows import generate_flows
from tests.fuzz.generate import generate
from tests.fuzz.lookups import generate_lookups
from tests.fuzz.loops import generate_loops
from tests.fuzz.machines import cpu_level, cpu_levels, guard_pages, short_functions
from tests.fuzz.nests import generate_nests
from tests.fuzz.oracle import BadIndex, MayFail, Oracle, TooClose, extended_precision
from tests.fuzz.sparse import forget_sparse_fields, generate_sparse, small_limits
from tests.fuzz.steps import generate_steps
from tests.fuzz.sweeps import generate_sweeps
from tests.fuzz.tapes import generate_tape
from tests.interpreter import interpret

CI_SEEDS = {
    "control flow": range(0, 250, 5),
    "loops": [seed for seed in range(330) if seed % 5 in (1, 2, 4)],
    "tapes": range(3, 300, 5),
    "flows": range(60),
    "chains": range(40),
    "steps": range(25),
    "sparse": range(14),
}
# The first two and the last compile their kernels, which takes at least four times as long.
_SHARES = {"control flow": 2, "loops": 3, "tapes": 2, "flows": 9, "chains": 4, "sparse": 1}
_ROUND = [family for turn in range(9) for family, share in _SHARES.items() if turn < share]
_STEEPEST = 1e4
_TOLERANCE = 1e-9


class Unsuitable(Exception):
    """Rounding could decide this program's result, or it has two meanings, so it proves nothing."""


class Trial(NamedTuple):
    """A program, and how to compile it and what to compare."""

    source: str
    seed: int
    cpu: str = "native"
    chunk_work: int = 60_000
    bounds: str = "error"
    deterministic: bool = True
    cache: bool = False
    forward_mode: bool = True
    steps: tuple = ("parse",)  # after which to interpret it
    second_order: bool = False
    limited_repeats: int = 0
    family: str = ""
    chain: str = ""  # what a hand-made chain puts back, if there is one in place of the tape


def family_of(seed):
    return _ROUND[seed % len(_ROUND)]


def generated(seed, family, *, may_be_undeclared=True):
    undeclared = random.Random(f"undeclared {seed}").choice([0, 0, 0, 0.3, 0.7]) * may_be_undeclared
    if family == "lookups":
        return generate_lookups(seed)
    if family == "nests":
        return generate_nests(seed)
    if family == "sparse":
        return generate_sparse(seed)
    if family == "sweeps":
        return generate_sweeps(seed)
    if family == "loops":
        return generate_loops(seed, undeclared=undeclared)
    return generate(seed, wide=True, undeclared=undeclared)


def trial_for(seed, family=None):
    choices, family = random.Random(seed), family or family_of(seed)
    is_thorough = choices.random() < 0.1
    # The kernels of these three are nearly always the same.
    cached = {"cache": True, "steps": (), "family": family}
    if family == "tapes":
        return Trial(generate_tape(seed), seed, second_order=is_thorough, limited_repeats=4, **cached)
    if family == "flows":
        # Its own random numbers, since the generator's start the same way.
        choices = random.Random(f"flows {seed}")
        modes = {"second_order": choices.random() < 0.3, "limited_repeats": 3 * (choices.random() < 0.5)}
        return Trial(generate_flows(seed), seed, **modes, **cached)
    if family == "steps":
        modes = {"forward_mode": False, "second_order": is_thorough, "limited_repeats": 2 * (choices.random() < 0.3)}
        return Trial(generate_steps(seed), seed, steps=(), family=family, **modes)
    if family == "chains":
        choices = random.Random(f"chains {seed}")
        chain = {"chain": choices.choice([PUTS_BACK[0], *PUTS_BACK]), "forward_mode": False}
        if choices.random() < 0.9:
            return Trial(generate_chain(seed), seed, **chain, **cached)
        source = generated(seed, choices.choice(["loops", "control flow"]), may_be_undeclared=False)
        return Trial(source, seed, steps=(), family=family, **chain)
    if family == "sparse" and choices.random() < 0.15:
        return Trial(
            generate_sparse(seed, is_chain=True), seed, steps=(), family=family, chain=PUTS_BACK[0], forward_mode=False
        )
    chunk_work = choices.choice([8, 60, 200, 60_000])  # small chunks reach every strategy
    chunk_work = min(chunk_work, {"lookups": 30, "nests": 60}.get(family, chunk_work))  # theirs need long loops
    return Trial(
        generated(seed, family),
        seed,
        cpu=choices.choice(cpu_levels()),
        chunk_work=chunk_work,
        bounds=choices.choice(["error"] * 9 + ["warn"]),
        deterministic=choices.random() < 0.85,
        forward_mode=is_thorough or choices.random() < 0.3,
        steps=(
            "parse",
            *["ir"] * is_thorough,
            *["offload"] * (is_thorough or (chunk_work < 1000 and choices.random() < 0.6)),
        ),
        second_order=is_thorough,
        limited_repeats=(1 if family == "sparse" else 12) * is_thorough,
        family=family,
    )


class Interpreting(Context):
    """Runs launches on the reference interpreter, as the IR stands after one step of the pipeline."""

    def __init__(self, step):
        super().__init__()
        self.step = step
        self.products = {}

    def launch(self, program, scalars, arrays):
        kernel = self.product(program, "forward")
        bound = program.fields | dict(zip((b for b in kernel.buffers if b.role is Role.ARRAY), arrays, strict=True))
        before = {buffer: storage.values.copy() for buffer, storage in bound.items()}
        memory = {buffer: storage.values for buffer, storage in bound.items()}
        memory |= {buffer.grad: bound[buffer].channel(GRAD) for buffer in program.sets_gradients}
        results = interpret(kernel, memory, scalars)
        if self.step == "offload":
            self.compare_adjoints(program, scalars, arrays, bound, before)
        return results

    def compare_adjoints(self, program, scalars, arrays, bound, before):
        """Compiled against interpreted, from one state. The interpreter also notices chunks that race."""
        after = {buffer: storage.values.copy() for buffer, storage in bound.items()}
        gradients = {buffer.grad: storage.channel(GRAD) for buffer, storage in bound.items() if buffer.needs_grad}
        for gradient in gradients.values():
            gradient[...] = np.cos(np.arange(gradient.size)).reshape(gradient.shape)
        restored = {buffer for stage in program.pipeline.stage_adjoints for buffer in stage.before}
        for buffer in restored & bound.keys():
            bound[buffer].values[...] = before[buffer]
        memory = {buffer: storage.values.copy() for buffer, storage in bound.items()}
        memory |= {buffer: gradient.copy() for buffer, gradient in gradients.items()}
        # Several stages each need a state of their own, so here they show only their races.
        is_one_stage = len(program.pipeline.staged.stages) == 1
        with np.errstate(all="ignore"), contextlib.suppress(() if is_one_stage else KernelError):
            interpret(self.product(program, "adjoint"), memory, scalars)
        if is_one_stage and not Oracle.has_tied:  # at a tie, the interpreter's rounding would pick a side
            if program.pipeline.stage_adjoints[0].winners:  # they are found by the very bits of the forward launch
                for buffer, storage in bound.items():
                    storage.values[...] = before[buffer]
                self.binding(program, "forward").run(scalars, arrays)
                for buffer in restored & bound.keys():
                    bound[buffer].values[...] = before[buffer]
            self.binding(program, "adjoint").run(scalars, arrays)
            _agree("the interpreted adjoint", gradients, {buffer: memory[buffer] for buffer in gradients})
        for buffer, storage in bound.items():
            storage.values[...] = after[buffer]

    def product(self, program, direction):
        if (program, direction) not in self.products:
            self.products[program, direction] = verify(program.pipeline.after(self.step, Variant(direction)).kernel)
        return self.products[program, direction]


class Loaded:
    """A generated program, defined with adcc, with seeded starting values. Call `ti.init` first."""

    def __init__(self, source, seed, filename="<random program>"):
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
        names = {"ti": ti, "np": np, "__name__": "random_program"}
        with small_limits(seed):
            exec(compile(source, filename, "exec"), names)
        self.source, self.names = source, names
        self.data, self.run, self.loss = names["DATA"], names["run"], names["loss"]
        self.rng, self._tables = np.random.default_rng(seed), names.get("TABLES", {})
        self.start = {name: self._initial(name, like) for name, like in self.values().items()}
        self.inputs = [name for name, item in self.data.items() if _has_gradient(item)]
        self.reset()

    def _initial(self, name, like):
        if name in self._tables:
            return np.array(self._tables[name], like.dtype)
        if like.dtype.kind == "i":
            return (
                self.rng.permutation(like.size) if name == "shuffle" else self.rng.integers(0, 7, like.size)
            ).astype("i4")
        return like * 0 if name == "loss" else self.rng.uniform(-1, 1, like.shape)

    def reset(self):
        forget_sparse_fields()
        self.load(self.start)

    def load(self, values):
        for name, item in self.data.items():
            np.copyto(item, values[name]) if isinstance(item, np.ndarray) else item.from_numpy(values[name])

    def random_direction(self):
        return {name: self.rng.uniform(-1, 1, self.start[name].shape) for name in self.inputs}

    def values(self):
        return {name: x.copy() if isinstance(x, np.ndarray) else x.to_numpy() for name, x in self.data.items()}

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


def _has_gradient(item):
    return not isinstance(item, np.ndarray) and item._storage.channels[GRAD] is not None


def compare(trial):
    """Raises AssertionError on a disagreement. Returns the strategies and features that it was seen to reach."""
    settings.overrides["chunk_work"] = trial.chunk_work
    options = {"offline_cache": trial.cache, "bounds": trial.bounds, "deterministic": trial.deterministic}
    is_cut = not trial.cache and trial.seed % 7 == 0
    try:
        with (
            cpu_level(trial.cpu),
            guard_pages(at_end=trial.seed % 3 > 0),
            short_functions(is_cut),
            marking_all(trial.cache),
            strict_warnings(),
        ):
            ti.init(default_fp=ti.f64, cpu_max_num_threads=1, **options)
            oracle = Oracle(trial.source, lenient=trial.bounds == "warn", is_off_tape=bool(trial.chain))
            return _compare(Loaded(trial.source, trial.seed), oracle, trial)
    except (TooClose, MayFail):
        raise Unsuitable from None
    except KernelError as error:
        if trial.chain and is_ambiguous(trial.source, error):
            raise Unsuitable from None
        raise
    finally:
        del settings.overrides["chunk_work"]


def outcome(trial):
    """The strategies that it reached, and a short description of what goes wrong or None."""
    try:
        return compare(trial), None
    except Unsuitable:
        raise
    except Exception as error:
        lines = [line for line in str(error).splitlines() if line and "tolerance" not in line]
        return set(), f"{type(error).__name__}: {lines[0][:90] if lines else ''}"


@contextlib.contextmanager
def strict_warnings():
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", r"(?s).*(out-of-bounds|one-thread)", AdccWarning)
        yield


def compare_first_order(program, oracle, *, forward_mode=True, chain=""):
    """Returns the direction, the weights, and the gradients and values; or None if a bad index was rightly refused."""
    direction, weights = program.random_direction(), program.random_direction()
    try:
        values, slopes = oracle.run(program.start, direction)
    except BadIndex:
        assert _is_refused(program), "a bad index went unnoticed"
        return None
    if oracle.has_read_outside and not oracle.lenient and _is_refused(program):
        return None
    if not max(np.abs(slope).max() for slope in slopes.values()) <= _STEEPEST:
        raise Unsuitable
    gradients = chain_gradients(program, weights, chain) if chain else program.gradients(weights)
    compiled = program.values()
    try:
        _agree("compiled values", compiled, values)
        _agree("reverse mode", {"": _dot(gradients, direction)}, {"": _dot(slopes, weights)})
        if forward_mode:
            tangents = program.along(ti.ad.jvp, None, direction)
            _agree("forward mode", tangents, slopes)
            _agree("reverse against forward mode", {"": _dot(gradients, direction)}, {"": _dot(tangents, weights)})
    except AssertionError:
        with extended_precision():
            exact = _flattened(*oracle.run(program.start, direction), weights)
        # In a chaotic program, the oracle's own error can use up the tolerance.
        if not np.allclose(_flattened(values, slopes, weights), exact, _TOLERANCE / 10, _TOLERANCE / 10):
            raise Unsuitable from None
        raise
    return direction, weights, bits(gradients, compiled)


def _flattened(values, slopes, weights):
    return np.concatenate([np.ravel(x) for x in (*values.values(), *slopes.values(), _dot(slopes, weights))])


def _is_refused(program):
    try:
        program.run()
        ti.sync()
    except ti.AdccError as error:
        assert error.diagnostic.code == "out-of-bounds", error
        return True
    return False


def _compare(program, oracle, trial):
    with features.watching_tapes() as activities:
        found = compare_first_order(program, oracle, forward_mode=trial.forward_mode, chain=trial.chain)
    if found is None:
        return {"a bad index"}
    direction, weights, first_bits = found
    native.set_threads(3)
    with mock.patch.multiple(express, OFTEN=0, REPEATS=1):  # so that native code takes all the launches that it can
        again = chain_gradients(program, weights, trial.chain) if trial.chain else program.gradients(weights)
    compiled = program.values()
    if trial.deterministic:
        assert bits(again, compiled) == first_bits, "the bits depend on the threads, or on who takes launches"
    if not (trial.cache or trial.chain):
        _compare_zeros(program, weights)
    reached, modes = set(), ["forward mode"] * trial.forward_mode
    for step in trial.steps:
        if step == "parse" and (oracle.has_read_outside or trial.bounds == "warn"):  # nothing drops those yet
            continue
        program.reset()
        with (interpreter := Interpreting(step)).opened():
            program.run()
        _agree(f"the interpreter after {step}", program.values(), compiled)
        reached.update(*(strategies.reached(kernel) for kernel in interpreter.products.values() if step == "offload"))
    if trial.second_order and _compare_second_order(program, oracle, direction, weights):
        modes.append("second order")
    if trial.limited_repeats and trial.deterministic and not oracle.has_read_outside:
        _compare_under_limit(program, weights, trial.limited_repeats)
        modes.append("memory limits")
    return reached | features.used(trial, program, list(activities)[:1], modes)


@contextlib.contextmanager
def marking_all(uses_cache):
    """Tapes find the zeros of even the smallest gradients. The disk cache must not get such footprints."""
    with contextlib.ExitStack() as patches:
        if not uses_cache:
            patches.enter_context(mock.patch("adcc.compiler.bytecode._LEAST_MARKED", 0))
            patches.enter_context(mock.patch("adcc.tape.watch._BYTES_FOR_A_MARK", 2.0**-20))
        yield


def _compare_zeros(program, weights):
    """After a tape with all seeds, and after each with one, the next tape's entry must leave no gradient."""
    fields = [name for name in program.inputs if isinstance(program.data[name], ti.Field)]
    for seeded in [*fields[:3], None]:
        with mock.patch("adcc.runtime.clearing._cost", return_value=0):
            ti.ad.clear_all_gradients()
        assert not any(program.data[name].grad.to_numpy().any() for name in fields), "a gradient was not cleared"
        if seeded:
            program.reset()
            with ti.ad.Tape(program.loss):
                program.run()
                program.data[seeded].grad.from_numpy(weights[seeded])


def least_limit(differentiate):
    """What a tape says it needs, or 1 if it saves nothing."""
    try:
        differentiate(1)
    except ti.AdccError as error:
        return int(re.search(r"at least (\d+) bytes", error.diagnostic.message)[1])
    return 1


def _compare_under_limit(program, weights, repeats):
    def differentiate(limit):
        return bits(program.gradients(weights, repeats, limit), program.values())

    least = least_limit(differentiate)
    assert differentiate(least) == differentiate(2 * least) == differentiate(None), "the bits depend on the limit"


def _compare_second_order(program, oracle, u, v):
    """Returns whether it could."""
    u, v = ({**direction, "loss": 0 * direction["loss"]} for direction in (u, v))
    oracle.run(program.start, u)
    cuts = Oracle.cuts

    def difference(step):
        ends = [{**program.start, **{k: program.start[k] + h * v[k] for k in v}} for h in (step, -step)]
        above, below = (oracle.run(start, u, cuts)[1]["loss"] for start in ends)
        return (above - below) / (2 * step)

    expected = difference(1e-6)
    if not abs(expected - difference(3e-7)) < 1e-7 * (1 + abs(expected)):  # a kink lies between
        return False
    _agree("second order", {"": _dot(program.along(ti.ad.hvp, program.loss, v), u)}, {"": expected}, 1e-6)
    return True


def _dot(a, b):
    return sum(np.sum(a[name] * b[name]) for name in b)


def bits(*groups):
    return [array.tobytes() for group in groups for array in group.values()]


def _agree(what, got, expected, tolerance=_TOLERANCE):
    for name, array in expected.items():
        if np.shape(got[name]) == np.shape(array) and np.all(abs(got[name] - array) < tolerance):  # far quicker
            continue
        np.testing.assert_allclose(got[name], array, tolerance, tolerance, equal_nan=False, err_msg=f"{what} {name}")
