"""python -m tests.fuzz COUNT [FIRST_SEED [FAMILY]]: compares that many random programs, and prints failures, reduced.

It ends with how many programs of each family it compared, how many reached each of the compiler's strategies,
and how many used each feature.
"""

import ast
import faulthandler
import os
import sys
import tempfile
from collections import Counter

from tests.fuzz import features, strategies
from tests.fuzz.compare import Unsuitable, outcome, trial_for


def reduce(trial, symptom):
    """Deletes statements from functions for as long as the same failure remains."""
    first_touch = trial.source.count("\n", 0, trial.source.find("\n    touch(") + 1) + 1
    functions = [top for top in ast.parse(trial.source).body if isinstance(top, ast.FunctionDef)]
    for node in (node for top in functions[-1 if trial.cache else 0 :] for node in ast.walk(top)):
        if isinstance(node, ast.stmt) and not isinstance(node, ast.FunctionDef):
            lines = trial.source.splitlines()
            if not lines[node.lineno - 1].strip() or "count" in lines[node.lineno - 1].split()[0]:
                continue
            if node.lineno == first_touch:  # without it, a write by the host could be a new input
                continue
            blanks = [""] * (node.end_lineno - node.lineno)
            lines[node.lineno - 1 : node.end_lineno] = [" " * node.col_offset + "pass", *blanks]
            smaller = trial._replace(source="\n".join(lines) + "\n")
            try:
                trial = smaller if outcome(smaller)[1] == symptom else trial
            except Unsuitable:
                continue
    shown = trial.source[trial.source.index("def run") :] if trial.cache else trial.source
    return "\n".join(line for line in shown.splitlines() if line.strip())


def main(count, first_seed=0, family=None):
    families, reached, failed, seed = Counter(), Counter(dict.fromkeys(sorted(strategies.ON_CPU), 0)), 0, first_seed - 1
    used = Counter(dict.fromkeys(sorted(features.ALL), 0))
    while families.total() < count:
        seed += 1
        print(f"seed {seed}", end="\r", file=sys.stderr, flush=True)  # the last word, if a guard page ends the process
        trial = trial_for(seed, family)
        try:
            found, symptom = outcome(trial)
        except Unsuitable:
            continue
        families[trial.family] += 1
        reached.update(found - features.ALL)
        used.update(found & features.ALL)
        if symptom:
            failed += 1
            print(f"# {trial._replace(source='')}\n# {symptom}\n{reduce(trial, symptom)}\n", flush=True)
    for counts in (families, reached, used):
        print(", ".join(f"{name} {number}" for name, number in counts.items()))
    print(f"seeds {first_seed} to {seed}: {count - failed} passed, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    faulthandler.enable()
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        sys.exit(main(*map(int, sys.argv[1:3]), *sys.argv[3:]))
