"""python -m tests.fuzz COUNT [FIRST_SEED]: compares that many random programs, and prints each failure, reduced."""

import ast
import sys

from tests.fuzz.compare import Unsuitable, compare
from tests.fuzz.generate import generate


def failure(source, seed):
    """A short description of what goes wrong, or None."""
    try:
        compare(source, seed, thorough=seed % 10 == 0)
    except Unsuitable:
        raise
    except Exception as error:
        lines = [line for line in str(error).splitlines() if line and "tolerance" not in line]
        return f"{type(error).__name__}: {lines[0][:60] if lines else ''}"
    return None


def reduce(source, seed, symptom):
    """Deletes statements from functions for as long as the same failure remains."""
    nodes = [node for top in ast.parse(source).body if isinstance(top, ast.FunctionDef) for node in ast.walk(top)]
    for node in nodes:
        if isinstance(node, ast.stmt) and not isinstance(node, ast.FunctionDef):
            lines = source.splitlines()
            if not lines[node.lineno - 1].strip() or "count" in lines[node.lineno - 1].split()[0]:
                continue
            lines[node.lineno - 1 : node.end_lineno] = [" " * node.col_offset + "pass"] + [""] * (
                node.end_lineno - node.lineno
            )
            try:
                if failure("\n".join(lines) + "\n", seed) == symptom:
                    source = "\n".join(lines) + "\n"
            except Unsuitable:
                continue
    return "\n".join(line for line in source.splitlines() if line.strip())


def main(count, first_seed=0):
    compared, failed, seed = 0, 0, first_seed - 1
    while compared < count:
        seed += 1
        try:
            symptom = failure(generate(seed), seed)
        except Unsuitable:
            continue
        compared += 1
        if symptom:
            failed += 1
            print(f"# seed {seed}: {symptom}\n{reduce(generate(seed), seed, symptom)}\n", flush=True)
    print(f"seeds {first_seed} to {seed}: {compared - failed} passed, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
