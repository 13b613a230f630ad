"""What the real Taichi does with a script: it is right if it ends well and prints the numbers that adcc prints."""

import hashlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

_NUMBER = re.compile(r"(?<![\w.])[-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf)\b")
_LOG_LINE = re.compile(r"\[Taichi\]|\[[TDIWE] \d")
_ROOT = Path(__file__).parents[3]


class Runner:
    """Runs scripts under one library, and keeps each outcome in `cache` by the script's text."""

    def __init__(self, library, cache, path=_ROOT):
        self._library, self._cache, self._path, self._worker = library, Path(cache), path, None
        self._cache.mkdir(parents=True, exist_ok=True)

    def outcome(self, script):
        kept = self._cache / f"{self._library}-{hashlib.sha256(script.read_bytes()).hexdigest()[:24]}.json"
        if not kept.exists():
            self._worker = self._worker or subprocess.Popen(
                [sys.executable, Path(__file__).with_name("worker.py"), self._library],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                cwd=self._cache,
                env=os.environ | {"PYTHONPATH": str(self._path)},
            )
            print(script.resolve(), file=self._worker.stdin, flush=True)
            kept.write_text(json.dumps(json.loads(self._worker.stdout.readline())))
        return json.loads(kept.read_text())

    def close(self):
        if self._worker:
            self._worker.communicate()


def _numbers(stdout):
    lines = (line for line in stdout.splitlines() if not _LOG_LINE.match(line))
    return [np.array(found, float) for line in lines if (found := _NUMBER.findall(line))]


def _agree(ours, theirs, tolerance):
    return ours.shape == theirs.shape and np.abs(ours - theirs).max() <= tolerance * np.abs(ours).max() + 1e-12


def can_be_judged(script, under_adcc):
    return not under_adcc["status"] and bool(_numbers(under_adcc["stdout"]) or "assert" in script.read_text())


def fault(script, under_adcc, under_taichi):
    """Why Taichi is wrong, or an empty text."""
    if status := under_taichi["status"]:
        last = [line.strip() for line in under_taichi["stderr"].splitlines() if re.search("[A-Za-z]", line)][-1:]
        return f"signal {-status}" if status < 0 else f"fails: {''.join(last)[:150]}"
    ours, theirs = _numbers(under_adcc["stdout"]), _numbers(under_taichi["stdout"])
    tolerance = 1e-6 if "default_fp=ti.f64" in script.read_text() else 1e-3  # of the largest number on a line
    agree = len(ours) == len(theirs) and all(_agree(*pair, tolerance) for pair in zip(ours, theirs, strict=True))
    return "" if agree else "prints other numbers"
