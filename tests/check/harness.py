"""Measures the checker: false alarms on sound random programs, and what it catches of random corruptions.

python -m tests.check.harness --sound 1000 --rules 400 --custom 400 --chains 500 --functions 500
"""

import argparse
import linecache
import random
from collections import Counter
from functools import partial
from unittest import mock

import numpy as np

import adcc as ti
from adcc.adjoint.rules import RULES
from adcc.check.api import checking_gradients
from adcc.check.options import CheckOptions
from tests.check.hand_made import TERMS, Simulator
from tests.fuzz.compare import Loaded
from tests.fuzz.generate import generate

# A corruption counts as changing a gradient if it moves an entry by this share of the largest.
CHANGE = 1e-9


def _start(seed):
    ti.init(default_fp=ti.f32 if seed % 4 == 3 else ti.f64, offline_cache=False, cpu_max_num_threads=1)


def _random_program(seed):
    """The generated launches, and then a kernel that takes every field into the loss."""
    source = generate(seed)
    data = Loaded(source, seed).data
    arrays = [name for name, item in data.items() if isinstance(item, ti.Ndarray) and item.grad is not None]
    lines = ["@ti.kernel", f"def total({', '.join(f'{name}: ti.types.ndarray()' for name in arrays)}):"]
    for name, item in data.items():
        if name not in ("c", "table", "shuffle", "loss"):
            element = f"{name}[I]" + ".sum()" * hasattr(item, "n")
            lines += [f"    for I in ti.grouped({name}):", f"        loss[None] += ti.sin(0.5 + 0.3 * {element})"]
    lines += [
        "launches = run",
        "def run():",
        "    launches()",
        f"    total({', '.join(f'DATA[{a!r}]' for a in arrays)})",
    ]
    return Loaded(source + "\n" + "\n".join(lines) + "\n", seed, f"<program {seed}>")


def _gradients(run, loss, inputs):
    return np.concatenate([part.ravel() for part in ti.ad.vjp(run, loss, inputs, 1.0)]).astype(np.float64)


def _has_changed(clean, corrupt):
    return not np.abs(clean - corrupt).max() <= CHANGE * np.abs(clean).max()


def _errors(report):
    return [found for found in report.findings if found.level == "error"]


def sound(seed):
    """The outcome, and the report."""
    _start(seed)
    program = _random_program(seed)
    report = ti.gradcheck(program.run, program.loss, raise_exception=False, eps=1e-8 if seed % 2 else 1e-6)
    kinds = sorted({found.kind for found in report.findings})
    return "false error" if _errors(report) else ", ".join([report.checks[0].status, *kinds]), report


def _corrupted(rules, choose):
    position = choose.choice([k for k, rule in enumerate(rules) if rule])
    others = [rule for k, rule in enumerate(rules) if rule and k != position]
    factor = choose.choice([-1.0, 1.001, 0.0, *([None] if others else [])])
    wrong = others[0] if factor is None else lambda chain: chain.mul(rules[position](chain), factor)
    return (*rules[:position], wrong, *rules[position + 1 :])


def corrupt_rule(seed):
    """Changes one rule that the program uses: its sign, by 1.001, to nothing, or to another operand's."""
    choose = random.Random(seed)

    def load():
        ti.init(default_fp=ti.f64, offline_cache=False, cpu_max_num_threads=1)
        program = _random_program(seed)
        inputs = [program.data[name] for name in program.inputs if name != "loss"]  # a tape zeroes the loss
        return program, _gradients(program.run, program.loss, inputs)

    used = set()
    spies = {op: tuple(rule and _spy(rule, op, used) for rule in rules) for op, rules in RULES.items()}
    with mock.patch.dict(RULES, spies):
        _, clean = load()
    op = choose.choice(sorted(used))
    with mock.patch.dict(RULES, {op: _corrupted(RULES[op], choose)}):
        program, corrupt = load()
        if not _has_changed(clean, corrupt):
            return "no change", None
        report = ti.gradcheck(program.run, program.loss, raise_exception=False)
    return "caught" if _errors(report) else "missed", report


def _spy(rule, op, used):
    return lambda chain: used.add(op) or rule(chain)


_LAYER = """
x = ti.field(float, ({steps} + 1, {n}), needs_grad=True)
loss = ti.field(float, (), needs_grad=True)
@ti.kernel
def forward(t: int):
    for i in range({n}):
        x[t + 1, i] = 0.7 * x[t, i] + {terms}
@ti.kernel
def backward(t: int, spoilt: int):
    for i in range({n}):
        seed = x.grad[t + 1, i]
        bad = spoilt and {where}
        x.grad[t, i] += 0.7 * seed
{updates}
@ti.kernel
def total():
    for i in range({n}):
        loss[None] += ti.sin(x[{steps}, i] + i % 7)
"""


