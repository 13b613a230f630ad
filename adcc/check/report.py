"""The results of checks, as plain data. Nothing here imports NumPy or the compiler."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from adcc.ir.diagnostics import Diagnostic, Span, display_path

TABLE_HEADINGS = ("input", "entries", "checked", "largest error", "at", "step", "result")


@dataclass(frozen=True)
class Finding:
    """An error, a warning, or a note if it is ignored. `details` holds the message's numbers, for programs to read."""

    kind: str
    level: str
    message: str
    help: str = ""
    kernel: str | None = None
    details: dict[str, Any] = field(default_factory=dict)
    _span: Span | None = None
    _related: tuple[tuple[str, Span], ...] = ()

    @property
    def file(self) -> str | None:
        return self._span and display_path(self._span.file)

    @property
    def line(self) -> int | None:
        return self._span and self._span.file_line

    @property
    def _diagnostic(self) -> Diagnostic:
        return Diagnostic(self.kind, self.message, self._span, self.help, self.level, self._related)

    def __str__(self) -> str:
        return str(self._diagnostic)

    @property
    def _key(self) -> tuple[str, str, int]:
        """Findings that share this are reported once."""
        return (self.kind, *self._span[:2]) if self._span else (self.kind, "", 0)

    def __repr__(self) -> str:
        return self._diagnostic.headline

    def to_dict(self) -> dict[str, Any]:
        keys = ("kind", "level", "file", "line", "kernel", "message", "help")
        related = [
            {"file": display_path(at.file), "line": at.file_line, "message": text} | _cell(at)
            for text, at in self._related
        ]
        own = {key: getattr(self, key) for key in keys} | _cell(self._span)
        return own | {"related": related, "details": _jsonable(self.details)}


def _cell(span: Span | None) -> dict[str, int]:
    return {"cell": at.cell, "cell_line": at.line} if span and (at := span.in_cell) else {}


def finding(
    kind: str,
    span: Span | None,
    message: str,
    remedy: str,
    *,
    level: str = "error",
    kernel: str | None = None,
    related: Iterable[tuple[str, Span | None]] = (),
    **details: Any,
) -> Finding:
    places = tuple((label, at) for label, at in related if at is not None and at != span)
    return Finding(kind, level, message, remedy, kernel, details, span, places)


def from_diagnostic(diagnostic: Diagnostic, kernel: str | None = None) -> Finding:
    return finding(
        diagnostic.code, diagnostic.span, diagnostic.message, diagnostic.help, kernel=kernel, related=diagnostic.notes
    )


@dataclass
class Plots:
    """`curve` pairs steps with the error at each. The maps are rows of cells, with NaN where nothing is known."""

    curve: list[tuple[float, float]] = field(default_factory=list)
    curve_label: str = ""
    analytic: list[list[float]] = field(default_factory=list)
    numerical: list[list[float]] = field(default_factory=list)
    map_label: str = ""


@dataclass
class InputResult:
    """One row of the table. `result` is ok, wrong, nonsmooth or undecided; the numbers are for the worst probe."""

    name: str
    entries: int
    checked: str
    result: str
    worst: str
    analytic: float
    numerical: float
    step: float
    order: int = 1
    _plots: Plots = field(default_factory=Plots, repr=False)

    @property
    def error(self) -> float:
        return abs(self.analytic - self.numerical)

    def to_dict(self) -> dict[str, Any]:
        public = {key: value for key, value in vars(self).items() if not key.startswith("_")}
        return _jsonable(public | {"error": self.error})


def table_row(row: InputResult) -> tuple[str, ...]:
    error, step = (f"{number:.1e}" if math.isfinite(number) else "-" for number in (row.error, row.step))
    name = row.name if row.order == 1 else f"{row.name} (order 2)"
    return name, f"{row.entries:,}", row.checked, error, row.worst, step, row.result


class FlowNode(NamedTuple):
    """`kind` is field, kernel, custom or python."""

    name: str
    kind: str


@dataclass
class Flow:
    """How the gradient goes through a tape.

    `edges` follow the data, in order of first use, and the gradient goes back along those in `path`. `parts` gives the
    custom gradient that a function or kernel belongs to. `norms` pairs a field's steps with its gradient's norm there.
    """

    edges: list[tuple[FlowNode, FlowNode]]
    path: set[tuple[FlowNode, FlowNode]]
    inputs: set[FlowNode]
    results: set[FlowNode]
    calls: dict[FlowNode, int]
    parts: dict[str, FlowNode]
    steps: int = 0
    norms: dict[str, list[tuple[int, float]]] = field(default_factory=dict)


@dataclass
class Check:
    """One tape or kernel. `status` is pass, fail, inconclusive, or error if it could not be run."""

    file: str
    target: str
    status: str = "pass"
    findings: list[Finding] = field(default_factory=list)
    inputs: list[InputResult] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0
    _flow: Flow | None = field(default=None, repr=False)

    @property
    def problems(self) -> list[Finding]:
        """The findings that are not ignored, errors first."""
        return [found for level in ("error", "warning") for found in self.findings if found.level == level]

    def give_up(self, reason: str) -> None:
        self.status = "inconclusive"
        self.notes.append(reason)

    def to_dict(self) -> dict[str, Any]:
        """Leaves out the time, so that equal results give equal text."""
        return {
            "file": self.file,
            "target": self.target,
            "status": self.status,
            "findings": [found.to_dict() for found in self.findings],
            "inputs": [row.to_dict() for row in self.inputs],
            "notes": self.notes,
        }

    def __str__(self) -> str:
        table = aligned([TABLE_HEADINGS, *map(table_row, self.inputs)]) if self.inputs else []
        notes = [f"note: {note}" for note in self.notes]
        heading = f"{self.file}, {self.target}: {self.status}"
        return "\n".join([heading, *(f"  {line}" for line in (*table, *notes)), *map(str, self.findings)])


def is_acceptable(check: Check, *, strict: bool) -> bool:
    return check.status == "pass" and not check.problems if strict else check.status in ("pass", "inconclusive")


@dataclass
class Report:
    """It is true if it is `ok`. With `strict`, a warning or an inconclusive check counts as a failure."""

    checks: list[Check]
    strict: bool = False

    @property
    def ok(self) -> bool:
        return all(is_acceptable(check, strict=self.strict) for check in self.checks)

    @property
    def findings(self) -> list[Finding]:
        return [found for check in self.checks for found in check.findings]

    def to_dict(self) -> dict[str, Any]:
        """What `adcc gradcheck --format json` prints."""
        return {"version": 1, "ok": self.ok, "checks": [check.to_dict() for check in self.checks]}

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.checks))

    __repr__ = __str__  # what pytest shows when `assert report` fails


class GradcheckError(AssertionError):
    """A gradient check failed. `report` says how."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def _jsonable(details: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity."""
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in details.items()}
