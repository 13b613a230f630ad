"""Measures `adcc gradcheck --target taichi` against the real Taichi.

python -m tests.check.portability.calibrate --taichi FOLDER [--random COUNT] [--first-seed N] [SCRIPTS_OR_FOLDERS]

FOLDER is where `pip install --target FOLDER taichi==1.7.4` put it. A script counts if it runs under adcc, and
asserts or prints something. It is flagged if it gets a `not-portable` finding; `verdicts.py` says when Taichi is right.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from tests.check.portability.simulators import generate_simulator
from tests.check.portability.verdicts import Runner, can_be_judged, fault
from tests.fuzz.generate import generate
from tests.fuzz.loops import generate_loops

FAMILIES = {
    "control flow": generate,
    "loops": generate_loops,
    "simulators": generate_simulator,
    "simulators with slips": lambda seed: generate_simulator(seed, slips=True),
}
_BEFORE = "import numpy as np\nimport taichi as ti\nti.init(arch=ti.cpu, default_fp=ti.f64)\n"
_AFTER = """
rng, floats = np.random.default_rng({seed}), []
for name, item in DATA.items():
    like = item.to_numpy()
    if name in globals().get("TABLES", ()):
        item.from_numpy(np.array(TABLES[name], like.dtype))
    elif like.dtype.kind == "i":
        numbers = rng.permutation(like.size) if name == "shuffle" else rng.integers(0, 7, like.size)
        item.from_numpy(numbers.astype("i4"))
    elif name != "loss":
        item.from_numpy(rng.uniform(-1, 1, like.shape))
        floats += [item] * (name in {declared})
with ti.ad.Tape(loss):
    run()
    {total}
print(loss[None])
for item in floats:
    print(item.grad.to_numpy().ravel().tolist())
"""
# A benchmark only defines `build`.
_BENCHMARK = """
ti.init(arch=ti.cpu)
program = build(0.02)
program.gradient()
for values in program.result().values():
    print(np.ravel(values).tolist())
"""


def as_script(source, seed):
    """Sets a generated program's data, and differentiates a loss that all its results enter."""
    lines, arrays = [], [line.split()[0] for line in source.splitlines() if " = ti.ndarray" in line]
    declared = [line.split()[0] for line in source.splitlines() if "needs_grad=True" in line]
    if "def measure" not in source:
        lines += ["@ti.kernel", f"def total({', '.join(f'{name}: ti.types.ndarray()' for name in arrays)}):"]
        for name in (name for name in declared if name != "loss"):
            element = f"{name}[I]" + ".sum()" * (f"{name} = ti.Vector" in source)
            lines += [f"    for I in ti.grouped({name}):", f"        loss[None] += ti.sin(0.5 + 0.3 * {element})"]
    total = f"total({', '.join(arrays)})" if lines else ""
    return _BEFORE + source + "\n".join(lines) + _AFTER.format(seed=seed, total=total, declared=declared)


def scripts(options, folder):
    """By group."""
    groups = defaultdict(list)
    for given in options.scripts:
        for path in sorted(given.glob("[!_]*.py")) if given.is_dir() else [given]:
            if "\ndef build(" in (text := path.read_text()):
                (path := folder / f"{path.parent.parent.name}_{path.name}").write_text(text + _BENCHMARK)
            groups[str(given if given.is_dir() else given.parent)].append(path.resolve())
    for family, write in FAMILIES.items():
        for seed in range(options.first_seed, options.first_seed + options.random):
            (path := folder / f"{family.replace(' ', '_')}_{seed}.py").write_text(as_script(write(seed), seed))
            groups[family].append(path)
    return groups


def rules_found(paths):
    command = [sys.executable, "-m", "adcc", "gradcheck", "--target=taichi", "--format=json", "--timeout=120", *paths]
    found = defaultdict(set)
    for check in json.loads(subprocess.run(command, capture_output=True, text=True).stdout)["checks"]:
        rules = (each["details"]["rule"] for each in check["findings"] if each["kind"] == "not-portable")
        found[Path(check["file"]).resolve()].update(rules)
    return found


def rates(counts):
    wrong, right = (counts[is_wrong, True] + counts[is_wrong, False] for is_wrong in (True, False))
    caught, alarms = counts[True, True], counts[False, True]
    return f"flags {caught} of {wrong} that Taichi gets wrong, {alarms} of {right} that it gets right"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scripts", nargs="*", type=Path)
    parser.add_argument("--taichi", type=Path, required=True)
    parser.add_argument("--random", type=int, default=0, help="how many programs of each random family")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir(), "adcc-calibration"))
    options, everything = parser.parse_args(), Counter()
    ours, theirs = Runner("adcc", options.cache), Runner("taichi", options.cache, options.taichi.resolve())
    for group, paths in scripts(options, options.cache.resolve()).items():
        paths, counts = [path for path in paths if can_be_judged(path, ours.outcome(path))], Counter()
        found = rules_found(paths) if paths else {}
        for path in paths:
            why = fault(path, ours.outcome(path), theirs.outcome(path))
            counts[bool(why), bool(found[path])] += 1
            if bool(why) != bool(found[path]):
                print(f"  missed {path}: {why}" if why else f"  false alarm {path}: {', '.join(sorted(found[path]))}")
        print(f"{group}: {rates(counts)}", flush=True)
        everything += counts
    print(f"all: {rates(everything)}")
    ours.close()
    theirs.close()


if __name__ == "__main__":
    main()
