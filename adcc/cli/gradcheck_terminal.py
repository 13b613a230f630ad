"""Gradient checks on a terminal: a table by input, the findings, and a progress bar."""

from __future__ import annotations

import sys
import threading
import time
from collections import Counter
from typing import TYPE_CHECKING

import click

from adcc.check.report import TABLE_HEADINGS, Check, Report, aligned, counted, table_row
from adcc.cli.terminal import Terminal, console, is_fancy, show_diagnostic, wrapped

if TYPE_CHECKING:
    from rich.progress import Progress

_PATIENCE_SECONDS = 0.7
_LOG_SECONDS = 10.0
_RUNNING = "running the script"
_COLOURS = {"pass": "green", "ok": "green", "fail": "red", "wrong": "red", "error": "red"}


def show_check(check: Check, *, quiet: bool) -> None:
    write = Terminal().result
    write(f"{check.file}, {check.target}: {_coloured(check.status)}")
    if check.inputs and not quiet:
        heading, *rows = aligned([TABLE_HEADINGS, *map(table_row, check.inputs)])
        write(f"  {heading}")
        for line, row in zip(rows, check.inputs, strict=True):
            write(f"  {line.removesuffix(row.result)}{_coloured(row.result)}")
    for note in () if quiet else check.notes:
        write(wrapped(f"  note: {note}", sys.stdout))
    for found in check.findings:
        if found.level == "error" or not quiet:
            write("")
            show_diagnostic(found._diagnostic, sys.stdout)
    if not quiet:
        write("")


def summary(report: Report, seconds: float) -> str:
    statuses = Counter(check.status for check in report.checks)
    words = {"pass": "passed", "fail": "failed", "inconclusive": "inconclusive", "error": "could not run"}
    parts = [f"{statuses[status]} {word}" for status, word in words.items() if statuses[status]]
    levels = Counter(found.level for found in report.findings)
    parts += [counted(levels[level], level) for level in ("warning", "note") if levels[level]]
    return f"{', '.join(parts) or 'no checks'} in {seconds:.1f} s"


def _coloured(word: str) -> str:
    return click.style(word, fg=_COLOURS.get(word, "yellow"), bold=True) if is_fancy(sys.stdout) else word


class ProgressBar:
    """On a terminal it appears once a check has taken a while. A log gets a plain line now and then instead."""

    def __init__(self, file: str, *, enabled: bool) -> None:
        self.enabled = enabled
        self._file, self._due = file, time.monotonic() + _PATIENCE_SECONDS
        self._bar: Progress | None = None
        self._doing, self._ended = _RUNNING, threading.Event()
        # On its own clock, since the script and a long step of a check send no updates.
        self._logger = threading.Thread(target=self._log, daemon=True) if enabled and not is_fancy(sys.stderr) else None

    def __enter__(self) -> ProgressBar:
        if self._logger:
            self._logger.start()
        return self

    def __exit__(self, *details: object) -> None:
        self.close()
        self._ended.set()
        if self._logger:
            self._logger.join()

    def _log(self) -> None:
        began = time.monotonic()
        while not self._ended.wait(_LOG_SECONDS):
            Terminal().note(f"[{time.monotonic() - began:.0f} s] {self._file}, {self._doing}")

    def update(self, label: str, done: int, total: int) -> None:
        self._doing = label + f", {done:,} of {total:,}" * (total > 1)
        if self._logger or time.monotonic() < self._due:
            return
        if self._bar is None:
            self._bar = _new_bar()
        self._bar.update(self._bar.task_ids[0], description=f"{self._file}, {label}", completed=done, total=total)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
        self._bar, self._due, self._doing = None, time.monotonic() + _PATIENCE_SECONDS, _RUNNING


def _new_bar() -> Progress:
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    bar = Progress(*columns, console=console(sys.stderr), transient=True, redirect_stdout=False, redirect_stderr=False)
    bar.add_task("")
    bar.start()
    return bar