def _stencil(choose, steps):
    """A random stencil with a hand-written adjoint, one of whose terms goes wrong if it is told to."""
    n = choose.choice([6, 50, 700, 20_000])
    terms = [(choose.choice(TERMS), choose.randint(-2, 2), round(choose.uniform(0.05, 0.2), 3)) for _ in range(3)]
    factor, shift = choose.choice([(-1.0, 0), (1.001, 0), (0.0, 0), (1.0, 1)])
    forward, updates = [], []
    for number, ((value, slope), offset, weight) in enumerate(terms):
        read = f"x[t, (i + {offset}) % {n}]"
        forward.append(f"{weight} * {value.format(read)}")
        index, gain = (
            (f"i + {offset} + {shift} * bad", f"({factor} if bad else 1.0)") if number == 0 else (f"i + {offset}", "1")
        )
        updates.append(f"        x.grad[t, ({index}) % {n}] += {gain} * {weight} * {slope.format(read)} * seed")
    where = choose.choice(["True", f"i == {choose.randrange(n)}"])
    return _LAYER.format(n=n, steps=steps, terms=" + ".join(forward), updates="\n".join(updates), where=where)


def corrupt_custom(seed):
    """Spoils one term of a custom gradient at one step, in all entries or in one. The sound version must pass."""
    choose, names = random.Random(seed), {"ti": ti}
    steps = choose.choice([1, 3, 12])
    source, file, culprit = _stencil(choose, steps), f"<layer {seed}>", choose.randrange(steps)
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    _start(seed)
    exec(compile(source, file, "exec"), names)
    x, loss = names["x"], names["loss"]
    x.from_numpy(np.random.default_rng(seed).uniform(-1, 1, x.shape))
    layer = ti.ad.grad_replaced(lambda t, spoilt: names["forward"](t))
    ti.ad.grad_for(layer)(names["backward"])

    def run(spoilt):
        for t in range(steps):
            layer(t, int(spoilt and t == culprit))
        names["total"]()

    report = ti.gradcheck(lambda: run(False), loss, raise_exception=False)
    if _errors(report):
        return "false error", report
    clean, corrupt = (
        _gradients(lambda spoilt=spoilt: run(spoilt), loss, [x])[: x.shape[1]] for spoilt in (False, True)
    )
    if not _has_changed(clean, corrupt):
        return "no change", None
    report = ti.gradcheck(lambda: run(True), loss, raise_exception=False)
    if not _errors(report):
        return "missed", report
    return "caught" if _errors(report)[0].details.get("position") == culprit else "caught at another step", report


def _run(source, seed):
    file = f"<simulator {seed}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    _start(seed)
    names = {"ti": ti, "REAL": np.float32 if seed % 4 == 3 else np.float64, "__name__": "simulator"}
    exec(compile(source, file, "exec"), names)
    return np.concatenate(names["found"]).astype(np.float64)


def _checked(source, seed):
    with checking_gradients(CheckOptions(eps=1e-8 if seed % 2 else 1e-6)) as report:
        found = _run(source, seed)
    return found, report


def corrupt_by_hand(family, seed):
    """Spoils a term of a backward kernel, or one call in the backward pass. The sound version must pass."""
    simulator = Simulator(seed, family)
    clean, report = _checked(simulator.source(is_spoilt=False), seed)
    if _errors(report) or [check.status for check in report.checks] != ["pass"]:
        return "false error" if _errors(report) else "sound, but no pass", report
    corrupt, report = _checked(source := simulator.source(is_spoilt=True), seed)
    if not _has_changed(clean, corrupt):
        return "no change", None
    if not _errors(report):
        return "missed", f"{simulator.driver}, {simulator.fault}\n{report}"
    found, fault = _errors(report)[0], simulator.fault
    line = source.splitlines()[found.line - 1]
    if fault.kind == "term":
        is_right = line.startswith(f"def back{fault.stage}(")
    else:  # the call itself or, where there is none, the backward pass and the launch that it leaves out
        is_right = found.kernel in (f"back{fault.stage}", f"stage{fault.stage}") and not line.startswith("def stage")
    return ("caught", report) if is_right else ("caught at another place", f"{simulator.driver}, {fault}\n{report}")


def main():
    trials = {"sound": sound, "rules": corrupt_rule, "custom": corrupt_custom}
    trials |= {family: partial(corrupt_by_hand, family) for family in ("chains", "functions")}
    parser = argparse.ArgumentParser(description=__doc__)
    for name in trials:
        parser.add_argument(f"--{name}", type=int, default=0, metavar="N", help="how many trials of this kind")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    arguments = parser.parse_args()
    for name, trial in trials.items():
        outcomes = Counter()
        for seed in range(arguments.first, arguments.first + getattr(arguments, name)):
            outcome, report = trial(seed)
            outcomes[outcome] += 1
            if outcome not in ("pass", "pass, nonsmooth", "caught", "no change"):
                print(f"{name} {seed}: {outcome}\n{report}\n", flush=True)
        if outcomes:
            print(f"{name}: {dict(outcomes.most_common())}", flush=True)


if __name__ == "__main__":
    main()
