"""Compares the code that the working tree's compiler emits with a git revision's, for the same programs.

Exits with 0 if it is the same, 1 if it differs, and otherwise 2 if a program could not be compiled.
"""

import argparse
import difflib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_NOT_PROGRAMS = ("_gallery.py", "oracles.py", "test_programs.py")
_EMITTED = {"cpu": "llvm", "cuda": "cuda"}
_HEADING = re.compile(r"^\S+ === (.*) ===\n", re.MULTILINE)


def default_programs() -> list[Path]:
    found = [*ROOT.glob("kernels/*.py"), *ROOT.glob("tests/programs/*.py")]
    return sorted(Path(os.path.relpath(path)) for path in found if path.name not in _NOT_PROGRAMS)


def unpack(revision: str, folder: Path) -> None:
    archive = folder.with_suffix(".zip")
    subprocess.run(["git", "archive", "--output", archive, revision, "adcc"], cwd=ROOT, check=True)
    shutil.unpack_archive(archive, folder)


def dump(tree: Path, programs: list[Path], arch: str, stage: str) -> tuple[dict[str, str], bool]:
    """Each kernel's text by its heading, and whether every program compiled."""
    # -P, or the current folder's adcc would be found first.
    command = [sys.executable, "-P", "-m", "adcc", "dump-ir", "-q", "--trace", "--arch", arch, "--stage", stage]
    environment = os.environ | {"PYTHONPATH": str(tree), "XDG_CACHE_HOME": str(tree / "cache")}
    done = subprocess.run([*command, *programs], env=environment, capture_output=True, text=True)
    if done.returncode:
        print(f"{tree.name}, {arch}: dump-ir exited with {done.returncode}\n{done.stderr}", file=sys.stderr)
    preamble, *parts = _HEADING.split(done.stdout.replace(f"{tree}{os.sep}", ""))
    sections = {"": preamble} if preamble else {}
    for heading, text in zip(parts[::2], parts[1::2], strict=True):
        sections[heading] = sections.get(heading, "") + text
    return sections, not done.returncode


def print_differences(before: dict[str, str], after: dict[str, str], revision: str, arch: str) -> int:
    """Returns how many sections differ."""
    changed = [heading for heading in before | after if before.get(heading) != after.get(heading)]
    for heading in changed:
        old, new = (sections.get(heading, "").splitlines(keepends=True) for sections in (before, after))
        names = (f"{side}, {arch}, {heading}" for side in (revision, "working tree"))
        sys.stdout.writelines(difflib.unified_diff(old, new, *names))
    return len(changed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", type=Path, help="by default, kernels/ and tests/programs/")
    parser.add_argument("-r", "--revision", default="HEAD", help="by default, HEAD")
    parser.add_argument("--arch", choices=list(_EMITTED), help="only this one")
    parser.add_argument("--all-stages", action="store_true", help="not only LLVM and CUDA C++")
    options = parser.parse_args()
    programs, compared, changed, compiled = options.programs or default_programs(), 0, 0, True
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        old, new = Path(scratch, "before"), Path(scratch, "after")
        try:
            unpack(options.revision, old)
        except subprocess.CalledProcessError:
            return 2  # git has said why
        shutil.copytree(ROOT / "adcc", new / "adcc")  # so that you can go on editing
        for arch in [options.arch] if options.arch else _EMITTED:
            stage = "all" if options.all_stages else _EMITTED[arch]
            dumps = [pool.submit(dump, tree, programs, arch, stage) for tree in (old, new)]
            (before, did_compile), (after, does_compile) = (one.result() for one in dumps)
            changed += print_differences(before, after, options.revision, arch)
            compared += len(before | after)
            compiled &= did_compile and does_compile
    print(f"{changed} of {compared} listings differ from {options.revision}", file=sys.stderr)
    return 1 if changed else 0 if compiled else 2


if __name__ == "__main__":
    sys.exit(main())
